//! The store on disk, and pruning.

use std::time::Duration;

use axum::{extract::Request, http::StatusCode, middleware::Next, response::IntoResponse};
use futures::stream::iter;
use meitner_archives::{ArchiveError, Archives};
use meitner_backend::Reason;
use meitner_resources::Archive;
use serde_json::json;

use crate::world::{Mounted, World, put, read, settings, sha256, until};

#[tokio::test]
async fn an_archive_is_named_by_its_content_and_belongs_to_one_life_of_one_namespace() {
    let world = World::new();
    let (shop, blog) = (world.namespace("shop", json!({})).await, world.namespace("blog", json!({})).await);
    let id = put(&shop, "code").await.unwrap().id;
    assert_eq!(id.to_string(), format!("shop.{}", sha256(b"code")));
    assert_eq!(put(&shop, "code").await.unwrap().id, id);
    assert_eq!(world.archives.totals().await.unwrap(), (1, 4));

    assert!(matches!(read(&blog, &id).await, Err(ArchiveError::NotFound(_))));
    assert!(matches!(blog.delete(&id).await, Err(ArchiveError::NotFound(_))));
    assert_eq!(world.refusal(&Archive::from_url(id.url(), "")).await.reason, Reason::ArchiveNotFound);
    assert_eq!(read(&shop, &id).await.unwrap(), b"code");

    world.delete_namespace("shop").await;
    let again = world.namespace("shop", json!({})).await;
    assert!(read(&again, &id).await.is_err() && again.list().await.unwrap().is_empty());
}

#[tokio::test]
async fn the_quota_holds_under_concurrent_uploads_and_deleting_frees_it() {
    let world = World::new();
    let store = world.namespace("shop", json!({"meitner/max-archive-bytes": "10"})).await;
    let uploads = futures::future::join_all((10..26).map(|number| put(&store, format!("ab{number}")))).await;
    let over = uploads.iter().filter(|it| matches!(it, Err(ArchiveError::OverQuota(10)))).count();
    let stored = store.list().await.unwrap();
    assert_eq!((stored.len(), over), (2, 14));
    put(&store, read(&store, &stored[0].id).await.unwrap()).await.unwrap();
    store.delete(&stored[0].id).await.unwrap();
    put(&store, "123456").await.unwrap();
    assert!(matches!(
        store.put(futures::stream::pending(), Some(11)).await,
        Err(ArchiveError::OverQuota(10))
    ));
}

#[tokio::test]
async fn a_cut_off_upload_leaves_nothing() {
    let world = World::new();
    let store = world.namespace("shop", json!({})).await;
    let broken = store.put(iter([Ok("half".into()), Err(std::io::Error::other("reset"))]), None).await;
    let short = store.put(iter([Ok("half".into())]), Some(8)).await;
    assert!(matches!((broken, short), (Err(ArchiveError::Transfer(_)), Err(ArchiveError::Transfer(_)))));
    assert_eq!((world.archives.totals().await.unwrap().0, world.scratch_files()), (0, 0));
}

#[tokio::test]
async fn a_full_disk_fails_the_upload_and_damages_nothing() {
    for full in ["scratch", "archives"] {
        let world = World::new();
        let Some(_mounted) = Mounted::tmpfs(world.folder.path().join(full), c"size=256k") else { return };
        let archives = Archives::open(world.settings()).unwrap();
        let store = archives.namespace_store("default").await.unwrap();
        let before = put(&store, "before").await.unwrap();
        let refusal = put(&store, vec![7; 1 << 20]).await.unwrap_err();
        assert_eq!(refusal.status(), StatusCode::INSUFFICIENT_STORAGE, "{full}: {refusal}");
        assert_eq!(read(&store, &before.id).await.unwrap(), b"before");
        assert_eq!((archives.totals().await.unwrap(), world.scratch_files()), ((1, 6), 0));
        // The space of a file comes back only when its last handle is closed.
        let is_full = |error: &ArchiveError| assert_eq!(error.status(), StatusCode::INSUFFICIENT_STORAGE);
        until("there is room again", async || put(&store, vec![7; 100_000]).await.inspect_err(is_full).ok())
            .await;
    }
}

#[tokio::test]
async fn a_damaged_archive_is_not_served_as_code() {
    let world = World::new();
    let tenant = world.tenant().await;
    let stored = put(&world.archives.store(&tenant), "code").await.unwrap();
    let file = world.folder.path().join(format!("archives/v1/default/{}/{}", tenant.uid(), stored.sha256));
    std::fs::write(&file, "c0de").unwrap();
    let archive = Archive::from_url(stored.id.url(), "");
    assert_eq!(world.refusal(&archive).await.reason, Reason::ChecksumMismatch);
    put(&world.archives.store(&tenant), "code").await.unwrap();
    assert_eq!(std::fs::read(&world.fetch(&archive).await.unwrap().path).unwrap(), b"code");
}

#[tokio::test]
async fn pruning_keeps_what_is_young_or_named_or_in_doubt() {
    let world = World::new();
    let (shop, gone) = (world.namespace("shop", json!({})).await, world.namespace("gone", json!({})).await);
    put(&gone, "of a deleted namespace").await.unwrap();
    world.delete_namespace("gone").await;
    put(&shop, "orphan").await.unwrap();
    let (source, built) = (put(&shop, "source").await.unwrap().id, put(&shop, "built").await.unwrap().id);
    world.package("shop", "a", "source", &source).await;
    world.package("shop", "b", "deployment", &built).await;
    assert_eq!(world.archives.prune(Duration::from_secs(3600)).await.unwrap(), 0);

    // Packages come on a second page, after an empty one.
    let paged = |second_page_fails: bool| {
        let pages = move |mut request: Request, next: Next| async move {
            match request.uri().query() {
                Some(query) if query.ends_with("continue=") => {
                    axum::Json(json!({"items": [], "metadata": {"continue": "more"}})).into_response()
                }
                Some(_) if second_page_fails => StatusCode::GONE.into_response(),
                _ => {
                    *request.uri_mut() = request.uri().path().parse().unwrap();
                    next.run(request).await
                }
            }
        };
        let client = kube::Client::new(world.api.admin_router().layer(axum::middleware::from_fn(pages)), "x");
        Archives::open(settings(world.folder.path(), client)).unwrap()
    };
    assert_eq!(paged(true).prune(Duration::ZERO).await.unwrap(), 1);
    assert_eq!((shop.list().await.unwrap().len(), world.archives.totals().await.unwrap().0), (3, 3));
    assert_eq!(paged(false).prune(Duration::ZERO).await.unwrap(), 1);
    assert!(read(&shop, &source).await.is_ok() && read(&shop, &built).await.is_ok());
}

#[tokio::test]
async fn an_old_archive_outlasts_the_absence_of_its_namespace() {
    let (world, hour) = (World::new(), Duration::from_secs(3600));
    let stored = put(&world.namespace("shop", json!({})).await, "code").await.unwrap();
    let store = world.folder.path().join("archives/v1/shop").read_dir().unwrap().next().unwrap().unwrap();
    let file = std::fs::File::open(store.path().join(stored.sha256)).unwrap();
    file.set_modified(std::time::SystemTime::now() - 100 * hour).unwrap();
    world.delete_namespace("shop").await;
    for _ in 0..2 {
        assert_eq!(world.archives.prune(hour).await.unwrap(), 0);
    }
    // No single pass deletes it, so passes must remember it.
    let moment = Duration::from_millis(50);
    until("it is pruned", async || (world.archives.prune(moment).await.unwrap() == 1).then_some(())).await;
}
