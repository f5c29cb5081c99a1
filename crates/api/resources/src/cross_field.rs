//! Schema rules that span fields, each in CEL for the CRDs and in Rust for everything else.

use serde_json::Value;

use crate::{WATCH_TYPES, is_label};

pub(crate) struct CrossFieldRule {
    /// The name of the type whose values it checks.
    pub on: &'static str,
    /// The field to blame.
    pub field: &'static str,
    pub message: &'static str,
    pub cel: &'static str,
    pub holds: fn(&Value) -> bool,
}

macro_rules! if_scaled {
    ($cel:literal) => {
        concat!("!has(self.ExecutorType) || !(self.ExecutorType in ['newdeploy', 'container']) || ", $cel)
    };
}

pub(crate) const CROSS_FIELD_RULES: &[CrossFieldRule] = &[
    CrossFieldRule {
        on: "Archive",
        field: "oci",
        message: "cannot be set together with url; remove one",
        cel: "!has(self.oci) || !has(self.url) || self.url == ''",
        holds: |archive| archive["oci"].is_null() || text(archive, "url").is_empty(),
    },
    CrossFieldRule {
        on: "Checksum",
        field: "type",
        message: "must be sha256 when there is a sum",
        cel: "!has(self.sum) || self.sum == '' || (has(self.type) && self.type != '')",
        holds: |checksum| text(checksum, "sum").is_empty() || !text(checksum, "type").is_empty(),
    },
    CrossFieldRule {
        on: "FunctionSpec",
        field: "podspec",
        message: "is required for executor type container; add one that names the image",
        cel: "has(self.podspec) || !has(self.InvokeStrategy.ExecutionStrategy) \
            || !has(self.InvokeStrategy.ExecutionStrategy.ExecutorType) \
            || self.InvokeStrategy.ExecutionStrategy.ExecutorType != 'container'",
        holds: |spec| {
            !spec["podspec"].is_null()
                || spec["InvokeStrategy"]["ExecutionStrategy"]["ExecutorType"] != "container"
        },
    },
    CrossFieldRule {
        on: "ExecutionStrategy",
        field: "MaxScale",
        message: "must be at least 1 and at least MinScale for newdeploy and container functions",
        cel: if_scaled!(
            "(has(self.MaxScale) && self.MaxScale > 0 && (!has(self.MinScale) || self.MaxScale >= self.MinScale))"
        ),
        holds: |strategy| {
            !is_scaled(strategy) || number(strategy, "MaxScale") >= number(strategy, "MinScale").max(1)
        },
    },
    CrossFieldRule {
        on: "ExecutionStrategy",
        field: "TargetCPUPercent",
        message: "must be from 0 to 100",
        cel: if_scaled!(
            "!has(self.TargetCPUPercent) || (self.TargetCPUPercent >= 0 && self.TargetCPUPercent <= 100)"
        ),
        holds: |strategy| !is_scaled(strategy) || (0..=100).contains(&number(strategy, "TargetCPUPercent")),
    },
    CrossFieldRule {
        on: "FunctionRef",
        field: "name",
        message: "must be the name of a Function: 1 to 63 lower-case letters, digits and '-'",
        cel: "self.type != 'name' || (size(self.name) <= 63 && self.name.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'))",
        holds: |reference| reference["type"] != "name" || is_label(text(reference, "name")),
    },
    CrossFieldRule {
        on: "HttpTriggerSpec",
        field: "relativeurl",
        message: "is empty, and so is prefix; set one of them to a path such as /hello",
        cel: "(has(self.relativeurl) && self.relativeurl != '') || (has(self.prefix) && self.prefix != '')",
        holds: |spec| !text(spec, "relativeurl").is_empty() || !text(spec, "prefix").is_empty(),
    },
    CrossFieldRule {
        on: "RouteConfig",
        field: "tls",
        message: "cannot be used with provider gateway; set TLS on the Gateway",
        cel: "self.provider != 'gateway' || !has(self.tls) || self.tls == ''",
        holds: |route| route["provider"] != "gateway" || text(route, "tls").is_empty(),
    },
    CrossFieldRule {
        on: "RouteConfig",
        field: "gateway",
        message: "needs at least one entry in parentRefs with provider gateway",
        cel: "self.provider != 'gateway' \
            || (has(self.gateway) && has(self.gateway.parentRefs) && size(self.gateway.parentRefs) > 0)",
        holds: |route| route["provider"] != "gateway" || !route["gateway"]["parentRefs"][0].is_null(),
    },
    CrossFieldRule {
        on: "CorsConfig",
        field: "allowCredentials",
        message: "cannot be true with origin *; list the origins",
        cel: "!has(self.allowCredentials) || !self.allowCredentials \
            || !has(self.allowOrigins) || !('*' in self.allowOrigins)",
        holds: |cors| {
            cors["allowCredentials"] != true || !items(cors, "allowOrigins").iter().any(|any| any == "*")
        },
    },
    CrossFieldRule {
        on: "KubernetesWatchTriggerSpec",
        field: "type",
        message: "must be one of: pod, service, replicationcontroller, job",
        cel: "self.type.lowerAscii() in ['pod', 'service', 'replicationcontroller', 'job']",
        holds: |spec| WATCH_TYPES.iter().any(|known| known.eq_ignore_ascii_case(text(spec, "type"))),
    },
];

pub(crate) fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_default()
}

pub(crate) fn items<'a>(object: &'a Value, key: &str) -> &'a [Value] {
    object[key].as_array().map_or(&[], Vec::as_slice)
}

fn number(object: &Value, key: &str) -> i64 {
    object[key].as_i64().unwrap_or_default()
}

fn is_scaled(strategy: &Value) -> bool {
    matches!(text(strategy, "ExecutorType"), "newdeploy" | "container")
}
