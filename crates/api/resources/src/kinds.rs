//! The nine kinds. Each is `{ metadata, spec, status }` and a `kube::Resource`.

use serde_json::{Map, Value};

use crate::field::{Field, mapping, put, take};
use crate::schema::Rule::{Immutable, Label};
use crate::schema::{Presence, Shape};
use crate::{
    CanaryConfigSpec, CanaryConfigStatus, EnvironmentSpec, FunctionSpec, HttpTriggerSpec,
    KubernetesWatchTriggerSpec, MessageQueueTriggerSpec, ObjectMeta, PackageSpec, PackageStatus, Status,
    TimeTriggerSpec, Violation,
};

pub const GROUP: &str = "fission.io";
pub const VERSION: &str = "v1";
pub const API_VERSION: &str = "fission.io/v1";

/// A row of [`KINDS`].
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub kind: &'static str,
    pub plural: &'static str,
    pub short_names: &'static [&'static str],
    /// False for a kind of cluster scope.
    pub namespaced: bool,
    pub spec: Shape,
    pub status: Shape,
    review: fn(Value) -> Result<Review, Violation>,
}

/// What [`Kind::review`] found.
#[derive(Clone, Debug)]
pub struct Review {
    /// The object as its type writes it.
    pub object: Value,
    pub violations: Vec<Violation>,
    pub warnings: Vec<Violation>,
}

impl Kind {
    /// Finds a kind by its name, plural or short name, in any case.
    pub fn find(name: &str) -> Option<&'static Kind> {
        KINDS.iter().find(|row| {
            [row.kind, row.plural].iter().chain(row.short_names).any(|known| known.eq_ignore_ascii_case(name))
        })
    }

    /// Reads and validates an object of this kind, for callers that handle every kind alike.
    pub fn review(&self, object: Value) -> Result<Review, Violation> {
        (self.review)(object)
    }

    pub fn singular(&self) -> String {
        self.kind.to_ascii_lowercase()
    }
}

trait Scope {
    const NAMESPACED: bool;
}

impl Scope for k8s_openapi::NamespaceResourceScope {
    const NAMESPACED: bool = true;
}

impl Scope for k8s_openapi::ClusterResourceScope {
    const NAMESPACED: bool = false;
}

kinds! {
    /// A language runtime, and the builder for its sources.
    Environment(EnvironmentSpec, Status) = "Environment" "environments" [] NamespaceResourceScope;
    /// Code: its source, and what runs.
    Package(PackageSpec, PackageStatus) = "Package" "packages" ["pkg"] NamespaceResourceScope;
    /// An entry point of a Package, and how it is run.
    Function(FunctionSpec, Status) = "Function" "functions" ["fn"] NamespaceResourceScope;
    /// A route to a Function.
    HttpTrigger(HttpTriggerSpec, Status) = "HTTPTrigger" "httptriggers" [] NamespaceResourceScope;
    /// Calls a Function on a schedule.
    TimeTrigger(TimeTriggerSpec, Status) = "TimeTrigger" "timetriggers" [] NamespaceResourceScope;
    /// Calls a Function when Kubernetes objects change.
    KubernetesWatchTrigger(KubernetesWatchTriggerSpec, Status) =
        "KubernetesWatchTrigger" "kuberneteswatchtriggers" [] NamespaceResourceScope;
    /// Calls a Function for each message of a topic.
    MessageQueueTrigger(MessageQueueTriggerSpec, Status) =
        "MessageQueueTrigger" "messagequeuetriggers" [] NamespaceResourceScope;
    /// Moves a route's traffic to a new Function in steps.
    CanaryConfig(CanaryConfigSpec, CanaryConfigStatus) = "CanaryConfig" "canaryconfigs" [] NamespaceResourceScope;
    /// Makes a namespace a tenant.
    FissionTenant(FissionTenantSpec, Status) = "FissionTenant" "fissiontenants" ["ftenant"] ClusterResourceScope;
}

objects! {
    pub struct FissionTenantSpec {
        /// The namespace to manage.
        pub namespace: String = Required "namespace" [Label, Immutable];
        pub function_namespace: String = Optional "functionNamespace" [Label];
        pub builder_namespace: String = Optional "builderNamespace" [Label];
    }
}
