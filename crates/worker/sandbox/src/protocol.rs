//! What server and supervisor say to each other, one JSON value a line:
//! first a [`Plan`], then [`Placement`]s; [`Report`]s come back.

use std::{collections::BTreeMap, io, path::PathBuf};

use meitner_packaging::files::{self, Files};
use serde::{Deserialize, Serialize};

/// Names the descriptor to which the program writes one byte once it listens.
pub const READY_VARIABLE: &str = "MEITNER_READY_FD";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    pub name: String,
    pub namespace: String,
    /// The program's own folder on the host. Without a sandbox it is removed at the end, unless kept.
    pub folder: PathBuf,
    pub keep_folder: bool,
    /// The folder from which a [`Placement`] takes code.
    pub code_cache: Option<PathBuf>,
    /// These four are as the program sees them.
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub variables: BTreeMap<String, String>,
    pub working_folder: PathBuf,
    /// The socket of a running copy of `program` that forks into the sandbox, which is far quicker than
    /// a start. If it does not answer, `program` is started.
    pub zygote: Option<PathBuf>,
    /// The files by which the supervisor joins its cgroups.
    pub supervisor_cgroups: Vec<PathBuf>,
    pub confinement: Option<Confinement>,
}

impl Plan {
    /// Otherwise `folder` stands in for the root that holds `userfunc`, `secrets` and `configs`.
    pub fn has_own_root(&self) -> bool {
        self.confinement.as_ref().is_some_and(|it| it.method.has_own_root())
    }

    pub fn is_brokered(&self) -> bool {
        self.confinement.as_ref().is_some_and(|it| it.method.is_brokered())
    }
}

/// The ways to confine a program, the best first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    #[default]
    Namespaces,
    /// Namespaces for all but the network, where system calls cannot be brokered.
    HostNetwork,
    /// Where no namespaces can be made.
    Landlock,
}

impl Method {
    pub fn has_own_root(self) -> bool {
        self != Self::Landlock
    }

    pub fn is_brokered(self) -> bool {
        self != Self::HostNetwork
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Confinement {
    pub method: Method,
    /// Host paths shown read-only at the same place, besides the system's programs and libraries.
    pub readable: Vec<PathBuf>,
    /// Host folders, each with the place where it is shown writable.
    pub writable: Vec<(PathBuf, PathBuf)>,
    /// Host paths that stay out of sight even inside a readable folder.
    pub hidden: Vec<PathBuf>,
    /// The user and group ID to change to. Set if, and only if, the server is root and makes namespaces.
    pub user: Option<u32>,
    pub memory_bytes: Option<u64>,
    /// Processes and threads together.
    pub processes: u64,
    /// The files by which the program joins its cgroups. Without any, resource limits stand in.
    pub cgroups: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct Placement {
    /// A file or folder in the plan's `code_cache`.
    pub code: String,
    pub environment_version: i64,
    #[serde(with = "files")]
    pub secrets: Files,
    #[serde(with = "files")]
    pub config_maps: Files,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// Init is in the sandbox.
    Entered,
    Listening,
    Placed(Result<(), String>),
    /// The last report, sent when no process is left.
    Ended(Exit),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    NotStarted(String),
    Exited(i32),
    Signalled(i32),
    Stopped,
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
