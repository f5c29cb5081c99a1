//! What tenants cost the API server.

use futures::{StreamExt, stream};
use meitner_testkit::{Metrics, Platform, check, eventually};
use serde_json::{Value, json};

/// Labelled namespaces, which are deleted when this is dropped.
pub struct Crowd<'a> {
    platform: &'a Platform,
    /// The start of their names, and the key of a label that they share.
    name: String,
}

impl<'a> Crowd<'a> {
    async fn onboard(platform: &'a Platform, size: usize) -> Self {
        let crowd = Self { platform, name: format!("crowd-{:06x}", fastrand::u32(..1 << 24)) };
        let create = |number| {
            let labels = json!({"fission.io/managed": "true", &crowd.name: "yes"});
            let metadata = json!({"name": format!("{}-{number}", crowd.name), "labels": labels});
            platform.api.create("/api/v1/namespaces", json!({"metadata": metadata}))
        };
        stream::iter(0..size).map(create).buffer_unordered(4).count().await;
        eventually("all tenants to be active", async || {
            let list = check(platform.cli("tenant list -o json").await, |output| output.is_ok())?;
            let tenants: Vec<Value> = serde_json::from_str(&list.stdout).unwrap();
            let ours = tenants.iter().filter(|it| it["name"].as_str().unwrap().starts_with(&crowd.name));
            check(ours.filter(|it| it["phase"] == "Active").count(), |active| *active == size)
        })
        .await;
        crowd
    }
}

impl Drop for Crowd<'_> {
    fn drop(&mut self) {
        let mut kubectl = self.platform.command("kubectl");
        let _ = kubectl.args(["delete", "namespaces", "--wait=false", "-l", &self.name]).output();
    }
}

/// Everyone's open watches.
async fn watches(platform: &Platform) -> f64 {
    let text = platform.api.send("GET", "/metrics", &Value::Null).await.ok();
    let family = "apiserver_longrunning_requests";
    let lines: Vec<_> = text.lines().filter(|line| line.starts_with(family)).collect();
    let count = Metrics::parse(&lines.join("\n")).sum(family, &[r#"verb="WATCH""#]);
    assert!(count > 0.0, "the API server shows no watches");
    count
}

/// The most of a few counts, since a watch is briefly closed whenever it is renewed.
async fn baseline(platform: &Platform) -> f64 {
    stream::iter(0..5).then(|_| watches(platform)).fold(0.0, async |most, count| count.max(most)).await
}

async fn until_at_most(platform: &Platform, most: f64) {
    let what = format!("at most {most} watches");
    eventually(&what, async || check(watches(platform).await, |count| *count <= most)).await;
}

pub async fn more_tenants_add_no_watch(platform: &Platform) -> Crowd<'_> {
    let before = baseline(platform).await;
    let crowd = Crowd::onboard(platform, 200).await;
    until_at_most(platform, before).await;
    crowd
}

pub async fn watches_go_with_their_tenants(platform: &Platform) {
    let before = baseline(platform).await;
    let crowd = Crowd::onboard(platform, 12).await;
    eventually("a watch or more per tenant", async || {
        check(watches(platform).await, |count| *count >= before + 12.0)
    })
    .await;
    platform.run("kubectl", &["label", "namespaces", "-l", &crowd.name, "fission.io/managed-"]).await.ok();
    until_at_most(platform, before).await;
}
