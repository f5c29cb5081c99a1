//! Limits, and turns among tenants.

use meitner_builder::Settings;
use meitner_limits::{Limit, Limits, TenantLimits};
use meitner_tenancy::Leadership;
use serde_json::json;

use crate::world::{World, until};

#[tokio::test]
async fn a_long_queue_delays_another_tenant_by_one_turn() {
    let world = World::new();
    let (shop, blog) = (world.tenant("shop").await, world.tenant("blog").await);
    let _server = world.serve_with(
        Settings { concurrent_builds: 1, reserved_builds: 0, ..Settings::default() },
        Leadership::always(),
    );
    shop.source_package("first", "hold").await;
    world.saw("start shop hold").await;
    for (space, name) in [(&shop, "a"), (&shop, "b"), (&shop, "c"), (&blog, "post")] {
        space.source_package(name, name).await;
        space.reaches(name, "pending", "BuildPending").await;
    }
    world.fake_backend.release("hold");
    shop.built("c").await;
    assert_eq!(world.fake_backend.started(), ["hold", "a", "post", "b", "c"]);
}

#[tokio::test]
async fn five_builds_that_sleep_leave_slots_for_other_tenants() {
    let world = World::new();
    let (shop, blog, _server) = (world.tenant("shop").await, world.tenant("blog").await, world.serve());
    for name in ["a", "b", "c"] {
        shop.source_package(name, &format!("hold {name}")).await;
        shop.reaches(name, "running", "BuildRunning").await;
    }
    for name in ["d", "e"] {
        shop.source_package(name, &format!("hold {name}")).await;
        shop.reaches(name, "pending", "BuildPending").await;
    }
    blog.probe("post").await;
    world.fake_backend.release("hold a");
    shop.reaches("d", "running", "BuildRunning").await;
    blog.probe("page").await;
    assert!(!world.fake_backend.has_seen("start shop hold e"));
}

#[tokio::test]
async fn a_tenant_with_no_build_running_builds_while_others_hold_all_slots() {
    let (world, mut tenants) = (World::new(), Vec::new());
    let _server = world.serve();
    for (name, builds) in [("a", 3), ("b", 1), ("c", 1), ("d", 1), ("e", 1)] {
        let tenant = world.tenant(name).await;
        for number in 0..builds {
            let package = format!("{name}{number}");
            tenant.source_package(&package, &format!("hold {package}")).await;
            tenant.reaches(&package, "running", "BuildRunning").await;
        }
        tenant.source_package("next", &format!("next of {name}")).await;
        tenant.reaches("next", "pending", "BuildPending").await;
        tenants.push(tenant);
    }
    world.tenant("late").await.probe("post").await;
    world.fake_backend.release("hold e0");
    tenants[4].built("next").await;
    assert_eq!(world.fake_backend.started().iter().filter(|it| it.starts_with("next")).count(), 1);
}

#[tokio::test]
async fn max_builds_applies_as_it_changes_and_use_is_reported() {
    let world = World::new();
    let shop = world.tenant("shop").await;
    let limit =
        async |most: &str| shop.edit_namespace(json!({"annotations": {"meitner/max-builds": most}})).await;
    limit("0").await;
    let server = world.serve();
    shop.source_package("a", "hold a").await;
    shop.reaches("a", "failed", "BuildsNotAllowed").await;
    limit("1").await;
    shop.reaches("a", "running", "BuildRunning").await;
    shop.source_package("b", "hold b").await;
    shop.reaches("b", "pending", "BuildPending").await;
    let limits = TenantLimits::of(&server.tenant("shop").unwrap(), &Limits::default());
    assert_eq!(limits.used(Limit::Builds), 1);
    limit("2").await;
    shop.reaches("b", "running", "BuildRunning").await;
    assert_eq!(limits.used(Limit::Builds), 2);
    for name in ["a", "b"] {
        world.fake_backend.release(&format!("hold {name}"));
        shop.built(name).await;
    }
    until("no build is counted", async || limits.used(Limit::Builds) == 0).await;

    server.shutdown().await;
    let server = world.serve();
    let bytes =
        || Some(TenantLimits::of(&server.tenant("shop")?, &Limits::default()).used(Limit::ArchiveBytes));
    until("the archives are measured", async || bytes() == Some(2 * "built hold a".len() as u64)).await;
}

#[tokio::test]
async fn a_result_past_the_quota_fails_the_build() {
    let world = World::new();
    let shop = world.tenant("shop").await;
    shop.edit_namespace(json!({"annotations": {"meitner/max-archive-bytes": "3"}})).await;
    let _server = world.serve();
    shop.source_package("app", "one").await;
    let package = shop.reaches("app", "failed", "ArchiveTooLarge").await;
    assert!(package.status.build_log.contains("meitner/max-archive-bytes"));
    until("no file is left", async || world.archives.scratch().read_dir().unwrap().count() == 0).await;
}

#[tokio::test]
async fn an_upload_without_a_namespace_is_counted_as_soon_as_a_package_names_it() {
    let world = World::new();
    let (shop, server) = (world.tenant("shop").await, world.serve());
    let (id, unclaimed) = ("7".repeat(64), world.folder.path().join("archives/v1/_/unclaimed"));
    std::fs::create_dir_all(&unclaimed).unwrap();
    std::fs::write(unclaimed.join(format!("_.{id}")), "code").unwrap();
    let url = format!("http://storagesvc.meitner/v1/archive?id={id}");
    shop.package("app", json!({"deployment": {"type": "url", "url": url}})).await;
    shop.reaches("app", "none", "NoBuildRequired").await;
    let stored = world.archives.store(&server.tenant("shop").unwrap()).list().await.unwrap();
    assert_eq!((stored.len(), unclaimed.read_dir().unwrap().count()), (1, 0));
}
