//! `newdeploy` on a cluster.

use meitner_backend::{Problem, Reason};
use meitner_dispatch::Refusal;
use serde_json::json;

use crate::{
    machine::Machine,
    world::{World, newdeploy, until},
};

#[tokio::test]
async fn a_deployment_goes_to_zero_and_back_and_then_away() {
    let world = World::on(Machine::new(true), 0).await;
    let mut spec = newdeploy(0, 3);
    spec["idletimeout"] = json!(0);
    world.function("f", "one", spec).await;
    let (replica, deployment) = (world.serve().await, world.machine.deployment("f"));
    until("it is applied", async || deployment.applied.lock().is_some()).await;
    until("it is at zero", async || deployment.state.borrow().replicas == 0).await;
    let first = replica.call("f").await;
    deployment.set(2);
    until("the less busy pod is used", async || {
        replica.call("f").await.endpoint().address() != first.endpoint().address()
    })
    .await;
    let before = deployment.applied.lock().clone();
    world.set_code("f", "two").await;
    until("it rolls", async || *deployment.applied.lock() != before).await;
    world.delete("Function", "f").await;
    until("it is removed", async || deployment.applied.lock().is_none()).await;
}

#[tokio::test]
async fn pods_that_cannot_start_fail_calls() {
    let world = World::on(Machine::new(true), 0).await;
    world.function("f", "one", newdeploy(1, 1)).await;
    let deployment = world.machine.deployment("f");
    *deployment.problem.lock() = Some(Problem::new(Reason::Unschedulable, "no node fits"));
    let replica = world.serve().await;
    assert_eq!(replica.try_call("f").await.err(), Some(Refusal::Failed { why: "no node fits".into() }));
    world.condition("Function", "f", "Ready", "Unschedulable").await;
    *deployment.problem.lock() = None;
    deployment.set(1);
    replica.workloads().prepare("f", 1).await.unwrap();
}

#[tokio::test]
async fn replicas_count_against_the_limit() {
    let world = World::on(Machine::new(true), 2).await;
    world.function("f", "one", newdeploy(3, 5)).await;
    let (_replica, deployment) = (world.serve().await, world.machine.deployment("f"));
    let counts = || (deployment.state.borrow().replicas, world.machine.alive().len());
    until("all run", async || counts() == (3, 2)).await;
    world.annotate("meitner/max-instances", "2").await;
    until("two are left", async || counts() == (2, 0)).await;
    until("two are the most", async || deployment.applied.lock().as_ref().unwrap().1 == 2).await;
}
