//! The Helm release, and which tests may use it at the same time.

use std::{ops::Deref, time::Duration};

use meitner_testkit::{
    Answer, Output, Platform, Setup, check, cluster_kubeconfig, eventually, eventually_within, path, setup,
};
use serde_json::Value;
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/meitner");
/// A test has at most 5 pods at a time, and a small node takes about 30.
const MAX_PARALLEL_TESTS: u32 = 5;

/// The release with one replica and the watch scope that a test asked for. It stays so until this is dropped.
pub struct Release {
    platform: Platform,
    _permit: SemaphorePermit<'static>,
}

impl Release {
    /// In the watch scope `cluster`, beside other tests.
    pub async fn shared() -> Self {
        Self::acquire(1, "cluster").await
    }

    /// With no other test running: for upgrades, outages, and what is counted or timed across the cluster.
    pub async fn exclusive(watch_scope: &str) -> Self {
        Self::acquire(MAX_PARALLEL_TESTS, watch_scope).await
    }

    async fn acquire(permits: u32, watch_scope: &str) -> Self {
        static RUNNING: Semaphore = Semaphore::const_new(MAX_PARALLEL_TESTS as usize);
        static PREPARING: Mutex<()> = Mutex::const_new(());
        let permit = RUNNING.acquire_many(permits).await.unwrap();
        // Shared tests all want the same values, so only the first of them can find others.
        let _preparing = PREPARING.lock().await;
        let setup = setup!();
        // Before connecting, since a test that failed may have left Meitner stopped.
        let values = helm(&setup, &["get", "values", "meitner", "--all", "--output", "json"]).await;
        let values: Value = serde_json::from_str(&values).unwrap();
        if values["replicas"] != 1 || values["watchScope"] != watch_scope {
            set(&setup, &format!("replicas=1,watchScope={watch_scope}")).await;
        }
        let platform = setup.join_cluster().await;
        until_few_namespaces_terminate(&platform).await;
        until_settled(&platform).await;
        Self { platform, _permit: permit }
    }
}

impl Deref for Release {
    type Target = Platform;

    fn deref(&self) -> &Platform {
        &self.platform
    }
}

async fn helm(setup: &Setup, arguments: &[&str]) -> String {
    let kubeconfig =
        cluster_kubeconfig().expect("MEITNER_TEST_KUBECONFIG should name the cluster's kubeconfig");
    let mut helm = setup.command("helm");
    helm.args(arguments).args(["--namespace", "meitner"]);
    helm.env("KUBECONFIG", std::path::absolute(kubeconfig).unwrap());
    Output::of(helm).await.ok()
}

pub async fn set(setup: &Setup, values: &str) {
    helm(setup, &["upgrade", "meitner", CHART, "--reuse-values", "--set", values]).await;
}

pub async fn upgrade(platform: &Platform, watch_scope: &str) {
    set(&platform.setup, &format!("replicas=1,watchScope={watch_scope}")).await;
    until_settled(platform).await;
}

pub async fn stop(platform: &Platform) {
    set(&platform.setup, "replicas=0").await;
    eventually("Meitner's pods to go", async || check(platform.instances("meitner").await, Vec::is_empty))
        .await;
}

/// Deleting an earlier test's hundreds of namespaces keeps a small cluster busy for minutes.
async fn until_few_namespaces_terminate(platform: &Platform) {
    eventually_within(Duration::from_secs(1200), "deleted namespaces to go", async || {
        let namespaces = platform.api.list("/api/v1/namespaces").await;
        let terminating = namespaces.iter().filter(|it| it["status"]["phase"] == "Terminating");
        check(terminating.count(), |count| *count < 40)
    })
    .await;
}

/// Waits until the one pod is the newest, leads, and answers through its Services.
pub async fn until_settled(platform: &Platform) {
    let read = async |resource: &str| {
        let answer = platform.api.send("GET", &path("meitner", resource), &Value::Null).await;
        check(answer, Answer::is_ok).map(|answer| answer.json())
    };
    eventually("the newest pod to run alone and lead", async || {
        let deployment = read("deployments/meitner").await?;
        check(&deployment["status"], |status| {
            status["observedGeneration"] == deployment["metadata"]["generation"]
                && ["replicas", "updatedReplicas", "readyReplicas"].iter().all(|count| status[count] == 1)
        })?;
        let pods = read("pods").await?;
        let names: Vec<_> = pods["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(|pod| pod["metadata"]["name"].as_str().unwrap())
            .collect();
        let lease = read("leases/meitner").await?;
        let holder = lease["spec"]["holderIdentity"].as_str().unwrap_or_default();
        check((names, holder), |(names, holder)| names.len() == 1 && holder.starts_with(names[0])).map(drop)
    })
    .await;
    platform.until_it_answers().await;
}
