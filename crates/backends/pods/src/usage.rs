//! What a tenant's pods use, as the cluster's metrics server last measured it.

use std::time::Duration;

use serde_json::Value;
use tokio::time::timeout;

use crate::{Pods, api::POD_METRICS, manifests::FUNCTION_WORKLOADS};

/// `meitner top` must not stall with the metrics server.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Of all its containers.
#[derive(Debug, PartialEq)]
pub struct PodUsage {
    pub pod: String,
    pub memory_bytes: u64,
    pub cpu_cores: f64,
}

impl Pods {
    /// Empty on a cluster without a metrics server.
    pub async fn usage(&self, namespace: &str) -> Vec<PodUsage> {
        let api = self.api(namespace);
        let listed = timeout(TIMEOUT, api.list(POD_METRICS, ("labelSelector", FUNCTION_WORKLOADS))).await;
        listed.into_iter().flatten().flatten().filter_map(|metrics| read(&metrics)).collect()
    }
}

fn read(metrics: &Value) -> Option<PodUsage> {
    let containers = metrics["containers"].as_array()?;
    let total = |name| containers.iter().map(|it| amount(it["usage"][name].as_str()?)).sum::<Option<f64>>();
    let pod = metrics["metadata"]["name"].as_str()?.to_owned();
    Some(PodUsage { pod, memory_bytes: total("memory")? as u64, cpu_cores: total("cpu")? })
}

fn amount(quantity: &str) -> Option<f64> {
    let number = quantity.trim_end_matches(|it: char| it.is_ascii_alphabetic());
    let scale = match &quantity[number.len()..] {
        "n" => 1e-9,
        "u" => 1e-6,
        "m" => 1e-3,
        "" => 1.0,
        "k" => 1e3,
        "M" => 1e6,
        "G" => 1e9,
        "Ki" => f64::from(1 << 10),
        "Mi" => f64::from(1 << 20),
        "Gi" => f64::from(1 << 30),
        _ => return None,
    };
    Some(number.parse::<f64>().ok()? * scale)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_uses_the_sum_of_its_containers() {
        let container = |cpu, memory| json!({"usage": {"cpu": cpu, "memory": memory}});
        let containers = [container("250000000n", "2048Ki"), container("500m", "1Mi"), container("0", "0")];
        let usage = read(&json!({"metadata": {"name": "p"}, "containers": containers})).unwrap();
        assert_eq!((usage.memory_bytes, (usage.cpu_cores * 1000.0).round()), (3 << 20, 750.0));
        assert_eq!(read(&json!({"metadata": {"name": "p"}, "containers": [container("é", "Mi")]})), None);
    }
}
