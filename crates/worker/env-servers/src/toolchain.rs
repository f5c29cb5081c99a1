//! Finds the host's real interpreters and compilers, also behind version managers' shims.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::Error;

const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone)]
pub(crate) struct Toolchain {
    pub program: PathBuf,
    pub version: String,
}

/// How to ask a tool for two lines: where it really is, and its version.
pub(crate) struct Probe {
    command: &'static str,
    args: &'static [&'static str],
    /// The program's path below the reported one, if that is a folder.
    program: Option<&'static str>,
    min_version: (u32, u32),
    wanted: &'static str,
}

pub(crate) const PYTHON: Probe = Probe {
    command: "python3",
    args: &["-ISc", "import sys; print(sys.executable); print('%d.%d' % sys.version_info[:2])"],
    program: None,
    min_version: (3, 9),
    wanted: "Python 3.9 or newer (python3)",
};
pub(crate) const NODE: Probe = Probe {
    command: "node",
    args: &["-p", "process.execPath + '\\n' + process.versions.node"],
    program: None,
    min_version: (18, 0),
    wanted: "Node.js 18 or newer (node)",
};
pub(crate) const GO: Probe = Probe {
    command: "go",
    args: &["env", "GOROOT", "GOVERSION"],
    program: Some("bin/go"),
    min_version: (1, 18),
    wanted: "Go 1.18 or newer (go)",
};

impl Probe {
    pub fn run(&self) -> Result<Toolchain, Error> {
        let fail = |problem| Error::Toolchain { problem, wanted: self.wanted };
        let answer = output_of(Command::new(self.command).args(self.args))
            .map_err(|cause| fail(format!("cannot run {} ({cause})", self.command)))?;
        let (place, version) = answer.trim().split_once('\n').unwrap_or_default();
        let mut numbers = version.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok());
        if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < self.min_version {
            return Err(fail(format!("{} has version {version:?}", self.command)));
        }
        let program = self.program.map_or_else(|| PathBuf::from(place), |name| Path::new(place).join(name));
        let program = program
            .canonicalize()
            .map_err(|error| fail(format!("cannot find {} ({error})", program.display())))?;
        Ok(Toolchain { program, version: version.to_owned() })
    }
}

impl Toolchain {
    pub fn bin(&self) -> &Path {
        self.program.parent().unwrap_or(&self.program)
    }

    /// The installation's prefix, or only its code where the prefix also holds the user's own files.
    pub fn folders(&self) -> Vec<PathBuf> {
        let prefix = self.bin().parent().unwrap_or(self.bin());
        if holds_private_files(prefix) {
            let code = [self.program.clone(), prefix.join("lib")];
            return code.into_iter().filter(|path| path.exists()).collect();
        }
        vec![prefix.to_owned()]
    }
}

pub(crate) fn holds_private_files(path: &Path) -> bool {
    path.parent().is_none() || std::env::home_dir().is_some_and(|home| home.join(".local").starts_with(path))
}

/// Runs a short command outside any project folder, whose files could change the answer.
pub(crate) fn output_of(command: &mut Command) -> std::io::Result<String> {
    let mut output = tempfile::tempfile()?;
    let mut child = command
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(Stdio::null())
        .spawn()?;
    let started = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if started.elapsed() > PROBE_TIMEOUT {
            child.kill()?;
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    if !status.success() {
        return Err(std::io::Error::other(status.to_string()));
    }
    let mut text = String::new();
    output.rewind()?;
    output.read_to_string(&mut text)?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_or_old_tool_names_the_cure() {
        let missing = Probe { command: "/no/such/python3", ..PYTHON }.run().unwrap_err().to_string();
        assert!(missing.contains("cannot run") && missing.contains("install Python 3.9"), "{missing}");
        let old = Probe { command: "printf", args: &["/bin/sh\n3.8"], ..PYTHON }.run().unwrap_err();
        assert!(old.to_string().contains("has version \"3.8\""), "{old}");
    }
}
