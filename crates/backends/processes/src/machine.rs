//! What all tenants' processes share: the folders, and the sandbox that the start-up probe found.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use meitner_backend::{Problem, Progress, Reason};
use meitner_env_servers::{Kind, Launch, Servers, files_with_passwords};
use meitner_limits::{Disk, Grant};
use meitner_resources::Environment;
use meitner_sandbox::protocol::{Confinement, Method, Plan};

use crate::{
    Isolation, SandboxMode, Settings, blocking,
    cgroups::{ProgramGroup, ProgramLimits, TenantShare, Tree},
    container::Container,
    folders::{self, Scratch},
    machine_problem,
    network::{Access, HostNetwork},
    only_tenant::OnlyTenant,
    probe,
    process::Supervisors,
    relay::Relay,
};

/// A socket's path holds about 100 bytes, and an instance's part of it takes under 30.
const MAX_SOCKET_FOLDER_BYTES: usize = 70;
/// Clears the caches of namespaces that were deleted while the server was down.
const BUILD_CACHE_TTL: Duration = Duration::from_secs(30 * 24 * 3600);

pub struct Machine {
    pub settings: Settings,
    pub servers: Servers,
    pub isolation: Isolation,
    pub supervisors: Supervisors,
    /// Holds a folder for each instance, build and code cache. Emptied at start.
    pub run: PathBuf,
    /// Another name for `run` that is short enough for a socket's path.
    pub short_run: PathBuf,
    pub build_caches: PathBuf,
    /// Holds both.
    pub disk: Disk,
    pub cgroups: Option<Tree>,
    /// Set if tenants cannot be kept apart.
    pub only_tenant: Option<OnlyTenant>,
    network: Arc<HostNetwork>,
    _keeps_short_run: Option<File>,
}

impl Machine {
    pub async fn start(settings: Settings, servers: Servers) -> io::Result<Self> {
        let mut machine = blocking(move || Self::prepare(settings, servers)).await??;
        if machine.settings.sandbox != SandboxMode::Off {
            (machine.isolation, machine.cgroups) = probe::find_isolation(&machine).await?;
        }
        let lacking = machine.isolation.lacking().join("; and ");
        match machine.settings.sandbox {
            _ if lacking.is_empty() => {}
            SandboxMode::Required => {
                return Err(io::Error::other(format!(
                    "the whole sandbox is required, but this system lacks {lacking}"
                )));
            }
            SandboxMode::On => machine.only_tenant = Some(OnlyTenant::new(lacking)),
            SandboxMode::TrustTenants | SandboxMode::Off => {}
        }
        Ok(machine)
    }

    /// The ID that owns the files of sandboxed code, where it is not the server's.
    pub fn user(&self) -> Option<u32> {
        self.user_for(self.isolation.method()?)
    }

    /// Another user could not reach its files by the host's paths.
    fn user_for(&self, method: Method) -> Option<u32> {
        (method.has_own_root() && rustix::process::geteuid().is_root()).then_some(self.settings.user)
    }

    /// `sources` are the operator's indexes and proxies.
    pub fn access(&self, tenant: &Arc<TenantShare>, sources: Vec<Grant>) -> Access {
        Access { tenant: tenant.clone(), machine: self.network.clone(), sources }
    }

    /// Asks off the async threads, since the first answer for a kind runs its interpreter.
    pub async fn launch(
        &self,
        ask: impl FnOnce(&Servers) -> Result<Launch, meitner_env_servers::Error> + Send + 'static,
    ) -> Result<Launch, Problem> {
        let servers = self.servers.clone();
        let launch = blocking(move || ask(&servers)).await.map_err(machine_problem)?;
        launch.map_err(|error| Problem::new(Reason::ToolchainMissing, error.to_string()))
    }

    /// How to build, with no password in the variables. The indexes and proxies that need one answer for
    /// as long as the relay is kept.
    pub async fn build_launch(&self, kind: Kind, log: Progress) -> Result<(Launch, Option<Relay>), Problem> {
        let mut launch = self.launch(move |servers| servers.build_launch(kind)).await?;
        let started = blocking(move || Relay::start(&mut launch.env, log).map(|relay| (launch, relay))).await;
        started
            .map_err(machine_problem)?
            .map_err(|error| Problem::new(Reason::BuildFailed, error.to_string()))
    }

    /// Through a relay too, since all tenants can read the result, and one of them the output.
    pub async fn install_libraries(&self, kind: Kind, progress: Progress) -> Result<(), Problem> {
        let missing = |cause: String| Problem::new(Reason::LibrariesMissing, cause);
        let (build, _relay) =
            self.build_launch(kind, progress.clone()).await.map_err(|problem| missing(problem.message))?;
        let installed = self.servers.install_libraries(kind, &build, |line| progress(line)).await;
        installed.map_err(|error| missing(error.to_string()))
    }

    /// The cgroup for an instance or a build, where there are cgroups. Refuses a tenant that has no room.
    pub async fn admit(
        self: &Arc<Self>,
        tenant: &Arc<TenantShare>,
        environment: &Environment,
        folder: &Scratch,
        limits: ProgramLimits,
    ) -> Result<Option<Arc<ProgramGroup>>, Problem> {
        if let Some(only) = &self.only_tenant
            && let Some(before) = only.admit(&tenant.namespace, environment)?
        {
            self.supervisors.stop(&before, None).await;
        }
        let (machine, tenant, id) = (self.clone(), tenant.clone(), folder.id.clone());
        let admit = move || machine.cgroups.as_ref().map(|tree| tenant.admit(tree, &id, limits)).transpose();
        blocking(admit).await.map_err(machine_problem)?
    }

    /// The part of a plan that instances and builds have in common.
    pub fn plan(
        &self,
        name: &str,
        namespace: &str,
        folder: &Scratch,
        launch: Launch,
        container: &Container,
        cgroup: Option<&ProgramGroup>,
    ) -> Plan {
        let confinement = self.isolation.method().map(|method| {
            let mut base = self.confinement(method, cgroup);
            base.hidden.extend(files_with_passwords(&launch.read_only_paths));
            Confinement { readable: launch.read_only_paths, memory_bytes: container.memory_bytes, ..base }
        });
        Plan {
            name: name.to_owned(),
            namespace: namespace.to_owned(),
            folder: folder.path.clone(),
            program: launch.program,
            arguments: launch.args.iter().map(|argument| argument.to_string_lossy().into_owned()).collect(),
            variables: launch.env.into_iter().chain(container.variables(name, namespace)).collect(),
            supervisor_cgroups: cgroup.map(|it| it.tenant.supervisor_join_files()).unwrap_or_default(),
            confinement,
            ..Plan::default()
        }
    }

    pub fn confinement(&self, method: Method, cgroup: Option<&ProgramGroup>) -> Confinement {
        Confinement {
            hidden: self.settings.hidden.iter().chain([&self.settings.data_dir]).cloned().collect(),
            method,
            user: self.user_for(method),
            processes: self.settings.instance_processes,
            cgroups: cgroup.map(ProgramGroup::join_files).unwrap_or_default(),
            ..Confinement::default()
        }
    }

    fn prepare(mut settings: Settings, servers: Servers) -> io::Result<Self> {
        folders::create_private(&settings.data_dir)?;
        settings.data_dir = settings.data_dir.canonicalize()?;
        settings.hidden = settings.hidden.iter().filter_map(|path| std::path::absolute(path).ok()).collect();
        let (run, build_caches) = (settings.data_dir.join("run"), settings.data_dir.join("build-caches"));
        folders::remove_or_warn(&run);
        folders::create_private(&run)?;
        folders::create_private(&build_caches)?;
        for cache in fs::read_dir(&build_caches)?.flatten() {
            if cache.metadata()?.modified()?.elapsed().is_ok_and(|age| age > BUILD_CACHE_TTL) {
                folders::remove_or_warn(&cache.path());
            }
        }
        let supervisor = match &settings.supervisor {
            Some(program) => std::path::absolute(program)?,
            // Still this version after an upgrade has replaced the file.
            None => PathBuf::from("/proc/self/exe"),
        };
        let (short_run, _keeps_short_run) = short_name(&run)?;
        Ok(Self {
            only_tenant: None,
            network: Arc::new(HostNetwork::new(&settings)),
            settings,
            servers,
            isolation: Isolation::Off,
            supervisors: Supervisors::new(supervisor),
            disk: Disk::of(&run),
            run,
            short_run,
            build_caches,
            cgroups: None,
            _keeps_short_run,
        })
    }
}

/// A short path to a folder, and the descriptor that keeps it valid.
fn short_name(folder: &Path) -> io::Result<(PathBuf, Option<File>)> {
    if folder.as_os_str().len() <= MAX_SOCKET_FOLDER_BYTES {
        return Ok((folder.to_owned(), None));
    }
    let open = File::open(folder)?;
    Ok((format!("/proc/self/fd/{}", open.as_raw_fd()).into(), Some(open)))
}
