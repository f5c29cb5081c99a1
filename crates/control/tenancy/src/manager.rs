//! Starting, querying and stopping the tenant manager.

use std::sync::Arc;

use kube::Client;
use tokio::{
    sync::{mpsc, watch},
    time::timeout,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    ApiError, Backoff, Counts, Leadership, Record, Settings, Subscriber, Tenant,
    context::Context,
    discovery::{Discovery, SyncState},
    event_recorder,
    registry::{Observer, Registry},
    subscriber::Registered,
    tasks::catch_error,
};

const QUEUED_EVENTS: usize = 1024;
const QUEUED_SWEEPS: usize = 16;

/// Collects the subscribers before [`Tenancy`] starts.
#[must_use]
pub struct Builder {
    client: Client,
    settings: Settings,
    leadership: Leadership,
    subscribers: Vec<Registered>,
    observer: Observer,
}

impl Builder {
    /// Adds a subscriber.
    pub fn subscriber(mut self, subscriber: impl Subscriber) -> Self {
        self.subscribers.push(Registered {
            name: subscriber.name(),
            stage: subscriber.stage(),
            code: Box::new(subscriber),
        });
        self
    }

    /// Says when this process leads. By default it always does.
    pub fn leadership(self, leadership: Leadership) -> Self {
        Self { leadership, ..self }
    }

    /// Shows `observer` the record at every change of phase. It runs under a lock, so it must be quick
    /// and must not call [`Tenancy`].
    pub fn on_phase(self, observer: impl Fn(&Record) + Send + Sync + 'static) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    /// Starts watching and onboarding, on the current Tokio runtime.
    pub fn start(self) -> Tenancy {
        let context = Context::new(self.client, self.settings, self.leadership);
        let (event_queue, queued_events) = mpsc::channel(QUEUED_EVENTS);
        let (sweeps, to_sweep) = mpsc::channel(QUEUED_SWEEPS);
        let (published, sync) = watch::channel(SyncState::default());
        let registry = Arc::new(Registry::new(context.clone(), self.subscribers, event_queue, self.observer));
        let ready = CancellationToken::new();

        let tasks = &context.tasks;
        tasks.spawn(Box::pin(Discovery::new(registry.clone()).run(to_sweep, published)));
        tasks.spawn(Box::pin(become_ready(registry.clone(), sync.clone(), ready.clone())));
        for index in 0..registry.subscribers.len() {
            tasks.spawn(Box::pin(sweep_leftovers(registry.clone(), index, sweeps.clone())));
        }
        if let Some(source) = context.settings.event_source.clone() {
            let client = context.watches.client.clone();
            tasks.spawn(Box::pin(event_recorder::write_events(client, source, queued_events)));
        }
        Tenancy(Arc::new(Handle { registry, sync, sweeps, ready, _stop: tasks.stop.clone().drop_guard() }))
    }
}

/// Keeps the subscribers in step with the namespaces. Clones are cheap. Dropping the last one stops
/// everything as [`shutdown`](Self::shutdown) does, without waiting.
#[derive(Clone)]
pub struct Tenancy(Arc<Handle>);

struct Handle {
    registry: Arc<Registry>,
    sync: watch::Receiver<SyncState>,
    sweeps: mpsc::Sender<Vec<String>>,
    ready: CancellationToken,
    _stop: DropGuard,
}

impl Tenancy {
    /// The first step: add subscribers, then [start](Builder::start).
    pub fn builder(client: Client, settings: Settings) -> Builder {
        let (leadership, observer) = (Leadership::always(), Box::new(|_: &Record| ()));
        Builder { client, settings, leadership, subscribers: Vec::new(), observer }
    }

    /// The tenant of this name, from the start of its onboarding to the start of its removal.
    pub fn tenant(&self, name: &str) -> Option<Tenant> {
        self.0.registry.entries.read().get(name)?.tenant()
    }

    /// Like [`tenant`](Self::tenant), but until the end of its removal.
    pub fn tenant_even_if_leaving(&self, name: &str) -> Option<Tenant> {
        self.0.registry.entries.read().get(name)?.tenant_even_if_leaving()
    }

    /// All that [`tenant`](Self::tenant) would return, in no order.
    pub fn tenants(&self) -> Vec<Tenant> {
        self.0.registry.entries.read().values().filter_map(|entry| entry.tenant()).collect()
    }

    /// One tenant's record, which lasts until its removal is complete.
    pub fn record(&self, name: &str) -> Option<Record> {
        self.0.registry.record(name)
    }

    /// All records, by name.
    pub fn records(&self) -> Vec<Record> {
        let entries: Vec<_> = self.0.registry.entries.read().values().cloned().collect();
        let mut records: Vec<_> = entries.iter().filter_map(|entry| entry.record()).collect();
        records.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        records
    }

    /// Waits until `wanted` accepts the tenant's record, or its absence, and returns that.
    pub async fn wait_for(
        &self,
        name: &str,
        mut wanted: impl FnMut(Option<&Record>) -> bool,
    ) -> Option<Record> {
        let mut changes = self.0.registry.changes.subscribe();
        loop {
            let record = self.record(name);
            if wanted(record.as_ref()) {
                return record;
            }
            while changes.recv().await.is_ok_and(|changed| changed != name) {}
        }
    }

    /// What is running.
    pub fn counts(&self) -> Counts {
        let Registry { context, entries, retries, .. } = &*self.0.registry;
        Counts {
            tenants: entries.read().len() as u64,
            tasks: context.tasks.running.get(),
            watches: context.watches.open.get(),
            subscriber_retries: retries.get(),
            watch_retries: context.watches.retries.get(),
        }
    }

    /// Whether this process leads.
    pub fn leadership(&self) -> Leadership {
        self.0.registry.context.leadership.clone()
    }

    /// Why Namespaces cannot be watched at the moment.
    pub fn error(&self) -> Option<ApiError> {
        self.0.sync.borrow().namespaces_error.clone()
    }

    /// Resolves once the tenants are listed and the `Routes` stage has made its first attempt at each,
    /// or [`Settings::ready_deadline`] after the Namespaces were listed.
    pub async fn ready(&self) {
        self.0.ready.cancelled().await;
    }

    /// Whether [`ready`](Self::ready) has resolved.
    pub fn is_ready(&self) -> bool {
        self.0.ready.is_cancelled()
    }

    /// Queues a [`Subscriber::clean_up`] of each name that is not a tenant. It runs once the set of
    /// tenants is known, and never at the same time as other work on that namespace.
    pub async fn sweep(&self, names: impl IntoIterator<Item = impl Into<String>>) {
        // After shutdown there is nobody to sweep.
        drop(self.0.sweeps.send(names.into_iter().map(Into::into).collect()).await);
    }

    /// Ends every scope and drops every state, and waits for that. Nobody is offboarded.
    pub async fn shutdown(&self) {
        self.0.registry.context.tasks.end().await;
    }
}

async fn become_ready(
    registry: Arc<Registry>,
    mut sync: watch::Receiver<SyncState>,
    ready: CancellationToken,
) {
    if sync.wait_for(|sync| sync.namespaces_listed).await.is_err() {
        return;
    }
    let settled = timeout(registry.context.settings.ready_deadline, async {
        drop(sync.wait_for(|sync| sync.claims_known).await);
        registry.startup.close();
        registry.startup.wait().await;
    });
    if settled.await.is_err() {
        tracing::warn!("ready, although some tenants have no routes yet");
    }
    registry.startup.close();
    ready.cancel();
}

/// A follower does not sweep: it could take the leader's newest tenant for a leftover.
async fn sweep_leftovers(registry: Arc<Registry>, index: usize, sweeps: mpsc::Sender<Vec<String>>) {
    let (subscriber, context) = (&registry.subscribers[index], &registry.context);
    let mut backoff = Backoff::default();
    loop {
        context.leadership.acquired().await;
        let found =
            timeout(context.settings.offboard_deadline, catch_error(subscriber.code.leftovers())).await;
        let error = match found {
            Ok(Ok(names)) => {
                drop(sweeps.send(names).await);
                backoff.reset();
                match context.settings.sweep_interval {
                    Some(interval) => drop(timeout(interval, context.leadership.lost()).await),
                    None => context.leadership.lost().await,
                }
                continue;
            }
            Ok(Err(error)) => error,
            Err(_) => "it took too long".to_owned(),
        };
        tracing::warn!(subscriber = subscriber.name, ?error, "cannot look for leftovers; retrying");
        backoff.wait().await;
    }
}
