//! The supervisor of one program on one machine, run as `<meitner> __sandbox`.
//!
//! ```text
//! server ── socket ── supervisor ── init ── program ── its children
//!                                   └──── in the sandbox ────┘
//! ```
//!
//! A program may instead be forked into the sandbox by a zygote outside; see `zygote`.
//!
//! The supervisor ends everything when its socket closes. That also happens when the server is killed,
//! and, unlike a parent-death signal, does not depend on which of the server's threads started it.

mod broker;
mod cgroup;
mod confined;
mod descriptors;
mod filesystem;
mod filter;
pub mod gateway;
mod init;
mod landlocked;
mod network;
pub mod protocol;
mod restrict;
mod supervisor;
mod unconfined;
mod zygote;

use std::{
    fmt::Display,
    io::{self, PipeWriter},
    os::fd::OwnedFd,
    process::ExitCode,
};

use protocol::{Exit, Placement};
use rustix::process::Pid;

/// The first argument that makes the program a supervisor.
pub const COMMAND: &str = "__sandbox";

/// Call it before any thread starts. The commands come on standard input. Standard error is the
/// [`gateway`], if the plan has a broker.
pub fn run() -> ExitCode {
    match supervisor::supervise() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{COMMAND} is for the server's own use, and failed: {error}");
            ExitCode::FAILURE
        }
    }
}

/// What surrounds the program: a sandbox, or only a folder.
trait Isolator {
    /// Called in init. `broker` is the socket that takes the filter's descriptor.
    fn enter(&mut self, broker: Option<OwnedFd>) -> io::Result<()>;

    /// Called in init after `enter`. Has the plan's zygote fork the program, and waits for its end.
    /// Gives `ready` back if there is no zygote.
    fn fork_from_zygote(&mut self, ready: PipeWriter) -> Result<io::Result<Exit>, PipeWriter> {
        Err(ready)
    }

    fn place(&self, placement: &Placement) -> io::Result<()>;

    /// Returns when init and all below it are gone.
    fn end(&mut self, init: Pid);
}

trait Context<T> {
    /// Says which step failed.
    fn step(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn step(self, what: impl Display) -> io::Result<T> {
        self.map_err(Into::into)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot {what}: {error}")))
    }
}
