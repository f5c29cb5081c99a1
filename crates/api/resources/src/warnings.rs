//! Fields and kinds that are stored but have no effect.

use serde_json::Value;

use crate::cross_field::{items, text};
use crate::schema::{Object, Shape, nearest};
use crate::{Kind, Violation};

/// Keys that Fission added after 1.27, by the type that holds them.
const NEWER_KEYS: &[(&str, &[&str])] = &[
    ("FunctionSpec", &["env", "envFrom", "state", "invocation", "provisionedConcurrency", "versioning"]),
    ("ObjectRef", &["mountPath"]),
    ("Tool", &["alias"]),
    ("FunctionRef", &["alias", "version"]),
    ("HttpTriggerSpec", &["invocationMode"]),
];

pub(crate) fn warnings(kind: &Kind, spec: &Value) -> Vec<Violation> {
    let mut found = Vec::new();
    let mut warn_if = |applies: bool, field: &str, message: &str| {
        if applies {
            found.push(Violation::new(field, message));
        }
    };
    match kind.kind {
        "Environment" => {
            let version = spec["version"].as_i64().unwrap_or_default();
            let ignored = version < 3 && !spec["poolsize"].is_null() && spec["poolsize"] != 3;
            warn_if(ignored, "spec.poolsize", "has no effect below version 3, where the pool holds 3");
            let unused = version == 1 && !text(&spec["builder"], "image").is_empty();
            warn_if(unused, "spec.builder.image", "has no effect with version 1; use version 2 or 3");
            let shared = spec["allowedFunctionsPerContainer"] == "infinite";
            warn_if(
                shared,
                "spec.allowedFunctionsPerContainer",
                "only makes the pool size 1: functions never share an instance",
            );
            let istio = spec["allowAccessToExternalNetwork"] == true;
            warn_if(
                istio,
                "spec.allowAccessToExternalNetwork",
                "has no effect: Meitner does not configure Istio",
            );
        }
        "Function" => {
            warn_if(
                !spec["tool"].is_null(),
                "spec.tool",
                "is not acted on: Meitner does not publish MCP tools",
            );
        }
        "HTTPTrigger" => {
            let no_method = items(spec, "methods").is_empty() && text(spec, "method").is_empty();
            warn_if(no_method, "spec.methods", "is empty, so no request matches; add a method such as GET");
        }
        "MessageQueueTrigger" => {
            warn_if(true, "spec", "is stored but not acted on: Meitner reads no message queues")
        }
        "FissionTenant" => {
            for key in ["functionNamespace", "builderNamespace"] {
                let elsewhere = !spec[key].is_null() && spec[key] != spec["namespace"];
                warn_if(
                    elsewhere,
                    &format!("spec.{key}"),
                    "has no effect: a tenant's pods run in its own namespace",
                );
            }
        }
        _ => {}
    }
    unknown_keys(kind.spec, spec, "spec", &mut found);
    found
}

fn unknown_keys(shape: Shape, value: &Value, path: &str, found: &mut Vec<Violation>) {
    match (shape, value) {
        (Shape::List(item), Value::Array(values)) => {
            for (index, value) in values.iter().enumerate() {
                unknown_keys(*item, value, &format!("{path}[{index}]"), found);
            }
        }
        (Shape::Object(object), Value::Object(map)) => {
            for (key, value) in map.iter().filter(|(_, value)| !value.is_null()) {
                let path = format!("{path}.{key}");
                match object.property(key) {
                    Some(property) => unknown_keys(property.shape, value, &path, found),
                    None => found.push(Violation::new(path, object.explain_unknown(key))),
                }
            }
        }
        _ => {}
    }
}

impl Object {
    /// What to tell a user who wrote `key`, which this type does not have.
    pub fn explain_unknown(&self, key: &str) -> String {
        if NEWER_KEYS.iter().any(|(holder, keys)| *holder == self.name && keys.contains(&key)) {
            return "is not acted on: Fission added it after 1.27".to_owned();
        }
        match nearest(key, self.properties.iter().map(|property| property.key)) {
            Some(nearest) => format!("is not a known field and has no effect; did you mean {nearest}?"),
            None => "is not a known field and has no effect; remove it".to_owned(),
        }
    }
}
