//! Builds each tenant's source Packages, and keeps every Package's status.

mod build;
mod decide;
mod log;
mod package_store;
mod record;
mod seats;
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

use crate::{log::Logs, package_store::PackageStore, seats::Seats};

const API_CALLS_AT_ONCE: usize = 32;
const SHELVES_MEASURED_AT_ONCE: usize = 4;

#[derive(Clone, Debug)]
pub struct Settings {
    pub default_limits: Limits,
    /// Over all tenants.
    pub concurrent_builds: usize,
    /// For one build, from when its turn comes.
    pub deadline: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { default_limits: Limits::default(), concurrent_builds: 5, deadline: Duration::from_secs(1800) }
    }
}

/// The subscriber.
#[derive(Clone)]
pub struct Builder {
    runtime: Arc<dyn BuildBackend>,
    archives: Archives,
    settings: Settings,
    build_turns: FairShare,
    api_turns: FairShare,
    measuring: Arc<Semaphore>,
}

impl Builder {
    pub fn new(runtime: Arc<dyn BuildBackend>, archives: Archives, settings: Settings) -> Self {
        Self {
            runtime,
            archives,
            build_turns: FairShare::new(settings.concurrent_builds.max(1)),
            api_turns: FairShare::new(API_CALLS_AT_ONCE),
            measuring: Arc::new(Semaphore::new(SHELVES_MEASURED_AT_ONCE)),
            settings,
        }
    }

    /// Listing a shelf sets the tenant's figure for `max-archive-bytes`.
    fn measure_archives(&self, scope: &Scope) {
        let (shelf, measuring) = (self.archives.shelf(scope), self.measuring.clone());
        scope.spawn(async move {
            let _turn = measuring.acquire().await;
            if let Err(error) = shelf.list().await {
                tracing::warn!(%error, "cannot measure a tenant's archives");
            }
        });
    }
}

/// All that one tenant's builds work with.
struct Site {
    scope: Scope,
    api: PackageStore,
    archives: Archives,
    builders: Arc<dyn TenantBuilders>,
    limits: Arc<TenantLimits>,
    seats: Seats,
    logs: Arc<Logs>,
    deadline: Duration,
}

/// What the builder keeps for a tenant.
pub struct TenantBuilds {
    site: Arc<Site>,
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
        let site = Arc::new(Site {
            api: PackageStore::new(&scope, self.api_turns.clone()),
            archives: self.archives.clone(),
            builders: self.runtime.builders(&scope),
            seats: Seats::new(limits.clone(), self.build_turns.clone()),
            limits,
            logs: scope.shared(Logs::default),
            deadline: self.settings.deadline,
            scope: scope.clone(),
        });
        let builds_ended = CancellationToken::new();
        let (watched, ended) = (site.clone(), builds_ended.clone().drop_guard());
        scope.spawn(async move {
            let _ended = ended;
            tokio::select! {
                biased;
                () = watched.scope.removed() => {}
                () = watcher::watch_while_leading(&watched) => {}
            }
        });
        self.measure_archives(&scope);
        Ok(TenantBuilds { site, builds_ended })
    }

    async fn offboard(&self, TenantBuilds { site, builds_ended }: &TenantBuilds) {
        // A build that was still there could start a builder again.
        builds_ended.cancelled().await;
        let mut backoff = Backoff::default();
        while let Err(problem) = site.builders.stop_all().await {
            tracing::warn!(tenant = site.scope.name(), %problem, "cannot stop builders; retrying");
            backoff.wait().await;
        }
    }
}
