//! Meitner's two pods, and fault injection.

use meitner_testkit::{Answer, Metrics, Platform, Router, check, eventually, path};
use serde_json::Value;

use crate::setting;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm/meitner");

pub struct Replica {
    pub pod: Value,
    /// Reaches this replica alone.
    pub router: Router,
    admin: Router,
}

impl Replica {
    fn of(pod: &Value) -> Self {
        let at =
            |port: u16| Router::new(&format!("http://{}:{port}", pod["status"]["podIP"].as_str().unwrap()));
        Self { pod: pod.clone(), router: at(8888), admin: at(8080) }
    }

    pub async fn metrics(&self) -> Metrics {
        let request = self.admin.request("GET", "localhost", "/metrics").header("connection", "close");
        Metrics::parse(&Answer::of(request).await.ok())
    }
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

/// Waits until two pods of the newest version run alone. Returns the leader, then the follower.
pub async fn settled(platform: &Platform) -> [Replica; 2] {
    let read = async |resource: &str| {
        let answer = platform.api.send("GET", &path("meitner", resource), &Value::Null).await;
        check(answer, Answer::is_ok).map(|answer| answer.json())
    };
    let replicas = eventually("a leader and a follower", async || {
        let deployment = read("deployments/meitner").await?;
        check(&deployment["status"], |status| {
            status["observedGeneration"] == deployment["metadata"]["generation"]
                && ["replicas", "updatedReplicas", "readyReplicas"].iter().all(|count| status[count] == 2)
        })?;
        let (pods, lease) = (read("pods").await?, read("leases/meitner").await?);
        let holder = lease["spec"]["holderIdentity"].as_str().unwrap_or_default();
        let pods = pods["items"].as_array().unwrap();
        match pods.iter().partition::<Vec<_>, _>(|pod| holder.starts_with(name(pod))) {
            (leaders, followers) if leaders.len() == 1 && followers.len() == 1 => {
                Ok([leaders[0], followers[0]].map(Replica::of))
            }
            _ => Err(format!("{holder:?} leads {:?}", pods.iter().map(name).collect::<Vec<_>>())),
        }
    })
    .await;
    platform.until_it_answers().await;
    replicas
}

pub async fn upgrade(platform: &Platform, value: &str) -> [Replica; 2] {
    let words =
        ["upgrade", "meitner", CHART, "--namespace", "meitner", "--reuse-values", "--set-string", value];
    platform.run("helm", &words).await.ok();
    settled(platform).await
}

/// Runs `tools/xtask/testcluster`.
pub async fn script(platform: &Platform, words: &[&str]) {
    platform.run(&setting("MEITNER_TEST_CLUSTER_SCRIPT"), words).await.ok();
}

/// Sends SIGKILL to one container of the pod.
pub async fn kill(platform: &Platform, pod: &Value, container: &str) {
    let mut statuses = pod["status"]["containerStatuses"].as_array().unwrap().iter();
    let id = statuses.find(|status| status["name"] == container).unwrap()["containerID"].as_str().unwrap();
    script(platform, &["kill", id.strip_prefix("containerd://").unwrap()]).await;
}
