//! When a Package is built, and what its status says.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use futures::StreamExt;
use http::Method;
use meitner_builder::{Settings, live_log};
use meitner_resources::Archive;
use meitner_tenancy::Leadership;
use serde_json::{Value, json};

use crate::world::{World, literal, until};

#[tokio::test]
async fn a_build_is_followed_live_and_its_result_becomes_the_deployment() {
    let world = World::new();
    let (shop, server) = (world.tenant("shop").await, world.serve());
    shop.source_package("app", "hold").await;
    shop.reaches("app", "running", "BuildRunning").await;
    let tenant = server.tenant("shop").unwrap();
    let mut log = live_log(&tenant, "app").unwrap();
    assert_eq!(log.next().await.unwrap(), "building hold");
    world.fake_backend.release("hold");
    assert_eq!(log.collect::<Vec<_>>().await, ["released"]);

    let package = shop.get("app").await;
    assert_eq!(package.status.build_status, "succeeded");
    assert_eq!(package.status.build_log, "building hold\nreleased\n");
    assert!(package.status.last_update_timestamp.is_some());
    assert_eq!(package.spec.deployment.checksum.sum.len(), 64);
    assert_eq!(shop.built("app").await, "built hold");
    until("the live log is closed", async || live_log(&tenant, "app").is_none()).await;
}

#[tokio::test]
async fn a_build_follows_from_source_command_and_environment_alone() {
    let world = World::new();
    let (shop, _server) = (world.tenant("shop").await, world.serve());
    shop.environment("other", json!({"image": "python-builder", "command": "make"})).await;
    shop.source_package("app", "one").await;
    shop.built("app").await;
    for edit in [
        json!({"source": literal("two")}),
        json!({"source": {"type": ""}}),
        json!({"environment": {"name": "other"}}),
        json!({"buildcmd": "./build.sh"}),
    ] {
        shop.edit("app", edit).await;
        assert_eq!(shop.built("app").await, "built two");
    }
    assert_eq!(*world.fake_backend.commands.lock(), ["build", "build", "make", "./build.sh"]);
}

#[tokio::test]
async fn a_replaced_package_gets_its_last_good_build_back() {
    let world = World::new();
    let (shop, _server) = (world.tenant("shop").await, world.serve());
    shop.source_package("app", "one").await;
    shop.built("app").await;
    // As Fission's `spec apply` does it: no deployment, no annotations.
    let replace = async |source: &str| {
        let metadata =
            json!({"name": "app", "resourceVersion": shop.get("app").await.metadata.resource_version});
        let spec = json!({"environment": {"name": "env", "namespace": "shop"}, "source": literal(source)});
        let object =
            json!({"apiVersion": "fission.io/v1", "kind": "Package", "metadata": metadata, "spec": spec});
        shop.call(Method::PUT, "packages/app", object).await;
    };
    replace("one").await;
    assert_eq!(shop.built("app").await, "built one");

    replace("hold fail").await;
    assert_eq!(shop.deployed(&shop.reaches("app", "running", "BuildRunning").await).await, "built one");
    world.fake_backend.release("hold fail");
    assert_eq!(shop.deployed(&shop.reaches("app", "failed", "BuildFailed").await).await, "built one");
    replace("hold fail").await;
    assert_eq!(shop.deployed(&shop.reaches("app", "failed", "BuildFailed").await).await, "built one");
    assert_eq!(world.fake_backend.started(), ["one", "hold fail"]);
}

#[tokio::test]
async fn a_last_good_build_that_was_pruned_is_built_again() {
    let world = World::new();
    let (shop, server) = (world.tenant("shop").await, world.serve());
    shop.probe("app").await;
    server.shutdown().await;
    shop.edit("app", json!({"deployment": null})).await;
    until("it is pruned", async || world.archives.prune(Duration::ZERO).await.unwrap() == 1).await;
    let _server = world.serve();
    assert_eq!(shop.built("app").await, "built app");
}

#[tokio::test]
async fn pending_rebuilds_once_and_adds_nothing_to_a_changed_source() {
    let world = World::new();
    let (shop, _server) = (world.tenant("shop").await, world.serve());
    shop.source_package("app", "one").await;
    shop.built("app").await;
    shop.set_status("app", json!({"buildstatus": "pending"})).await;
    shop.built("app").await;
    shop.edit("app", json!({"source": literal("hold")})).await;
    world.saw("start shop hold").await;
    shop.set_status("app", json!({"buildstatus": "pending", "conditions": null})).await;
    shop.reaches("app", "running", "BuildRunning").await;
    world.fake_backend.release("hold");
    assert_eq!(shop.built("app").await, "built hold");
    assert_eq!(world.fake_backend.started(), ["one", "one", "hold"]);
}

#[tokio::test]
async fn a_change_or_a_deletion_ends_the_build_under_way() {
    let world = World::new();
    let (shop, _server) = (world.tenant("shop").await, world.serve());
    shop.source_package("app", "hold 1").await;
    world.saw("start shop hold 1").await;
    shop.edit("app", json!({"source": literal("hold 2")})).await;
    world.saw("start shop hold 2").await;
    shop.call(Method::DELETE, "packages/app", Value::Null).await;
    world.saw("end shop hold 2").await;
    assert_eq!(world.fake_backend.events()[1..3], ["end shop hold 1", "start shop hold 2"]);
    assert_eq!(world.archives.totals().await.unwrap().0, 0);
}

#[tokio::test]
async fn a_supplied_deployment_wins_until_the_source_changes() {
    let world = World::new();
    let (shop, _server) = (world.tenant("shop").await, world.serve());
    shop.package("both", json!({"source": literal("one"), "deployment": literal("own")})).await;
    shop.package("plain", json!({"deployment": literal("own")})).await;
    for name in ["both", "plain"] {
        shop.reaches(name, "none", "NoBuildRequired").await;
        shop.edit(name, json!({"source": literal(name)})).await;
        assert_eq!(shop.built(name).await, format!("built {name}"));
        assert!(shop.get(name).await.spec.deployment.literal.is_empty());
    }
    assert_eq!(world.fake_backend.started(), ["both", "plain"]);
}

#[tokio::test]
async fn what_fission_built_or_failed_to_build_is_left_alone() {
    let world = World::new();
    let shop = world.tenant("shop").await;
    let theirs = Archive::from_url("http://storagesvc.fission/v1/archive?id=%2Ffission%2F7", "ab");
    shop.package("good", json!({"source": literal("good"), "deployment": theirs})).await;
    shop.set_status("good", json!({"buildstatus": "succeeded", "buildlog": "theirs"})).await;
    for state in ["failed", "running"] {
        shop.source_package(state, state.trim_start_matches("fail")).await;
        shop.set_status(state, json!({"buildstatus": state})).await;
    }
    let _server = world.serve();
    assert_eq!(shop.reaches("good", "succeeded", "BuildSucceeded").await.status.build_log, "theirs");
    shop.edit("good", json!({"deployment": null})).await;
    assert_eq!(shop.reaches("good", "succeeded", "BuildSucceeded").await.spec.deployment, theirs);
    shop.reaches("failed", "failed", "BuildFailed").await;
    shop.built("running").await;
    assert_eq!(world.fake_backend.started(), ["running"]);
}

#[tokio::test]
async fn a_missing_environment_or_builder_fails_at_once_and_recovers() {
    let world = World::new();
    let (shop, _server) = (world.tenant("shop").await, world.serve());
    let environment = json!({"name": "later", "namespace": "shop"});
    shop.package("app", json!({"source": literal("one"), "environment": environment})).await;
    assert!(
        shop.reaches("app", "failed", "EnvironmentNotFound").await.status.build_log.contains("\"later\"")
    );
    shop.environment("later", json!({})).await;
    shop.reaches("app", "failed", "NoBuilder").await;
    shop.call(Method::PATCH, "environments/later", json!({"spec": {"builder": {"image": "b"}}})).await;
    assert_eq!(shop.built("app").await, "built one");
}

#[tokio::test]
async fn unusable_packages_say_why_and_harm_no_other() {
    let world = World::new();
    world.wire.garbles.store(true, SeqCst);
    let (shop, _server) = (world.tenant("shop").await, world.serve());
    shop.package("empty", json!({})).await;
    shop.source_package("garbled", "\0\0\0").await;
    shop.reaches("empty", "failed", "NoCode").await;
    let garbled = shop.reaches("garbled", "failed", "Invalid").await;
    assert!(garbled.status.condition("Ready").unwrap().message.contains("spec.source.literal"));
    shop.edit("garbled", json!({"source": literal("mended")})).await;
    assert_eq!(shop.built("garbled").await, "built mended");

    let upload = futures::stream::iter([Ok("one".into())]);
    let stored = world.archives.namespace_store("shop").await.unwrap().put(upload, None).await.unwrap();
    shop.package("forged", json!({"source": Archive::from_url(stored.id.url(), &"0".repeat(64))})).await;
    assert!(
        shop.reaches("forged", "failed", "ChecksumMismatch").await.status.build_log.contains(&stored.sha256)
    );
    assert_eq!(world.fake_backend.started(), ["mended"]);
}

#[tokio::test]
async fn a_build_is_stopped_at_its_deadline() {
    let world = World::new();
    let shop = world.tenant("shop").await;
    let settings = Settings { deadline: Duration::from_millis(50), ..Settings::default() };
    let _server = world.serve_with(settings, Leadership::always());
    shop.source_package("app", "hold").await;
    assert!(shop.reaches("app", "failed", "BuildTimedOut").await.status.build_log.contains("deadline"));
    assert_eq!(world.fake_backend.events().len(), 2 * world.fake_backend.started().len());
}
