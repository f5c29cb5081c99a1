//! Each namespace's share of the disk, with no limit set.

use axum::http::StatusCode;
use futures::{StreamExt, stream};
use meitner_archives::{Archives, NamespaceStore};
use meitner_backend::CodeStore;
use meitner_resources::Archive;
use serde_json::json;

use crate::world::{Mounted, World, listen, put, until};

const MIB: usize = 1 << 20;

/// How many archives of `size` it takes before it refuses one.
async fn fill(store: &NamespaceStore, size: usize) -> usize {
    for count in 0_usize.. {
        if let Err(refusal) = put(store, count.to_le_bytes().repeat(size / size_of::<usize>())).await {
            assert_eq!(refusal.status(), StatusCode::INSUFFICIENT_STORAGE);
            assert!(refusal.to_string().contains("share of the server's disk"), "{refusal}");
            return count;
        }
    }
    unreachable!()
}

#[tokio::test]
async fn a_namespace_takes_half_of_what_the_others_leave() {
    // With the scratch folder on the same disk, and on another.
    for point in ["", "archives"] {
        let mut world = World::new();
        let Some(_mounted) = Mounted::tmpfs(world.folder.path().join(point), c"size=17m") else { return };
        world.archives = Archives::open(world.settings()).unwrap();
        let (shop, blog) =
            (world.namespace("shop", json!({})).await, world.namespace("blog", json!({})).await);
        assert_eq!((fill(&shop, MIB).await, fill(&blog, MIB).await), (8, 4), "{point}");
        shop.delete(&shop.list().await.unwrap()[0].id).await.unwrap();
        put(&blog, "small").await.unwrap();
    }
}

#[tokio::test]
async fn small_archives_count_by_their_blocks_and_inodes() {
    for options in [c"size=256k", c"size=16m,nr_inodes=64"] {
        let mut world = World::new();
        let Some(_mounted) = Mounted::tmpfs(world.folder.path().to_owned(), options) else { return };
        world.archives = Archives::open(world.settings()).unwrap();
        let count = fill(&world.namespace("shop", json!({})).await, 8).await;
        assert!((1..=32).contains(&count), "{count}");
        put(&world.namespace("blog", json!({})).await, "code").await.unwrap();
    }
}

#[tokio::test]
async fn uploads_under_way_count() {
    let world = World::new();
    let Some(_mounted) = Mounted::tmpfs(world.archives.scratch().to_owned(), c"size=17m") else { return };
    let (shop, blog) = (world.namespace("shop", json!({})).await, world.namespace("blog", json!({})).await);
    let unfinished = shop.put(stream::iter([Ok(vec![1; 8 * MIB].into())]).chain(stream::pending()), None);
    let others = async {
        let size = || Some(world.archives.scratch().read_dir().ok()?.next()?.ok()?.metadata().ok()?.len());
        until("it is on disk", async || size().filter(|&size| size == 8 * MIB as u64)).await;
        let refusal = put(&shop, vec![2; MIB]).await.unwrap_err();
        assert_eq!(refusal.status(), StatusCode::INSUFFICIENT_STORAGE);
        put(&blog, vec![2; 4 * MIB]).await.unwrap();
    };
    tokio::select! { ended = unfinished => panic!("{ended:?}"), () = others => () }
}

#[tokio::test]
async fn fetched_code_counts_while_it_is_in_use() {
    let mut world = World::new();
    let Some(_mounted) = Mounted::tmpfs(world.folder.path().to_owned(), c"size=17m") else { return };
    world.archives = Archives::open(world.settings()).unwrap();
    let tenant = world.tenant().await;
    let (store, cache) = (world.archives.store(&tenant), world.archives.for_tenant(&tenant));
    let (address, _server) = listen(axum::Router::new().fallback(async || vec![1_u8; 5 * MIB])).await;
    let at = |path: &str| Archive::from_url(format!("http://{address}/{path}"), "");

    let downloaded = cache.fetch(&at("first")).await.unwrap();
    let refusal = cache.fetch(&at("second")).await.err().unwrap();
    assert!(refusal.message.contains("share of the server's disk"), "{refusal}");
    assert!(put(&store, vec![2; 5 * MIB]).await.is_err());
    drop(downloaded);
    let id = until("the cache gives way", async || put(&store, vec![2; 5 * MIB]).await.ok()).await.id;

    // A link to an archive counts once the archive is deleted.
    let linked = cache.fetch(&Archive::from_url(id.url(), "")).await.unwrap();
    put(&store, vec![3; MIB]).await.unwrap();
    store.delete(&id).await.unwrap();
    assert!(put(&store, vec![4; 4 * MIB]).await.is_err());
    drop(linked);
    put(&store, vec![4; 4 * MIB]).await.unwrap();
}
