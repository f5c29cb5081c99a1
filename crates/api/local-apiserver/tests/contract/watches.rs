use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_watch_resumes_from_a_list_and_sees_only_real_changes_of_its_namespace() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, secrets, .. } = &sandbox;
    let path = format!("{secrets}/b");
    api.post(secrets, &named("a")).await.ok();
    let list = api.get(secrets).await.ok();
    api.post(secrets, &named("b")).await.ok();
    let mut events = api.watch(secrets, &format!("resourceVersion={}", meta(&list, "resourceVersion"))).await;
    let elsewhere = format!("{NAMESPACES}/default/secrets");
    api.post(&elsewhere, &named(&sandbox.name)).await.ok();
    api.delete(&format!("{elsewhere}/{}", sandbox.name)).await.ok();
    api.merge(&path, json!({})).await.ok();
    let changed = api.merge(&path, json!({"stringData": {"k": "v"}})).await.ok();
    api.delete(&path).await.ok();
    events.expect("ADDED", "b").await;
    assert_eq!(events.expect("MODIFIED", "b").await, changed);
    assert_ne!(
        meta(&events.expect("DELETED", "b").await, "resourceVersion"),
        meta(&changed, "resourceVersion")
    );
    sandbox.finish().await;
}

#[tokio::test]
async fn leaving_a_selector_looks_like_deletion_with_the_old_labels() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, secrets, .. } = &sandbox;
    let label = async |value| {
        api.merge(&format!("{secrets}/a"), json!({"metadata": {"labels": {"t": value}}})).await.ok()
    };
    let created = api.post(secrets, &named("a")).await.ok();
    let query = format!("labelSelector=t+in+(x,y)&resourceVersion={}", meta(&created, "resourceVersion"));
    let mut events = api.watch(secrets, &query).await;
    for value in ["w", "x", "y"] {
        label(value).await;
    }
    let left = label("z").await;
    assert_eq!(events.expect("ADDED", "a").await["metadata"]["labels"]["t"], "x");
    events.expect("MODIFIED", "a").await;
    let last = events.expect("DELETED", "a").await;
    assert_eq!(last["metadata"]["labels"]["t"], "y");
    assert_eq!(meta(&last, "resourceVersion"), meta(&left, "resourceVersion"));
    sandbox.finish().await;
}

#[tokio::test]
async fn a_watch_without_a_version_starts_with_the_state_and_ends_on_time() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, secrets, .. } = &sandbox;
    api.post(secrets, &named("a")).await.ok();
    // With none at all, a real server waits until its cache is current, which an old etcd may never confirm.
    let any = if std::env::var_os("MEITNER_TEST_KUBECONFIG").is_some() { "resourceVersion=0" } else { "" };
    api.watch(secrets, any).await.expect("ADDED", "a").await;
    let mut ending = api.watch(secrets, &format!("timeoutSeconds=1&labelSelector=absent&{any}")).await;
    assert_eq!(ending.next().await, None);
    sandbox.finish().await;
}
