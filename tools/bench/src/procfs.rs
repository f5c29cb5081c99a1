//! Processes: starting them, and what /proc says of them.

use std::{
    fs,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

/// A child that is stopped when this is dropped.
pub struct Process(Child);

impl Process {
    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::null()).spawn();
        Ok(Self(child.with_context(|| format!("cannot start {}", command.get_program().display()))?))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.0.try_wait(), Ok(None))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.has_ended() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        }
        let deadline = Instant::now() + Duration::from_secs(10);
        while !self.has_ended() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn raise_descriptor_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

fn read(pid: u32, file: &str) -> Result<String> {
    fs::read_to_string(format!("/proc/{pid}/{file}")).with_context(|| format!("process {pid} has ended"))
}

/// The number in a field of `stat`, counted from 1 as in proc(5).
fn stat_field(stat: &str, field: usize) -> Result<u64> {
    let after_name = stat.rsplit_once(") ").map_or("", |(_, rest)| rest);
    Ok(after_name.split(' ').nth(field - 3).context("a short stat file")?.parse()?)
}

/// User and system time of all threads.
pub fn cpu(pids: &[u32]) -> Result<Duration> {
    let mut ticks = 0;
    for pid in pids {
        let stat = read(*pid, "stat")?;
        ticks += stat_field(&stat, 14)? + stat_field(&stat, 15)?;
    }
    Ok(Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32)
}

/// Proportional set size, in KiB.
pub fn pss(pids: &[u32]) -> Result<f64> {
    let of = |pid: &u32| {
        let rollup = read(*pid, "smaps_rollup")?;
        let size = rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next());
        Ok(size.context("no Pss in smaps_rollup")?.parse::<f64>()?)
    };
    pids.iter().map(of).sum()
}

fn all() -> Result<impl Iterator<Item = u32>> {
    Ok(fs::read_dir("/proc")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()))
}

/// The processes and their descendants.
pub fn process_tree(roots: Vec<u32>) -> Result<Vec<u32>> {
    let parent = |pid| stat_field(&read(pid, "stat").ok()?, 4).ok();
    let parents: Vec<(u32, u64)> = all()?.filter_map(|pid| Some((pid, parent(pid)?))).collect();
    let (mut tree, mut next) = (roots, 0);
    while let Some(&member) = tree.get(next) {
        tree.extend(parents.iter().filter(|(_, parent)| *parent == u64::from(member)).map(|(pid, _)| *pid));
        next += 1;
    }
    Ok(tree)
}

/// Whether a thread of the process runs, wants to, or waits for the disk.
pub fn is_busy(pid: u32) -> bool {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().any(|task| {
        let stat = fs::read_to_string(task.path().join("stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['R', 'D']))
    })
}

/// The processes of a pod's containers, without the one that only holds its namespaces.
pub fn of_pod(pod: &serde_json::Value) -> Result<Vec<u32>> {
    let statuses = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
    let ids: Vec<&str> =
        statuses.filter_map(|status| status["containerID"].as_str()?.rsplit('/').next()).collect();
    let inside =
        |pid: &u32| read(*pid, "cgroup").is_ok_and(|groups| ids.iter().any(|id| groups.contains(id)));
    Ok(all()?.filter(inside).collect())
}

pub fn hardware() -> String {
    let value = |file: &str, key: &str| {
        let text = fs::read_to_string(file).unwrap_or_default();
        text.lines().find_map(|line| Some(line.strip_prefix(key)?.split_once(':')?.1.trim().to_owned()))
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let model = value("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned());
    let memory = value("/proc/meminfo", "MemTotal").and_then(|size| size.strip_suffix(" kB")?.parse().ok());
    let kernel = rustix::system::uname();
    let gib = memory.unwrap_or(0_u64) >> 20;
    format!("{cores} cores ({model}), {gib} GiB, Linux {}", kernel.release().to_string_lossy())
}
