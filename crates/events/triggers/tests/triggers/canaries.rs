use meitner_tenancy::Leadership;
use serde_json::{Value, json};

use crate::world::{World, by_name, until};

const CANARY: &str = "CanaryConfig";

async fn route(world: &World, functionref: Value) {
    let spec = json!({"relativeurl": "/cart", "methods": ["GET"], "functionref": functionref});
    world.create("HTTPTrigger", "cart", spec).await;
}

fn all_old(new: &str) -> Value {
    json!({"type": "function-weights", "name": "", "functionweights": {"old": 100, new: 0}})
}

async fn canary(world: &World, name: &str, new: &str) {
    let spec = json!({
        "trigger": "cart", "oldfunction": "old", "newfunction": new,
        "weightincrement": 40, "duration": "1s", "failurethreshold": 10,
    });
    world.create(CANARY, name, spec).await;
}

async fn weights(world: &World) -> Value {
    world.get("HTTPTrigger", "cart").await["spec"]["functionref"]["functionweights"].take()
}

async fn visit_until_it_ends(world: &World, get: impl AsyncFn(&str)) -> Value {
    until("end", async || {
        get("/cart").await;
        Some(world.get(CANARY, "first").await["status"]["status"].take())
            .filter(|it| it == "succeeded" || it == "failed")
    })
    .await
}

#[tokio::test]
async fn a_healthy_rollout_waits_for_traffic_and_goes_on_after_a_restart() {
    let mut world = World::new(&["old", "new"]).await;
    route(&world, all_old("new")).await;
    canary(&world, "first", "new").await;
    let server = world.serve(Leadership::always());
    world.condition(CANARY, "first", "Progressing=True/InProgress").await;
    server.tenancy.shutdown().await;

    let server = world.serve(Leadership::always());
    until("idle round", async || {
        world.condition(CANARY, "first", "Ready=False/InProgress").await.contains("needs calls").then_some(())
    })
    .await;
    assert_eq!(weights(&world).await, json!({"old": 60, "new": 40}));
    assert_eq!(world.get(CANARY, "first").await["status"]["status"], "pending");

    let get = world.http_client(&server);
    assert_eq!(visit_until_it_ends(&world, get).await, "succeeded");
    assert_eq!(weights(&world).await, json!({"old": 0, "new": 100}));
    world.condition(CANARY, "first", "Ready=True/Succeeded").await;
    world.condition(CANARY, "first", "Progressing=False/Succeeded").await;
}

#[tokio::test]
async fn a_failing_function_is_rolled_back() {
    let mut world = World::new(&["old", "bad"]).await;
    route(&world, all_old("bad")).await;
    canary(&world, "first", "bad").await;
    let server = world.serve(Leadership::always());
    let get = world.http_client(&server);
    assert_eq!(visit_until_it_ends(&world, get).await, "failed");
    assert_eq!(weights(&world).await, json!({"old": 100, "bad": 0}));
    world.condition(CANARY, "first", "Ready=False/Failed").await;
}

#[tokio::test]
async fn a_rollout_that_cannot_run_says_why_and_starts_once_it_can() {
    let world = World::new(&["old"]).await;
    let _server = world.serve(Leadership::always());
    canary(&world, "first", "new").await;
    world.condition(CANARY, "first", "Ready=False/TriggerNotFound").await;
    route(&world, by_name("old")).await;
    world.condition(CANARY, "first", "Ready=False/TriggerNotWeighted").await;
    world.edit("HTTPTrigger", "cart", json!({"functionref": all_old("new")})).await;
    world.condition(CANARY, "first", "Ready=False/FunctionNotFound").await;
    world.function("new").await;
    world.condition(CANARY, "first", "Ready=False/InProgress").await;
    canary(&world, "second", "new").await;
    assert!(world.condition(CANARY, "second", "Ready=False/TriggerInUse").await.contains("first"));
}

#[tokio::test]
async fn a_leader_without_traffic_counts_the_calls_of_its_followers() {
    let ending = async |new| {
        let mut world = World::new(&["old", new]).await;
        route(&world, all_old(new)).await;
        canary(&world, "first", new).await;
        let (following, _switch) = Leadership::manual(false);
        let leader = world.serve(Leadership::always());
        let follower = world.follow(&leader, following);
        let get = world.http_client(&follower);
        visit_until_it_ends(&world, get).await
    };
    assert_eq!(tokio::join!(ending("new"), ending("bad")), (json!("succeeded"), json!("failed")));
}
