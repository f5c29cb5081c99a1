//! Builds each tenant's source Packages, and keeps every Package's status.

mod build;
mod decide;
mod log;
mod package_store;
mod record;
mod slots;
mod status;
mod watcher;
mod worker;

use std::{sync::Arc, time::Duration};

pub use log::live_log;
use meitner_archives::Archives;
use meitner_backend::{BuildBackend, TenantBuilders};
use meitner_limits::{FairShare, Limits, TenantLimits};
use meitner_tenancy::{Backoff, BoxError, Scope, Stage, Subscriber};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::{log::Logs, package_store::PackageStore, slots::BuildSlots};

const API_CALLS_AT_ONCE: usize = 32;
const MEASUREMENTS_AT_ONCE: usize = 4;

#[derive(Clone, Debug)]
pub struct Settings {
    pub default_limits: Limits,
    /// Over all tenants.
    pub concurrent_builds: usize,
    /// Further builds, each of a tenant that would otherwise have none running.
    pub reserved_builds: usize,
    /// For one build, from when it leaves the queue.
    pub deadline: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            default_limits: Limits::default(),
            concurrent_builds: 5,
            reserved_builds: 15,
            deadline: Duration::from_secs(1800),
        }
    }
}

/// The subscriber.
#[derive(Clone)]
pub struct Builder {
    backend: Arc<dyn BuildBackend>,
    archives: Archives,
    settings: Settings,
    build_permits: FairShare,
    reserved_permits: FairShare,
    api_permits: FairShare,
    measuring: Arc<Semaphore>,
}

impl Builder {
    pub fn new(backend: Arc<dyn BuildBackend>, archives: Archives, settings: Settings) -> Self {
        Self {
            backend,
            archives,
            build_permits: FairShare::capped(settings.concurrent_builds.max(1)),
            reserved_permits: FairShare::new(settings.reserved_builds),
            api_permits: FairShare::new(API_CALLS_AT_ONCE),
            measuring: Arc::new(Semaphore::new(MEASUREMENTS_AT_ONCE)),
            settings,
        }
    }

    /// Listing the archives sets the tenant's figure for `max-archive-bytes`.
    fn measure_archives(&self, scope: &Scope) {
        let (store, measuring) = (self.archives.store(scope), self.measuring.clone());
        scope.spawn(async move {
            let _permit = measuring.acquire().await;
            if let Err(error) = store.list().await {
                tracing::warn!(%error, "cannot measure a tenant's archives");
            }
        });
    }
}

/// What one tenant's builds work with.
struct TenantContext {
    scope: Scope,
    api: PackageStore,
    archives: Archives,
    builders: Arc<dyn TenantBuilders>,
    limits: Arc<TenantLimits>,
    slots: BuildSlots,
    logs: Arc<Logs>,
    deadline: Duration,
}

/// What the builder keeps for a tenant.
pub struct TenantBuilds {
    context: Arc<TenantContext>,
    builds_ended: CancellationToken,
}

impl Subscriber for Builder {
    type State = TenantBuilds;

    fn name(&self) -> &'static str {
        "builder"
    }

    fn stage(&self) -> Stage {
        Stage::Workloads
    }

    async fn onboard(&self, scope: Scope) -> Result<TenantBuilds, BoxError> {
        let limits = TenantLimits::of(&scope, &self.settings.default_limits);
        let context = Arc::new(TenantContext {
            api: PackageStore::new(&scope, self.api_permits.clone()),
            archives: self.archives.clone(),
            builders: self.backend.builders(&scope),
            slots: BuildSlots::new(limits.clone(), self.build_permits.clone(), self.reserved_permits.clone()),
            limits,
            logs: scope.shared(Logs::default),
            deadline: self.settings.deadline,
            scope: scope.clone(),
        });
        let builds_ended = CancellationToken::new();
        let (watched, ended) = (context.clone(), builds_ended.clone().drop_guard());
        scope.spawn(async move {
            let _ended = ended;
            let leadership = watched.scope.leadership();
            tokio::select! {
                biased;
                () = watched.scope.removed() => {}
                () = leadership.while_leading(|| watcher::watch(&watched)) => {}
            }
        });
        self.measure_archives(&scope);
        Ok(TenantBuilds { context, builds_ended })
    }

    async fn offboard(&self, TenantBuilds { context, builds_ended }: &TenantBuilds) {
        // A build that was still there could start a builder again.
        builds_ended.cancelled().await;
        let mut backoff = Backoff::default();
        while let Err(problem) = context.builders.stop_all().await {
            tracing::warn!(tenant = context.scope.name(), %problem, "cannot stop builders; retrying");
            backoff.wait().await;
        }
    }
}
