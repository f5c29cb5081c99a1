use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use meitner_backend::{Problem, Reason};
use meitner_dispatch::{Address, Instances, Outcome, Refusal};
use meitner_resources::{Environment, Function};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    budget::Budget,
    follower::Follower,
    function::{self, FunctionState, Source},
    leader::Leader,
    pool::{Action, Pool},
    quota::{Admission, Eviction, Loaded, Need, Quota, Usage},
};
use crate::{Settings, catalog::Catalog, queue::Queues, revision};

const SECOND: Duration = Duration::from_secs(1);

fn budget() -> Budget {
    Budget::new(1000, Arc::default())
}

fn environment(size: u32) -> Arc<Environment> {
    let spec = json!({"version": 3, "runtime": {"image": "python-env"}, "poolsize": size});
    serde_json::from_value(json!({"metadata": {"name": "env"}, "spec": spec})).unwrap()
}

fn pool(size: u32, now: Instant) -> Pool {
    Pool::new(Ok(environment(size)), Ok(revision::template(&environment(size))), &Settings::default(), now)
}

fn refills(pool: &mut Pool, now: Instant) -> usize {
    pool.step(&Default::default(), now).iter().filter(|action| **action == Action::Refill).count()
}

#[test]
fn a_pool_starts_one_instance_first_and_refills_after_a_cold_start() {
    let now = Instant::now();
    let mut pool = pool(3, now);
    assert_eq!(refills(&mut pool, now), 1);
    pool.add("a".into(), now);
    assert_eq!(refills(&mut pool, now), 2);
    assert_eq!(pool.claim(now), Some("a".into()));
    assert_eq!((refills(&mut pool, now), refills(&mut pool, now + SECOND)), (0, 3));
}

#[test]
fn a_pool_that_is_found_empty_grows_and_shrinks_back() {
    let now = Instant::now();
    let mut pool = pool(1, now);
    pool.add("a".into(), now);
    refills(&mut pool, now);
    assert!(pool.claim(now).is_some() && pool.claim(now).is_none());
    assert!(pool.wait(&"f".into(), 1, false, now) && pool.wait(&"f".into(), 0, true, now));
    assert_eq!(refills(&mut pool, now + SECOND), 2);
    ["b", "c"].into_iter().for_each(|name| pool.add(name.into(), now));
    assert_eq!(pool.step(&Default::default(), now + SECOND * 60), [Action::Stop("c".into())]);
}

#[test]
fn a_pool_backs_off_after_a_failed_start() {
    let now = Instant::now();
    let mut pool = pool(3, now);
    pool.starting.push((1, budget().take()));
    pool.end_start(1, Some(Problem::new(Reason::StartTimedOut, "slow")), now);
    assert_eq!((refills(&mut pool, now), refills(&mut pool, now + SECOND * 5)), (0, 1));
    assert_eq!(pool.problem().unwrap().reason, Reason::StartTimedOut);
}

fn loaded(name: &str, is_busy: bool, is_last: bool, last_used: Instant) -> Loaded {
    Loaded { is_busy, is_last, last_used, name: name.into() }
}

#[test]
fn at_the_limit_warm_instances_give_way_to_anyone_and_idle_ones_to_a_first_call() {
    let (mut quota, now, f) = (Quota::new(budget()), Instant::now(), "f".into());
    quota.limit = 1;
    assert_eq!(quota.admit(&f, "env", Need::More, Usage::default()), Admission::Granted);
    let _held = quota.budget.take();
    let warm = Usage { pools: vec![("env".into(), 5), ("other".into(), 1)], ..Usage::default() };
    assert_eq!(quota.admit(&f, "env", Need::More, warm), Admission::After(Eviction::Warm("other".into())));
    let one = |is_busy| Usage { loaded: vec![loaded("a", is_busy, true, now)], ..Usage::default() };
    assert!(matches!(quota.admit(&f, "env", Need::More, one(false)), Admission::Refused(_)));
    assert!(matches!(quota.admit(&f, "env", Need::First, one(true)), Admission::Refused(_)));
    assert_eq!(
        quota.admit(&f, "env", Need::First, one(false)),
        Admission::Wait(Some(Eviction::Loaded("a".into())))
    );
    drop(_held);
    assert!(!quota.admit_refill(&"env".into()), "the freed instance is for the waiting function");
}

#[test]
fn a_lowered_limit_takes_warm_then_idle_then_busy_instances() {
    let (mut quota, now) = (Quota::new(budget()), Instant::now());
    let _held = [(); 5].map(|()| quota.budget.take());
    quota.limit = 1;
    let loaded = vec![
        loaded("busy", true, true, now),
        loaded("kept", true, true, now + SECOND),
        loaded("only", false, true, now),
        loaded("spare", false, false, now + SECOND),
    ];
    let evictions = quota.excess(Usage { pools: vec![("env".into(), 1)], loaded, ..Usage::default() });
    assert_eq!(evictions[0], Eviction::Warm("env".into()));
    assert_eq!(evictions[1..], ["spare", "only", "busy"].map(|name| Eviction::Loaded(name.into())));
}

/// Gives the function this code and these fields, and makes it if need be.
fn deploy(function: Option<FunctionState>, code: &str, mut spec: Value, now: Instant) -> FunctionState {
    let named = |name: &str| json!({"name": name, "namespace": "shop"});
    (spec["environment"], spec["package"]["packageref"]) = (named("env"), named("code"));
    spec["InvokeStrategy"] =
        json!({"StrategyType": "execution", "ExecutionStrategy": {"ExecutorType": "poolmgr"}});
    let object: Arc<Function> =
        serde_json::from_value(json!({"metadata": named("f"), "spec": spec})).unwrap();
    let package = json!({"metadata": named("code"), "spec": {"environment": named("env"), "deployment": {"literal": code}}});
    let mut catalog = Catalog::default();
    catalog.packages.replace([("code".into(), Ok(serde_json::from_value(package).unwrap()))].into());
    let revision =
        revision::resolve(&object, &catalog, Some(&Ok(revision::template(&environment(1)))), false, None);
    let new = || FunctionState::new(Arc::clone(&object), Arc::new(Queues::new(Arc::default())).get("f"));
    let mut function = function.unwrap_or_else(new);
    function.update(object, revision, false, now);
    function
}

fn wanted(function: &mut FunctionState, now: Instant) -> (usize, Need) {
    let actions = function.step(Source::Pool { lent: 0 }, now).into_iter();
    let mut grows = actions.filter_map(|it| {
        if let function::Action::Grow(count, need) = it { Some((count, need)) } else { None }
    });
    grows.next().unwrap()
}

fn load(function: &mut FunctionState, name: &str, now: Instant) {
    function.loaded(&name.into(), Ok(Address::Unix(name.into())), now);
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_move_to_a_new_revision_and_those_in_flight_stay() {
    let now = Instant::now();
    let mut function = deploy(None, "b25l", json!({}), now);
    assert_eq!(wanted(&mut function, now), (0, Need::More));
    load(&mut function, "old", now);
    let (queue, old) = (Arc::clone(&function.queue), Arc::clone(&function.current.queue));
    let (mut in_flight, mut waiting) = (queue.try_lease().unwrap(), queue.lease());
    assert!((&mut waiting).now_or_never().is_none());

    let mut function = deploy(Some(function), "dHdv", json!({}), now);
    assert!((&mut waiting).now_or_never().is_none());
    assert_eq!(wanted(&mut function, now), (1, Need::First));
    load(&mut function, "new", now);
    assert_eq!(*waiting.await.unwrap().endpoint().address(), Address::Unix("new".into()));
    assert_eq!(old.slots().remove_drained(SECOND, now).0.len(), 0);
    in_flight.set_outcome(Outcome::ServerError(500));
    drop(in_flight);
    assert_eq!(old.slots().remove_drained(SECOND, now).0.len(), 1);
    assert_eq!(function.current.queue.slots().recent.failing(now + SECOND * 60), None);
}

#[tokio::test(start_paused = true)]
async fn a_failed_load_refuses_calls_until_its_retry() {
    let now = Instant::now();
    let mut function = deploy(None, "b25l", json!({}), now);
    let queue = Arc::clone(&function.queue);
    function.loaded(&"a".into(), Err(Problem::new(Reason::LoadFailed, "NameError")), now);
    assert_eq!(wanted(&mut function, now).0, 0);
    assert_eq!(queue.lease().await.err(), Some(Refusal::Failed { why: "NameError".into() }));
    wanted(&mut function, now + SECOND);
    let mut waiting = queue.lease();
    assert!((&mut waiting).now_or_never().is_none());
    assert_eq!(wanted(&mut function, now + SECOND), (1, Need::First));
}

#[test]
fn the_leader_stops_a_lent_instance_when_it_is_returned_or_its_borrower_falls_silent() {
    let (mut leader, now, function) = (Leader::new(SECOND), Instant::now(), "f".into());
    for name in ["returned", "silent"] {
        leader.lend(&name.into(), &function, "other", now);
        assert!(!leader.release(name, now + SECOND * 60, now));
    }
    assert!(leader.release("never lent", now, now));
    leader.take_back("returned", "other");
    assert_eq!(leader.step(now), (vec!["returned".into()], Some(now + SECOND * 4)));
    assert_eq!(leader.step(now + SECOND * 4), (vec!["silent".into()], None));
}

#[test]
fn a_follower_reports_a_release_at_once_and_repeats_it_at_its_interval() {
    let (mut follower, now) = (Follower::default(), Instant::now());
    assert_eq!(follower.report_due(false, SECOND, now), None);
    follower.begin_report("me", now);
    follower.release("a", true);
    assert_eq!(follower.report_due(false, SECOND, now), Some(now));
    follower.end_report(None);
    assert_eq!(follower.report_due(false, SECOND, now), Some(now + SECOND));
    let (report, _) = follower.begin_report("me", now + SECOND);
    assert_eq!(report.faulty, ["a"]);
    follower.end_report(Some(&report.released));
    assert_eq!(follower.report_due(false, SECOND, now), None);
}
