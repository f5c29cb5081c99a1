//! What the pruner keeps and frees, over restarts and restores.

use std::time::Duration;

use meitner_archives::Archives;
use meitner_tenancy::Leadership;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use crate::world::{World, put, read, until};

pub const DAY: Duration = Duration::from_secs(24 * 3600);

#[tokio::test]
async fn a_server_that_restarts_before_each_pass_frees_archives() {
    let world = World::new();
    let (shop, gone) = (world.namespace("shop", json!({})).await, world.namespace("gone", json!({})).await);
    put(&gone, "of a deleted namespace").await.unwrap();
    world.delete_namespace("gone").await;
    put(&shop, "unused").await.unwrap();
    let late = put(&shop, "named late").await.unwrap().id;
    let pass = async || Archives::open(world.settings()).unwrap().prune(DAY).await.unwrap();
    world.age(10 * DAY);
    assert_eq!(pass().await, 0);
    world.age(DAY / 2);
    assert_eq!(pass().await, 0);
    world.package("shop", "app", "source", &late).await;
    world.age(DAY / 2);
    assert_eq!(pass().await, 2);
    assert!(read(&shop, &late).await.is_ok());

    // Its day starts again, since a Package named it meanwhile.
    world.delete_namespace("shop").await;
    assert_eq!(pass().await, 0);
    world.age(DAY);
    let pruning = Archives::open(world.settings()).unwrap().keep_pruned(Leadership::always());
    let _pruning = AbortOnDropHandle::new(tokio::spawn(pruning));
    until("the first pass frees it", async || (world.archives.totals().await.unwrap().0 == 0).then_some(()))
        .await;
}

#[tokio::test]
async fn a_restored_store_loses_nothing_however_late_namespaces_and_packages_come() {
    let world = World::new();
    for name in ["shop", "blog"] {
        put(&world.namespace(name, json!({})).await, "code").await.unwrap();
    }
    world.archives.prune(DAY).await.unwrap();
    let world = world.restored();
    let shop = world.namespace("shop", json!({})).await;
    for _ in 0..2 {
        world.age(10 * DAY);
        assert_eq!(world.archives.prune(Duration::ZERO).await.unwrap(), 0);
    }
    assert_eq!(world.archives.totals().await.unwrap().0, 2);
    assert!(shop.list().await.unwrap().is_empty());
}
