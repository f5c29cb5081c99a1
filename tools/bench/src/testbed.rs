//! The platform under test: a server that is started here, or an install on the test cluster.

use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr},
    os::unix::process::CommandExt,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    Options,
    api::{Api, NAMESPACES},
    client::Address,
    procfs::{self, Process},
    results::{Place, Platform, Subject},
    wait,
};

pub struct Testbed {
    pub api: Api,
    pub router: Address,
    pub subject: Subject,
    pub image: String,
    control_plane: ControlPlane,
}

enum ControlPlane {
    Server { process: Process, _folder: TempDir },
    Namespace(String),
}

impl Testbed {
    pub fn open(options: &Options, subject: Subject) -> Result<Self> {
        let (api, router, control_plane) = match &options.kubeconfig {
            None => start_server(options, |_| ())?,
            Some(kubeconfig) => {
                let api = Api::connect(kubeconfig)?;
                let default = if subject.platform == Platform::Fission { "fission" } else { "meitner" };
                let namespace = options.namespace.clone().unwrap_or(default.to_owned());
                let router = match &options.router_url {
                    Some(url) => parse_url(url)?,
                    None => {
                        let service = api.get(&format!("{NAMESPACES}/{namespace}/services/router"))?;
                        parse_url(service["spec"]["clusterIP"].as_str().unwrap_or_default())?
                    }
                };
                (api, router, ControlPlane::Namespace(namespace))
            }
        };
        Ok(Self { api, router: Address::Tcp(router), subject, image: options.image.clone(), control_plane })
    }

    /// A second server on this machine, whose code runs without the address rule.
    pub fn without_address_rule(&self, options: &Options) -> Result<Self> {
        let (api, router, control_plane) = start_server(options, deny_network_namespaces)?;
        Ok(Self {
            api,
            router: Address::Tcp(router),
            subject: self.subject,
            image: self.image.clone(),
            control_plane,
        })
    }

    pub fn is_cluster(&self) -> bool {
        self.subject.place == Place::Cluster
    }

    pub fn pods(&self, namespace: &str) -> Result<Vec<Value>> {
        self.api.list(&format!("{NAMESPACES}/{namespace}/pods"))
    }

    /// The processes of the control plane, which holds the router and no function.
    pub fn processes(&self) -> Result<Vec<u32>> {
        match &self.control_plane {
            ControlPlane::Server { process, .. } => Ok(vec![process.id()]),
            ControlPlane::Namespace(namespace) => {
                let pids =
                    self.pods(namespace)?.iter().map(procfs::of_pod).collect::<Result<Vec<_>>>()?.concat();
                ensure!(!pids.is_empty(), "no pod of namespace {namespace} runs on this machine");
                Ok(pids)
            }
        }
    }

    /// The control plane and its descendants, which on one machine are the instances.
    pub fn process_tree(&self) -> Result<Vec<u32>> {
        procfs::process_tree(self.processes()?)
    }

    /// Waits until the control plane, and on one machine every instance, has nothing to do.
    pub fn until_idle(&self) -> Result<()> {
        self.until_idle_with(Vec::new(), Duration::from_millis(if self.is_cluster() { 200 } else { 40 }))
    }

    /// The same for `others` too, and for this long.
    pub fn until_idle_with(&self, others: Vec<u32>, idle_time: Duration) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(20);
        let roots = [self.processes()?, others].concat();
        let mut last_busy = Instant::now();
        while last_busy.elapsed() < idle_time {
            ensure!(Instant::now() < deadline, "the platform does not become idle");
            sleep(Duration::from_millis(if self.is_cluster() { 50 } else { 10 }));
            let pids = if self.is_cluster() { roots.clone() } else { procfs::process_tree(roots.clone())? };
            if pids.into_iter().any(procfs::is_busy) {
                last_busy = Instant::now();
            }
        }
        Ok(())
    }
}

/// Takes only addresses on loopback or on the test cluster's network, so that a typo loads nobody else.
pub fn parse_url(url: &str) -> Result<SocketAddr> {
    let host = url.trim_start_matches("http://").trim_end_matches('/');
    let address = host.parse().or_else(|_| host.parse().map(|ip: IpAddr| SocketAddr::new(ip, 80)));
    let address = address.with_context(|| format!("write {url} as http://IP:PORT"))?;
    let on_test_cluster = matches!(address.ip(), IpAddr::V4(ip) if matches!(ip.octets(), [10, 96 | 244, ..]));
    ensure!(
        address.ip().is_loopback() || on_test_cluster,
        "{address} is neither on loopback nor on the test cluster's network"
    );
    Ok(address)
}

/// The server then leaves code on the host's network, and keeps the rest of the sandbox.
#[allow(unsafe_code)]
fn deny_network_namespaces(command: &mut Command) {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset| step(libc::BPF_LD | libc::BPF_ABS, offset, 0);
    let mut filter = [
        load(0),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_unshare as u32, 3),
        load(16),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::CLONE_NEWNET as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let install = move || {
        rustix::thread::set_no_new_privs(true)?;
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
        // SAFETY: `program` describes `filter`.
        match unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        }
    };
    // SAFETY: the hook only makes system calls.
    unsafe { command.arg("--trust-tenants").pre_exec(install) };
}

fn start_server(options: &Options, adjust: fn(&mut Command)) -> Result<(Api, SocketAddr, ControlPlane)> {
    let binary = options.binary.as_deref().context("name the server with --binary")?;
    let folder = tempfile::Builder::new().prefix("meitner-bench").tempdir()?;
    let (data, log) = (folder.path().join("data"), folder.path().join("log"));
    let output = File::create(&log)?;
    let mut command = Command::new(binary);
    command.arg("serve").arg("--data-dir").arg(&data);
    for listener in ["--listen", "--api-listen", "--admin-listen"] {
        command.args([listener, "127.0.0.1:0"]);
    }
    adjust(&mut command);
    command.env_clear().env("HOME", folder.path());
    command.envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "PYENV_ROOT"));
    let mut process = Process::start(command.stdout(output.try_clone()?).stderr(output))?;
    let mut printed = String::new();
    wait::until("the server is ready", || {
        let ended = process.has_ended();
        printed = fs::read_to_string(&log)?;
        ensure!(!ended, "the server ended:\n{printed}");
        Ok(printed.contains(" is ready."))
    })?;
    let url = printed.lines().find_map(|line| line.trim().strip_prefix("functions "));
    let router = parse_url(url.context("the server did not say where it listens")?.trim())?;
    Ok((Api::connect(&data.join("kubeconfig"))?, router, ControlPlane::Server { process, _folder: folder }))
}
