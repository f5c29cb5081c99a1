//! What several tests share.

use meitner_testkit::{Platform, Tenant, check, eventually};
use serde_json::{Value, json};

pub const PYTHON: &str = "ghcr.io/fission/python-env";
/// Answers with the name of its pod.
pub const POD_NAME: &str =
    "import socket\ndef main():\n    print('was called', flush=True)\n    return socket.gethostname()\n";

/// A tenant whose namespace enforces the strictest Pod Security level.
pub async fn restricted_tenant<'a>(platform: &'a Platform, prefix: &str) -> Tenant<'a> {
    let tenant = platform.namespace(prefix).await;
    let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    platform.api.patch(&format!("/api/v1/namespaces/{}", tenant.name), labels).await;
    platform.cli(&format!("tenant enable {}", tenant.name)).await.ok();
    tenant
}

/// The Environment `python` with a pool of one, and the Function `hello`. Nothing is waited for.
pub async fn declare_hello(tenant: &Tenant<'_>, runtime: Value) {
    let spec = json!({"version": 3, "poolsize": 1, "terminationGracePeriod": 10, "runtime": runtime});
    tenant.create("Environment", "python", json!({"spec": spec})).await;
    tenant.declare_function("hello", "python", POD_NAME, json!({"idletimeout": 3600})).await;
}

/// Waits until the condition `Ready` of `resource` is as wanted, and returns its message.
pub async fn until_ready_is(tenant: &Tenant<'_>, resource: &str, wanted: impl Fn(&Value) -> bool) -> String {
    let condition = eventually(&format!("the condition of {resource} in {}", tenant.name), async || {
        let object = tenant.get(resource).await;
        let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
        check(conditions.find(|it| it["type"] == "Ready").cloned().unwrap_or_default(), &wanted)
    })
    .await;
    condition["message"].as_str().unwrap_or_default().to_owned()
}

pub async fn until_ready(tenant: &Tenant<'_>, resource: &str) {
    until_ready_is(tenant, resource, |condition| condition["status"] == "True").await;
}

/// What Meitner has made for a tenant, as `resource/name`.
pub async fn footprint(tenant: &Tenant<'_>) -> Vec<String> {
    let workloads = ["pods", "deployments", "replicasets", "services", "horizontalpodautoscalers"];
    let rights = ["rolebindings", "secrets", "serviceaccounts", "networkpolicies"];
    let mut lists: Vec<_> = workloads.map(|resource| (resource, tenant.path(resource))).into();
    let ours = "labelSelector=app.kubernetes.io/managed-by%3Dmeitner";
    lists.extend(rights.map(|resource| (resource, tenant.path(&format!("{resource}?{ours}")))));
    lists.push(("ingresses", meitner_testkit::path("meitner", "ingresses")));
    let mut found = Vec::new();
    for (resource, path) in lists {
        for object in tenant.platform.api.list(&path).await {
            let name = object["metadata"]["name"].as_str().unwrap();
            if resource != "ingresses" || name.starts_with(&tenant.name) {
                found.push(format!("{resource}/{name}"));
            }
        }
    }
    found
}

pub async fn until_offboarded(tenant: &Tenant<'_>) {
    eventually("every pod and right to go", async || check(footprint(tenant).await, Vec::is_empty)).await;
}
