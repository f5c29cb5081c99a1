//! Changing the release's values.

use meitner_testkit::{Answer, Platform, check, eventually, path};
use serde_json::Value;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/meitner");

async fn set(platform: &Platform, values: &str) {
    let arguments =
        ["upgrade", "meitner", CHART, "--namespace", "meitner", "--reuse-values", "--set", values];
    platform.run("helm", &arguments).await.ok();
}

pub async fn upgrade(platform: &Platform, values: &str) {
    set(platform, &format!("replicas=1,{values}")).await;
    until_settled(platform).await;
}

pub async fn stop(platform: &Platform) {
    set(platform, "replicas=0").await;
    eventually("Meitner's pods to go", async || check(platform.instances("meitner").await, Vec::is_empty))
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
