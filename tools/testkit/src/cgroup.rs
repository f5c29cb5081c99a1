//! A small cgroup around a test's server, so that the test need not fill the machine.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use crate::Setup;

/// Holds the folders to remove, which systemd does by itself.
pub struct SmallCgroup(Vec<PathBuf>);

/// Whether this user has a manager that starts units in cgroup v2.
pub fn has_systemd() -> bool {
    let manager = match rustix::process::geteuid().as_raw() {
        0 => "/run/systemd/system".to_owned(),
        user => format!("/run/user/{user}/bus"),
    };
    Path::new(&manager).exists() && Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

impl SmallCgroup {
    /// Has `setup` start its server within these limits. `None`, with a note, where that cannot be done.
    pub fn around(setup: &mut Setup, memory_bytes: u64, processes: u64) -> Option<Self> {
        if has_systemd() {
            let user = rustix::process::geteuid().as_raw();
            let manager = if user == 0 { "--system" } else { "--user" };
            let line = format!(
                "env XDG_RUNTIME_DIR=/run/user/{user} systemd-run {manager} --scope --quiet --collect \
                 -p MemoryMax={memory_bytes} -p TasksMax={processes}"
            );
            setup.launcher = line.split(' ').map(OsString::from).collect();
            return Some(Self(Vec::new()));
        }
        assert!(std::env::var_os("MEITNER_TEST_IN_VM").is_none(), "the guest's systemd is out of reach");
        let mut cgroup = Self(Vec::new());
        if cgroup
            .make_in_v1([("memory", "memory.limit_in_bytes", memory_bytes), ("pids", "pids.max", processes)])
            .is_none()
        {
            eprintln!("skipped: needs systemd, or root and cgroup v1; `cargo xtask test --vm` runs it");
            return None;
        }
        let script = r#"echo 0 >"$1/tasks" && echo 0 >"$2/tasks" && shift 2 && exec "$@""#;
        let shell = ["sh", "-c", script, "sh"].map(OsString::from);
        setup.launcher = shell.into_iter().chain(cgroup.0.iter().map(OsString::from)).collect();
        Some(cgroup)
    }

    fn make_in_v1(&mut self, limits: [(&str, &str, u64); 2]) -> Option<()> {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        for (controller, file, value) in limits {
            let own = memberships.lines().find_map(|line| line.split_once(&format!(":{controller}:")))?.1;
            let folder =
                PathBuf::from(format!("/sys/fs/cgroup/{controller}{own}/test-{:08x}", fastrand::u32(..)));
            fs::create_dir(&folder).ok()?;
            self.0.push(folder.clone());
            fs::write(folder.join(file), value.to_string()).ok()?;
        }
        Some(())
    }
}

impl Drop for SmallCgroup {
    /// A killed server's processes take a moment to end.
    fn drop(&mut self) {
        let began = Instant::now();
        while !self.0.is_empty() && began.elapsed() < Duration::from_secs(10) {
            self.0.retain(|folder| !remove_tree(folder));
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

fn remove_tree(folder: &Path) -> bool {
    for child in fs::read_dir(folder).into_iter().flatten().flatten().filter(|it| it.path().is_dir()) {
        remove_tree(&child.path());
    }
    fs::remove_dir(folder).is_ok()
}
