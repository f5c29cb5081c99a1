//! The server's own cgroup: finding it, and making it one that can have children.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use rustix::{
    fs::{Access, access},
    process::{Resource, getrlimit},
};

use super::{
    group::{Group, field, least, number, read, write},
    shares::Amounts,
    systemd::Unit,
};

/// Version 2 lets a cgroup have processes or limited children, not both, so the server moves here.
const SERVER_LEAF: &str = "meitner-server";
/// Against the tenants' 100 together. Every call passes through the server, so it should not wait for them.
const SERVER_WEIGHT: u64 = 1000;

/// The cgroup in which the server may make others. The error gives the cause and the cure.
pub fn delegated() -> Result<Group, String> {
    // It may move the whole process.
    static FOUND: OnceLock<Result<Group, String>> = OnceLock::new();
    FOUND.get_or_init(obtain).clone()
}

/// The least of what the machine has and of what the server's cgroups allow.
pub fn budget(own: &Group) -> Amounts {
    let (ceiling, kernel) = (own.ceiling(), Path::new("/proc/sys/kernel"));
    let installed = field(&read(Path::new("/proc"), "meminfo"), "MemTotal:").map(|kib| kib << 10);
    let processes =
        [number(kernel, "pid_max"), number(kernel, "threads-max"), getrlimit(Resource::Nproc).current];
    Amounts {
        memory: least(installed, ceiling.memory).unwrap_or(1 << 40),
        processes: processes.into_iter().fold(ceiling.processes, least).unwrap_or(32_768),
    }
}

fn obtain() -> Result<Group, String> {
    let own = find()?;
    if !own.is_v2 {
        let closed = own.folders().into_iter().find(|folder| !is_writable(folder));
        return closed.map_or(Ok(own.clone()), |folder| Err(not_writable(folder)));
    }
    let is_alone = || members(&own.memory).iter().all(|pid| *pid == std::process::id().to_string());
    match Unit::of(&own.memory) {
        Some(unit) if !(unit.is_delegated() && is_writable(&own.memory) && is_alone()) => {
            unit.leave_for_scope(own.ceiling())?;
            enable(find()?)
        }
        _ if !is_writable(&own.memory) => Err(not_writable(&own.memory)),
        _ if is_alone() || is_root_cgroup(&own.memory) => enable(own),
        _ => Err(format!(
            "other processes share {}; give the server a cgroup of its own, as `exec meitner serve` in a \
             container's script does",
            own.memory.display()
        )),
    }
}

fn not_writable(folder: &Path) -> String {
    let cure = match rustix::process::geteuid().is_root() {
        true => "start the container with `docker run --privileged`",
        false => "run `sudo meitner serve`",
    };
    format!("{} is not writable; {cure}", folder.display())
}

fn is_writable(folder: &Path) -> bool {
    access(folder, Access::WRITE_OK).is_ok()
}

/// The machine's, which may hold both processes and limited children. A container's only looks like it.
fn is_root_cgroup(folder: &Path) -> bool {
    !folder.join("cgroup.type").exists()
}

fn members(folder: &Path) -> Vec<String> {
    read(folder, "cgroup.procs").lines().map(str::to_owned).collect()
}

/// All processes in `own` must be the server's.
fn enable(mut own: Group) -> Result<Group, String> {
    let available = read(&own.memory, "cgroup.controllers");
    let has = |controller: &str| available.split_whitespace().any(|name| name == controller);
    if let Some(missing) = ["memory", "pids"].into_iter().find(|controller| !has(controller)) {
        return Err(format!(
            "{} lacks the {missing} controller; add `cgroup_enable={missing}` to the kernel's command line",
            own.memory.display()
        ));
    }
    own.cpu.take_if(|_| !has("cpu"));
    let enabled = if is_root_cgroup(&own.memory) { own.enable_controllers() } else { move_to_leaf(&own) };
    enabled.map(|()| own).map_err(|error| error.to_string())
}

fn move_to_leaf(own: &Group) -> io::Result<()> {
    const ROUNDS: usize = 100;
    let leaf = own.child(SERVER_LEAF);
    fs::create_dir_all(&leaf.memory)?;
    // A child may start or end meanwhile.
    for _ in 0..ROUNDS {
        for pid in members(&own.memory) {
            let _ = write(&leaf.memory, "cgroup.procs", pid);
        }
        if own.enable_controllers().is_ok() {
            break;
        }
    }
    own.enable_controllers()?;
    leaf.set_cpu_weight(SERVER_WEIGHT)
}

fn find() -> Result<Group, String> {
    let own = Path::new("/proc/self");
    parse(&read(own, "cgroup"), &read(own, "mountinfo")).ok_or_else(|| {
        "no memory and pids controllers are mounted; run `sudo mount -t cgroup2 none /sys/fs/cgroup`"
            .to_owned()
    })
}

fn parse(memberships: &str, mounts: &str) -> Option<Group> {
    // An empty controller name stands for version 2.
    let find = |controller: &str| {
        let has = |list: &str| list.split(',').any(|name| name == controller);
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            has(controllers).then_some(Path::new(path))
        })?;
        let own = if own.ends_with(SERVER_LEAF) { own.parent()? } else { own };
        mounts.lines().find_map(|line| {
            let (place, source) = line.split_once(" - ")?;
            let matches = match source.split(' ').collect::<Vec<_>>()[..] {
                ["cgroup2", ..] => controller.is_empty(),
                ["cgroup", _, options] => has(options),
                _ => false,
            };
            let mut fields = place.split(' ').skip(3);
            let (root, mount_point) = (fields.next()?, fields.next()?);
            matches.then_some(PathBuf::from(mount_point).join(own.strip_prefix(root).ok()?))
        })
    };
    match find("memory").zip(find("pids")) {
        Some((memory, pids)) => {
            Some(Group { is_v2: false, memory, pids, cpu: find("cpu"), cpuacct: find("cpuacct") })
        }
        None => find("").map(Group::v2),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTS: &str = "40 36 0:36 /box /cg/memory rw - cgroup cgroup rw,memory\n\
        44 36 0:40 / /cg/pids rw shared:9 - cgroup cgroup rw,pids\n\
        45 36 0:41 / /cg/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
        46 36 0:42 / /cg/unified rw - cgroup2 cgroup2 rw\n";

    fn paths(memberships: &str) -> Vec<PathBuf> {
        parse(memberships, MOUNTS).iter().flat_map(Group::folders).map(Path::to_owned).collect()
    }

    #[test]
    fn the_own_cgroup_is_found_in_both_versions() {
        assert_eq!(
            paths("8:pids:/a\n4:memory:/box/b\n2:cpu,cpuacct:/c\n0::/\n"),
            ["/cg/cpu,cpuacct/c", "/cg/memory/b", "/cg/pids/a"].map(Path::new)
        );
        assert_eq!(paths("0::/m.service\n"), [Path::new("/cg/unified/m.service")]);
        assert_eq!(paths("0::/m.service/meitner-server\n"), [Path::new("/cg/unified/m.service")]);
        assert!(paths("").is_empty());
    }
}
