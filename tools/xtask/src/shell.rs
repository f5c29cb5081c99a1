//! Running other programs.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("xtask is in the repository")
}

pub fn target(folder: &str) -> PathBuf {
    root().join("target").join(folder)
}

/// A command that also finds the programs in `target/tools`.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", std::env::join_paths(search_path()).unwrap_or_default());
    // `cargo run` sets these, and build scripts that watch them would otherwise build again.
    for (name, _) in std::env::vars_os() {
        let set_by_cargo = ["CARGO_PKG_", "CARGO_MANIFEST_"];
        if set_by_cargo.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

pub fn is_installed(program: &str) -> bool {
    search_path().iter().any(|folder| folder.join(program).is_file())
}

fn search_path() -> Vec<PathBuf> {
    let own = std::env::var_os("PATH").unwrap_or_default();
    let tools = ["conda/bin", "debian/usr/bin", "python/bin"].map(|folder| target("tools").join(folder));
    std::env::split_paths(&own).chain(tools).collect()
}

pub trait Run {
    /// Shows the command and its output, and fails if it does.
    fn run(&mut self) -> Result<()>;
    /// Returns what it printed, and fails if it does.
    fn read(&mut self) -> Result<String>;
    fn succeeds(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let (line, started) = (command_line(self), Instant::now());
        eprintln!("==> {line}");
        let status = self.status().with_context(|| format!("cannot start `{line}`; is it installed?"))?;
        ensure!(status.success(), "`{line}` failed ({status})");
        eprintln!("    took {} s", started.elapsed().as_secs());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let line = command_line(self);
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot start `{line}`; is it installed?"))?;
        ensure!(output.status.success(), "`{line}` failed ({})", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    fn succeeds(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

fn command_line(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}
