//! The promises L1 to L10 of `docs/tenancy.md`, as they concern builds.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use futures::StreamExt;
use http::Method;
use meitner_builder::{Settings, live_log};
use meitner_tenancy::{Leadership, Phase, Tenancy};
use serde_json::Value;

use crate::world::{World, until};

async fn gone(server: &Tenancy, name: &str) {
    until("the tenant is gone", async || server.record(name).is_none_or(|it| it.phase == Phase::Removed))
        .await;
}

#[tokio::test]
async fn l1_to_l4_removal_ends_a_build_and_adding_again_finishes_it() {
    let world = World::new();
    let server = world.serve();
    let blog = world.tenant("blog").await;
    blog.source_package("post", "hold post").await;
    world.saw("start blog hold post").await;
    let handles = Arc::strong_count(&world.fake_backend);
    let shop = world.tenant("shop").await;
    shop.source_package("app", "hold").await;
    world.saw("start shop hold").await;
    let log = live_log(&server.tenant("shop").unwrap(), "app").unwrap();

    shop.set_managed(false).await;
    gone(&server, "shop").await;
    assert_eq!(world.fake_backend.events()[1..], ["start shop hold", "end shop hold", "stop shop"]);
    assert_eq!(log.collect::<Vec<_>>().await, ["building hold"]);
    until("its state is dropped", async || Arc::strong_count(&world.fake_backend) == handles).await;
    let scratch_files = || world.archives.scratch().read_dir().unwrap().count();
    until("only the other build's source and folder are left", async || scratch_files() == 2).await;

    world.fake_backend.release("hold");
    shop.set_managed(true).await;
    assert_eq!(shop.built("app").await, "built hold");
}

#[tokio::test]
async fn l5_l6_a_panicking_build_is_retried_and_delays_no_other_tenant() {
    let world = World::new();
    let (shop, blog, _server) = (world.tenant("shop").await, world.tenant("blog").await, world.serve());
    shop.source_package("app", "panic").await;
    world.saw("end shop panic").await;
    blog.probe("post").await;
    world.fake_backend.release("panic");
    assert_eq!(shop.built("app").await, "built panic");
}

#[tokio::test]
async fn l6_l10_refused_writes_are_retried_without_building_again() {
    let world = World::new();
    let (shop, _server) = (world.tenant("shop").await, world.serve());
    world.wire.refuses_writes.store(true, SeqCst);
    shop.source_package("app", "one").await;
    until("writes are retried", async || world.wire.refused.load(SeqCst) >= 3).await;
    world.wire.refuses_writes.store(false, SeqCst);
    assert_eq!(shop.built("app").await, "built one");
    assert_eq!(world.fake_backend.events(), ["start shop one", "end shop one"]);
}

#[tokio::test]
async fn l7_l8_flapping_never_runs_a_build_twice_at_once() {
    let world = World::new();
    let (shop, _server) = (world.tenant("shop").await, world.serve());
    shop.source_package("app", "hold").await;
    world.saw("start shop hold").await;
    for is_managed in [false, false, true, true].repeat(5) {
        shop.set_managed(is_managed).await;
    }
    world.fake_backend.release("hold");
    assert_eq!(shop.built("app").await, "built hold");
    let events = world.fake_backend.events();
    let overlaps = |pair: &[String]| pair[0].starts_with("start") && !pair[1].starts_with("end");
    assert!(!events.windows(2).any(overlaps), "{events:?}");
}

#[tokio::test]
async fn l9_l10_finished_builds_outlast_removal_and_restart() {
    let world = World::new();
    let (shop, server) = (world.tenant("shop").await, world.serve());
    shop.probe("good").await;
    shop.source_package("bad", "fail").await;
    let (good, bad) = (shop.get("good").await, shop.reaches("bad", "failed", "BuildFailed").await);
    assert_eq!(bad.status.build_log, "building fail\nthe command exited with 1\n");
    shop.source_package("slow", "hold").await;
    world.saw("start shop hold").await;

    server.shutdown().await;
    assert_eq!(world.fake_backend.events().last().unwrap(), "end shop hold", "shutdown is no removal");
    world.fake_backend.release("hold");
    let server = world.serve();
    shop.built("slow").await;
    shop.set_managed(false).await;
    gone(&server, "shop").await;
    shop.set_managed(true).await;
    shop.probe("last").await;
    assert_eq!(world.fake_backend.started(), ["good", "fail", "hold", "hold", "last"]);
    assert_eq!(shop.deployed(&good).await, "built good");
    assert_eq!((shop.get("good").await, shop.get("bad").await), (good, bad));
}

#[tokio::test]
async fn l9_a_namespace_made_again_builds_anew() {
    let world = World::new();
    let _server = world.serve();
    world.tenant("shop").await.probe("app").await;
    world.call(Method::DELETE, "/api/v1/namespaces/shop", Value::Null).await.unwrap();
    let is_gone = async || world.call(Method::GET, "/api/v1/namespaces/shop", Value::Null).await.is_err();
    until("the namespace is gone", is_gone).await;
    world.saw("stop shop").await;
    world.tenant("shop").await.probe("app").await;
    assert_eq!(world.fake_backend.started(), ["app", "app"]);
}

#[tokio::test]
async fn only_the_leader_builds_and_the_next_one_finishes() {
    let world = World::new();
    let shop = world.tenant("shop").await;
    let ((leading, first), (following, second)) = (Leadership::manual(true), Leadership::manual(false));
    let servers = [leading, following].map(|leadership| world.serve_with(Settings::default(), leadership));
    servers[1].ready().await;
    shop.source_package("app", "hold").await;
    world.saw("start shop hold").await;
    first.set(false);
    world.saw("end shop hold").await;
    assert_eq!(world.fake_backend.started(), ["hold"]);
    world.fake_backend.release("hold");
    second.set(true);
    assert_eq!(shop.built("app").await, "built hold");
}
