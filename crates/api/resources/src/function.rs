//! The spec of a Function.

use std::time::Duration;

use serde_json::Value;

use crate::environment::count;
use crate::schema::Rule::{DefaultsTo, KeyedBy, Label, Min, NotNegative, OneOf, Pattern, SafePod};
use crate::{EnvironmentRef, Function, Resources, clamped_seconds};

objects! {
    pub struct FunctionSpec {
        pub environment: EnvironmentRef = Required "environment";
        pub package: FunctionPackage = Required "package";
        pub secrets: Vec<ObjectRef> = Optional "secrets" [KeyedBy("name")];
        pub configmaps: Vec<ObjectRef> = Optional "configmaps" [KeyedBy("name")];
        pub resources: Resources = Always "resources";
        pub invoke_strategy: InvokeStrategy = Required "InvokeStrategy";
        /// Seconds that a request may take; 60 if unset.
        pub function_timeout: i64 = Optional "functionTimeout" [NotNegative];
        /// Seconds before an idle instance is stopped; 120 if unset (containers: 60).
        pub idle_timeout: Option<i64> = Optional "idletimeout" [NotNegative];
        /// The most instances; 500 if unset.
        pub concurrency: i64 = Optional "concurrency" [NotNegative];
        /// Simultaneous requests per instance; 1 if unset.
        pub requests_per_pod: i64 = Optional "requestsPerPod" [NotNegative];
        /// An instance serves one request only.
        pub once_only: bool = Optional "onceOnly";
        /// Instances that are kept when idle.
        pub retain_pods: i64 = Optional "retainPods" [NotNegative];
        /// The pod of a container function.
        pub podspec: Option<Value> = Optional "podspec" [SafePod];
        /// If present, functionTimeout does not limit the response.
        pub streaming: Option<Streaming> = Optional "streaming";
        pub tool: Option<Tool> = Optional "tool";
    }

    pub struct FunctionPackage {
        pub package_ref: PackageRef = Always "packageref";
        /// The entry point.
        pub function_name: String = Optional "functionName";
    }

    pub struct PackageRef {
        pub namespace: String = Always "namespace";
        pub name: String = Optional "name" [Label];
        pub resource_version: String = Optional "resourceversion";
    }

    /// Names a Secret or a ConfigMap.
    pub struct ObjectRef {
        /// Empty, or the Function's own namespace.
        pub namespace: String = Required "namespace";
        pub name: String = Required "name" [Label];
    }

    pub struct InvokeStrategy {
        pub execution_strategy: ExecutionStrategy = Always "ExecutionStrategy";
        pub strategy_type: String = Always "StrategyType" [OneOf(&["", "execution"])];
    }

    pub struct ExecutionStrategy {
        /// poolmgr if unset.
        pub executor_type: String = Always "ExecutorType" [OneOf(&["", "poolmgr", "newdeploy", "container"])];
        pub min_scale: i64 = Always "MinScale" [NotNegative];
        pub max_scale: i64 = Always "MaxScale" [NotNegative];
        pub target_cpu_percent: i64 = Always "TargetCPUPercent" [NotNegative];
        /// Seconds that loading the function may take; at least 120.
        pub specialization_timeout: i64 = Always "SpecializationTimeout" [NotNegative];
        pub hpa_metrics: Vec<Value> = Optional "hpaMetrics";
        pub hpa_behavior: Option<Value> = Optional "hpaBehavior";
    }

    pub struct Streaming {
        pub protocol: String =
            Optional "protocol" [OneOf(&["auto", "sse", "chunked", "websocket"]), DefaultsTo("auto")];
        /// The longest silence; 60 if unset.
        pub idle_timeout_seconds: i64 = Optional "idleTimeoutSeconds" [Min(0)];
        /// The longest response; no limit if unset.
        pub max_duration_seconds: i64 = Optional "maxDurationSeconds" [Min(0)];
    }

    pub struct Tool {
        pub description: String = Optional "description";
        pub input_schema: Option<Value> = Optional "inputSchema";
        pub tool_name: String =
            Optional "toolName" [Pattern("^[a-zA-Z0-9_-]{1,64}$", "1 to 64 letters, digits, '_' and '-'")];
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum ExecutorType {
    #[default]
    PoolMgr,
    NewDeploy,
    Container,
}

impl ExecutorType {
    pub fn parse(text: &str) -> Option<Self> {
        [Self::PoolMgr, Self::NewDeploy, Self::Container].into_iter().find(|known| known.as_str() == text)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::PoolMgr => "poolmgr",
            Self::NewDeploy => "newdeploy",
            Self::Container => "container",
        }
    }
}

impl Function {
    pub fn strategy(&self) -> &ExecutionStrategy {
        &self.spec.invoke_strategy.execution_strategy
    }

    /// An unknown type counts as poolmgr here; `validate` reports it.
    pub fn executor_type(&self) -> ExecutorType {
        ExecutorType::parse(&self.strategy().executor_type).unwrap_or_default()
    }

    pub fn environment_name(&self) -> &str {
        &self.spec.environment.name
    }

    pub fn package_name(&self) -> &str {
        &self.spec.package.package_ref.name
    }

    pub fn entry_point(&self) -> &str {
        &self.spec.package.function_name
    }

    /// The deadline of a request.
    pub fn timeout(&self) -> Duration {
        clamped_seconds(positive_or(self.spec.function_timeout, 60))
    }

    pub fn idle_timeout(&self) -> Duration {
        let default = if self.executor_type() == ExecutorType::Container { 60 } else { 120 };
        clamped_seconds(self.spec.idle_timeout.unwrap_or(default))
    }

    pub fn specialization_timeout(&self) -> Duration {
        clamped_seconds(self.strategy().specialization_timeout.max(120))
    }

    /// The most instances of a poolmgr function.
    pub fn concurrency(&self) -> usize {
        count(positive_or(self.spec.concurrency, 500))
    }

    pub fn requests_per_pod(&self) -> usize {
        count(positive_or(self.spec.requests_per_pod, 1))
    }

    pub fn retain_pods(&self) -> usize {
        count(self.spec.retain_pods)
    }

    pub fn min_scale(&self) -> usize {
        count(self.strategy().min_scale)
    }

    /// At least 1, and at least [`Self::min_scale`].
    pub fn max_scale(&self) -> usize {
        count(self.strategy().max_scale).max(self.min_scale()).max(1)
    }
}

impl Streaming {
    /// The longest silence.
    pub fn idle_timeout(&self) -> Duration {
        clamped_seconds(positive_or(self.idle_timeout_seconds, 60))
    }

    pub fn max_duration(&self) -> Option<Duration> {
        (self.max_duration_seconds > 0).then(|| clamped_seconds(self.max_duration_seconds))
    }
}

fn positive_or(number: i64, default: i64) -> i64 {
    if number > 0 { number } else { default }
}
