//! A `meitner serve` process, and what `/proc` says of it.

use std::{
    fs,
    net::SocketAddr,
    path::PathBuf,
    process::{Child, ExitStatus, Stdio},
    sync::Mutex,
};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Setup, eventually};

/// Killed when dropped.
pub struct Server {
    pub pid: u32,
    pub functions: SocketAddr,
    pub api: SocketAddr,
    pub admin: SocketAddr,
    pub(crate) kubeconfig: PathBuf,
    child: KillOnDrop,
}

struct KillOnDrop(Mutex<Child>);

impl KillOnDrop {
    fn status(&self) -> Option<ExitStatus> {
        self.0.lock().unwrap().try_wait().unwrap()
    }

    fn kill(&self) {
        let mut child = self.0.lock().unwrap();
        let _ = child.kill().and_then(|()| child.wait());
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Server {
    pub(crate) async fn start(setup: &Setup) -> Self {
        let log = fs::File::options().create(true).append(true).open(setup.log_file()).unwrap();
        let earlier = log.metadata().unwrap().len() as usize;
        let mut command = setup.serve_command();
        let child =
            command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let (pid, child) = (child.id(), KillOnDrop(Mutex::new(child)));
        let banner = eventually("the server to be ready", async || {
            let status = child.status();
            let text = String::from_utf8_lossy(&fs::read(setup.log_file()).unwrap()[earlier..]).into_owned();
            assert!(status.is_none(), "the server ended with {status:?}:\n{text}");
            if text.contains(" is ready.\n") { Ok(text) } else { Err(text) }
        });
        let banner = banner.await;
        let field = |name: &str| {
            let found = banner.lines().find_map(|line| line.strip_prefix("  ")?.strip_prefix(name));
            found.unwrap_or_else(|| panic!("no {name} in the banner:\n{banner}")).trim()
        };
        let address = |name| field(name).rsplit("//").next().unwrap().parse().unwrap();
        let (functions, api, admin) = (address("functions"), address("api"), address("admin"));
        Self { pid, functions, api, admin, kubeconfig: field("kubeconfig").into(), child }
    }

    /// `kill -9`, and waits for the end.
    pub fn kill(&self) {
        self.child.kill();
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) {
        assert_eq!(self.child.status(), None, "the server has ended already");
        kill_process(Pid::from_raw(self.pid as i32).unwrap(), Signal::TERM).unwrap();
    }

    pub async fn ended(&self) -> ExitStatus {
        eventually("the server to end", async || self.child.status().ok_or_else(|| "it runs".to_owned()))
            .await
    }

    /// The IDs of all processes below the server, zombies included.
    pub fn descendants(&self) -> Vec<u32> {
        let (all, mut found, mut next) = (parents(), vec![self.pid], 0);
        while let Some(&ancestor) = found.get(next) {
            found.extend(all.iter().filter(|(_, parent)| *parent == ancestor).map(|(pid, _)| pid));
            next += 1;
        }
        found.split_off(1)
    }

    /// The names of a namespace's instances and builders, from their supervisors' command lines.
    pub(crate) fn instances(&self, namespace: &str) -> Vec<String> {
        let children = parents().into_iter().filter(|(_, parent)| *parent == self.pid);
        let lines = children.filter_map(|(pid, _)| fs::read_to_string(format!("/proc/{pid}/cmdline")).ok());
        let name = |line: String| {
            let mut words = line.split('\0').skip(2);
            (words.next()? == namespace).then_some(words.next()?.to_owned())
        };
        lines.filter_map(name).filter(|name| name != "python-zygote").collect()
    }

    /// What each open descriptor refers to.
    pub fn descriptors(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid)).unwrap();
        entries.flatten().filter_map(|entry| fs::read_link(entry.path()).ok()).collect()
    }

    /// In bytes: `VmRSS` is the memory now, and `VmHWM` its peak.
    pub fn memory(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
        value.unwrap().parse::<u64>().unwrap() * 1024
    }
}

/// Every process, with its parent.
fn parents() -> Vec<(u32, u32)> {
    let of = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        Some((pid, stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()?))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(of).collect()
}
