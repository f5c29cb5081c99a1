//! The seam between deciding what should run and running it, as processes or as pods.

mod builds;
mod code;
mod deployments;
mod instances;
mod logs;

pub use builds::{BuildJob, BuildRuntime, TenantBuilders};
pub use code::{Code, CodeStore, TenantCode};
pub use deployments::{Deployment, DeploymentState, Deployments, Workload};
pub use instances::{Claim, Files, Found, Holding, Instance, Runtime, Template, TenantRuntime};
pub use logs::{LogLine, LogQuery};
use serde::{Deserialize, Serialize};

/// Why something does not work, for its owner: a condition's reason, then the cause and the cure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub reason: String,
    pub message: String,
}

impl Problem {
    /// The function's own code failed to load; another instance would do no better.
    pub const LOAD_FAILED: &'static str = "LoadFailed";
    /// This instance died, was taken or is out of date; another one may well work.
    pub const INSTANCE_LOST: &'static str = "InstanceLost";

    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.to_owned(), message: message.into() }
    }
}

/// Told in plain words what a slow step is waiting for, such as an image pull or a library install.
pub type Progress = std::sync::Arc<dyn Fn(&str) + Send + Sync>;
