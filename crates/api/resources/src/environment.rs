//! The spec of an Environment.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;

use crate::schema::Rule::{Immutable, Max, Min, OneOf, SafeContainer, SafePod};
use crate::{Environment, Quantity, clamped_seconds};

objects! {
    pub struct EnvironmentSpec {
        /// 1: a single file. 2: archives, entry points and a builder. 3: as 2, and poolsize counts.
        pub version: i64 = Required "version" [Min(1), Max(3), Immutable];
        pub runtime: EnvironmentRuntime = Required "runtime";
        pub builder: EnvironmentBuilder = Always "builder";
        pub allowed_functions_per_container: String =
            Optional "allowedFunctionsPerContainer" [OneOf(&["single", "infinite"])];
        pub allow_access_to_external_network: bool = Optional "allowAccessToExternalNetwork";
        pub resources: Resources = Always "resources";
        /// How many warm instances wait for a function.
        pub poolsize: i64 = Optional "poolsize" [Min(0)];
        /// Seconds that an instance gets to stop.
        pub termination_grace_period: i64 = Optional "terminationGracePeriod" [Min(0)];
        /// Hand the archive to the runtime without unpacking it.
        pub keep_archive: bool = Always "keeparchive";
        pub image_pull_secret: String = Always "imagepullsecret";
    }

    pub struct EnvironmentRuntime {
        pub image: String = Required "image";
        /// Merged into the runtime container.
        pub container: Option<Value> = Optional "container" [SafeContainer];
        /// Merged into the pod.
        pub podspec: Option<Value> = Optional "podspec" [SafePod];
    }

    pub struct EnvironmentBuilder {
        /// Without an image there is no builder.
        pub image: String = Optional "image";
        pub command: String = Optional "command";
        pub container: Option<Value> = Optional "container" [SafeContainer];
        pub podspec: Option<Value> = Optional "podspec" [SafePod];
    }

    /// Kubernetes' ResourceRequirements.
    pub struct Resources {
        pub limits: BTreeMap<String, Quantity> = Optional "limits";
        pub requests: BTreeMap<String, Quantity> = Optional "requests";
    }
}

impl Environment {
    /// How many warm instances to keep. With 0, instances start on demand.
    pub fn pool_size(&self) -> usize {
        if self.is_shared_by_functions() {
            1
        } else if self.spec.version < 3 {
            3
        } else {
            count(self.spec.poolsize)
        }
    }

    /// Whether `allowedFunctionsPerContainer` is `infinite`.
    pub fn is_shared_by_functions(&self) -> bool {
        self.spec.allowed_functions_per_container == "infinite"
    }

    pub fn has_builder(&self) -> bool {
        self.spec.version > 1 && !self.spec.builder.image.is_empty()
    }

    pub fn termination_grace_period(&self) -> Duration {
        clamped_seconds(self.spec.termination_grace_period)
    }
}

/// A user's number as a count that fits an `i32`, so that sums of counts cannot overflow.
pub(crate) fn count(number: i64) -> usize {
    number.clamp(0, i32::MAX.into()) as usize
}
