//! One program's cgroup. It is reached by descriptors, which outlast the change of root.

use std::{
    fs::File,
    io::{self, Write},
};

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, unlinkat};

use crate::{
    Context,
    protocol::{CgroupKind, CgroupParent, Confinement},
};

pub struct Cgroup {
    parent: File,
    name: String,
    pub kind: CgroupKind,
}

impl Cgroup {
    pub fn create(parent: &CgroupParent, limits: &Confinement) -> io::Result<Self> {
        let step = format!("make a cgroup in {}", parent.path.display());
        let folder = File::open(&parent.path).step(&step)?;
        mkdirat(&folder, &limits.cgroup_name, Mode::from_raw_mode(0o755)).step(&step)?;
        let cgroup = Self { parent: folder, name: limits.cgroup_name.clone(), kind: parent.kind };
        if cgroup.kind != CgroupKind::MemoryV1 {
            cgroup.write("pids.max", limits.processes)?;
        }
        // The swap files exist only where swap is accounted.
        match (cgroup.kind, limits.memory_bytes) {
            (CgroupKind::MemoryV1, Some(bytes)) => {
                cgroup.write("memory.limit_in_bytes", bytes)?;
                let _ = cgroup.write("memory.memsw.limit_in_bytes", bytes);
                // A parent's "pause in place of killing" is inherited.
                let _ = cgroup.write("memory.oom_control", 0);
            }
            (CgroupKind::V2, Some(bytes)) => {
                cgroup.write("memory.max", bytes)?;
                let _ = cgroup.write("memory.swap.max", 0);
            }
            _ => {}
        }
        Ok(cgroup)
    }

    /// Moves the calling process, which has one thread.
    pub fn join(&self) -> io::Result<()> {
        self.procs_file()?.write_all(b"0").step("join the cgroup")
    }

    /// The file to which a process writes 0 to join.
    pub fn procs_file(&self) -> io::Result<File> {
        // Moving a thread spares a system-wide lock that takes milliseconds.
        let file = if self.kind == CgroupKind::V2 { "cgroup.procs" } else { "tasks" };
        self.open(file, OFlags::WRONLY).step(format_args!("open the cgroup's {file}"))
    }

    pub fn killed_for_memory(&self) -> bool {
        let file = if self.kind == CgroupKind::V2 { "memory.events" } else { "memory.oom_control" };
        let events = self.open(file, OFlags::RDONLY).and_then(io::read_to_string).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    fn write(&self, file: &str, value: u64) -> io::Result<()> {
        let written =
            self.open(file, OFlags::WRONLY).and_then(|mut file| file.write_all(value.to_string().as_bytes()));
        written.step(format_args!("write the cgroup's {file}"))
    }

    fn open(&self, file: &str, access: OFlags) -> io::Result<File> {
        Ok(openat(&self.parent, format!("{}/{file}", self.name), access | OFlags::CLOEXEC, Mode::empty())?
            .into())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = unlinkat(&self.parent, &self.name, AtFlags::REMOVEDIR);
    }
}
