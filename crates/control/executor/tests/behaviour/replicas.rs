//! Restarts, and two replicas.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::future::join_all;
use meitner_control_api::InstanceState;
use meitner_dispatch::{Outcome, Refusal};
use meitner_executor::{PeerRequest, PeerResponse, Settings, UseReport};
use serde_json::json;

use crate::{
    machine::Machine,
    world::{Replica, Wire, World, newdeploy, until},
};

async fn pair(world: &World, report_interval: Duration) -> (Replica, Replica, Arc<Wire>) {
    let (wire, settings) = (Arc::new(Wire::default()), Settings { report_interval, ..Settings::default() });
    let leader = world.replica(true, Some(wire.clone()), settings.clone()).await;
    until("the leader has a pool", async || !world.machine.warm().is_empty()).await;
    *wire.0.lock() = Some((leader.executor.clone(), leader.tenancy.clone()));
    (leader, world.replica(false, Some(wire.clone()), settings).await, wire)
}

/// No hold lapses, however slow the machine is.
const SELDOM: Duration = Duration::from_secs(600);
const OFTEN: Duration = Duration::from_millis(100);

#[tokio::test]
async fn a_restart_adopts_what_fits_and_stops_the_rest() {
    let world = World::on(Machine::new(true), 1).await;
    world.create("Secret", "key", json!({})).await;
    world.function("same", "one", json!({"secrets": [{"name": "key", "namespace": "shop"}]})).await;
    world.function("edited", "one", json!({})).await;
    world.function("deleted", "one", json!({})).await;
    let before = world.serve().await;
    let pods =
        join_all(["same", "edited", "deleted"].map(async |name| world.pod(&before.call(name).await))).await;
    until("the pool is refilled", async || !world.machine.warm().is_empty()).await;
    before.tenancy.shutdown().await;
    assert_eq!(world.machine.loaded(), 3);
    let started = world.machine.pods.lock().len();
    world.set_code("edited", "two").await;
    world.delete("Function", "deleted").await;

    let after = world.serve().await;
    assert_eq!(world.pod(&after.call("same").await).name, pods[0].name);
    until("the others are gone", async || pods[1].gone.is_cancelled() && pods[2].gone.is_cancelled()).await;
    assert!(!after.workloads().pools().await[0].warm.is_empty());
    assert_eq!(world.machine.pods.lock().len(), started);
}

#[tokio::test]
async fn an_instance_that_discovery_cannot_judge_is_adopted_later() {
    let world = World::on(Machine::new(true), 0).await;
    world.function("f", "one", json!({})).await;
    let before = world.serve().await;
    let pod = world.pod(&before.call("f").await);
    before.tenancy.shutdown().await;
    *world.machine.blind_discoveries.lock() = 1;
    let after = world.serve().await;
    until("it is adopted", async || {
        let function = after.workloads().function("f").await;
        function.is_some_and(|it| it.instances.iter().any(|it| it.name == pod.name))
    })
    .await;
}

#[tokio::test]
async fn a_follower_shares_instances_within_concurrency() {
    let world = World::on(Machine::new(true), 1).await;
    world.function("f", "one", json!({"concurrency": 2})).await;
    world.function("bad", "broken", json!({})).await;
    let (leader, follower, _) = pair(&world, SELDOM).await;
    let own = leader.call("f").await;
    let mut held = vec![follower.call("f").await, follower.call("f").await];
    assert_eq!(world.pod(&held[0]).name, world.pod(&own).name);
    tokio::join!(follower.call("f"), async {
        follower.until_waiting("f", 1).await;
        held.pop();
    });
    assert_eq!(world.machine.loaded(), 2);
    assert!(
        matches!(follower.try_call("bad").await, Err(Refusal::Failed { why }) if why.contains("NameError"))
    );
}

#[tokio::test]
async fn the_leader_stops_an_instance_only_after_the_follower_lets_go() {
    let world = World::on(Machine::new(true), 1).await;
    world.function("f", "one", json!({})).await;
    let (leader, follower, _) = pair(&world, SELDOM).await;
    let busy = follower.call("f").await;
    let old = world.pod(&busy);
    world.set_code("f", "two").await;
    until("the leader drains it", async || {
        let instances = leader.workloads().function("f").await.unwrap().instances;
        instances.iter().any(|it| it.name == old.name && it.state == InstanceState::Draining)
    })
    .await;
    until("the follower has the new code", async || world.pod(&follower.call("f").await).code() == "two")
        .await;
    assert!(!old.gone.is_cancelled());
    drop(busy);
    until("it is stopped", async || old.gone.is_cancelled()).await;

    let mut lease = follower.call("f").await;
    let faulty = world.pod(&lease);
    lease.set_outcome(Outcome::TimedOut);
    drop(lease);
    until("the faulty one is stopped", async || faulty.gone.is_cancelled()).await;
}

#[tokio::test]
async fn a_removed_tenant_keeps_its_instances_until_followers_let_go() {
    let world = World::on(Machine::new(true), 1).await;
    world.function("f", "one", json!({})).await;
    let (leader, ..) = pair(&world, SELDOM).await;
    let (pod, tenant) = (world.pod(&leader.call("f").await), leader.tenancy.tenant("shop").unwrap());
    let report = async |held, released| {
        let report = UseReport { replica: "other".into(), held, released, ..UseReport::default() };
        leader.executor.handle_peer(&tenant, PeerRequest::Report(report)).await
    };
    report(vec![pod.name.clone()], vec![]).await;
    world.patch("Namespace", "shop", json!({"metadata": {"labels": null}})).await;
    tenant.removed().await;
    for _ in 0..100 {
        assert_eq!(report(vec![pod.name.clone()], vec![]).await, PeerResponse::Noted { retire: vec![] });
    }
    assert!(!pod.gone.is_cancelled());
    report(vec![], vec![pod.name.clone()]).await;
    until("it is stopped", async || pod.gone.is_cancelled()).await;
}

#[tokio::test]
async fn once_only_holds_across_replicas() {
    let world = World::on(Machine::new(true), 1).await;
    world.function("f", "one", json!({"onceOnly": true})).await;
    let (leader, follower, _) = pair(&world, SELDOM).await;
    let callers = [&leader, &follower].into_iter().cycle().take(10);
    let leases = join_all(callers.map(|replica| replica.call("f"))).await;
    let pods: HashSet<_> = leases.iter().map(|lease| world.pod(lease).name.clone()).collect();
    assert!(pods.len() == 10 && leases.iter().all(|lease| !world.pod(lease).gone.is_cancelled()));
    drop(leases);
    until("the used ones are gone", async || world.machine.alive().iter().all(|it| !pods.contains(&it.name)))
        .await;
}

#[tokio::test]
async fn without_a_leader_warm_calls_go_on_and_cold_ones_wait_for_the_next() {
    let world = World::on(Machine::new(true), 1).await;
    world.function("warm", "one", json!({})).await;
    world.function("cold", "one", json!({})).await;
    let (leader, follower, wire) = pair(&world, SELDOM).await;
    let pod = world.pod(&follower.call("warm").await);
    *wire.0.lock() = None;
    leader.tenancy.shutdown().await;
    assert_eq!(world.pod(&follower.call("warm").await).name, pod.name);
    tokio::join!(follower.call("cold"), async {
        follower.until_waiting("cold", 1).await;
        follower.switch.set(true);
    });
    assert_eq!(world.pod(&follower.call("warm").await).name, pod.name);
}

#[tokio::test]
async fn what_a_vanished_follower_held_is_reaped() {
    let world = World::on(Machine::new(true), 1).await;
    world.function("f", "one", json!({"idletimeout": 0})).await;
    let (_leader, follower, _) = pair(&world, OFTEN).await;
    let held = follower.call("f").await;
    follower.tenancy.shutdown().await;
    until("it is reaped", async || world.pod(&held).gone.is_cancelled()).await;
}

#[tokio::test]
async fn a_follower_wakes_a_deployment() {
    let world = World::on(Machine::new(true), 1).await;
    let mut spec = newdeploy(0, 1);
    spec["idletimeout"] = json!(0);
    world.function("f", "one", spec).await;
    let ((_leader, follower, _), deployment) = (pair(&world, OFTEN).await, world.machine.deployment("f"));
    until("it is applied", async || deployment.applied.lock().is_some()).await;
    until("it is at zero", async || deployment.state.borrow().replicas == 0).await;
    until("the follower sees that", async || {
        follower.workloads().function("f").await.is_some_and(|it| it.instances.is_empty())
    })
    .await;
    follower.call("f").await;
    until("it is at zero again", async || deployment.state.borrow().replicas == 0).await;
}

#[tokio::test]
async fn a_fault_is_reported_again_until_the_leader_hears_of_it() {
    let world = World::on(Machine::new(true), 1).await;
    world.function("f", "one", json!({"retainPods": 1})).await;
    let (_leader, follower, wire) = pair(&world, OFTEN).await;
    let mut lease = follower.call("f").await;
    let faulty = world.pod(&lease);
    let leader = wire.0.lock().take();
    lease.set_outcome(Outcome::TimedOut);
    drop(lease);
    until("a report of it has failed", async || *wire.1.lock() > 0).await;
    *wire.0.lock() = leader;
    until("it is stopped", async || faulty.gone.is_cancelled()).await;
}

#[tokio::test]
async fn calls_that_only_a_follower_routes_count_for_ready() {
    let world = World::on(Machine::new(true), 1).await;
    world.function("f", "one", json!({})).await;
    let (_leader, follower, _) = pair(&world, OFTEN).await;
    follower.call("f").await.set_outcome(Outcome::ServerError(503));
    let ready = world.condition("Function", "f", "Ready", "CallsFailing").await;
    assert!(ready["message"].as_str().unwrap().contains("status 503"), "{ready}");
    drop(follower.call("f").await);
    world.condition("Function", "f", "Ready", "Available").await;
}
