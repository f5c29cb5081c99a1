//! What the operator chooses, and what the system could give.

use std::{fmt, path::PathBuf};

use meitner_limits::Limits;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SandboxMode {
    /// Use the sandbox if the system has one.
    #[default]
    Auto,
    /// Refuse to start without it.
    Required,
    Off,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// Hidden from code. The backend keeps its files in `run` and `build-caches` there.
    pub data_dir: PathBuf,
    pub sandbox: SandboxMode,
    /// A program that answers `__sandbox` with [`meitner_sandbox::run`]. `None` is this program.
    pub supervisor: Option<PathBuf>,
    /// More paths that code must not see, even inside an interpreter's folder. Starts as the user's home.
    pub hidden: Vec<PathBuf>,
    /// The user and group ID that code runs as when the server is root. No account should have it.
    pub user: u32,
    /// The limits of tenants that set none.
    pub default_limits: Limits,
    /// Processes and threads of one instance.
    pub instance_processes: u64,
    /// Unpacked code that no instance uses, for each tenant.
    pub idle_code_bytes: u64,
    /// A tenant's download cache is emptied after a build that leaves it larger.
    pub build_cache_bytes: u64,
}

impl Settings {
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        // Service accounts have homes such as `/` and `/usr/sbin`.
        let system = ["/", "/bin", "/sbin", "/usr/bin", "/usr/sbin"].map(PathBuf::from);
        Self {
            data_dir: data_dir.into(),
            sandbox: SandboxMode::Auto,
            supervisor: None,
            hidden: std::env::home_dir().into_iter().filter(|home| !system.contains(home)).collect(),
            user: 65_123,
            default_limits: Limits::default(),
            instance_processes: 512,
            idle_code_bytes: 2 << 30,
            build_cache_bytes: 4 << 30,
        }
    }
}

/// What the start-up probe found. It displays as one line for the operator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// `lacking` names each lesser protection that the system does not have, and what follows from that.
    Sandboxed {
        lacking: Vec<String>,
    },
    Unavailable {
        why: String,
    },
    Off,
}

impl Isolation {
    pub fn is_sandboxed(&self) -> bool {
        matches!(self, Self::Sandboxed { .. })
    }
}

impl fmt::Display for Isolation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const RISK: &str = "functions and builds can do all that this user can";
        match self {
            Self::Sandboxed { lacking } if lacking.is_empty() => write!(formatter, "the sandbox is on"),
            Self::Sandboxed { lacking } => {
                write!(formatter, "the sandbox is on, without {}", lacking.join("; and without "))
            }
            Self::Unavailable { why } => write!(formatter, "there is no sandbox, so {RISK}: {why}"),
            Self::Off => write!(formatter, "the sandbox is off, so {RISK}"),
        }
    }
}
