//! Installs, on demand, the libraries that Fission's images preinstall.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::Command;

use crate::{Error, Kind, Launch, Servers, files};

const INSTALL_TIMEOUT: Duration = Duration::from_secs(600);
const LINES_IN_ERROR: usize = 10;
const MAX_OUTPUT: u64 = 16 << 20;

impl Servers {
    /// Installs the kind's libraries with `build` unless they are there, giving `progress` each line of output.
    /// Concurrent callers wait for one installation. A failed or cancelled one leaves nothing behind.
    pub async fn install_libraries(
        &self,
        kind: Kind,
        build: &Launch,
        mut progress: impl FnMut(&str) + Send,
    ) -> Result<(), Error> {
        let fail = |cause: String| Error::Libraries { kind, cause };
        let servers = self.clone();
        let libraries = tokio::task::spawn_blocking(move || servers.libraries(kind));
        let Some((target, list)) = libraries.await.map_err(|error| fail(error.to_string()))?? else {
            return Ok(());
        };
        let install = async {
            let _alone = self.resolved(kind).installing.lock().await;
            if target.is_dir() {
                return Ok(());
            }
            progress(&format!("Installing the libraries of the {kind} environment"));
            let scratch = tempfile::tempdir_in(self.dir())?;
            let (source, built) = (scratch.path().join("source"), scratch.path().join("built"));
            std::fs::create_dir(&source)?;
            std::fs::write(
                source.join(if kind == Kind::Node { "package.json" } else { "requirements.txt" }),
                list,
            )?;
            run_build(build, scratch.path(), &source, &built, &mut progress).await?;
            files::publish(&built, &target)
        };
        match tokio::time::timeout(INSTALL_TIMEOUT, install).await {
            Ok(result) => result.map_err(|error| fail(error.to_string())),
            Err(_) => Err(fail(format!(
                "not done after {INSTALL_TIMEOUT:?}; check that the package index is reachable"
            ))),
        }
    }
}

async fn run_build(
    build: &Launch,
    home: &Path,
    source: &Path,
    built: &Path,
    progress: &mut (impl FnMut(&str) + Send),
) -> io::Result<()> {
    let (output, writer) = io::pipe()?;
    let mut child = Command::new("/bin/sh")
        .arg(&build.program)
        .env_clear()
        .envs(build.env.iter().cloned())
        .envs([("HOME", home), ("TMPDIR", home), ("SRC_PKG", source), ("DEPLOY_PKG", built)])
        .current_dir(source)
        .stdin(Stdio::null())
        .stdout(writer.try_clone()?)
        .stderr(writer)
        .process_group(0)
        .spawn()?;
    let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    let kill_on_drop =
        group.map(|group| scopeguard::guard(group, |it| _ = kill_process_group(it, Signal::KILL)));
    let output = pipe::Receiver::from_owned_fd(OwnedFd::from(output))?;
    let mut lines = BufReader::new(output.take(MAX_OUTPUT)).split(b'\n');
    let mut last_lines = VecDeque::new();
    while let Some(line) = lines.next_segment().await? {
        let line = String::from_utf8_lossy(&line).into_owned();
        progress(&line);
        if last_lines.len() == LINES_IN_ERROR {
            last_lines.pop_front();
        }
        last_lines.push_back(line);
    }
    drop(lines);
    let status = child.wait().await?;
    kill_on_drop.map(scopeguard::ScopeGuard::into_inner);
    if status.success() {
        return Ok(());
    }
    Err(io::Error::other(format!("{status}\n{}", Vec::from(last_lines).join("\n"))))
}
