//! Changes to a function that is being called.

use meitner_testkit::{check, eventually, setup};
use serde_json::json;

use crate::answering;

#[tokio::test]
async fn secrets_and_config_maps_are_files_and_change_without_a_failed_call() {
    let platform = setup!().start_or_join().await;
    let tenant = platform.tenant("files").await;
    tenant.environment("python", 0).await;
    tenant.create("Secret", "login", json!({"stringData": {"password": "old"}})).await;
    tenant.create("ConfigMap", "look", json!({"data": {"colour": "red"}})).await;
    // Read at load time, so that only a new instance has the new values.
    let paths = format!("'/secrets/{0}/login/password', '/configs/{0}/look/colour'", tenant.name);
    let code = format!("text = ' '.join(open(path).read() for path in [{paths}])\ndef main(): return text");
    tenant.function("read", "python", &code, "--secret login --configmap look").await;

    let load = tenant.load("/read").await;
    load.sees("old red").await;
    tenant.patch("secrets/login", json!({"stringData": {"password": "new"}})).await;
    load.sees("new red").await;
    tenant.patch("configmaps/look", json!({"data": {"colour": "blue"}})).await;
    load.sees("new blue").await;
    load.stop_without_failure().await;
}

#[tokio::test]
async fn code_changes_without_a_failed_call() {
    let platform = setup!().start_or_join().await;
    let tenant = platform.tenant("update").await;
    tenant.environment("python", 0).await;
    for executor in ["poolmgr", "newdeploy"] {
        tenant.function(executor, "python", &answering("old"), &format!("--executortype {executor}")).await;
        let load = tenant.load(&format!("/{executor}")).await;
        load.sees("old").await;
        let old = tenant.instances().await;

        let file = tenant.code("python", &answering("new"));
        tenant.cli(&format!("fn update --name {executor} --code {file}")).await.ok();
        load.sees("new").await;
        eventually("the old instances to end", async || {
            check(tenant.instances().await, |now| !now.iter().any(|name| old.contains(name)))
        })
        .await;
        load.stop_without_failure().await;

        tenant.cli(&format!("fn delete --name {executor}")).await.ok();
        tenant.until_nothing_runs().await;
    }
}
