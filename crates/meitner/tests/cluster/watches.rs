//! The two watch scopes, and what tenants cost the API server in each.

use std::time::UNIX_EPOCH;

use futures::{StreamExt, stream};
use meitner_testkit::{Metrics, Platform, check, eventually};
use serde_json::{Value, json};

use crate::{chart::Release, lifecycle::offboard_and_onboard_all_executors, restarts::Served};

/// Labelled namespaces, which are deleted when this is dropped.
struct TenantBatch<'a> {
    platform: &'a Platform,
    /// The start of their names, and the key of a label that they share.
    name: String,
}

impl<'a> TenantBatch<'a> {
    async fn onboard(platform: &'a Platform, size: usize) -> Self {
        let batch = Self { platform, name: format!("batch-{:06x}", fastrand::u32(..1 << 24)) };
        let create = |number| {
            let labels = json!({"fission.io/managed": "true", &batch.name: "yes"});
            let metadata = json!({"name": format!("{}-{number}", batch.name), "labels": labels});
            platform.api.create("/api/v1/namespaces", json!({"metadata": metadata}))
        };
        stream::iter(0..size).map(create).buffer_unordered(4).count().await;
        eventually("all tenants to be active", async || {
            let list = check(platform.cli("tenant list -o json").await, |output| output.is_ok())?;
            let tenants: Vec<Value> = serde_json::from_str(&list.stdout).unwrap();
            let ours = tenants.iter().filter(|it| it["name"].as_str().unwrap().starts_with(&batch.name));
            check(ours.filter(|it| it["phase"] == "Active").count(), |active| *active == size)
        })
        .await;
        batch
    }
}

impl Drop for TenantBatch<'_> {
    fn drop(&mut self) {
        let mut kubectl = self.platform.command("kubectl");
        let _ = kubectl.args(["delete", "namespaces", "--wait=false", "-l", &self.name]).output();
    }
}

/// The sum of one of the API server's metrics.
async fn metric(platform: &Platform, family: &str, labels: &[&str]) -> f64 {
    let text = platform.api.send("GET", "/metrics", &Value::Null).await.ok();
    let lines: Vec<_> = text.lines().filter(|line| line.starts_with(family)).collect();
    Metrics::parse(&lines.join("\n")).sum(family, labels)
}

/// Everyone's open watches.
async fn watches(platform: &Platform) -> f64 {
    let count = metric(platform, "apiserver_longrunning_requests", &[r#"verb="WATCH""#]).await;
    assert!(count > 0.0, "the API server shows no watches");
    count
}

/// The most of a few counts, since a watch is briefly closed whenever it is renewed.
async fn baseline(platform: &Platform) -> f64 {
    let started = metric(platform, "process_start_time_seconds", &[]).await;
    eventually("all clients to have reconnected after an outage", async || {
        check(UNIX_EPOCH.elapsed().unwrap().as_secs_f64() - started, |uptime| *uptime > 30.0)
    })
    .await;
    stream::iter(0..5).then(|_| watches(platform)).fold(0.0, async |most, count| count.max(most)).await
}

async fn until_at_most(platform: &Platform, most: f64) {
    let what = format!("at most {most} watches");
    eventually(&what, async || check(watches(platform).await, |count| *count <= most)).await;
}

#[tokio::test]
async fn in_namespace_scope_all_executors_go_and_come_back() {
    offboard_and_onboard_all_executors(&*Release::exclusive("namespace").await).await;
}

#[tokio::test]
async fn in_namespace_scope_watches_go_with_their_tenants() {
    let platform = &Release::exclusive("namespace").await;
    let before = baseline(platform).await;
    let batch = TenantBatch::onboard(platform, 12).await;
    eventually("a watch or more per tenant", async || {
        check(watches(platform).await, |count| *count >= before + 12.0)
    })
    .await;
    platform.run("kubectl", &["label", "namespaces", "-l", &batch.name, "fission.io/managed-"]).await.ok();
    until_at_most(platform, before).await;
}

#[tokio::test]
async fn pods_outlive_an_upgrade_to_cluster_scope() {
    let platform = &Release::exclusive("namespace").await;
    Served::new(platform, "upgraded").await.outlives_an_upgrade("cluster").await;
}

#[tokio::test]
async fn tenants_add_no_watch_in_cluster_scope() {
    let platform = &Release::exclusive("cluster").await;
    let before = baseline(platform).await;
    let _batch = TenantBatch::onboard(platform, 200).await;
    until_at_most(platform, before).await;
}
