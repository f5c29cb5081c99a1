//! What onboarding puts in a tenant's namespace. The chart's roles name these objects.

use meitner_resources::TENANT_ACCOUNT;
use serde_json::{Value, json};

use super::merge::overlay;
use crate::{
    api::{Kind, ROLE_BINDING, SECRET, SERVICE_ACCOUNT},
    authority::{Identity, secret_data},
};

/// The name of the chart's ClusterRole, and of its binding.
pub(crate) const TENANT_ROLE: &str = "meitner-tenant";
pub(crate) const AGENT_SECRET: &str = "meitner-agent";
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

pub(crate) fn cli_account() -> Value {
    object(SERVICE_ACCOUNT, TENANT_ACCOUNT, json!({"automountServiceAccountToken": false}))
}

pub(super) fn object(kind: Kind, name: &str, fields: Value) -> Value {
    let mut object = kind.named(name);
    object["metadata"]["labels"] = json!({"app.kubernetes.io/managed-by": "meitner"});
    overlay(&mut object, &fields);
    object
}
