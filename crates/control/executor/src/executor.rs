//! The subscriber: a driver per tenant, from onboarding to removal.

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use meitner_backend::{Backend, CodeStore, TenantBackend};
use meitner_dispatch::{Functions, Provider};
use meitner_limits::FairShare;
use meitner_tenancy::{BoxError, Scope, Stage, Subscriber, Tenant};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::driver::Io;
use crate::{
    PeerRequest, PeerResponse, Peers, Settings, Workloads,
    driver::{Driver, Feeds, Readiness},
    queue::Gate,
    state::leader::Ask,
};

/// How long the leader holds a follower's request before it says to ask again.
pub const PEER_WAIT: Duration = Duration::from_secs(10);
const DRAIN_POLL: Duration = Duration::from_millis(20);
const COMMANDS: usize = 32;

/// Clones are cheap and share everything.
#[derive(Clone)]
pub struct Executor(Arc<Common>);

pub struct Common {
    backend: Arc<dyn Backend>,
    pub code: Arc<dyn CodeStore>,
    pub peers: Option<Arc<dyn Peers>>,
    pub settings: Arc<Settings>,
    pub starts: FairShare,
    pub instances: Arc<AtomicUsize>,
    /// Tells this process's reports from those of other replicas.
    pub replica: String,
}

/// What the tenancy manager keeps for one tenant.
pub struct Onboarded {
    scope: Scope,
    backend: Arc<dyn TenantBackend>,
    stop: CancellationToken,
    stopped: CancellationToken,
}

impl Executor {
    /// `peers` is `None` where there are no other replicas.
    pub fn new(
        backend: Arc<dyn Backend>,
        code: Arc<dyn CodeStore>,
        peers: Option<Arc<dyn Peers>>,
        settings: Settings,
    ) -> Self {
        Self(Arc::new(Common {
            backend,
            code,
            peers,
            starts: FairShare::capped(settings.concurrent_starts.max(1)),
            settings: Arc::new(settings),
            instances: Arc::default(),
            replica: format!("{:016x}", fastrand::u64(..)),
        }))
    }

    /// The same as `tenant.get::<Workloads>()`, but also before the tenant is onboarded.
    pub fn workloads(&self, tenant: &Tenant) -> Arc<Workloads> {
        Workloads::of(tenant, &self.0.settings)
    }

    /// Answers what a follower sent through [`Peers`], within 10 s. Pass a tenant that is being removed
    /// too: its instances stay for as long as followers report them.
    pub async fn handle_peer(&self, tenant: &Tenant, request: PeerRequest) -> PeerResponse {
        let workloads = self.workloads(tenant);
        let answer = async {
            match request {
                PeerRequest::Report(report) => workloads.ask(move |driver| driver.take_report(&report)).await,
                // The follower may have onboarded the tenant again already.
                _ if tenant.is_removed() => None,
                PeerRequest::Instance(request) => {
                    let (reply, answer) = oneshot::channel();
                    workloads.ask(move |driver| driver.take_ask(Ask { request, reply })).await?;
                    answer.await.ok()
                }
                PeerRequest::Wake { function } => {
                    let wake = move |driver: &mut Driver| {
                        driver.role.is_leader().then(|| driver.readiness(&function, 0, false))
                    };
                    let Readiness::Trying(answer) = workloads.ask(wake).await?? else { return None };
                    Some(match answer.await.ok()? {
                        Ok(()) => PeerResponse::Noted { retire: Vec::new() },
                        Err(problem) => PeerResponse::Refused { problem },
                    })
                }
            }
        };
        timeout(PEER_WAIT, answer).await.ok().flatten().unwrap_or(PeerResponse::AskAgain)
    }
}

impl Provider for Executor {
    fn functions(&self, tenant: &Tenant) -> Arc<dyn Functions> {
        self.workloads(tenant)
    }
}

impl Subscriber for Executor {
    type State = Onboarded;

    fn name(&self) -> &'static str {
        "executor"
    }

    fn stage(&self) -> Stage {
        Stage::Workloads
    }

    async fn onboard(&self, scope: Scope) -> Result<Onboarded, BoxError> {
        let workloads = self.workloads(&scope);
        workloads.queues.purge(&Gate::Unknown);
        let mut feeds = Box::new(Feeds::open(&scope));
        let (backend, updates) = tokio::join!(self.0.backend.for_tenant(&scope), feeds.first());
        let backend = backend?;
        let io = Io::new(scope.clone(), Arc::clone(&self.0), Arc::clone(&workloads), Arc::clone(&backend));
        let mut driver = Box::new(Driver::new(io));
        updates.into_iter().for_each(|update| driver.take_update(update, &mut feeds));

        let (sender, commands) = mpsc::channel(COMMANDS);
        workloads.commands.send_replace(Some(sender));
        let (stop, stopped) = (CancellationToken::new(), CancellationToken::new());
        let (work, ends) = (
            // Boxed, as each future around it would hold a copy of its size for as long as the tenant lasts.
            stop.clone().run_until_cancelled_owned(Box::pin(driver.run(feeds, commands))),
            stopped.clone().drop_guard(),
        );
        scope.spawn(async move {
            work.await;
            drop(ends);
        });
        Ok(Onboarded { scope, backend, stop, stopped })
    }

    async fn offboard(&self, state: &Onboarded) {
        let workloads = self.workloads(&state.scope);
        let followers_drain = async {
            while workloads.ask(|driver| driver.is_used_by_followers()).await == Some(true) {
                tokio::time::sleep(DRAIN_POLL).await;
            }
        };
        if timeout(state.scope.drain_deadline(), followers_drain).await.is_err() {
            tracing::warn!(tenant = state.scope.name(), "another replica's calls did not end in time");
        }
        let release = workloads.ask(Driver::release_all).await.flatten();
        // Ending the driver purges the tenant's instances from every queue, and nothing starts after it.
        state.stop.cancel();
        state.stopped.cancelled().await;
        if let Some(release) = release {
            release.await;
        }
        // The stage's deadline ends the retries, and `clean_up` takes over.
        let mut failures = 0;
        while state.scope.leadership().may_serve_cold()
            && let Err(problem) = state.backend.stop_all().await
        {
            tracing::warn!(tenant = state.scope.name(), ?problem.message, "cannot stop the instances; will retry");
            failures += 1;
            tokio::time::sleep(crate::retry::BACKOFF.delay(failures)).await;
        }
    }

    async fn clean_up(&self, namespace: &str) -> Result<(), BoxError> {
        Ok(self.0.backend.remove_all(namespace).await?)
    }
}
