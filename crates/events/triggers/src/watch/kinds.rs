//! The kinds that can be watched, and whether this API can hold any of them.

use kube::core::{ApiResource, GroupVersionKind};
use meitner_tenancy::{BoxError, Scope};

use crate::api;

/// Group, kind and plural.
const KINDS: [(&str, &str, &str); 4] = [
    ("", "Pod", "pods"),
    ("", "Service", "services"),
    ("", "ReplicationController", "replicationcontrollers"),
    ("batch", "Job", "jobs"),
];

pub(super) fn find(type_: &str) -> Option<ApiResource> {
    let (group, kind, plural) = KINDS.iter().find(|(_, kind, _)| kind.eq_ignore_ascii_case(type_))?;
    Some(ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, "v1", kind), plural))
}

/// Without a cluster, Pods and Services can be watched but never made, so a watch alone does not tell.
pub(super) async fn can_exist(scope: &Scope, resource: &ApiResource) -> Result<bool, BoxError> {
    let root = if resource.group.is_empty() { "api" } else { "apis" };
    let served = match api(scope).get(&format!("/{root}/{}", resource.api_version)).await {
        Err(error) if error.is(404) => return Ok(false),
        answer => answer?,
    };
    let entries = served["resources"].as_array().into_iter().flatten();
    let own = entries.filter(|entry| entry["name"] == *resource.plural);
    Ok(own.filter_map(|entry| entry["verbs"].as_array()).flatten().any(|verb| verb == "create"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_type_that_validates_has_a_kind() {
        assert!(meitner_resources::WATCH_TYPES.iter().all(|type_| super::find(type_).is_some()));
        assert_eq!(super::find("JOB").unwrap().api_version, "batch/v1");
    }
}
