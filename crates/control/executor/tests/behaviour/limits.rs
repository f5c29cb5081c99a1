//! Limits on instances.

use futures::future::join_all;
use meitner_dispatch::Refusal;
use meitner_executor::Settings;
use serde_json::json;

use crate::world::{World, until};

const MAX_INSTANCES: &str = "meitner/max-instances";

#[tokio::test]
async fn idle_and_warm_instances_give_way_and_busy_ones_do_not() {
    let world = World::new(5).await;
    world.annotate(MAX_INSTANCES, "2").await;
    world
        .create("Environment", "other", json!({"spec": {"version": 3, "runtime": {"image": "node-env"}}}))
        .await;
    world.function("a", "one", json!({})).await;
    world.function("b", "one", json!({"environment": {"name": "other", "namespace": "shop"}})).await;
    world.function("c", "one", json!({})).await;
    let replica = world.serve().await;
    until("the pool is at the limit", async || world.machine.warm().len() == 2).await;
    let (b, a) = (replica.call("b").await, replica.call("a").await);
    assert!(
        matches!(replica.try_call("c").await, Err(Refusal::OverLimit { why }) if why.contains(MAX_INSTANCES))
    );
    let idle = world.pod(&b);
    drop(b);
    replica.call("c").await;
    assert!(idle.gone.is_cancelled() && !world.pod(&a).gone.is_cancelled());
    assert_eq!(world.machine.alive().len(), 2);
}

#[tokio::test]
async fn a_changed_limit_applies_at_once() {
    let world = World::new(2).await;
    world.function("f", "one", json!({"concurrency": 3})).await;
    let replica = world.serve().await;
    drop(join_all((0..3).map(|_| replica.call("f"))).await);
    world.annotate(MAX_INSTANCES, "1").await;
    until("one is left", async || (world.machine.alive().len(), world.machine.loaded()) == (1, 1)).await;
    world.annotate(MAX_INSTANCES, "10").await;
    until("the pool is back", async || world.machine.warm().len() >= 2).await;
}

#[tokio::test]
async fn one_tenant_gets_half_of_the_server() {
    let world = World::new(0).await;
    for name in ["a", "b", "c"] {
        world.function(name, "one", json!({})).await;
    }
    let replica = world.replica(true, None, Settings { max_instances: 4, ..Settings::default() }).await;
    let _held = (replica.call("a").await, replica.call("b").await);
    assert!(matches!(replica.try_call("c").await, Err(Refusal::OverLimit { why }) if why.contains("server")));
}
