//! Meitner or the API server is away.

use futures::join;
use meitner_testkit::{Platform, Tenant, check, eventually};
use serde_json::json;

use crate::{
    chart::{self, Release},
    support::{PYTHON, declare_hello, footprint, until_offboarded, until_ready},
};

/// A tenant, and the pod that serves its function.
pub struct Served<'a> {
    tenant: Tenant<'a>,
    pod: String,
}

impl<'a> Served<'a> {
    pub async fn new(platform: &'a Platform, prefix: &str) -> Self {
        let tenant = platform.tenant(prefix).await;
        declare_hello(&tenant, json!({"image": PYTHON})).await;
        Self { pod: tenant.until_status("/hello", 200).await.body, tenant }
    }

    pub async fn outlives_an_upgrade(&self, watch_scope: &str) {
        chart::upgrade(self.tenant.platform, watch_scope).await;
        assert_eq!(self.tenant.first_answer("/hello").await.ok(), self.pod);
    }
}

#[tokio::test]
async fn a_restart_adopts_and_catches_up() {
    let platform = &Release::exclusive("cluster").await;
    let served = |prefix| Served::new(platform, prefix);
    let (kept, unlabelled, deleted) = join!(served("kept"), served("unlabelled"), served("doomed"));
    chart::stop(platform).await;

    unlabelled.tenant.label(false).await;
    let namespace = format!("/api/v1/namespaces/{}", deleted.tenant.name);
    platform.api.delete(&namespace).await;
    eventually("the namespace to go without Meitner", async || {
        check(platform.api.find(&namespace).await, Option::is_none)
    })
    .await;
    assert!(footprint(&unlabelled.tenant).await.contains(&format!("pods/{}", unlabelled.pod)));

    kept.outlives_an_upgrade("namespace").await;
    until_offboarded(&unlabelled.tenant).await;
}

#[tokio::test]
async fn a_cold_start_needs_no_api_server() {
    let Ok(script) = std::env::var("MEITNER_TEST_CLUSTER_SCRIPT") else {
        return eprintln!("Skipped: only the test cluster's API server can be stopped.");
    };
    let platform = &Release::exclusive("cluster").await;
    let shop = platform.tenant("outage").await;
    declare_hello(&shop, json!({"image": PYTHON})).await;
    for resource in ["environments/python", "functions/hello", "httptriggers/hello"] {
        until_ready(&shop, resource).await;
    }
    let pods = platform.api.list(&shop.path("pods")).await;
    assert!(
        pods.iter().all(|pod| pod["metadata"]["labels"]["managed"] == "true"),
        "loaded already: {pods:?}"
    );

    platform.run(&script, &["api", "stop"]).await.ok();
    let probe = platform.api.send("GET", "/version", &serde_json::Value::Null).await;
    let answer = shop.call("/hello").await;
    platform.run(&script, &["api", "start"]).await.ok();
    assert_eq!(probe.status, 0, "the API server was up: {probe:?}");
    let pod = answer.ok();

    chart::until_settled(platform).await;
    eventually("the claimed pod's labels to follow", async || {
        let labels = shop.get(&format!("pods/{pod}")).await["metadata"]["labels"].take();
        check(labels, |labels| labels["functionName"] == "hello")
    })
    .await;

    // The next test needs Kubernetes' own controllers, which reconnect with a backoff.
    let later = platform.tenant("recovered").await;
    declare_hello(&later, json!({"image": PYTHON})).await;
    until_ready(&later, "environments/python").await;
}
