//! One tenant's builds. Each is a process of its own, so there is no idle builder to stop.

use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use async_trait::async_trait;
use meitner_backend::{BuildJob, Code, Problem, Reason, TenantBuilders};
use meitner_env_servers::Launch;
use meitner_limits::{DiskAccount, DiskCache, DiskUsage};
use meitner_packaging::{
    build_command,
    pack::pack,
    source::place_source,
    unpack::{Limits, UnpackError},
};
use meitner_sandbox::protocol::{Exit, Plan};

use crate::{
    blocking,
    build_cache::BuildCache,
    build_disk::BuildDisk,
    cgroups::{ProgramGroup, ProgramLimits, Shortage, TenantShare},
    container::Container,
    folders::{self, Scratch},
    machine::Machine,
    machine_problem,
    process::{Ending, Spawn, describe},
    relay,
};

const PACKAGES: &str = "packages";
const SOURCE: &str = "packages/source";
const RESULT: &str = "packages/deploy";
const SANDBOX_HOME: &str = "/home/builder";
/// Processes and threads of one build.
const MAX_PROCESSES: u64 = 2048;
/// Where Fission's builder images keep, or are taken to keep, their script.
const STOCK_SCRIPTS: [&str; 3] = ["build", "/build", "/usr/local/bin/build"];

pub struct Builders {
    machine: Arc<Machine>,
    namespace: String,
    share: Arc<TenantShare>,
    owner: u64,
    account: Arc<DiskAccount>,
    cache: Arc<BuildCache>,
}

impl Builders {
    pub fn new(
        machine: Arc<Machine>,
        share: Arc<TenantShare>,
        namespace_uid: &str,
        account: Arc<DiskAccount>,
    ) -> Self {
        let namespace = share.namespace.clone();
        // What root wrote with the sandbox off, the sandbox's user could not use.
        let user = machine.user().map(|user| format!("_{user}")).unwrap_or_default();
        let name = format!("{namespace}_{namespace_uid}{user}").replace('/', "_");
        let cache = BuildCache::new(machine.clone(), &name, &account);
        Self { machine, namespace, share, owner: fastrand::u64(..), account, cache }
    }

    /// Also counts what the cache holds, which an earlier server or a cancelled build may have left.
    pub fn trim_cache(&self) -> impl Future<Output = ()> + use<> {
        let cache = self.cache.clone();
        async { drop(blocking(move || cache.trim()).await) }
    }

    /// Also returns the source's enclosing folder.
    async fn run(&self, job: &BuildJob, disk: &Arc<BuildDisk>) -> Result<(Ending, PathBuf), Problem> {
        let folder = &disk.folder;
        let command = build_command::split(&job.command).map_err(build_failed)?;
        let container = Container::of_builder(&job.environment)?;
        let Container { memory_bytes, millicores, .. } = container;
        let limits = ProgramLimits { memory_bytes, millicores, processes: MAX_PROCESSES };
        let cgroup = self.machine.admit(&self.share, &job.environment, folder, limits).await?;
        let (launch, _relay) = self.machine.build_launch(container.kind, job.log.clone()).await?;
        // Before the tenant's own variables are added.
        let access = Some(self.machine.access(&self.share, relay::sources(&launch.env)));
        let mut plan = self.plan(launch, command.clone(), folder, &container, cgroup.as_deref());
        let in_use = self.cache.in_use.clone().read_owned().await;
        let (machine, own, home, source) =
            (self.machine.clone(), disk.clone(), self.cache.path.clone(), job.source.clone());
        let prepared = blocking(move || prepare(&machine, &own, &home, &source, &command))
            .await
            .map_err(machine_problem)?;
        let (source_is_folder, enclosing) = prepared.map_err(|error| match error {
            UnpackError::Io(error) => disk.refusal().unwrap_or_else(|| machine_problem(error)),
            refused => build_failed(refused),
        })?;
        plan.working_folder.push(if source_is_folder { SOURCE } else { PACKAGES });

        let log = job.log.clone();
        // The output's reader lasts as long as the processes do, also when this future is dropped.
        let output = Arc::new(move |line: &str| {
            let _held = &in_use;
            log(line);
        });
        let process = self.machine.supervisors.spawn(Spawn {
            plan,
            folder: folder.clone(),
            cgroup,
            access,
            owner: self.owner,
            output,
        });
        let ending = tokio::select! {
            ending = process.ended() => ending,
            problem = disk.watch(&process) => {
                process.stop().await;
                return Err(problem);
            }
        };
        disk.check(None).await?;
        Ok((ending, enclosing))
    }

    /// Its working folder is the root that the build sees.
    fn plan(
        &self,
        launch: Launch,
        (program, arguments): (String, Vec<String>),
        folder: &Scratch,
        container: &Container,
        cgroup: Option<&ProgramGroup>,
    ) -> Plan {
        let mut plan = self.machine.plan("builder", &self.namespace, folder, launch, container, cgroup);
        if !STOCK_SCRIPTS.contains(&program.as_str()) {
            plan.program = program.into();
            plan.arguments.clear();
        }
        plan.arguments.extend(arguments);
        plan.keep_folder = true;
        if let Some(confinement) = &mut plan.confinement {
            let own = [PACKAGES, "tmp"].map(|name| (folder.path.join(name), Path::new("/").join(name)));
            confinement.writable.extend(own);
            confinement.writable.push((self.cache.path.clone(), SANDBOX_HOME.into()));
            confinement.processes = MAX_PROCESSES;
        }
        let (root, home) = match plan.has_own_root() {
            true => (Path::new("/"), Path::new(SANDBOX_HOME)),
            false => (folder.path.as_path(), self.cache.path.as_path()),
        };
        let places = [
            ("SRC_PKG", root.join(SOURCE)),
            ("DEPLOY_PKG", root.join(RESULT)),
            ("TMPDIR", root.join("tmp")),
            ("HOME", home.to_owned()),
        ];
        plan.variables.extend(places.map(|(name, path)| (name.to_owned(), path.display().to_string())));
        if plan.confinement.is_some() {
            // Git fails on a file that it can see but not read.
            plan.variables.insert("GIT_CONFIG_NOSYSTEM".to_owned(), "1".to_owned());
        }
        plan.working_folder = root.to_owned();
        plan
    }

    fn exit_problem(&self, job: &BuildJob, Ending { exit, shortage }: &Ending) -> Problem {
        let problem =
            build_failed(format!("the build command {:?} {}", job.command, describe(exit, *shortage)));
        match shortage {
            None => return problem,
            Some(Shortage::Own(_)) => {}
            Some(other) => return other.with_tenants_cure(problem, &self.namespace),
        }
        problem.continued(". Raise resources.limits.memory of the builder's container").cured_by(format!(
            "kubectl edit environment -n {}  {}",
            self.namespace,
            job.environment.name()
        ))
    }
}

#[async_trait]
impl TenantBuilders for Builders {
    async fn build(&self, job: BuildJob) -> Result<(), Problem> {
        self.trim_cache().await;
        let (folder, disk) = (Scratch::within(&self.machine.run), self.machine.disk.clone());
        let disk = BuildDisk::new(folder, self.account.charge(&disk), self.cache.clone(), disk);
        let outcome = self.run(&job, &disk).await;
        if outcome.is_err() {
            // Not in the background: who hears of the failure may need the space at once.
            let disk = disk.clone();
            let remove = move || {
                folders::remove_or_warn(&disk.folder.path);
                disk.charge.set(DiskUsage::default());
            };
            blocking(remove).await.map_err(machine_problem)?;
        }
        self.trim_cache().await;
        let (ending, enclosing) = outcome?;
        if ending.exit != Exit::Exited(0) {
            return Err(self.exit_problem(&job, &ending));
        }
        let keep_archive = job.environment.spec.keep_archive;
        let packed = blocking(move || {
            let meter = |bytes, files| disk.charge.meter(bytes, files);
            let limits = Limits { meter: &meter, ..Limits::default() };
            pack(&disk.folder.path.join(RESULT), &enclosing, &job.output, keep_archive, limits)
                .map_err(|error| disk.refusal().unwrap_or_else(|| build_failed(error)))
        });
        packed.await.map_err(machine_problem)?
    }

    async fn stop_all(&self) -> Result<(), Problem> {
        let stop = self.machine.supervisors.stop(&self.namespace, Some(self.owner));
        self.share.unthrottled(self.machine.cgroups.as_ref(), stop).await;
        self.cache.clear_unused();
        Ok(())
    }
}

/// Says whether the source is a folder, and which folder enclosed it.
fn prepare(
    machine: &Machine,
    disk: &BuildDisk,
    home: &Path,
    source: &Code,
    (program, arguments): &(String, Vec<String>),
) -> Result<(bool, PathBuf), UnpackError> {
    let (user, folder) = (machine.user(), &disk.folder.path);
    for path in [&folder.join(PACKAGES), &folder.join("tmp"), home] {
        folders::create_for(path, user)?;
    }
    // Marks the cache as in use, for the clearing at start.
    File::open(home)?.set_modified(SystemTime::now())?;
    let target = folder.join(SOURCE);
    let meter = |bytes, files| disk.charge.meter(bytes, files);
    let limits = Limits { meter: &meter, ..Limits::default() };
    let enclosing = place_source(&source.path, &target, program, arguments, limits)?;
    folders::chown_tree(&target, user)?;
    Ok((target.is_dir(), enclosing))
}

fn build_failed(cause: impl ToString) -> Problem {
    Problem::new(Reason::BuildFailed, cause.to_string())
}
