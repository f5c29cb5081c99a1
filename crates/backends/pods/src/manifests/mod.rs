//! The Kubernetes objects that Meitner makes, as pure functions from resources to JSON.

pub(crate) mod deployment;
mod merge;
pub(crate) mod network_policy;
pub(crate) mod pod;
pub(crate) mod rights;
pub(crate) mod route;
#[cfg(test)]
mod tests;

use meitner_resources::ObjectMeta;
use serde_json::{Value, json};

use crate::{Settings, observed::Meta};

/// On all that Meitner runs in a tenant's namespace: `pool`, `deployment` or `builder`.
pub(crate) const WORKLOAD: &str = "meitner/workload";
/// Selects what runs for functions.
pub(crate) const FUNCTION_WORKLOADS: &str = "meitner/workload in (pool,deployment)";
/// The content that a pod was made for: a template's key in a pool, a claim's in a Deployment.
pub(crate) const KEY: &str = "meitner/key";
/// On a pool pod, so that whoever adopts it knows how to load it.
pub(crate) const LOAD_MODE: &str = "meitner/loading-v1";
/// Fission's name for its sidecar, which users' pod specs and Fission's CLI refer to.
pub(crate) const AGENT_CONTAINER: &str = "fetcher";

/// What pods depend on besides the resource that asks for them.
pub(crate) struct Context<'a> {
    pub settings: &'a Settings,
    pub namespace: &'a ObjectMeta,
}

impl Context<'_> {
    /// Only then is root ruled out, because Fission's images run as root.
    fn is_restricted(&self) -> bool {
        self.namespace.label("pod-security.kubernetes.io/enforce") == "restricted"
    }
}

fn owned_by(kind: &str, owner: &ObjectMeta) -> Value {
    json!([{"apiVersion": "fission.io/v1", "kind": kind, "name": owner.name(), "uid": owner.uid(), "controller": true}])
}

/// The sources' labels and annotations, under `labels` and `annotations` of our own.
fn inherited(sources: &[&ObjectMeta], labels: Value, annotations: Value) -> Value {
    let mut metadata = json!({"labels": {}, "annotations": {}});
    // These are about the resource itself: Meitner's own, and what tools use to track and prune what they applied.
    let about_the_source = ["meitner/", "kubectl.kubernetes.io/", "argocd.argoproj.io/", "fission-"];
    for source in sources {
        for (field, entries) in [("labels", &source.labels), ("annotations", &source.annotations)] {
            for (key, value) in entries.iter().flatten() {
                if !about_the_source.iter().any(|prefix| key.starts_with(prefix)) {
                    metadata[field][key] = value.as_str().into();
                }
            }
        }
    }
    merge::overlay(&mut metadata, &json!({"labels": labels, "annotations": annotations}));
    metadata
}

/// `parts` joined into a DNS label that ends with all of `suffix`.
pub(crate) fn object_name(parts: &[&str], suffix: &str) -> String {
    let stem = parts.join("-").replace('.', "-");
    let stem = &stem[..stem.floor_char_boundary(62_usize.saturating_sub(suffix.len()))];
    format!("{}-{suffix}", stem.trim_end_matches('-'))
}
