//! One cgroup's files, in either version.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};

use super::shares::Amounts;

const CPU_PERIOD_MICROS: u64 = 100_000;
/// The kernel's least quota is 1 ms a period. Its greatest is far above any machine's cores.
const MILLICORES: std::ops::RangeInclusive<u64> = 10..=100_000_000;

/// Version 1 has a folder for each controller. In version 2 they are all the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub is_v2: bool,
    pub memory: PathBuf,
    pub pids: PathBuf,
    pub cpu: Option<PathBuf>,
    pub cpuacct: Option<PathBuf>,
}

impl Group {
    pub fn v2(path: PathBuf) -> Self {
        let (memory, pids) = (path.clone(), path.clone());
        Self { is_v2: true, memory, pids, cpu: Some(path.clone()), cpuacct: Some(path) }
    }

    pub fn child(&self, name: &str) -> Self {
        let below = |folder: &Option<PathBuf>| folder.as_ref().map(|folder| folder.join(name));
        let (memory, pids) = (self.memory.join(name), self.pids.join(name));
        Self { is_v2: self.is_v2, memory, pids, cpu: below(&self.cpu), cpuacct: below(&self.cpuacct) }
    }

    pub fn folders(&self) -> Vec<&Path> {
        let optional = [&self.cpu, &self.cpuacct].into_iter().flatten();
        let mut all: Vec<_> =
            [&self.memory, &self.pids].into_iter().chain(optional).map(PathBuf::as_path).collect();
        all.sort();
        all.dedup();
        all
    }

    pub fn create(&self) -> io::Result<()> {
        self.folders().into_iter().try_for_each(|it| fs::create_dir(it).map_err(|error| at(it, error)))
    }

    /// Lets its children have limits. It can then hold no process itself.
    pub fn enable_controllers(&self) -> io::Result<()> {
        let controllers = if self.cpu.is_some() { "+memory +pids +cpu" } else { "+memory +pids" };
        if self.is_v2 { write(&self.memory, "cgroup.subtree_control", controllers) } else { Ok(()) }
    }

    /// With all below it. False while a process is left.
    pub fn remove(&self) -> bool {
        self.folders().into_iter().filter(|folder| !remove_tree(folder)).count() == 0
    }

    /// The files to which a process with one thread writes 0 to join.
    pub fn join_files(&self) -> Vec<PathBuf> {
        // Moving a thread spares a system-wide lock that takes milliseconds.
        let file = if self.is_v2 { "cgroup.procs" } else { "tasks" };
        self.folders().into_iter().map(|folder| folder.join(file)).collect()
    }

    /// Else a group at its limit would swap, or in version 1 pause if its parent does. Children inherit it.
    pub fn kill_at_memory_limit(&self) {
        let files: &[&str] =
            if self.is_v2 { &["memory.swap.max"] } else { &["memory.swappiness", "memory.oom_control"] };
        for file in files {
            // Missing where swap is not accounted.
            let _ = write(&self.memory, file, 0);
        }
    }

    /// If the group holds more, version 2 kills until it fits, and version 1 fails with `ResourceBusy`.
    pub fn limit_memory(&self, bytes: u64) -> io::Result<()> {
        write(&self.memory, if self.is_v2 { "memory.max" } else { "memory.limit_in_bytes" }, bytes)
    }

    pub fn limit_processes(&self, count: u64) -> io::Result<()> {
        write(&self.pids, "pids.max", count)
    }

    /// Version 1 refuses a limit above a parent's, or below a child's.
    pub fn limit_cpu(&self, millicores: Option<u64>) -> io::Result<()> {
        let Some(folder) = &self.cpu else { return Ok(()) };
        let quota =
            millicores.map(|it| it.clamp(*MILLICORES.start(), *MILLICORES.end()) * CPU_PERIOD_MICROS / 1000);
        let (file, none) = if self.is_v2 { ("cpu.max", "max") } else { ("cpu.cfs_quota_us", "-1") };
        write(folder, file, quota.map_or(none.to_owned(), |quota| quota.to_string()))
    }

    /// Against its siblings, whose weight is 100.
    pub fn set_cpu_weight(&self, weight: u64) -> io::Result<()> {
        match &self.cpu {
            Some(folder) if self.is_v2 => write(folder, "cpu.weight", weight),
            Some(folder) => write(folder, "cpu.shares", weight * 1024 / 100),
            None => Ok(()),
        }
    }

    pub fn held(&self) -> Option<Amounts> {
        Some(Amounts { memory: self.memory_held()?, processes: number(&self.pids, "pids.current")? })
    }

    /// Without the caches that the kernel frees by itself. Files in a tmpfs count.
    pub fn memory_held(&self) -> Option<u64> {
        let (file, caches): (_, &[&str]) = match self.is_v2 {
            true => ("memory.current", &["active_file", "inactive_file", "slab_reclaimable"]),
            false => ("memory.usage_in_bytes", &["total_active_file", "total_inactive_file"]),
        };
        let (all, stat) = (number(&self.memory, file)?, read(&self.memory, "memory.stat"));
        Some(all.saturating_sub(caches.iter().filter_map(|key| field(&stat, key)).sum()))
    }

    pub fn cpu_time(&self) -> Duration {
        let time = self.cpuacct.as_ref().and_then(|folder| match self.is_v2 {
            true => field(&read(folder, "cpu.stat"), "usage_usec").map(Duration::from_micros),
            false => number(folder, "cpuacct.usage").map(Duration::from_nanos),
        });
        time.unwrap_or_default()
    }

    /// Whether the kernel has killed one of its processes for memory, at whichever group's limit.
    pub fn had_oom_kill(&self) -> bool {
        let file = if self.is_v2 { "memory.events" } else { "memory.oom_control" };
        field(&read(&self.memory, file), "oom_kill").is_some_and(|count| count > 0)
    }

    /// Whether it has run out of memory at its own limit, which is `bytes`.
    pub fn has_reached(&self, bytes: u64) -> bool {
        match self.is_v2 {
            true => field(&read(&self.memory, "memory.events.local"), "oom").is_some_and(|count| count > 0),
            false => number(&self.memory, "memory.max_usage_in_bytes")
                .is_some_and(|peak| peak >= bytes - bytes / 16),
        }
    }

    pub fn kill(&self) {
        for pid in
            read(&self.memory, "cgroup.procs").lines().filter_map(|line| Pid::from_raw(line.parse().ok()?))
        {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    /// The least limits of this group and of those above it.
    pub fn ceiling(&self) -> Ceiling {
        let least = |folder: &Path, file| folder.ancestors().filter_map(|it| number(it, file)).min();
        let memory: &[&str] =
            if self.is_v2 { &["memory.max", "memory.high"] } else { &["memory.limit_in_bytes"] };
        let millicores = |folder: &Path| {
            let text = match self.is_v2 {
                true => read(folder, "cpu.max"),
                false => read(folder, "cpu.cfs_quota_us") + &read(folder, "cpu.cfs_period_us"),
            };
            let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
            numbers.next()??.saturating_mul(1000).checked_div(numbers.next()??)
        };
        Ceiling {
            memory: memory.iter().filter_map(|file| least(&self.memory, file)).min(),
            processes: least(&self.pids, "pids.max"),
            millicores: self.cpu.iter().flat_map(|folder| folder.ancestors()).filter_map(millicores).min(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Ceiling {
    pub memory: Option<u64>,
    pub processes: Option<u64>,
    pub millicores: Option<u64>,
}

/// The lesser of two limits, where `None` is no limit.
pub fn least(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    one.into_iter().chain(other).min()
}

/// Only the server makes cgroups here, so they are few levels deep.
pub fn remove_tree(folder: &Path) -> bool {
    let remove =
        || fs::remove_dir(folder).map_or_else(|error| error.kind() == io::ErrorKind::NotFound, |()| true);
    remove() || {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        for child in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
            remove_tree(&child.path());
        }
        remove()
    }
}

/// Empty if it cannot be read.
pub fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default()
}

pub fn number(folder: &Path, file: &str) -> Option<u64> {
    read(folder, file).trim().parse().ok()
}

/// The first number on the line that starts with the word `key`.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

pub fn write(folder: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = folder.join(file);
    let written =
        File::options().write(true).open(&path).and_then(|mut it| it.write_all(value.to_string().as_bytes()));
    written.map_err(|error| at(&path, error))
}

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
}
