//! The backend on one machine: functions and builds as sandboxed processes. See `docs/sandbox.md`.

mod build_cache;
mod build_disk;
mod builds;
mod cgroups;
mod code_cache;
mod container;
mod disk_usage;
mod fields;
mod folders;
mod functions;
mod instance;
mod logs;
mod machine;
mod network;
mod only_tenant;
mod output;
mod probe;
mod process;
mod relay;
mod settings;
mod zygote;

use std::{io, sync::Arc, time::Duration};

use async_trait::async_trait;
use meitner_backend::{Backend, BuildBackend, Problem, Reason, TenantBackend, TenantBuilders};
use meitner_env_servers::Servers;
use meitner_limits::DiskAccount;
pub use meitner_sandbox::protocol::Method;
use meitner_tenancy::Scope;
pub use settings::{Isolation, SandboxMode, Settings};

use crate::{builds::Builders, cgroups::TenantShare, functions::Functions, machine::Machine};

const LOG_EXPIRY_INTERVAL: Duration = Duration::from_secs(600);

/// Cheap to clone. All processes end when the last handle on it, or on anything it made, is dropped.
#[derive(Clone)]
pub struct Processes(Arc<Machine>);

impl Processes {
    /// Clears what an earlier server left, and finds out what sandbox this system can give.
    ///
    /// The caller must hold the data folder's lock, and should tell the user of [`Self::isolation`].
    pub async fn start(settings: Settings, servers: Servers) -> io::Result<Self> {
        Ok(Self(Arc::new(Machine::start(settings, servers).await?)))
    }

    pub fn isolation(&self) -> &Isolation {
        &self.0.isolation
    }

    /// How many instances, zygotes and builds have processes now.
    pub fn running(&self) -> usize {
        self.0.supervisors.count()
    }

    /// As [`Backend::for_tenant`] with no scope, so it has no limits but its share, and logs never expire.
    pub fn functions_of(&self, namespace: &str) -> Arc<dyn TenantBackend> {
        Arc::new(Functions::new(
            self.0.clone(),
            Arc::new(TenantShare::without_limits(namespace)),
            Arc::default(),
        ))
    }

    /// As [`BuildBackend::builders`] with no scope.
    pub fn builders_of(&self, namespace: &str, namespace_uid: &str) -> Arc<dyn TenantBuilders> {
        Arc::new(Builders::new(
            self.0.clone(),
            Arc::new(TenantShare::without_limits(namespace)),
            namespace_uid,
            Arc::default(),
        ))
    }
}

#[async_trait]
impl Backend for Processes {
    async fn for_tenant(&self, scope: &Scope) -> Result<Arc<dyn TenantBackend>, Problem> {
        let share = TenantShare::of(scope, &self.0.settings.default_limits);
        if let Some(limits) = share.limits.as_ref().filter(|_| self.0.cgroups.is_some()) {
            let (mut changes, machine) = (limits.changes(), self.0.clone());
            scope.spawn(async move {
                while let Some(tree) = &machine.cgroups {
                    changes.next().await;
                    tree.wake();
                }
            });
        }
        self.0.only_tenant.iter().for_each(|only| only.follow(scope));
        let functions = Functions::new(self.0.clone(), share, scope.shared(DiskAccount::default));
        let logs = Arc::downgrade(&functions.0.logs);
        scope.spawn(async move {
            while logs.upgrade().map(|logs| logs.expire()).is_some() {
                tokio::time::sleep(LOG_EXPIRY_INTERVAL).await;
            }
        });
        Ok(Arc::new(functions) as _)
    }

    async fn remove_all(&self, namespace: &str) -> Result<(), Problem> {
        self.0.supervisors.stop(namespace, None).await;
        Ok(())
    }
}

impl BuildBackend for Processes {
    fn builders(&self, scope: &Scope) -> Arc<dyn TenantBuilders> {
        let share = TenantShare::of(scope, &self.0.settings.default_limits);
        let builders = Builders::new(self.0.clone(), share, scope.uid(), scope.shared(DiskAccount::default));
        scope.spawn(builders.trim_cache());
        Arc::new(builders)
    }
}

/// Runs file work off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)
}

/// A fault of this machine, not of the tenant's resources.
fn machine_problem(error: io::Error) -> Problem {
    Problem::new(Reason::MachineFault, format!("the server cannot prepare the process: {error}"))
}
