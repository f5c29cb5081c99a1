//! The environment servers and build scripts that ship inside the binary, and how to start them on
//! this machine. `docs/environments.md` states the contract that every server keeps.

mod builtin;
mod files;
mod index_settings;
mod kind;
mod launch;
mod libraries;
pub mod specialize;
mod toolchain;

pub use builtin::run_builtin;
pub use index_settings::{NPM_SCOPES_VARIABLE, files_with_passwords};
pub use kind::{Kind, RUNTIME_ANNOTATION};
pub use launch::{Launch, Servers};

/// The first argument with which a binary is asked to hand the rest to [`run_builtin`].
pub const SERVER_COMMAND: &str = "__server";
/// Makes the Python server a zygote that forks instances into sandboxes, at its socket's request.
pub const ZYGOTE_FLAG: &str = "--zygote";
/// Names the Unix socket that a server listens on instead of TCP.
pub const SOCKET_VARIABLE: &str = "MEITNER_SOCKET";
/// Names the descriptor to which a server writes one byte once it listens.
pub const READY_FD_VARIABLE: &str = "MEITNER_READY_FD";
/// Marks a failed load that [`Servers::install_libraries`] cures.
pub const MISSING_LIBRARY_HEADER: &str = "x-meitner-missing-library";

/// Why a server or a build cannot start. The text names the cause and the cure.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{problem}: install {wanted} on the PATH of `meitner serve`")]
    Toolchain { problem: String, wanted: &'static str },
    #[error("cannot install the libraries of the {kind} environment: {cause}")]
    Libraries { kind: Kind, cause: String },
}
