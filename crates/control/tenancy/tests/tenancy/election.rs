//! Leader election, with the clock paused.

use std::time::Duration;

use meitner_tenancy::{Election, LeaseSettings};
use tokio::time::Instant;

use crate::{
    faults::{Fault, Faults},
    world::*,
};

fn candidate(world: &World, identity: &str) -> (Election, Faults) {
    let faults = Faults::default();
    let settings =
        LeaseSettings { namespace: "own".into(), name: "leader".into(), identity: identity.into() };
    (Election::start(faults.wrap(world.admin.clone()), settings, true), faults)
}

/// The first leads.
async fn pair(world: &World) -> [(Election, Faults); 2] {
    let first = candidate(world, "first");
    soon(first.0.leadership().acquired()).await;
    let second = candidate(world, "second");
    pass(60).await;
    assert!(first.0.leadership().is_leader() && !second.0.leadership().may_serve_cold());
    assert_eq!(second.0.leadership().holder().as_deref(), Some("first"));
    [first, second]
}

#[tokio::test(start_paused = true)]
async fn of_simultaneous_candidates_one_wins() {
    let world = World::in_memory();
    let all = ["a", "b", "c"].map(|identity| candidate(&world, identity).0);
    for _ in 0..40 {
        pass(1).await;
        assert_eq!(all.iter().filter(|election| election.leadership().is_leader()).count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_released_lease_is_taken_at_once() {
    let world = World::in_memory();
    let [(first, _), (second, _)] = pair(&world).await;
    let old = first.leadership();
    first.release().await;
    pass(2).await;
    assert!(second.leadership().is_leader() && !old.may_serve_cold());
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_is_cut_off_steps_down_before_another_takes_over() {
    let world = World::in_memory();
    let [(first, faults), (second, _)] = pair(&world).await;
    let (first, cut) = (first.leadership(), Instant::now());
    faults.inject("", Fault::Hang);
    soon(first.lost()).await;
    let lost = Instant::now();
    assert!(!first.is_leader() && first.may_serve_cold());
    soon(second.leadership().acquired()).await;
    assert!(lost.elapsed() >= Duration::from_secs(4) && cut.elapsed() < Duration::from_secs(20));
    faults.heal();
    soon(first.superseded()).await;
    assert_eq!(first.holder().as_deref(), Some("second"));
}

#[tokio::test(start_paused = true)]
async fn an_outage_does_not_change_the_leader() {
    let world = World::in_memory();
    let both = pair(&world).await;
    both.iter().for_each(|(_, faults)| faults.outage());
    pass(60).await;
    let standing =
        || both.each_ref().map(|(it, _)| (it.leadership().is_leader(), it.leadership().may_serve_cold()));
    assert_eq!(standing(), [(false, true), (false, false)]);
    both.iter().for_each(|(_, faults)| faults.heal());
    pass(30).await;
    assert_eq!(standing(), [(true, true), (false, false)]);
}
