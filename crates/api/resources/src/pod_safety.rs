//! What a tenant's pod spec may not ask for.

use serde_json::{Value, json};

use crate::Violation;
use crate::cross_field::{items, text};

const HOST_FLAGS: [&str; 3] = ["hostNetwork", "hostPID", "hostIPC"];
const ACCOUNT_KEYS: [&str; 2] = ["serviceAccountName", "serviceAccount"];
const PRIVILEGE_FLAGS: [&str; 2] = ["privileged", "allowPrivilegeEscalation"];
const ALLOWED_CAPABILITY: &str = "NET_BIND_SERVICE";

/// Those of Kubernetes's `restricted` level.
const VOLUMES: [&str; 9] = [
    "configMap",
    "csi",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];

const NODE_MOUNT: &str = "would have the node mount storage for the function; use a persistentVolumeClaim";
const ON_HOST: &str = "would open the node to the function; remove it";
const ACCOUNT: &str = "would give the function that account's rights; remove it";
const PRIVILEGE: &str = "would let the function leave its container; remove it";

/// The part that the CRDs check too.
pub(crate) fn check_pod_level(pod: &Value, path: &str, found: &mut Vec<Violation>) {
    for key in HOST_FLAGS.into_iter().filter(|key| is_set(&pod[key])) {
        found.push(Violation::new(format!("{path}.{key}"), ON_HOST));
    }
    for key in ACCOUNT_KEYS.into_iter().filter(|key| !pod[key].is_null() && pod[key] != "") {
        found.push(Violation::new(format!("{path}.{key}"), ACCOUNT));
    }
}

pub(crate) fn check_pod_lists(pod: &Value, path: &str, found: &mut Vec<Violation>) {
    for key in ["containers", "initContainers", "ephemeralContainers", "volumes"] {
        if !pod[key].is_null() && !pod[key].is_array() {
            found.push(Violation::new(format!("{path}.{key}"), "must be a list"));
        }
        for (index, item) in items(pod, key).iter().enumerate() {
            let path = format!("{path}.{key}[{index}]");
            if key != "volumes" {
                check_container(item, &path, found);
                if items(item, "ports").iter().any(|port| is_set(&port["hostPort"]) && port["hostPort"] != 0)
                {
                    found.push(Violation::new(format!("{path}.ports.hostPort"), ON_HOST));
                }
            } else {
                let set = item.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
                for (source, _) in set.filter(|(key, _)| *key != "name" && !VOLUMES.contains(&key.as_str())) {
                    let why = if source == "hostPath" { ON_HOST } else { NODE_MOUNT };
                    found.push(Violation::new(format!("{path}.{source}"), why));
                }
            }
        }
    }
}

pub(crate) fn check_container(container: &Value, path: &str, found: &mut Vec<Violation>) {
    let context = &container["securityContext"];
    for key in PRIVILEGE_FLAGS.into_iter().filter(|key| is_set(&context[key])) {
        found.push(Violation::new(format!("{path}.securityContext.{key}"), PRIVILEGE));
    }
    for capability in
        items(&context["capabilities"], "add").iter().filter(|added| *added != ALLOWED_CAPABILITY)
    {
        found.push(Violation::new(
            format!("{path}.securityContext.capabilities.add"),
            format!("has {capability}, but only {ALLOWED_CAPABILITY} may be added; remove it"),
        ));
    }
}

/// Whether the container would run the runtime's image a second time, under another name.
pub(crate) fn is_misnamed_runtime(container: &Value, image: &str, environment: &str) -> bool {
    text(container, "image") == image
        && items(container, "command").is_empty()
        && container["name"] != environment
}

fn is_set(flag: &Value) -> bool {
    !flag.is_null() && *flag != false
}

/// CRD properties that refuse what [`check_pod_level`] does.
pub(crate) fn pod_properties() -> Value {
    let flags = HOST_FLAGS.map(|key| (key, refusing("boolean", "!self", ON_HOST)));
    let accounts = ACCOUNT_KEYS.map(|key| (key, refusing("string", "self == ''", ACCOUNT)));
    flags.into_iter().chain(accounts).collect()
}

/// CRD properties that refuse what [`check_container`] does.
pub(crate) fn container_properties() -> Value {
    let open = |properties: Value| json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties});
    let added = json!({"add": {"type": "array", "items": {"type": "string", "enum": [ALLOWED_CAPABILITY]}}});
    let flags = PRIVILEGE_FLAGS.map(|key| (key, refusing("boolean", "!self", PRIVILEGE)));
    json!({"securityContext": open(flags.into_iter().chain([("capabilities", open(added))]).collect())})
}

fn refusing(type_: &str, rule: &str, message: &str) -> Value {
    json!({"type": type_, "x-kubernetes-validations": [{"rule": rule, "message": message}]})
}
