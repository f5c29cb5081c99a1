//! What a function's conditions say of code that misbehaves.

use std::time::Duration;

use serde_json::json;

use crate::world::World;

#[tokio::test]
async fn a_load_that_never_ends_shows_as_loading_and_then_as_timed_out() {
    let world = World::new(0).await;
    world.function("f", "hangs", json!({})).await;
    let replica = world.serve().await;
    let workloads = replica.workloads();
    let (prepared, ()) = tokio::join!(workloads.prepare("f", 0), async {
        world.condition("Function", "f", "Ready", "Loading").await;
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(120)).await;
        tokio::time::resume();
    });
    let cure = "meitner fn update -n shop --name f --specializationtimeout 240";
    assert_eq!(prepared.unwrap_err().cure.as_deref(), Some(cure));
    let ready = world.condition("Function", "f", "Ready", "LoadTimedOut").await;
    assert!(ready["message"].as_str().unwrap().contains(cure), "{ready}");
}
