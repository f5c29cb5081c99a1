//! What onboarding puts in a tenant's namespace. The chart's roles name these objects.

use meitner_resources::TENANT_ACCOUNT;
use serde_json::{Value, json};

use super::{WORKLOAD, merge::overlay};
use crate::{
    api::{Kind, NETWORK_POLICY, ROLE_BINDING, SECRET, SERVICE_ACCOUNT},
    authority::{Identity, secret_data},
};

/// The name of the chart's ClusterRole, and of its binding.
pub(crate) const TENANT_ROLE: &str = "meitner-tenant";
pub(crate) const AGENT_SECRET: &str = "meitner-agent";
pub(crate) const POLICY: &str = "meitner";
/// On the Secret: the name in its certificate.
pub(crate) const ISSUED_TO: &str = "meitner/issued-to";

pub(crate) fn role_binding(own_namespace: &str) -> Value {
    let fields = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": TENANT_ROLE},
        "subjects": [{"kind": "ServiceAccount", "name": "meitner", "namespace": own_namespace}],
    });
    object(ROLE_BINDING, TENANT_ROLE, fields)
}

pub(crate) fn agent_secret(authority: &str, name: &str, identity: &Identity) -> Value {
    let data =
        secret_data(&[("ca.crt", authority), ("tls.crt", &identity.certificate), ("tls.key", &identity.key)]);
    object(SECRET, AGENT_SECRET, json!({"metadata": {"annotations": {ISSUED_TO: name}}, "data": data}))
}

pub(crate) fn network_policy(own_namespace: &str) -> Value {
    let meitner = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": own_namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "meitner"}},
    });
    let spec = json!({
        "podSelector": {"matchExpressions": [{"key": WORKLOAD, "operator": "Exists"}]},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [meitner]}],
    });
    object(NETWORK_POLICY, POLICY, json!({"spec": spec}))
}

pub(crate) fn cli_account() -> Value {
    object(SERVICE_ACCOUNT, TENANT_ACCOUNT, json!({"automountServiceAccountToken": false}))
}

fn object(kind: Kind, name: &str, fields: Value) -> Value {
    let mut object = kind.named(name);
    object["metadata"]["labels"] = json!({"app.kubernetes.io/managed-by": "meitner"});
    overlay(&mut object, &fields);
    object
}
