//! Attaching and purging the archives of earlier namespaces.

use std::time::Duration;

use meitner_archives::{ArchiveId, OrphanAction};
use serde_json::json;

use crate::{
    fission::FissionCli,
    s3::Weed,
    world::{World, put, read, until},
};

/// For each folder: its namespace, the archives acted on, those still needed, and whether the rest expire.
pub async fn act(world: &World, namespace: Option<&str>, action: OrphanAction) -> Vec<String> {
    let all = world.archives.orphans(namespace, action).await.unwrap();
    assert!(all.iter().all(|it| it.problem.is_none()), "{all:?}");
    all.iter().map(|it| format!("{} {} {} {}", it.namespace, it.archives, it.needed, it.expires)).collect()
}

async fn restore_attach_and_purge(open: impl Fn(World) -> World) {
    let world = open(World::new());
    let (shop, blog) = (world.namespace("shop", json!({})).await, world.namespace("blog", json!({})).await);
    let code = until("it takes writes", async || put(&shop, "code").await.ok()).await.id;
    put(&shop, "old code").await.unwrap();
    let post = put(&blog, "post").await.unwrap().id;
    let (operator, _server) = FissionCli::operator(&world).await;
    let claimed = ArchiveId::parse(&operator.uploaded_id().await).unwrap();
    world.package("shop", "claimed", "source", &claimed).await;
    read(&shop, &claimed).await.unwrap();
    assert!(act(&world, None, OrphanAction::List).await.is_empty());

    let world = open(world.restored());
    let shop = world.namespace("shop", json!({"meitner/max-archive-bytes": "1"})).await;
    world.package("shop", "app", "deployment", &code).await;
    world.package("shop", "claimed", "source", &claimed).await;
    assert_eq!(world.archives.prune(Duration::ZERO).await.unwrap(), 0);
    assert!(read(&shop, &code).await.is_err() && read(&shop, &claimed).await.is_err());
    assert_eq!(act(&world, None, OrphanAction::List).await, ["blog 1 0 false", "shop 3 2 false"]);
    assert_eq!(act(&world, None, OrphanAction::Attach).await, ["blog 0 0 false", "shop 2 0 false"]);
    for id in [&code, &claimed] {
        assert_eq!(read(&shop, id).await.unwrap(), b"code");
    }

    world.namespace("blog", json!({})).await;
    world.package("blog", "post", "source", &post).await;
    let (purge, force) = (OrphanAction::Purge { force: false }, OrphanAction::Purge { force: true });
    assert_eq!(act(&world, Some("blog"), purge).await, ["blog 0 1 false"]);
    assert_eq!(act(&world, None, force).await, ["blog 1 0 false", "shop 1 0 false"]);
    assert_eq!(world.archives.totals().await.unwrap(), (2, 8));

    world.delete_namespace("shop").await;
    assert_eq!(act(&world, None, OrphanAction::List).await, ["shop 2 0 true"]);
    assert_eq!(act(&world, Some("shop"), purge).await, ["shop 2 0 true"]);
    assert_eq!(world.archives.totals().await.unwrap(), (0, 0));
}

#[tokio::test]
async fn the_operator_attaches_and_purges_in_a_folder() {
    restore_attach_and_purge(|world| world).await;
}

#[tokio::test]
async fn the_operator_attaches_and_purges_in_a_bucket() {
    // Opening a store sets up TLS, which the wait for the bucket needs.
    drop(World::new());
    let weed = Weed::with_bucket("code").await;
    restore_attach_and_purge(|mut world| {
        world.archives = weed.open(&world, "sesame");
        world
    })
    .await;
}
