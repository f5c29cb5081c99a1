//! Uploads that Fission's CLI signs with the key that has no namespace.

use meitner_archives::{ArchiveError, ArchiveId, OrphanAction};
use meitner_backend::{CodeStore, Reason};
use meitner_resources::Archive;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    fission::FissionCli,
    orphans::act,
    retention::DAY,
    world::{World, read, sha256},
};

#[tokio::test]
async fn an_upload_belongs_to_the_first_namespace_that_names_it() {
    let world = World::new();
    let (operator, _server) = FissionCli::operator(&world).await;
    let id = ArchiveId::parse(&operator.uploaded_id().await).unwrap();
    let (shop, blog) = (world.new_tenant("shop").await, world.new_tenant("blog").await);
    let fetch =
        async |tenant| world.archives.for_tenant(tenant).fetch(&Archive::from_url(id.url(), "")).await;
    assert!(read(&world.archives.store(&blog), &id).await.is_err(), "no Package of its names it");

    world.package("shop", "app", "deployment", &id).await;
    assert_eq!(fetch(&shop).await.unwrap().size, 4);
    let listed = world.archives.store(&shop).list().await.unwrap();
    assert_eq!((listed.len(), &listed[0].id, listed[0].size), (1, &id, 4));
    world.package("blog", "app", "deployment", &id).await;
    for _ in 0..2 {
        assert_eq!(fetch(&blog).await.err().unwrap().reason, Reason::ArchiveNotFound);
        assert!(read(&world.archives.store(&blog), &id).await.is_err());
        world.age(DAY);
        assert_eq!(world.archives.prune(DAY).await.unwrap(), 0);
    }

    let query = format!("?id={id}");
    assert_eq!(
        operator.call(Method::GET, "", "").await.json::<Value>().await.unwrap(),
        json!([id.to_string()])
    );
    assert_eq!(operator.call(Method::GET, &query, "").await.text().await.unwrap(), "code");
    assert_eq!(operator.call(Method::DELETE, &query, "").await.status(), 200);
    assert_eq!(operator.call(Method::HEAD, &query, "").await.status(), 404);
}

#[tokio::test]
async fn an_upload_counts_against_the_limit_of_its_namespace() {
    let world = World::new();
    let (operator, _server) = FissionCli::operator(&world).await;
    let shop = world.namespace("shop", json!({"meitner/max-archive-bytes": "6"})).await;
    let mut outcomes = Vec::new();
    for name in ["a", "b"] {
        let id = ArchiveId::parse(&operator.uploaded_id().await).unwrap();
        world.package("shop", name, "source", &id).await;
        outcomes.push(read(&shop, &id).await);
    }
    assert!(matches!(outcomes[..], [Ok(_), Err(ArchiveError::OverQuota(6))]), "{outcomes:?}");
}

/// `fission spec apply` uploads the same content once, whatever the namespaces.
#[tokio::test]
async fn packages_of_one_spec_folder_share_an_upload() {
    let world = World::new();
    let (operator, _server) = FissionCli::operator(&world).await;
    let id = ArchiveId::parse(&operator.uploaded_id().await).unwrap();
    for (name, spec_uid, gets_it) in
        [("staging", "one", true), ("other", "two", false), ("live", "one", true)]
    {
        let store = world.namespace(name, json!({})).await;
        let package = json!({
            "apiVersion": "fission.io/v1", "kind": "Package",
            "metadata": {"name": "app", "annotations": {"fission-uid": spec_uid}},
            "spec": {"environment": {"name": "env", "namespace": name}, "source": {"url": id.url()}},
        });
        world.create(&format!("/apis/fission.io/v1/namespaces/{name}/packages"), package).await;
        assert_eq!(read(&store, &id).await.is_ok(), gets_it, "{name}");
        assert_eq!(store.list().await.unwrap().len(), usize::from(gets_it), "{name}");
    }
}

#[tokio::test]
async fn an_upload_to_the_last_release_goes_to_all_that_name_it_and_nobody_else() {
    let world = World::new();
    let (id, folder) =
        (ArchiveId::parse(&sha256(b"id")).unwrap(), world.folder.path().join("archives/v1/_/_"));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join(id.to_string()), "code").unwrap();
    let mut stores = Vec::new();
    for name in ["shop", "blog"] {
        stores.push(world.namespace(name, json!({"meitner/max-archive-bytes": "1"})).await);
        world.package(name, "app", "source", &id).await;
    }
    assert_eq!(read(&stores[0], &id).await.unwrap(), b"code");
    world.archives.prune(DAY).await.unwrap();
    for store in &stores {
        assert_eq!((store.list().await.unwrap().len(), read(store, &id).await.unwrap()), (1, b"code".into()));
    }
    let later = world.namespace("later", json!({})).await;
    world.package("later", "app", "source", &id).await;
    for _ in 0..3 {
        assert!(read(&later, &id).await.is_err());
        world.age(DAY);
        assert_eq!(world.archives.prune(DAY).await.unwrap(), 0);
    }

    // Only the operator passes the original on, or deletes it.
    let (original, purge) = (folder.join(id.to_string()), OrphanAction::Purge { force: false });
    assert_eq!(act(&world, None, purge).await, ["_ 0 1 false"]);
    assert_eq!(act(&world, None, OrphanAction::Attach).await, ["_ 1 0 false"]);
    assert_eq!(act(&world, None, OrphanAction::List).await, ["_ 1 0 false"]);
    assert_eq!(std::fs::read(&original).unwrap(), b"code");
    assert_eq!(act(&world, None, purge).await, ["_ 1 0 false"]);
    assert!(!original.exists());
    for store in stores.iter().chain([&later]) {
        assert_eq!(read(store, &id).await.unwrap(), b"code");
    }
}
