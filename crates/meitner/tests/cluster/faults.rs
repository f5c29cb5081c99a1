//! Pods that cannot run, or stop running.

use meitner_testkit::{Tenant, check, eventually};
use serde_json::json;

use crate::{
    chart::Release,
    support::{PYTHON, declare_hello, until_ready, until_ready_is},
};

/// Both resources give the cause, and callers get an error rather than a timeout.
async fn until_refused(tenant: &Tenant<'_>, reason: &str, words: &str) {
    let message = until_ready_is(tenant, "environments/python", |it| it["reason"] == reason).await;
    assert!(message.contains(words), "{message}");
    let gives_the_cause =
        |it: &serde_json::Value| it["message"].as_str().is_some_and(|text| text.contains(words));
    until_ready_is(tenant, "functions/hello", |it| it["status"] == "False" && gives_the_cause(it)).await;
    let answer = tenant.first_answer("/hello").await;
    assert_eq!((answer.status, answer.json()["reason"].as_str()), (500, Some("specialization_failed")));
}

#[tokio::test]
async fn a_bad_image_is_named() {
    let platform = &Release::shared().await;
    let shop = platform.tenant("image").await;
    declare_hello(&shop, json!({"image": "registry.invalid/none:1"})).await;
    until_refused(&shop, "ImagePullFailed", "Cannot pull image registry.invalid/none:1").await;
}

#[tokio::test]
async fn a_used_up_quota_is_named_until_it_is_lifted() {
    let platform = &Release::shared().await;
    let shop = platform.tenant("quota").await;
    let quota = json!({"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}});
    platform.api.create(&shop.path("resourcequotas"), quota).await;
    eventually("the quota to hold", async || {
        check(shop.get("resourcequotas/none").await, |quota| quota["status"]["used"]["pods"] == "0")
    })
    .await;
    declare_hello(&shop, json!({"image": PYTHON})).await;
    until_refused(&shop, "QuotaExceeded", "Raise the namespace's ResourceQuota").await;
    platform.api.delete(&shop.path("resourcequotas/none")).await;
    shop.until_status_after("/hello", &[500], 200).await;
}

#[tokio::test]
async fn an_unsafe_pod_spec_is_refused() {
    let platform = &Release::shared().await;
    let shop = platform.tenant("unsafe").await;
    let podspec = json!({"containers": [], "automountServiceAccountToken": true});
    declare_hello(&shop, json!({"image": PYTHON, "podspec": podspec})).await;
    until_refused(&shop, "InvalidPodSpec", "spec.runtime.podspec.automountServiceAccountToken").await;
    assert_eq!(shop.instances().await, [""; 0]);
}

/// A cluster autoscaler adds a node only for a pod that stays.
#[tokio::test]
async fn a_pod_without_a_node_waits_for_one() {
    let platform = &Release::shared().await;
    let shop = platform.tenant("no-node").await;
    let label_nodes = async |label| platform.run("kubectl", &["label", "nodes", "--all", label]).await.ok();
    let (add, remove) = (format!("{}=yes", shop.name), format!("{}-", shop.name));
    let podspec = json!({"containers": [], "nodeSelector": {&shop.name: "yes"}});
    let spec = json!({"version": 3, "poolsize": 1, "runtime": {"image": PYTHON, "podspec": podspec}});
    shop.create("Environment", "python", json!({"spec": spec})).await;
    let first = eventually("a pod", async || check(shop.instances().await, |pods| !pods.is_empty())).await;
    let message = until_ready_is(&shop, "environments/python", |it| it["reason"] == "Unschedulable").await;
    assert!(message.contains("No node can take the pod"), "{message}");

    label_nodes(&add).await;
    until_ready(&shop, "environments/python").await;
    label_nodes(&remove).await;
    assert_eq!(shop.instances().await, first);
}

#[tokio::test]
async fn a_deleted_pod_gets_no_more_requests() {
    let platform = &Release::shared().await;
    let shop = platform.tenant("deleted").await;
    // Left to itself, the deleted pod would answer for longer than this test waits.
    let podspec = json!({
        "terminationGracePeriodSeconds": 210,
        "containers": [{"name": "python", "lifecycle": {"preStop": {"sleep": {"seconds": 200}}}}],
    });
    declare_hello(&shop, json!({"image": PYTHON, "podspec": podspec})).await;
    let first = shop.until_status("/hello", 200).await.body;
    platform.api.delete(&shop.path(&format!("pods/{first}"))).await;
    eventually("another pod to answer", async || check(shop.call("/hello").await.ok(), |pod| *pod != first))
        .await;
    for _ in 0..20 {
        assert_ne!(shop.call("/hello").await.ok(), first);
    }
}
