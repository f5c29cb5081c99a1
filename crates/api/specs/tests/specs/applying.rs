use std::cell::Cell;

use kube::api::{Api, Patch, PatchParams};
use meitner_api_client::ApiClient;
use meitner_local_apiserver::LocalApiServer;
use meitner_resources::{BuildStatus, Package};
use meitner_specs::pack::Packed;
use meitner_specs::plan::{Existing, plan};
use meitner_specs::{Applied, ApplyOptions, BoxError, Error, Key, Uploader, apply, destroy, list};
use serde_json::{Value, json};

use crate::{APP, Project};

const PLAIN: ApplyOptions = ApplyOptions { delete: false, allow_conflicts: false, dry_run: false };
const DELETE: ApplyOptions = ApplyOptions { delete: true, ..PLAIN };

struct Server {
    api: LocalApiServer,
    uploads: Cell<usize>,
    is_emptied: Cell<bool>,
}

impl Uploader for Server {
    async fn upload(&self, namespace: &str, archive: &Packed) -> Result<String, BoxError> {
        self.uploads.set(self.uploads.get() + 1);
        // Stands for a controller that writes between the plan and the update.
        if self.uploads.get() > 1 {
            self.patch(json!({"metadata": {"labels": {"raced": "yes"}}})).await;
        }
        Ok(format!("http://store/{namespace}/{}", archive.sha256))
    }

    async fn holds(&self, namespace: &str, url: &str) -> Result<bool, BoxError> {
        Ok(!self.is_emptied.get() && url.starts_with(&format!("http://store/{namespace}/")))
    }
}

impl Server {
    fn client(&self) -> ApiClient {
        ApiClient::new(self.api.client(), std::time::Duration::from_secs(60))
    }

    fn new() -> Self {
        Self {
            api: LocalApiServer::temporary().unwrap(),
            uploads: Cell::new(0),
            is_emptied: Cell::new(false),
        }
    }

    async fn apply(&self, project: &Project, options: ApplyOptions) -> Result<Vec<String>, Error> {
        apply(&self.client(), &project.read()?, &options, self).await.map(changes)
    }

    fn packages(&self) -> Api<Package> {
        Api::default_namespaced(self.api.client())
    }

    async fn package(&self) -> Package {
        self.packages().get("code").await.unwrap()
    }

    async fn patch(&self, patch: Value) {
        self.packages().patch("code", &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
    }

    async fn build(&self) {
        self.patch(json!({"spec": {"deployment": {"url": "http://store/built"}}})).await;
        let done = Patch::Merge(json!({"status": {"buildstatus": "succeeded"}}));
        self.packages().patch_status("code", &PatchParams::default(), &done).await.unwrap();
    }

    async fn count(&self, uid: &str) -> usize {
        list(&self.client(), uid, ["default".to_owned()].into()).await.unwrap().len()
    }
}

fn changes(outcome: Applied) -> Vec<String> {
    outcome
        .changes
        .iter()
        .map(|change| format!("{} {}", change.action.past_tense(), change.key.name))
        .collect()
}

#[tokio::test]
async fn a_second_apply_writes_nothing_even_after_a_build() {
    let (server, project) = (Server::new(), Project::new(APP));
    let created = ["created python", "created code", "created hello", "created tick"];
    assert_eq!(server.apply(&project, ApplyOptions { dry_run: true, ..PLAIN }).await.unwrap(), created);
    assert_eq!(server.count("one").await, 0);
    assert_eq!(server.apply(&project, PLAIN).await.unwrap(), created);
    assert_eq!(server.package().await.spec.source.literal, b"print(1)");
    assert!(server.apply(&project, DELETE).await.unwrap().is_empty());

    server.build().await;
    server.patch(json!({"metadata": {"annotations": {"theirs": "x"}}})).await;
    project.write("src/debug.log", "excluded");
    assert!(server.apply(&project, DELETE).await.unwrap().is_empty());
}

#[tokio::test]
async fn changed_source_keeps_the_last_build_and_asks_for_a_new_one() {
    let (server, project) = (Server::new(), Project::new(APP));
    server.apply(&project, PLAIN).await.unwrap();
    server.build().await;
    project.write("src/main.py", "print(2)");
    assert_eq!(server.apply(&project, PLAIN).await.unwrap(), ["updated code"]);
    assert_eq!(server.package().await.spec.deployment.url, "http://store/built");
    assert_eq!(server.package().await.build_status(), Some(BuildStatus::Pending));
}

#[tokio::test]
async fn a_large_archive_is_uploaded_once_and_a_lost_race_is_retried() {
    let (server, project) = (Server::new(), Project::new(APP));
    project.write("src/data", vec![1; 300_000]);
    server.apply(&project, ApplyOptions { dry_run: true, ..PLAIN }).await.unwrap();
    server.apply(&project, PLAIN).await.unwrap();
    assert!(server.apply(&project, PLAIN).await.unwrap().is_empty());
    assert_eq!(server.uploads.get(), 1);

    let before = server.package().await.spec.source;
    project.write("src/data", vec![2; 300_000]);
    assert_eq!(server.apply(&project, PLAIN).await.unwrap(), ["updated code"]);
    let after = server.package().await;
    assert_ne!(after.spec.source.checksum, before.checksum);
    assert_eq!(after.metadata.labels.unwrap()["raced"], "yes");
}

#[tokio::test]
async fn an_archive_that_the_store_does_not_hold_is_uploaded_again() {
    let (server, project) = (Server::new(), Project::new(APP));
    project.write("src/data", vec![1; 300_000]);
    server.apply(&project, PLAIN).await.unwrap();
    let stored = server.package().await.spec.source.url;
    server.patch(json!({"spec": {"source": {"url": "http://elsewhere/same.zip"}}})).await;
    server.apply(&project, PLAIN).await.unwrap();
    assert_eq!((server.uploads.get(), server.package().await.spec.source.url), (2, stored));
    server.is_emptied.set(true);
    server.apply(&project, PLAIN).await.unwrap();
    assert_eq!(server.uploads.get(), 3);
}

#[tokio::test]
async fn a_deployment_that_gives_way_to_a_build_is_warned_of() {
    let (server, project) = (Server::new(), Project::new(APP));
    let mut specs = project.read().unwrap();
    let package = specs.objects.iter_mut().find(|object| object.key().kind == "Package").unwrap();
    package.value["spec"]["deployment"] = json!({"type": "url", "url": "http://store/own"});
    let warns = async || {
        let outcome = apply(&server.client(), &specs, &PLAIN, &server).await.unwrap();
        outcome.warnings.iter().any(|warning| warning.to_string().contains("is not applied"))
    };
    assert!(!warns().await && !warns().await);
    server.build().await;
    assert!(warns().await);
}

#[tokio::test]
async fn a_label_that_leaves_the_specs_leaves_the_object() {
    let server = Server::new();
    let labelled = APP.replace("metadata:\n  name: code", "metadata:\n  name: code\n  labels: {ours: a}");
    server.apply(&Project::new(labelled), PLAIN).await.unwrap();
    server.patch(json!({"metadata": {"labels": {"theirs": "b"}}})).await;
    assert_eq!(server.apply(&Project::new(APP), PLAIN).await.unwrap(), ["updated code"]);
    assert_eq!(json!(server.package().await.metadata.labels), json!({"theirs": "b"}));
}

#[tokio::test]
async fn another_folders_objects_are_neither_changed_nor_deleted() {
    let (server, ours) = (Server::new(), Project::new(APP));
    let theirs = Project::new(APP.replace("uid: one", "uid: two").replace("name: tick", "name: tock"));
    server.apply(&ours, PLAIN).await.unwrap();
    assert!(server.apply(&theirs, DELETE).await.unwrap_err().to_string().contains("--allowconflicts"));
    let outcome = destroy(&server.client(), &theirs.read().unwrap(), true).await.unwrap();
    assert_eq!((outcome.changes.len(), outcome.warnings.len()), (0, 3));
    assert_eq!((server.count("one").await, server.count("two").await), (4, 0));

    server.apply(&theirs, ApplyOptions { allow_conflicts: true, ..DELETE }).await.unwrap();
    assert_eq!((server.count("one").await, server.count("two").await), (1, 4));
}

#[tokio::test]
async fn pruning_takes_a_flag_and_destroy_goes_backwards() {
    let server = Server::new();
    server.apply(&Project::new(APP), PLAIN).await.unwrap();
    let smaller = Project::new(APP.rsplit_once("---").unwrap().0);
    assert!(server.apply(&smaller, PLAIN).await.unwrap().is_empty());
    assert_eq!(server.apply(&smaller, DELETE).await.unwrap(), ["deleted tick"]);
    let outcome = destroy(&server.client(), &smaller.read().unwrap(), false).await.unwrap();
    assert_eq!(changes(outcome), ["deleted hello", "deleted code", "deleted python"]);
    assert_eq!(server.count("one").await, 0);
}

#[test]
fn a_copy_in_a_namespace_that_the_specs_do_not_name_stays() {
    let key =
        |namespace: &str| Key { kind: "Function", namespace: namespace.to_owned(), name: "old".to_owned() };
    let owned = json!({"metadata": {"annotations": {"fission-uid": "one"}}});
    let existing = Existing::from([(key("default"), owned.clone()), (key("staging"), owned)]);
    let planned = plan(&Project::new(APP).read().unwrap(), &existing, &DELETE).unwrap();
    assert_eq!(planned[4..].iter().map(|change| change.key.clone()).collect::<Vec<_>>(), [key("default")]);
}
