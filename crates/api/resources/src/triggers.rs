//! The specs of time, watch and message-queue triggers, and of canary rollouts.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;

use crate::schema::Rule::{DefaultsTo, KeyedBy, Label, NotNegative, OneOf};
use crate::{CanaryConfig, StoredCondition, TimeTrigger, parse_go_duration};

/// What a watch trigger can watch; `spec.type` is one of these in any case.
pub const WATCH_TYPES: &[&str] = &["pod", "service", "replicationcontroller", "job"];

objects! {
    /// Names functions of the trigger's own namespace.
    pub struct FunctionRef {
        pub type_: String = Required "type" [OneOf(&["name", "function-weights"])];
        pub name: String = Required "name";
        /// Each function's share of the requests.
        pub function_weights: BTreeMap<String, i64> = Always "functionweights" [NotNegative];
    }

    pub struct TimeTriggerSpec {
        /// Five fields, six with seconds first, or a descriptor such as @hourly or @every 5m.
        pub cron: String = Required "cron";
        pub function_ref: FunctionRef = Required "functionref";
        pub method: String = Optional "method" [DefaultsTo("POST")];
        pub subpath: String = Optional "subpath" [DefaultsTo("/")];
    }

    pub struct KubernetesWatchTriggerSpec {
        /// The trigger's own namespace.
        pub namespace: String = Required "namespace" [Label];
        /// pod, service, replicationcontroller or job.
        pub type_: String = Required "type";
        pub label_selector: BTreeMap<String, String> = Always "labelselector";
        pub function_ref: FunctionRef = Required "functionref";
    }

    pub struct MessageQueueTriggerSpec {
        pub function_ref: FunctionRef = Always "functionref";
        pub mqt_kind: String = Optional "mqtkind";
        pub message_queue_type: String = Always "messageQueueType";
        pub topic: String = Required "topic";
        pub response_topic: String = Optional "respTopic";
        pub error_topic: String = Always "errorTopic";
        pub max_retries: i64 = Always "maxRetries" [NotNegative];
        pub content_type: String = Always "contentType";
        pub polling_interval: Option<i64> = Optional "pollingInterval" [NotNegative];
        pub cooldown_period: Option<i64> = Optional "cooldownPeriod" [NotNegative];
        pub min_replica_count: Option<i64> = Optional "minReplicaCount" [NotNegative];
        pub max_replica_count: Option<i64> = Optional "maxReplicaCount" [NotNegative];
        pub metadata: BTreeMap<String, String> = Always "metadata";
        pub secret: String = Optional "secret";
        pub podspec: Option<Value> = Optional "podspec";
    }

    pub struct CanaryConfigSpec {
        /// An HTTPTrigger with function weights.
        pub trigger: String = Required "trigger";
        pub new_function: String = Required "newfunction";
        pub old_function: String = Required "oldfunction";
        /// Percentage points moved per step.
        pub weight_increment: i64 = Always "weightincrement" [NotNegative];
        /// The length of a step, such as 2m.
        pub duration: String = Always "duration" [NotNegative];
        /// The percentage of failures above which the rollout is undone.
        pub failure_threshold: i64 = Always "failurethreshold" [NotNegative];
        pub failure_type: String = Always "failureType";
    }

    pub struct CanaryConfigStatus {
        /// pending, succeeded, failed or aborted.
        pub status: String = Always "status";
        pub conditions: Vec<StoredCondition> = Optional "conditions" [KeyedBy("type")];
    }
}

impl FunctionRef {
    pub fn by_name(name: impl Into<String>) -> Self {
        Self { type_: "name".to_owned(), name: name.into(), ..Self::default() }
    }

    pub fn by_weights(function_weights: BTreeMap<String, i64>) -> Self {
        Self { type_: "function-weights".to_owned(), function_weights, ..Self::default() }
    }

    pub fn is_weighted(&self) -> bool {
        self.type_ == "function-weights"
    }

    /// Every function that it names, also those of weight 0.
    pub fn names(&self) -> Vec<&str> {
        if self.is_weighted() {
            return self.function_weights.keys().map(String::as_str).collect();
        }
        vec![&self.name]
    }
}

impl TimeTrigger {
    pub fn method(&self) -> &str {
        if self.spec.method.is_empty() { "POST" } else { &self.spec.method }
    }

    pub fn subpath(&self) -> &str {
        if self.spec.subpath.is_empty() { "/" } else { &self.spec.subpath }
    }
}

impl CanaryConfig {
    /// The length of a step; `None` if it is not a duration above zero, which `validate` reports.
    pub fn interval(&self) -> Option<Duration> {
        parse_go_duration(&self.spec.duration).ok().filter(|interval| !interval.is_zero())
    }

    /// Whether the rollout has yet to end.
    pub fn is_pending(&self) -> bool {
        matches!(self.status.status.as_str(), "" | "pending")
    }
}
