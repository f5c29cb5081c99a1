//! The seam between deciding what should run and running it, as processes or as pods.

mod builds;
mod code;
mod deployments;
mod instances;
mod logs;

pub use builds::{BuildJob, BuildRuntime, TenantBuilders};
pub use code::{Code, CodeStore, TenantCode};
pub use deployments::{Deployment, DeploymentState, Deployments, Restart, Workload};
pub use instances::{Claim, Files, Found, Holding, Instance, Runtime, Template, TenantRuntime};
pub use logs::{LogLine, LogQuery};
use serde::{Deserialize, Serialize};

/// Why something does not work, for its owner: a condition's reason, then the cause and the cure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub reason: String,
    pub message: String,
    /// The command that the message ends its first line with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl Problem {
    /// The function's own code failed to load; another instance would do no better.
    pub const LOAD_FAILED: &'static str = "LoadFailed";
    /// This instance died, was taken or is out of date; another one may well work.
    pub const INSTANCE_LOST: &'static str = "InstanceLost";
    /// The process exited, or a signal killed it.
    pub const CRASHED: &'static str = "Crashed";
    pub const OUT_OF_MEMORY: &'static str = "OutOfMemory";
    /// Begins the message of [`Self::while_loading`].
    pub const WHILE_LOADING: &'static str = "while it loaded the function";

    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self { reason: reason.to_owned(), message: message.into(), cure: None }
    }

    /// The message's first line. The others are the program's own output.
    pub fn headline(&self) -> &str {
        self.message.split('\n').next().unwrap_or_default()
    }

    /// Adds words to the first line.
    #[must_use]
    pub fn continued(mut self, words: &str) -> Self {
        let end = self.headline().len();
        self.message.insert_str(end, words);
        self
    }

    #[must_use]
    pub fn cured_by(self, command: String) -> Self {
        let problem = self.continued(&format!(": `{command}`"));
        Self { cure: Some(command), ..problem }
    }

    /// The message without its command, for where that is shown apart.
    pub fn cause(&self) -> String {
        let without = |command| self.message.replacen(&format!(": `{command}`"), ".", 1);
        self.cure.as_ref().map_or_else(|| self.message.clone(), without)
    }

    /// An instance's end, as the cause of a failed load.
    #[must_use]
    pub fn while_loading(self) -> Self {
        let message = format!("{}, {self}", Self::WHILE_LOADING);
        Self { reason: Self::LOAD_FAILED.to_owned(), message, ..self }
    }
}

/// Told in plain words what a slow step is waiting for, such as an image pull or a library install.
pub type Progress = std::sync::Arc<dyn Fn(&str) + Send + Sync>;
