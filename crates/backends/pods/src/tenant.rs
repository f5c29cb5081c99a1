//! What the backend keeps for a tenant's namespace: the API client, watches and logs.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
    time::Duration,
};

use futures::future::try_join_all;
use meitner_api_client::{ApiError, tolerate};
use meitner_backend::{Problem, Reason};
use meitner_tenancy::{Backoff, Scope, Snapshot, Tenant};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::DropGuard;

use crate::api::Kind;
use crate::{
    Pods, Settings,
    agent_client::Dialer,
    announcements::AnnouncementListener,
    api::{AUTOSCALER, Api, DEPLOYMENT, FailedAction, POD, REPLICA_SET, SERVICE},
    authority::agent_name,
    launch::Pending,
    logs::LogCache,
    manifests::{Context, WORKLOAD},
    observed::{Deployment, Pod},
};

/// Less than the time that offboarding is given.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(45);

pub(crate) struct TenantState {
    /// That of [`Rights`](crate::Rights), which ends after those of all workloads.
    pub scope: Scope,
    pub api: Api,
    pub dialer: Dialer,
    pub announcements: Option<Arc<AnnouncementListener>>,
    pub logs: LogCache,
    /// The pods that a task of this process is starting or building in.
    pub in_use: Mutex<BTreeSet<String>>,
    pub pending: Pending,
    /// Why the NetworkPolicy lags behind the grants.
    pub policy_failure: Mutex<Option<Problem>>,
    settings: Arc<Settings>,
    pods: Mutex<Weak<Watched<Pod>>>,
    deployments: Mutex<Weak<Watched<Deployment>>>,
}

/// Keeps a watch open. With no holder there is none, so an idle tenant costs the API server nothing.
pub(crate) struct Watched<K> {
    view: watch::Receiver<View<K>>,
    _stop: DropGuard,
}

pub(crate) struct View<K> {
    pub objects: Arc<Snapshot<K>>,
    pub listed: bool,
    /// Why the watch is broken just now.
    pub error: Option<Problem>,
}

impl<K> View<K> {
    /// Why the watch of these `objects` cannot be relied on, if so.
    pub fn problem(&self, objects: &str) -> Option<Problem> {
        let slow = || format!("The API server is slow to list the tenant's {objects}.");
        self.error.clone().or_else(|| (!self.listed).then(|| Problem::new(Reason::ApiFailed, slow())))
    }
}

impl<K> Watched<K> {
    pub fn view(&self) -> watch::Receiver<View<K>> {
        self.view.clone()
    }
}

impl TenantState {
    pub fn new(cluster: &Pods, scope: Scope) -> Self {
        Self {
            api: cluster.api(scope.name()),
            dialer: Dialer { config: Arc::clone(&cluster.agent_tls), agent_name: agent_name(scope.uid()) },
            announcements: cluster.announcements.clone(),
            logs: LogCache::default(),
            in_use: Mutex::default(),
            pending: Pending::default(),
            policy_failure: Mutex::default(),
            settings: Arc::clone(&cluster.settings),
            pods: Mutex::default(),
            deployments: Mutex::default(),
            scope,
        }
    }

    /// Waits for onboarding to grant the rights.
    pub async fn of(tenant: &Tenant) -> Result<Arc<Self>, Problem> {
        tenant.wait_for().await.ok_or_else(tenant_gone)
    }

    pub fn manifest<T>(&self, make: impl FnOnce(&Context) -> T) -> T {
        let namespace = self.scope.namespace().borrow().clone();
        make(&Context { settings: &self.settings, namespace: &namespace })
    }

    pub fn is_leader(&self) -> bool {
        self.scope.leadership().is_leader()
    }

    pub fn pods(&self) -> Arc<Watched<Pod>> {
        self.watch(POD, &self.pods)
    }

    pub fn deployments(&self) -> Arc<Watched<Deployment>> {
        self.watch(DEPLOYMENT, &self.deployments)
    }

    fn watch<K>(&self, kind: Kind, slot: &Mutex<Weak<Watched<K>>>) -> Arc<Watched<K>>
    where
        K: DeserializeOwned + Send + Sync + 'static,
    {
        let mut slot = slot.lock();
        if let Some(watched) = slot.upgrade() {
            return watched;
        }
        let mut feed = self.scope.local_feed_as::<K>(&kind.resource(), WORKLOAD);
        let (sender, view) = watch::channel(View { objects: Arc::default(), listed: false, error: None });
        let stop = self.scope.spawn_guarded(async move {
            loop {
                match feed.next_or_error().await {
                    Ok(objects) => drop(sender.send_replace(View { objects, listed: true, error: None })),
                    Err(error) => {
                        let action = format!("watch {}", kind.plural);
                        let problem =
                            FailedAction { action, cause: ApiError::other(error.to_string()) }.into();
                        sender.send_modify(|view| view.error = Some(problem));
                    }
                }
            }
        });
        let watched = Arc::new(Watched { view, _stop: stop });
        *slot = Arc::downgrade(&watched);
        watched
    }
}

pub(crate) fn tenant_gone() -> Problem {
    Problem::new(Reason::TenantGone, "The tenant was removed, or the server is stopping.")
}

/// Retries a write through an outage of the API server, for some minutes.
pub(crate) async fn retry_write<T, F>(write: impl Fn() -> F)
where
    F: Future<Output = Result<T, FailedAction>>,
{
    let (start, mut backoff) = (Instant::now(), Backoff::default());
    while let Err(FailedAction { action, cause }) = tolerate(write().await, &[404]).map(drop) {
        if start.elapsed() > Duration::from_secs(600) {
            return tracing::warn!(action, error = cause.message, "giving up on a write");
        }
        backoff.wait().await;
    }
}

/// Deletes the workloads that match, and returns when their pods are gone or only Kubernetes can do more.
///
/// A 403 means that the namespace is being deleted, or that Meitner never got its rights there.
pub(crate) async fn remove_workloads(api: &Api, selector: &str) -> Result<(), Problem> {
    let delete = |kind| async move {
        tolerate(api.delete_labelled(kind, selector).await, &[403]).map(Option::unwrap_or_default)
    };
    try_join_all([AUTOSCALER, SERVICE].map(delete)).await?;
    let start = Instant::now();
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_millis(500));
    loop {
        // Again each time, because a controller or a late request may still add one.
        let left = delete(DEPLOYMENT).await? + delete(REPLICA_SET).await? + delete(POD).await?;
        if left == 0 {
            return Ok(());
        }
        if start.elapsed() > REMOVAL_TIMEOUT {
            tracing::warn!(
                tenant = api.namespace,
                left,
                "deleted workloads are slow to go; check their grace periods, finalizers and nodes"
            );
            return Ok(());
        }
        backoff.wait().await;
    }
}
