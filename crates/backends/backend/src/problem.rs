//! Why a function, an environment or a build does not work.

use meitner_tenancy::Condition;
use serde::{Deserialize, Serialize};

/// Why something does not work, for its owner: a condition's reason, then the cause and the cure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
    /// The command that the message ends its first line with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cure: Option<String>,
}

impl Problem {
    /// Begins the message of [`Self::while_loading`].
    pub const WHILE_LOADING: &'static str = "while it loaded the function";

    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), cure: None }
    }

    /// The message's first line. The others are the program's own output.
    pub fn headline(&self) -> &str {
        self.message.split('\n').next().unwrap_or_default()
    }

    pub fn condition(&self, type_: &str) -> Condition {
        Condition::new(type_, false, self.reason.as_str(), &self.message)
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
        Self { reason: Reason::LoadFailed, message, ..self }
    }
}

macro_rules! reasons {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {
        /// A condition's reason. It is stored and sent as the variant's name.
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Reason {
            $($(#[$doc])* $name,)*
            /// Text from Kubernetes or storage that names no variant. Make it with `From`.
            #[serde(untagged)]
            Other(String),
        }

        impl Reason {
            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$name => stringify!($name),)*
                    Self::Other(text) => text,
                }
            }
        }

        impl From<&str> for Reason {
            fn from(text: &str) -> Self {
                match text {
                    $(stringify!($name) => Self::$name,)*
                    _ => Self::Other(text.to_owned()),
                }
            }
        }
    };
}

reasons! {
    /// The function's own code failed to load; another instance would do no better.
    LoadFailed,
    /// This instance died, was taken or is out of date; another one may well work.
    InstanceLost,
    /// The process exited, or a signal killed it.
    Crashed,
    // A function's instances and calls.
    OutOfMemory, OverLimit, CrashLoop, Loading, LoadTimedOut, CallsFailing, CallsTimingOut, NotReady,
    // Resources.
    Invalid, Undecodable, NotListed, NeedsCluster, TenantNotActive, TenantGone,
    FunctionNotFound, EnvironmentNotFound, PackageNotFound, SecretNotFound, ConfigMapNotFound,
    // Packages and builds.
    PackageInvalid, PackageEmpty, PackageBuildFailed, ChecksumMismatch, ArchiveNotFound, ArchiveTooLarge,
    FetchFailed, BuildPending, BuildFailed, BuildTimedOut, BuildsNotAllowed, NoBuilder, NoCode,
    // Starting a process.
    StartTimedOut, StartFailed, UnknownImage, ToolchainMissing, LibrariesMissing, MachineFault, NoIsolation,
    // Starting a pod.
    StartTimeout, InvalidPodSpec, PodRefused, PodSecurity, QuotaExceeded, Unschedulable, Evicted,
    ImagePullFailed, ContainerNotStarted, NotListening, AgentUnreachable, AuthorityUnusable,
    // The API server.
    ApiFailed, ApiTimedOut, InvalidSpec, Forbidden, MissingPermission, NotFound,
    // Ingresses and HTTPRoutes.
    NotRequested, InvalidIngressConfig, RouteNotAdmitted,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_is_a_plain_string_whether_or_not_it_is_known() {
        for (text, reason) in [("Crashed", Reason::Crashed), ("Newer", Reason::Other("Newer".into()))] {
            assert_eq!((reason.as_str(), &Reason::from(text)), (text, &reason));
            assert_eq!(serde_json::to_value(&reason).unwrap(), text);
            assert_eq!(serde_json::from_value::<Reason>(text.into()).unwrap(), reason);
        }
    }
}
