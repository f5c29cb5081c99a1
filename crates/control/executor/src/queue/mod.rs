//! Where calls take leases, or wait for one. The warm path locks one revision's slots alone.

mod recent;
pub mod scaling;
mod slots;

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use futures::future::BoxFuture;
use meitner_dispatch::{Address, Endpoint, Event, Instances, Lease, Lender, Outcome, Refusal};
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use self::slots::{Answer, Grant};
pub use self::slots::{Gate, Rules, Slot, SlotState, Slots};
use crate::{
    Settings,
    work_queue::{Name, Work, WorkQueue},
};

/// Feeds of different subscribers and kinds do not arrive in step. This is how long one may lag.
pub const FEED_LAG: Duration = Duration::from_secs(1);

/// One tenant's queues, each for as long as the router or the driver holds it.
pub struct Queues {
    pub work: Arc<WorkQueue>,
    settings: Arc<Settings>,
    directory: Mutex<Directory>,
}

struct Directory {
    queues: HashMap<Name, Weak<FunctionQueue>>,
    gate_of_new: Gate,
}

impl Queues {
    pub fn new(settings: Arc<Settings>) -> Self {
        let directory = Mutex::new(Directory { queues: HashMap::new(), gate_of_new: Gate::Unknown });
        Self { work: Arc::default(), settings, directory }
    }

    pub fn get(self: &Arc<Self>, name: &str) -> Arc<FunctionQueue> {
        let mut directory = self.directory.lock();
        if let Some(queue) = directory.queues.get(name).and_then(Weak::upgrade) {
            return queue;
        }
        let (name, slots) = (Name::from(name), Slots::new(directory.gate_of_new.clone(), Instant::now()));
        let current = ArcSwap::new(RevisionQueue::new(&name, &self.work, slots));
        let queue = Arc::new(FunctionQueue { name, queues: Arc::clone(self), current });
        directory.queues.insert(Arc::clone(&queue.name), Arc::downgrade(&queue));
        queue
    }

    /// From now on a name that the driver has not opened is no function's.
    pub fn mark_complete(&self) {
        for queue in self.all(Gate::Absent) {
            let mut slots = queue.slots();
            if *slots.gate() == Gate::Unknown {
                slots.set_gate(Gate::Absent);
            }
        }
    }

    /// Forgets every instance at once.
    pub fn purge(&self, gate: &Gate) {
        for queue in self.all(gate.clone()) {
            let mut slots = queue.slots();
            slots.slots.clear();
            slots.set_gate(gate.clone());
        }
    }

    fn all(&self, gate_of_new: Gate) -> Vec<Arc<RevisionQueue>> {
        let mut directory = self.directory.lock();
        directory.gate_of_new = gate_of_new;
        let functions: Vec<_> = directory.queues.values().filter_map(Weak::upgrade).collect();
        // Dropping the last handle on one takes the lock.
        drop(directory);
        functions.iter().map(|function| function.current()).collect()
    }
}

/// Follows a function's name through edits and re-creation, and points at the revision that takes its calls.
pub struct FunctionQueue {
    pub name: Name,
    queues: Arc<Queues>,
    current: ArcSwap<RevisionQueue>,
}

impl FunctionQueue {
    pub fn current(&self) -> Arc<RevisionQueue> {
        self.current.load_full()
    }

    /// Sends all calls, waiting ones too, to a new queue. Returns the old one, whose instances drain.
    pub fn replace(&self, gate: Gate, now: Instant) -> Arc<RevisionQueue> {
        let old = self.current();
        let mut slots = old.slots();
        self.current.store(RevisionQueue::new(&self.name, &old.work, slots.successor(gate, now)));
        slots.retire_all(now);
        slots.set_gate(Gate::Replaced);
        drop(slots);
        old
    }

    async fn wait_for_lease(&self, is_handshake: bool) -> Result<Lease, Refusal> {
        let began = Instant::now();
        loop {
            if let Some(lease) = self.current().wait(is_handshake, began, &self.queues.settings).await? {
                return Ok(lease);
            }
        }
    }
}

impl Instances for FunctionQueue {
    fn try_lease(&self) -> Option<Lease> {
        let queue = self.current.load();
        let grant = queue.slots().take(false, Instant::now())?;
        Some(queue.warm(grant))
    }

    fn lease(&self) -> BoxFuture<'_, Result<Lease, Refusal>> {
        Box::pin(self.wait_for_lease(false))
    }

    fn lease_for_socket(&self) -> BoxFuture<'_, Result<Lease, Refusal>> {
        Box::pin(self.wait_for_lease(true))
    }
}

impl Drop for FunctionQueue {
    fn drop(&mut self) {
        let mut directory = self.queues.directory.lock();
        if directory.queues.get(&self.name).is_some_and(|queue| queue.strong_count() == 0) {
            directory.queues.remove(&self.name);
        }
    }
}

/// One revision's instances, and the calls that wait for them.
pub struct RevisionQueue {
    pub function: Name,
    work: Arc<WorkQueue>,
    slots: Mutex<Slots>,
    /// The driver will look at the queue shortly, so a new waiter need not wake it. Set under the lock.
    is_polled: AtomicBool,
    /// The driver wants to hear of the next call. Set under the lock.
    wakes_on_use: AtomicBool,
}

impl RevisionQueue {
    fn new(function: &Name, work: &Arc<WorkQueue>, slots: Slots) -> Arc<Self> {
        let (function, work, slots) = (Arc::clone(function), Arc::clone(work), Mutex::new(slots));
        Arc::new(Self { function, work, slots, is_polled: false.into(), wakes_on_use: false.into() })
    }

    pub fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock()
    }

    pub fn set_polled(&self, is_polled: bool) {
        self.is_polled.store(is_polled, Relaxed);
    }

    pub fn wake_on_next_use(&self) {
        self.wakes_on_use.store(true, Relaxed);
    }

    pub fn add_instance(self: &Arc<Self>, name: Name, address: Address, now: Instant) {
        let (queue, endpoint) = (Arc::downgrade(self), Endpoint::new(address));
        self.slots().add(name, |slot| Arc::new(SlotHandle { queue, slot, endpoint }), now);
    }

    pub fn wake_driver(&self) {
        self.work.push(Work::Function(Arc::clone(&self.function)));
    }

    fn warm(&self, grant: Grant) -> Lease {
        if self.wakes_on_use.load(Relaxed) {
            self.wakes_on_use.store(false, Relaxed);
            self.wake_driver();
        }
        Lease::warm(grant.lender)
    }

    /// `None` once the revision is replaced.
    async fn wait(
        &self,
        is_handshake: bool,
        began: Instant,
        settings: &Settings,
    ) -> Result<Option<Lease>, Refusal> {
        let mut waiter = {
            let (mut slots, now) = (self.slots(), Instant::now());
            if let Some(grant) = slots.take(is_handshake, now) {
                return Ok(Some(self.warm(grant)));
            }
            match slots.gate() {
                Gate::Refusing(refusal) => return Err(refusal.clone()),
                Gate::Replaced => return Ok(None),
                _ if slots.waiting() >= settings.queue_length => {
                    return Err(busy(format!(
                        "{} calls are waiting for this function already",
                        slots.waiting()
                    )));
                }
                _ => {}
            }
            let (sender, answer) = oneshot::channel();
            Waiter { queue: self, ticket: slots.enqueue(sender, is_handshake, now), answer }
        };
        if !self.is_polled.load(Relaxed) {
            self.wake_driver();
        }
        let mut was_absent = false;
        loop {
            if let Ok(answer) = timeout(FEED_LAG, &mut waiter.answer).await {
                let lease =
                    |grant: Grant| if grant.first { Lease::cold(grant.lender) } else { self.warm(grant) };
                return Ok(answer.ok().transpose()?.map(lease));
            }
            let (slots, waited) = (self.slots(), began.elapsed());
            let is_absent = *slots.gate() == Gate::Absent;
            if is_absent && was_absent {
                return Err(Refusal::Gone);
            }
            was_absent = is_absent;
            let has_instances = slots.serving() + slots.in_flight() > 0;
            if has_instances && waited >= settings.queue_timeout.max(FEED_LAG * 2) {
                // Time spent waiting for a slow start is not held against the calls behind the first.
                if slots.slots.iter().any(|slot| slot.served > 1) || waited >= slots.rules.start_timeout {
                    return Err(busy(format!("every instance stayed busy for {} s", waited.as_secs())));
                }
            } else if !has_instances && waited >= slots.rules.start_timeout {
                let seconds = waited.as_secs();
                let why = format!("no instance became ready in {seconds} s; see the function's conditions");
                return Err(Refusal::Failed { why: why.into() });
            }
        }
    }
}

fn busy(why: String) -> Refusal {
    Refusal::Busy { why: why.into(), retry_after: Duration::from_secs(1) }
}

/// Dropping it leaves the queue, and passes on a grant that came too late.
struct Waiter<'a> {
    queue: &'a RevisionQueue,
    ticket: u64,
    answer: oneshot::Receiver<Answer>,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let (mut slots, now) = (self.queue.slots(), Instant::now());
        slots.leave_queue(self.ticket, now);
        if let Ok(Ok(grant)) = self.answer.try_recv() {
            slots.give_back(grant.slot, now);
            self.queue.wake_driver();
        }
    }
}

struct SlotHandle {
    queue: Weak<RevisionQueue>,
    slot: u64,
    endpoint: Endpoint,
}

impl SlotHandle {
    /// `change` says whether the driver must hear of it.
    fn update(&self, change: impl FnOnce(&mut Slots) -> bool) {
        if let Some(queue) = self.queue.upgrade()
            && change(&mut queue.slots())
        {
            queue.wake_driver();
        }
    }
}

impl Lender for SlotHandle {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn note(&self, event: Event) {
        self.update(|slots| slots.note(self.slot, event, Instant::now()));
    }

    fn release(self: Arc<Self>, outcome: Outcome) {
        self.update(|slots| slots.release(self.slot, outcome, Instant::now()));
    }
}

#[cfg(test)]
mod tests;
