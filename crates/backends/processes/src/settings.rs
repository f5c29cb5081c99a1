//! What the operator chooses, and what the system could give.

use std::{fmt, net::SocketAddr, path::PathBuf};

use meitner_limits::Limits;
use meitner_sandbox::protocol::Method;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SandboxMode {
    /// The best that the system has. If that cannot keep tenants apart, only one tenant's code runs.
    #[default]
    On,
    /// The same, but every tenant's code runs.
    TrustTenants,
    /// Refuse to start if anything is lacking.
    Required,
    Off,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// Hidden from code. The backend keeps its files in `run` and `build-caches` there.
    pub data_dir: PathBuf,
    pub sandbox: SandboxMode,
    /// Tried in this order.
    pub methods: &'static [Method],
    /// Open to code, although it is on this machine.
    pub public_listener: Option<SocketAddr>,
    /// Outgoing sockets of all tenants together. Starts as the number of ports that Linux hands out.
    pub sockets: u64,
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
            sandbox: SandboxMode::On,
            methods: &[Method::Namespaces, Method::HostNetwork, Method::Landlock],
            public_listener: None,
            sockets: 28_000,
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
    /// `lacking` names each protection that the system does not have, its cure, and what follows.
    Sandboxed {
        method: Method,
        lacking: Vec<String>,
    },
    Off,
}

impl Isolation {
    pub fn method(&self) -> Option<Method> {
        match self {
            Self::Sandboxed { method, .. } => Some(*method),
            Self::Off => None,
        }
    }

    pub fn lacking(&self) -> &[String] {
        match self {
            Self::Sandboxed { lacking, .. } => lacking,
            Self::Off => &[],
        }
    }
}

impl fmt::Display for Isolation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sandboxed { lacking, .. } if lacking.is_empty() => write!(formatter, "the sandbox is on"),
            Self::Sandboxed { lacking, .. } => {
                write!(formatter, "the sandbox is on, without {}", lacking.join("; and without "))
            }
            Self::Off => {
                write!(formatter, "the sandbox is off, so functions and builds can do all that this user can")
            }
        }
    }
}
