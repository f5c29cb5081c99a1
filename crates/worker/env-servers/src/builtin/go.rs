//! Starts a built Go function and hands it the listening socket. `environments/go/server` is the other side.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::fs::Access;
use rustix::io::{FdFlags, fcntl_setfd};
use tempfile::TempPath;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStderr, Command};

use super::listener::Listener;
use super::{SpecializeBody, first_bytes};
use crate::READY_FD_VARIABLE;

const START_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_CAUSE: usize = 32 << 10;
const CURE: &str = "give the function its source (--src) in an Environment with a builder";

pub(super) struct Program {
    child: Child,
    stderr: ChildStderr,
    /// The program writes a byte here once it serves, and exits when this end closes.
    lifeline: UnixStream,
    _copy: Option<TempPath>,
}

impl Program {
    pub async fn start(load: &SpecializeBody, listener: &Listener) -> Result<Program, String> {
        let path = find(&load.filepath)?;
        let mut program = Program::spawn(&path, &load.entry_point, listener)
            .map_err(|error| format!("cannot run {}: {error}", path.display()))?;
        let mut cause = Vec::new();
        let serving = async {
            tokio::select! {
                Ok(_) = program.lifeline.read_u8() => true,
                () = relay(&mut program.stderr, &mut cause) => false,
            }
        };
        match tokio::time::timeout(START_TIMEOUT, serving).await {
            Ok(true) => Ok(program),
            _ if cause.is_empty() => {
                Err(format!("{} did not start. A Go plugin cannot run here: {CURE}", path.display()))
            }
            _ => Err(String::from_utf8_lossy(&cause).into_owned()),
        }
    }

    fn spawn(path: &Path, entry_point: &str, listener: &Listener) -> io::Result<Program> {
        let copy = executable_copy(path)?;
        let (lifeline, theirs) = UnixStream::pair()?;
        let socket = listener.duplicate()?;
        fcntl_setfd(&socket, FdFlags::empty())?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        let mut child = Command::new(copy.as_deref().unwrap_or(path))
            .env_remove(READY_FD_VARIABLE)
            .env("MEITNER_HANDLER", entry_point)
            .env("MEITNER_LISTENER_FD", socket.as_raw_fd().to_string())
            .env("MEITNER_LIFELINE_FD", theirs.as_raw_fd().to_string())
            .stdin(Stdio::null())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let stderr = child.stderr.take().ok_or_else(|| io::Error::other("no standard error"))?;
        Ok(Program { child, stderr, lifeline, _copy: copy })
    }

    /// Relays the program's log until it ends, and says how it ended.
    pub async fn wait(mut self) -> io::Error {
        let mut unused = Vec::new();
        let status = tokio::select! {
            biased;
            () = relay(&mut self.stderr, &mut unused) => self.child.wait().await,
            status = self.child.wait() => {
                let _ = tokio::time::timeout(Duration::from_millis(100), relay(&mut self.stderr, &mut unused)).await;
                status
            }
        };
        status.map_or_else(|error| error, |status| io::Error::other(format!("the function ended ({status})")))
    }
}

/// Copies the program's standard error to ours, keeping its start.
async fn relay(stderr: &mut ChildStderr, start: &mut Vec<u8>) {
    let mut buffer = Vec::with_capacity(8192);
    while let Ok(1..) = stderr.read_buf(&mut buffer).await {
        let _ = io::stderr().write_all(&buffer);
        if start.len() < MAX_CAUSE {
            start.extend_from_slice(&buffer);
        }
        buffer.clear();
    }
}

/// The file itself, or a folder's first program by name.
fn find(path: &Path) -> Result<PathBuf, String> {
    let mut candidates: Vec<PathBuf> = match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => vec![path.to_owned()],
        Err(error) => return Err(format!("cannot read {}: {error}", path.display())),
    };
    candidates.sort();
    candidates
        .into_iter()
        .find(|file| first_bytes(file).is_ok_and(|start| start.starts_with(b"\x7fELF")))
        .ok_or_else(|| format!("the package holds no compiled Go program: {CURE}"))
}

/// Archives often lose the execute bit, and the code may be read-only.
pub(super) fn executable_copy(path: &Path) -> io::Result<Option<TempPath>> {
    if rustix::fs::access(path, Access::EXEC_OK).is_ok() {
        return Ok(None);
    }
    let copy = tempfile::NamedTempFile::new()?.into_temp_path();
    fs::copy(path, &copy)?;
    fs::set_permissions(&copy, Permissions::from_mode(0o700))?;
    Ok(Some(copy))
}
