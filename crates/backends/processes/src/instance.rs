//! An environment server as a process: started warm, then loaded with one function.

use std::{
    fs, io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use async_trait::async_trait;
use futures::future::BoxFuture;
use meitner_backend::{Claim, Instance, Problem, Progress, Reason, Usage};
use meitner_dispatch::Address;
use meitner_env_servers::specialize::{Load, SpecializeError, specialize};
use meitner_env_servers::{Kind, MISSING_LIBRARY_HEADER, SOCKET_VARIABLE};
use meitner_packaging::place::USERFUNC;
use meitner_resources::{Environment, Function};
use meitner_sandbox::protocol::{Exit, Placement};
use tokio::{net::UnixStream, time::timeout};

use crate::{
    blocking,
    cgroups::{ProgramGroup, ProgramLimits, Shortage},
    code_cache::CachedCode,
    container::{Allowance, Container},
    folders::{self, Scratch},
    functions::TenantState,
    logs::InstanceLog,
    machine_problem,
    process::{Ending, Process, Spawn, describe},
    zygote::{self, ZygoteSlot},
};

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a server that broke off a load gets to exit, so that the cause can be told.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the supervisor may take to report a death.
const ENDING_LAG: Duration = Duration::from_secs(2);
/// The folder where the server makes its socket, below the instance's root and its folder on the host.
const HANDOVER: &str = "handover";
const SOCKET: &str = "socket";
/// Names the folder that holds `userfunc`, `secrets` and `configs`: `/` in a sandbox.
const ROOT_VARIABLE: &str = "MEITNER_ROOT";

pub struct ProcessInstance {
    name: String,
    process: Process,
    tenant: Arc<TenantState>,
    environment: Arc<Environment>,
    kind: Kind,
    /// The Environment's limit, which holds from the load on, so that the start is quick.
    millicores: Option<u64>,
    cgroup: Weak<ProgramGroup>,
    /// The loaded function's name, if its own memory limit holds.
    limited_by: Arc<OnceLock<String>>,
    /// As the server sees it.
    root: PathBuf,
    socket: PathBuf,
    log: Arc<InstanceLog>,
    code: OnceLock<Arc<CachedCode>>,
    _zygote_slot: Option<Arc<ZygoteSlot>>,
}

impl ProcessInstance {
    pub async fn start(tenant: Arc<TenantState>, environment: Arc<Environment>) -> Result<Self, Problem> {
        let machine = &tenant.machine;
        let container = Container::of_runtime(&environment)?;
        let kind = container.kind;
        let launch = machine.launch(move |servers| servers.launch(kind)).await?;
        let folder = Arc::new(Scratch::within(&machine.run));
        let (memory_bytes, processes) = (container.memory_bytes, machine.settings.instance_processes);
        let limits = ProgramLimits { memory_bytes, millicores: None, processes };
        let cgroup = machine.admit(&tenant.share, &environment, &folder, limits).await?;
        let (mut _zygote_slot, mut zygote) = (None, None);
        if kind == Kind::Python && zygote::can_fork(&tenant, &launch, container.variable_names()) {
            let joined = ZygoteSlot::join(&tenant, &launch, cgroup.as_ref().map(|it| &it.tenant)).await;
            (_zygote_slot, zygote) = (Some(joined.0), joined.1);
        }
        let name = format!("{}-{}", environment.name(), &folder.id[..10]);

        let mut plan = machine.plan(&name, &tenant.namespace, &folder, launch, &container, cgroup.as_deref());
        if let Some(confinement) = &mut plan.confinement {
            confinement.writable.push((folder.path.join(HANDOVER), Path::new("/").join(HANDOVER)));
        }
        let root = if plan.has_own_root() { PathBuf::from("/") } else { folder.path.clone() };
        plan.zygote = zygote;
        plan.code_cache = Some(tenant.code.path().to_owned());
        plan.working_folder.clone_from(&root);
        for (variable, below) in [("HOME", "tmp"), ("TMPDIR", "tmp"), ("USERFUNCVOL", USERFUNC)] {
            plan.variables
                .entry(variable.to_owned())
                .or_insert_with(|| root.join(below).display().to_string());
        }
        plan.variables.insert(ROOT_VARIABLE.to_owned(), root.display().to_string());
        // Relative, so that it is short however long the root is.
        plan.variables.insert(SOCKET_VARIABLE.to_owned(), format!("{HANDOVER}/{SOCKET}"));

        let (shared, own) = (tenant.clone(), folder.clone());
        let prepare = move || {
            folders::create_private(shared.code.path())?;
            folders::create_for(&own.path.join(HANDOVER), shared.machine.user())
        };
        blocking(prepare).await.flatten().map_err(machine_problem)?;

        let log = Arc::new(InstanceLog::new(tenant.logs.clone(), name.clone()));
        let writer = log.clone();
        let output = Arc::new(move |line: &str| writer.write(line));
        let access = Some(machine.access(&tenant.share, Vec::new()));
        let job = Spawn { plan, folder: folder.clone(), cgroup, access, owner: tenant.owner, output };
        let cgroup = job.cgroup.as_ref().map(Arc::downgrade).unwrap_or_default();
        let process = machine.supervisors.spawn(job);
        let socket = machine.short_run.join(&folder.id).join(SOCKET);
        let instance = Self {
            name,
            process,
            tenant,
            environment,
            kind,
            millicores: container.millicores,
            cgroup,
            limited_by: Arc::default(),
            root,
            socket,
            log,
            code: OnceLock::new(),
            _zygote_slot,
        };
        if let Err(problem) = instance.take_socket(folder).await {
            instance.process.stop().await;
            return Err(problem);
        }
        Ok(instance)
    }

    async fn take_socket(&self, folder: Arc<Scratch>) -> Result<(), Problem> {
        let Ok(status) = timeout(START_TIMEOUT, self.process.until(|status| status.listening)).await else {
            let message = with_last_lines(&format!("did not listen within {START_TIMEOUT:?}"), &self.log);
            return Err(Problem::new(Reason::StartFailed, message));
        };
        if status.exit.is_some() {
            return Err(Problem { reason: Reason::StartFailed, ..self.ended().await });
        }
        let moved = blocking(move || move_socket_out_of_reach(&folder.path)).await.flatten();
        moved.map_err(|error| {
            Problem::new(Reason::StartFailed, format!("the instance gave no usable socket: {error}"))
        })
    }

    /// The function's own limits win over the Environment's.
    async fn apply_limits(&self, function: &Function) -> Result<(), Problem> {
        let Some(cgroup) = self.cgroup.upgrade() else { return Ok(()) };
        let own = Allowance::of(&function.spec.resources).map_err(|invalid| load_failed(invalid.message))?;
        let (memory_bytes, millicores) = (own.memory_bytes, own.millicores.or(self.millicores));
        if memory_bytes.is_some() {
            self.limited_by.get_or_init(|| function.name().to_owned());
        } else if millicores.is_none() {
            return Ok(());
        }
        let changed = blocking(move || cgroup.change_limits(memory_bytes, millicores)).await;
        changed.flatten().map_err(machine_problem)
    }

    /// Returns where the code lies on the host.
    async fn place(&self, claim: &Claim) -> Result<&Path, Problem> {
        let spec = &self.environment.spec;
        let code = self.tenant.code.get(&self.tenant.machine, &claim.code, spec.keep_archive).await?;
        let code = &self.code.get_or_init(|| code).place;
        let placement = Placement {
            code: code.id.clone(),
            environment_version: spec.version,
            secrets: claim.secrets.clone(),
            config_maps: claim.config_maps.clone(),
        };
        match self.process.place(&placement).await {
            Some(Ok(())) => Ok(&code.path),
            Some(Err(why)) => Err(load_failed(format!("cannot place the function's files: {why}"))),
            None => Err(self.lost().await),
        }
    }

    /// The outer error is for a server that was gone before it was asked.
    async fn specialize(&self, claim: &Claim, code: &Path) -> Result<Result<(), SpecializeError>, Problem> {
        let Ok(stream) = UnixStream::connect(&self.socket).await else { return Err(self.lost().await) };
        let load = Load {
            environment_version: self.environment.spec.version,
            entry_point: claim.function.entry_point().to_owned(),
            function_metadata: serde_json::json!(claim.function.metadata),
            timeout: claim.function.specialization_timeout(),
        };
        Ok(specialize(stream, &load, &self.root, code).await)
    }

    async fn lost(&self) -> Problem {
        self.process.stop().await;
        match self.ended().await {
            // The next instance would meet the same limit.
            cause if cause.reason == Reason::OutOfMemory && self.limited_by.get().is_some() => {
                cause.while_loading()
            }
            cause => Problem { reason: Reason::InstanceLost, ..cause },
        }
    }
}

#[async_trait]
impl Instance for ProcessInstance {
    fn name(&self) -> &str {
        &self.name
    }

    fn address(&self) -> Address {
        Address::Unix(self.socket.clone())
    }

    async fn load(&self, claim: &Claim, progress: Progress) -> Result<(), Problem> {
        if !self.log.claim(claim.function.name()) {
            return Err(Problem::new(Reason::InstanceLost, "the instance already holds a function"));
        }
        self.apply_limits(&claim.function).await?;
        let code = self.place(claim).await?;
        let mut answer = self.specialize(claim, code).await?;
        if matches!(&answer, Err(SpecializeError::Refused { headers, .. }) if headers.contains_key(MISSING_LIBRARY_HEADER))
        {
            self.tenant.machine.install_libraries(self.kind, progress).await?;
            answer = self.specialize(claim, code).await?;
        }
        match answer {
            Ok(()) => Ok(()),
            Err(SpecializeError::Refused { body, .. }) if !body.is_empty() => Err(load_failed(body)),
            Err(refused @ SpecializeError::Refused { .. }) => Err(load_failed(refused.to_string())),
            Err(broken) => Err(match timeout(EXIT_TIMEOUT, self.ended()).await {
                Ok(cause) => cause.while_loading(),
                Err(_) => load_failed(broken.to_string()),
            }),
        }
    }

    fn ended(&self) -> BoxFuture<'static, Problem> {
        let (ending, log) = (self.process.ended(), self.log.clone());
        let (environment, limited_by) = (self.environment.clone(), self.limited_by.clone());
        Box::pin(async move {
            let Ending { exit, shortage } = ending.await;
            let message = with_last_lines(&describe(&exit, shortage), &log);
            if let Some(shortage) = shortage {
                return out_of_memory(message, shortage, &environment, limited_by.get());
            }
            match exit {
                Exit::Exited(_) | Exit::Signalled(_) => Problem::new(Reason::Crashed, message),
                Exit::NotStarted(_) | Exit::Stopped => Problem::new(Reason::InstanceLost, message),
            }
        })
    }

    fn ending_lag(&self) -> Duration {
        ENDING_LAG
    }

    fn usage(&self) -> Option<Usage> {
        Some(self.cgroup.upgrade()?.usage())
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.process.stop())
    }
}

fn load_failed(message: String) -> Problem {
    Problem::new(Reason::LoadFailed, message)
}

fn out_of_memory(
    message: String,
    shortage: Shortage,
    environment: &Environment,
    function: Option<&String>,
) -> Problem {
    let (problem, namespace) = (Problem::new(Reason::OutOfMemory, message), environment.namespace());
    let Shortage::Own(bytes) = shortage else { return shortage.with_tenants_cure(problem, namespace) };
    let (kind, name) = function.map_or(("env", environment.name()), |name| ("fn", name));
    let command =
        format!("meitner {kind} update -n {namespace} --name {name} --maxmemory {}", (bytes >> 20) * 2);
    problem.continued(". Use less, or raise the limit").cured_by(command)
}

fn with_last_lines(what_happened: &str, log: &InstanceLog) -> String {
    match log.last_lines().trim() {
        "" => format!("the instance {what_happened}"),
        lines => format!("the instance {what_happened}\nIts last output:\n{lines}"),
    }
}

/// Checked only after the move, so the instance cannot swap in a link afterwards.
fn move_socket_out_of_reach(folder: &Path) -> io::Result<()> {
    let (handover, socket) = (folder.join(HANDOVER), folder.join(SOCKET));
    fs::rename(handover.join(SOCKET), &socket)?;
    if !fs::symlink_metadata(&socket)?.file_type().is_socket() {
        return Err(io::Error::other("it is a link or a file"));
    }
    // It was the instance's only way to write to the host's disk.
    fs::remove_dir(handover)
}
