//! The only record of who is a tenant: one entry, with one task, per namespace that needs work.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{broadcast, mpsc, watch},
    time::Instant,
};
use tokio_util::task::TaskTracker;

use crate::{
    LifecycleEvent, Phase, Record, Source, SubscriberRecord, SubscriberState, Tenant, context::Context,
    event_recorder::QueuedEvent, lifecycle, subscriber::Registered, tasks::Counter,
};

const EVENTS_PER_TENANT: usize = 8;

/// What should become of a namespace. Only the latest value counts.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct DesiredState {
    /// `None` if it is missing, terminating or reserved.
    pub namespace: Option<Arc<ObjectMeta>>,
    pub sources: Vec<Source>,
    pub sweep: bool,
}

impl DesiredState {
    /// The namespace, if it should be a tenant.
    pub fn wanted(&self) -> Option<&Arc<ObjectMeta>> {
        self.namespace.as_ref().filter(|_| !self.sources.is_empty())
    }
}

pub(crate) type Observer = Box<dyn Fn(&Record) + Send + Sync>;

pub(crate) struct Registry {
    pub context: Arc<Context>,
    pub subscribers: Vec<Registered>,
    /// The names of tenants whose records change.
    pub changes: broadcast::Sender<String>,
    /// Holds a token for each first attempt at routes that readiness waits for.
    pub startup: TaskTracker,
    pub retries: Counter,
    pub entries: RwLock<HashMap<String, Arc<Entry>>>,
    event_queue: mpsc::Sender<QueuedEvent>,
    observer: Observer,
}

pub(crate) struct Entry {
    pub name: String,
    pub desired: watch::Sender<DesiredState>,
    /// `None` between a removal and the next onboarding, and during a sweep.
    current: Mutex<Option<Current>>,
}

struct Current {
    tenant: Tenant,
    record: Record,
    phase_began: Instant,
}

impl Entry {
    pub fn tenant_even_if_leaving(&self) -> Option<Tenant> {
        self.current.lock().as_ref().map(|current| current.tenant.clone())
    }

    pub fn record(&self) -> Option<Record> {
        self.current.lock().as_ref().map(|current| current.record.clone())
    }

    pub fn tenant(&self) -> Option<Tenant> {
        self.tenant_even_if_leaving().filter(|tenant| !tenant.is_removed())
    }
}

impl Registry {
    pub fn new(
        context: Arc<Context>,
        subscribers: Vec<Registered>,
        event_queue: mpsc::Sender<QueuedEvent>,
        observer: Observer,
    ) -> Self {
        let (startup, retries, entries) = Default::default();
        Self {
            context,
            subscribers,
            changes: broadcast::Sender::new(1024),
            startup,
            retries,
            entries,
            event_queue,
            observer,
        }
    }

    pub fn record(&self, name: &str) -> Option<Record> {
        self.entries.read().get(name)?.record()
    }

    /// Hands the desired state to the namespace's task, and starts one if there is work.
    pub fn set_desired(self: &Arc<Self>, name: &str, mut desired: DesiredState) {
        let mut entries = self.entries.write();
        if let Some(entry) = entries.get(name) {
            desired.sweep = (desired.sweep || entry.desired.borrow().sweep) && desired.wanted().is_none();
            entry.desired.send_if_modified(|old| std::mem::replace(old, desired.clone()) != desired);
        } else if desired.wanted().is_some() || desired.sweep {
            desired.sweep &= desired.wanted().is_none();
            let startup = (!self.startup.is_closed()).then(|| self.startup.token());
            let entry = Arc::new(Entry {
                name: name.to_owned(),
                desired: watch::Sender::new(desired),
                current: Mutex::default(),
            });
            entries.insert(name.to_owned(), entry.clone());
            self.context.tasks.spawn_graceful(Box::pin(lifecycle::reconcile(self.clone(), entry, startup)));
        }
    }

    /// Drops the entry unless it has new work. Under the same lock as `set_desired`, so none is lost.
    pub fn retire(&self, entry: &Entry) -> bool {
        let mut entries = self.entries.write();
        let desired = entry.desired.borrow();
        let idle = (desired.wanted().is_none() && !desired.sweep) || self.context.tasks.stop.is_cancelled();
        if idle {
            entries.remove(&entry.name);
        }
        idle
    }

    pub fn open_record(&self, entry: &Entry, tenant: Tenant, sources: Vec<Source>) {
        let subscribers = self.subscribers.iter().map(|subscriber| SubscriberRecord {
            name: subscriber.name.to_owned(),
            state: SubscriberState::Onboarding,
            last_error: None,
        });
        let record = Record {
            name: entry.name.clone(),
            uid: tenant.uid().to_owned(),
            sources,
            phase: Phase::Registering,
            subscribers: subscribers.collect(),
            events: Vec::new(),
        };
        let mut current = Current { tenant, record, phase_began: Instant::now() };
        self.enter(&mut current, Phase::Registering);
        *entry.current.lock() = Some(current);
        self.broadcast_change(entry);
    }

    /// Forgets the tenant. At shutdown that is no change of phase.
    pub fn close_record(&self, entry: &Entry) {
        let Some(mut current) = entry.current.lock().take() else { return };
        if !self.context.tasks.stop.is_cancelled() {
            self.enter(&mut current, Phase::Removed);
            self.broadcast_change(entry);
        }
    }

    /// Edits the record, if there is one, and derives the phase.
    pub fn update(&self, entry: &Entry, edit: impl FnOnce(&mut Record)) {
        let mut current = entry.current.lock();
        let Some(current) = current.as_mut() else { return };
        edit(&mut current.record);
        let phase = if current.tenant.is_removed() {
            Phase::Deregistering
        } else if current.record.sources.is_empty() {
            Phase::Removed
        } else {
            current.record.serving_phase()
        };
        if phase != current.record.phase {
            self.enter(current, phase);
        }
        self.broadcast_change(entry);
    }

    pub fn set_failed(&self, entry: &Entry, subscriber: usize, error: String) {
        self.retries.increment();
        let mut logged = false;
        self.update(entry, |record| {
            let own = &mut record.subscribers[subscriber];
            // The change of phase to Failed logs it, or an earlier attempt did.
            logged = matches!(record.phase, Phase::Registering | Phase::Active)
                || own.last_error.as_ref() == Some(&error);
            own.state = SubscriberState::Failed;
            own.last_error = Some(error.clone());
        });
        if !logged {
            let subscriber = self.subscribers[subscriber].name;
            tracing::warn!(tenant = entry.name, subscriber, ?error, "subscriber failed; retrying");
        }
    }

    fn broadcast_change(&self, entry: &Entry) {
        // It is fine if nobody listens.
        drop(self.changes.send(entry.name.clone()));
    }

    fn enter(&self, current: &mut Current, phase: Phase) {
        let took = std::mem::replace(&mut current.phase_began, Instant::now()).elapsed();
        let record = &mut current.record;
        let event = LifecycleEvent {
            tenant: record.name.clone(),
            phase,
            at: Timestamp::now(),
            duration_micros: took.as_micros().try_into().unwrap_or(u64::MAX),
            message: record.failure(),
        };
        if event.message.is_empty() {
            tracing::info!(tenant = record.name, %phase, after = ?took, "tenant changed phase");
        } else {
            tracing::warn!(tenant = record.name, %phase, after = ?took, error = ?event.message, "tenant changed phase");
        }
        record.phase = phase;
        if record.events.len() == EVENTS_PER_TENANT {
            record.events.remove(0);
        }
        record.events.push(event.clone());
        (self.observer)(record);
        if self.context.leadership.is_leader() {
            // Events are best effort: when the queue is full, the log and the record still have the change.
            drop(self.event_queue.try_send(QueuedEvent { uid: record.uid.clone(), event }));
        }
    }
}
