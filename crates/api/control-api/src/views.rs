//! What a server reports of itself.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Version {
    pub version: String,
    /// The suffix of the tenants' own hosts.
    pub domain: String,
    /// Where the public listener is, when the server can know it.
    pub router_url: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TenantView {
    pub name: String,
    /// `Registering`, `Active`, `Failed`, `Deregistering`, or under `track-only` `Removed`.
    pub phase: String,
    pub uid: String,
    /// What makes the namespace a tenant.
    pub sources: Vec<String>,
    pub subscribers: Vec<SubscriberView>,
    pub limits: Vec<LimitView>,
    pub hosts: Vec<String>,
    /// The value of `meitner/egress` that is in force.
    #[serde(default)]
    pub egress: String,
    /// Why an annotation's value is not the one in force.
    pub problems: Vec<String>,
    pub events: Vec<EventView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SubscriberView {
    pub name: String,
    pub state: String,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LimitView {
    pub name: String,
    pub used: u64,
    /// `None` when there is no limit.
    pub max: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EventView {
    pub time: Timestamp,
    pub text: String,
    pub took_seconds: Option<f64>,
}

/// A tenant's functions and pools at one moment. Counts are since the tenant was added.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Activity {
    pub functions: Vec<FunctionActivity>,
    pub pools: Vec<PoolActivity>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FunctionActivity {
    pub name: String,
    pub calls: u64,
    pub errors: u64,
    /// The sum of all calls' times to their response headers.
    pub seconds: f64,
    pub cold_starts: u64,
    pub queued: u64,
    pub instances: Vec<InstanceView>,
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolActivity {
    pub environment: String,
    pub warm: Vec<InstanceView>,
    pub starting: u64,
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InstanceView {
    pub name: String,
    pub state: InstanceState,
    pub in_flight: usize,
    pub age_seconds: u64,
    /// Counted on one machine with cgroups, and on a cluster with a metrics server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<UsageView>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UsageView {
    /// Without page cache.
    pub memory_bytes: u64,
    /// On one machine: since the instance's start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_seconds: Option<f64>,
    /// On a cluster: lately.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_cores: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum InstanceState {
    Warm,
    Loading,
    Idle,
    Busy,
    Draining,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogEntry {
    pub time: Timestamp,
    pub instance: String,
    pub text: String,
}

/// One step of the chain tenant, route, function, package, environment, instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Link {
    pub kind: String,
    pub name: String,
    pub health: Health,
    pub detail: String,
    pub cure: Option<String>,
}

impl Link {
    pub fn no_tenant(namespace: &str) -> Self {
        Self {
            kind: "tenant".to_owned(),
            name: namespace.to_owned(),
            health: Health::Broken,
            detail: "the namespace is not a tenant, so nothing in it runs".to_owned(),
            cure: Some(format!("the operator can run `meitner tenant enable {namespace}`")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Fine,
    /// Worth knowing, but calls can work.
    Notice,
    Broken,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// Whether a route takes the request.
    pub matched: bool,
    pub lines: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredArchive {
    pub id: String,
    /// What a Package names it by.
    pub url: String,
    pub sha256: String,
    pub size: u64,
}

/// The archives of a namespace that is gone, or has a new UID.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Orphans {
    pub namespace: String,
    pub uid: String,
    /// Those that were listed, attached or purged.
    pub archives: usize,
    pub bytes: u64,
    /// How many are still orphans, though Packages name them.
    pub needed: usize,
    /// Whether the namespace was deleted in this cluster, so that unneeded archives go by themselves.
    pub expires: bool,
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Prepared {
    /// `None` if the function's code loaded.
    pub problem: Option<ProblemView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProblemView {
    pub reason: String,
    pub message: String,
}
