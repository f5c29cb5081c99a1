//! Joining cgroups, which the server makes and removes.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
};

use crate::Context;

/// The file to which a process writes 0 to join. Being open, it outlasts the change of root.
pub struct Cgroup(File);

impl Cgroup {
    pub fn open_all(files: &[PathBuf]) -> io::Result<Vec<Self>> {
        let open = |path: &PathBuf| {
            File::options().write(true).open(path).map(Self).step(format_args!("open {}", path.display()))
        };
        files.iter().map(open).collect()
    }

    /// Moves the calling process, which has one thread.
    pub fn join(&self) -> io::Result<()> {
        (&self.0).write_all(b"0").step("join a cgroup")
    }

    pub fn procs_file(&self) -> io::Result<File> {
        self.0.try_clone()
    }
}

/// Out of memory, the kernel then kills a tenant's code before any supervisor, zygote or server.
pub fn volunteer_for_oom_kill() {
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
}
