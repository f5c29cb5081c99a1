//! Finding out whether cgroups can be made below the server's own.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use meitner_sandbox::protocol::{CgroupKind, CgroupParent};
use rustix::process::{Pid, test_kill_process};

const PREFIX: &str = "meitner-";
/// Version 2 lets a cgroup have processes or limited children, not both, so the server moves here.
const SERVER_LEAF: &str = "meitner-server";

/// Holds the server's process ID, by which a later server knows a stale one.
pub fn name(id: &str) -> String {
    format!("{PREFIX}{}-{id}", std::process::id())
}

/// The error says why there are none.
pub fn parents() -> Result<Vec<CgroupParent>, String> {
    let read = |path| fs::read_to_string(path).map_err(|error| format!("cannot read {path}: {error}"));
    let parents = own_cgroups(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?);
    if parents.is_empty() {
        return Err("no memory and pids controllers are mounted".to_owned());
    }
    for parent in &parents {
        if parent.kind == CgroupKind::V2 {
            delegate(&parent.path)
                .map_err(|error| format!("cannot use {}: {error}", parent.path.display()))?;
        }
        remove_stale(&parent.path);
    }
    Ok(parents)
}

fn own_cgroups(memberships: &str, mounts: &str) -> Vec<CgroupParent> {
    // An empty controller name stands for version 2.
    let find = |controller: &str, kind| {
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
            let path = PathBuf::from(mount_point).join(own.strip_prefix(root).ok()?);
            matches.then_some(CgroupParent { path, kind })
        })
    };
    match (find("memory", CgroupKind::MemoryV1), find("pids", CgroupKind::PidsV1)) {
        (Some(memory), Some(pids)) => vec![memory, pids],
        _ => find("", CgroupKind::V2).into_iter().collect(),
    }
}

fn delegate(own: &Path) -> io::Result<()> {
    let control = own.join("cgroup.subtree_control");
    let enabled = fs::read_to_string(&control)?;
    if ["memory", "pids"].iter().all(|wanted| enabled.split_whitespace().any(|name| name == *wanted)) {
        return Ok(());
    }
    let pid = std::process::id().to_string();
    if fs::read_to_string(own.join("cgroup.procs"))?.lines().any(|member| member != pid) {
        return Err(io::Error::other(
            "other processes share it; start the server in a unit with Delegate=yes",
        ));
    }
    fs::create_dir_all(own.join(SERVER_LEAF))?;
    fs::write(own.join(SERVER_LEAF).join("cgroup.procs"), pid)?;
    fs::write(control, "+memory +pids")
}

/// A supervisor removes its cgroup, unless it is killed together with its server.
fn remove_stale(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok());
        if owner
            .and_then(Pid::from_raw)
            .is_some_and(|pid| test_kill_process(pid) == Err(rustix::io::Errno::SRCH))
        {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOUNTS: &str = "40 36 0:36 /box /cg/memory rw - cgroup cgroup rw,memory\n\
        44 36 0:40 / /cg/pids rw shared:9 - cgroup cgroup rw,pids\n\
        46 36 0:42 / /cg/unified rw - cgroup2 cgroup2 rw\n";

    fn paths(memberships: &str) -> Vec<PathBuf> {
        own_cgroups(memberships, MOUNTS).into_iter().map(|parent| parent.path).collect()
    }

    #[test]
    fn the_own_cgroup_is_found_in_both_versions() {
        assert_eq!(
            paths("8:pids:/a\n4:memory:/box/b\n0::/\n"),
            ["/cg/memory/b", "/cg/pids/a"].map(Path::new)
        );
        assert_eq!(paths("0::/m.service\n"), [Path::new("/cg/unified/m.service")]);
        assert_eq!(paths("0::/m.service/meitner-server\n"), [Path::new("/cg/unified/m.service")]);
        assert!(paths("").is_empty());
    }
}
