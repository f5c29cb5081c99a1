//! The only record of who is a tenant: one cell, with one driver task, per namespace that needs work.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{broadcast, mpsc, watch},
    time::Instant,
};
use tokio_util::task::TaskTracker;

use crate::{
    Change, LifecycleEvent, Phase, Record, Source, SubscriberRecord, SubscriberState, Tenant,
    announce::Announcement, context::Context, driver, subscriber::Registered, tasks::Counter,
};

const EVENTS_PER_TENANT: usize = 8;
const EVENTS_IN_ALL: usize = 256;

/// What should become of a namespace. Later wishes overwrite earlier ones.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Wish {
    /// `None` if it is missing, terminating or reserved.
    pub namespace: Option<Arc<ObjectMeta>>,
    pub sources: Vec<Source>,
    pub sweep: bool,
}

impl Wish {
    /// The namespace, if it should be a tenant.
    pub fn wanted(&self) -> Option<&Arc<ObjectMeta>> {
        self.namespace.as_ref().filter(|_| !self.sources.is_empty())
    }
}

pub(crate) type Observer = Box<dyn Fn(&Record) + Send + Sync>;

pub(crate) struct Registry {
    pub context: Arc<Context>,
    pub subscribers: Vec<Registered>,
    pub changes: broadcast::Sender<Change>,
    pub history: Mutex<VecDeque<LifecycleEvent>>,
    /// Holds a token for each first attempt at routes that readiness waits for.
    pub startup: TaskTracker,
    pub retries: Counter,
    pub cells: RwLock<HashMap<String, Arc<Cell>>>,
    announcements: mpsc::Sender<Announcement>,
    observer: Observer,
}

pub(crate) struct Cell {
    pub name: String,
    pub wish: watch::Sender<Wish>,
    /// `None` between lives, and during a sweep.
    current: Mutex<Option<Current>>,
}

struct Current {
    tenant: Tenant,
    record: Record,
    phase_began: Instant,
}

impl Cell {
    pub fn tenant_even_if_leaving(&self) -> Option<Tenant> {
        self.current.lock().as_ref().map(|current| current.tenant.clone())
    }

    pub fn record(&self) -> Option<Record> {
        self.current.lock().as_ref().map(|current| current.record.clone())
    }

    pub fn tenant(&self) -> Option<Tenant> {
        self.current
            .lock()
            .as_ref()
            .map(|current| current.tenant.clone())
            .filter(|tenant| !tenant.is_removed())
    }
}

impl Registry {
    pub fn new(
        context: Arc<Context>,
        subscribers: Vec<Registered>,
        announcements: mpsc::Sender<Announcement>,
        observer: Observer,
    ) -> Self {
        let (history, startup, retries, cells) = Default::default();
        Self {
            context,
            subscribers,
            changes: broadcast::Sender::new(1024),
            history,
            startup,
            retries,
            cells,
            announcements,
            observer,
        }
    }

    pub fn record(&self, name: &str) -> Option<Record> {
        self.cells.read().get(name)?.record()
    }

    /// Hands a wish to the namespace's driver, and starts one if there is work.
    pub fn wish(self: &Arc<Self>, name: &str, mut wish: Wish) {
        let mut cells = self.cells.write();
        if let Some(cell) = cells.get(name) {
            wish.sweep = (wish.sweep || cell.wish.borrow().sweep) && wish.wanted().is_none();
            cell.wish.send_if_modified(|old| std::mem::replace(old, wish.clone()) != wish);
        } else if wish.wanted().is_some() || wish.sweep {
            wish.sweep &= wish.wanted().is_none();
            let startup = (!self.startup.is_closed()).then(|| self.startup.token());
            let cell = Arc::new(Cell {
                name: name.to_owned(),
                wish: watch::Sender::new(wish),
                current: Mutex::default(),
            });
            cells.insert(name.to_owned(), cell.clone());
            self.context.tasks.spawn_graceful(Box::pin(driver::drive(self.clone(), cell, startup)));
        }
    }

    /// Drops the cell unless a new wish has come. Under the same lock as `wish`, so none is lost.
    pub fn retire(&self, cell: &Cell) -> bool {
        let mut cells = self.cells.write();
        let wish = cell.wish.borrow();
        let idle = (wish.wanted().is_none() && !wish.sweep) || self.context.tasks.stop.is_cancelled();
        if idle {
            cells.remove(&cell.name);
        }
        idle
    }

    pub fn open_record(&self, cell: &Cell, tenant: Tenant, sources: Vec<Source>) {
        let subscribers = self.subscribers.iter().map(|subscriber| SubscriberRecord {
            name: subscriber.name.to_owned(),
            stage: subscriber.stage,
            state: SubscriberState::Onboarding,
            failures: 0,
            last_error: None,
        });
        let record = Record {
            name: cell.name.clone(),
            uid: tenant.uid().to_owned(),
            sources,
            phase: Phase::Registering,
            since: Timestamp::now(),
            subscribers: subscribers.collect(),
            events: Vec::new(),
        };
        let mut current = Current { tenant, record, phase_began: Instant::now() };
        self.enter(&mut current, Phase::Registering);
        *cell.current.lock() = Some(current);
        self.tell(cell, Some(Phase::Registering));
    }

    /// Forgets the tenant. At shutdown that is no change of phase.
    pub fn close_record(&self, cell: &Cell) {
        let Some(mut current) = cell.current.lock().take() else { return };
        if !self.context.tasks.stop.is_cancelled() {
            self.enter(&mut current, Phase::Removed);
            self.tell(cell, None);
        }
    }

    /// Edits the record, if there is one, and derives the phase.
    pub fn update(&self, cell: &Cell, edit: impl FnOnce(&mut Record)) {
        let mut current = cell.current.lock();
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
        self.tell(cell, Some(phase));
    }

    pub fn set_state(&self, cell: &Cell, subscriber: usize, state: SubscriberState) {
        self.update(cell, |record| record.subscribers[subscriber].state = state);
    }

    pub fn set_failed(&self, cell: &Cell, subscriber: usize, error: String) {
        self.retries.increment();
        let mut logged = false;
        self.update(cell, |record| {
            let entry = &mut record.subscribers[subscriber];
            // The change of phase to Failed logs it, or an earlier attempt did.
            logged = matches!(record.phase, Phase::Registering | Phase::Active)
                || entry.last_error.as_ref() == Some(&error);
            entry.state = SubscriberState::Failed;
            entry.failures = entry.failures.saturating_add(1);
            entry.last_error = Some(error.clone());
        });
        if !logged {
            let subscriber = self.subscribers[subscriber].name;
            tracing::warn!(tenant = cell.name, subscriber, ?error, "subscriber failed; retrying");
        }
    }

    fn tell(&self, cell: &Cell, phase: Option<Phase>) {
        // It is fine if nobody listens.
        drop(self.changes.send(Change { name: cell.name.clone(), phase }));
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
        (record.phase, record.since) = (phase, event.at);
        if record.events.len() == EVENTS_PER_TENANT {
            record.events.remove(0);
        }
        record.events.push(event.clone());
        (self.observer)(record);
        if self.context.leadership.is_leader() {
            // Events are a courtesy: when the queue is full, the log and the record still tell.
            drop(self.announcements.try_send(Announcement { uid: record.uid.clone(), event: event.clone() }));
        }
        let mut history = self.history.lock();
        if history.len() == EVENTS_IN_ALL {
            history.pop_front();
        }
        history.push_back(event);
    }
}
