//! Running clients.

use std::{process::Stdio, time::Duration};

/// Long enough for a command that waits for a build.
const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct Output {
    pub command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub async fn of(command: std::process::Command) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let mut command = tokio::process::Command::from(command);
        let output =
            tokio::time::timeout(TIMEOUT, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
        let output = output.unwrap_or_else(|_| panic!("`{line}` did not end within {TIMEOUT:?}"));
        let output = output.unwrap_or_else(|error| panic!("cannot run `{line}`: {error}"));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            command: line,
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }

    pub fn is_ok(&self) -> bool {
        self.code == Some(0)
    }

    /// The stdout of a command that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        let Self { command, code, stdout, stderr } = &self;
        assert!(self.is_ok(), "`{command}` ended with {code:?}:\n{stdout}{stderr}");
        self.stdout
    }

    /// The stdout and stderr of a command that must have failed.
    #[track_caller]
    pub fn failed(self) -> String {
        assert!(!self.is_ok(), "`{}` should have failed:\n{}{}", self.command, self.stdout, self.stderr);
        self.stdout + &self.stderr
    }
}
