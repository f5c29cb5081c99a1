//! An environment server as a process: started warm, then loaded with one function.

use std::{
    fs, io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use futures::future::BoxFuture;
use meitner_backend::{Claim, Instance, Problem, Progress, Reason};
use meitner_dispatch::Address;
use meitner_env_servers::specialize::{Load, SpecializeError, specialize};
use meitner_env_servers::{Kind, MISSING_LIBRARY_HEADER, SOCKET_VARIABLE};
use meitner_packaging::place::USERFUNC;
use meitner_resources::Environment;
use meitner_sandbox::protocol::{Exit, Placement};
use tokio::{net::UnixStream, time::timeout};

use crate::{
    blocking,
    code_cache::CachedCode,
    container::Container,
    folders::{self, Scratch},
    functions::TenantState,
    logs::InstanceLog,
    machine_problem,
    process::{Process, Spawn, describe},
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
    memory_bytes: Option<u64>,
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
        let (mut _zygote_slot, mut zygote) = (None, None);
        if kind == Kind::Python && zygote::can_fork(&tenant, &launch, container.variable_names()) {
            let joined = ZygoteSlot::join(&tenant, &launch).await;
            (_zygote_slot, zygote) = (Some(joined.0), joined.1);
        }
        let folder = Arc::new(Scratch::within(&machine.run));
        let name = format!("{}-{}", environment.name(), &folder.id[..10]);

        let mut plan = machine.plan(&name, &tenant.namespace, &folder, launch, &container);
        let root = match &mut plan.confinement {
            Some(confinement) => {
                confinement.writable.push((folder.path.join(HANDOVER), Path::new("/").join(HANDOVER)));
                PathBuf::from("/")
            }
            None => folder.path.clone(),
        };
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
        let process =
            machine.supervisors.spawn(Spawn { plan, folder: folder.clone(), owner: tenant.owner, output });
        let socket = machine.short_run.join(&folder.id).join(SOCKET);
        let instance = Self {
            name,
            process,
            tenant,
            environment,
            kind,
            memory_bytes: container.memory_bytes,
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
        Problem { reason: Reason::InstanceLost, ..self.ended().await }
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
        let (exit, log, limit) = (self.process.ended(), self.log.clone(), self.memory_bytes);
        let environment = self.environment.clone();
        Box::pin(async move {
            let exit = exit.await;
            let message = with_last_lines(&describe(&exit, limit), &log);
            match exit {
                Exit::OutOfMemory => out_of_memory(message, &environment, limit),
                Exit::Exited(_) | Exit::Signalled(_) => Problem::new(Reason::Crashed, message),
                Exit::NotStarted(_) | Exit::Stopped => Problem::new(Reason::InstanceLost, message),
            }
        })
    }

    fn ending_lag(&self) -> Duration {
        ENDING_LAG
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.process.stop())
    }
}

fn load_failed(message: String) -> Problem {
    Problem::new(Reason::LoadFailed, message)
}

fn out_of_memory(message: String, environment: &Environment, limit: Option<u64>) -> Problem {
    let problem = Problem::new(Reason::OutOfMemory, message);
    let Some(bytes) = limit else { return problem.continued(". Use less, or ask the operator for more") };
    let (namespace, name) = (environment.namespace(), environment.name());
    let command =
        format!("meitner env update -n {namespace} --name {name} --maxmemory {}", (bytes >> 20) * 2);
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
