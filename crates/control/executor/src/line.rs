//! Where the router takes leases on one function. The warm path locks this function alone.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::BoxFuture;
use meitner_dispatch::{Endpoint, Event, Instances, Lease, Lender, Outcome, Refusal};
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use crate::{
    Settings,
    agenda::{Inbox, Name, Topic},
    seats::{Answer, Gate, Grant, Seats},
};

/// Feeds of different subscribers and kinds do not arrive in step. This is how long one may lag.
pub const FEED_LAG: Duration = Duration::from_secs(1);

/// One tenant's lines, each for as long as the router or the driver holds it.
pub struct Lines {
    pub inbox: Arc<Inbox>,
    settings: Arc<Settings>,
    directory: Mutex<Directory>,
}

struct Directory {
    lines: HashMap<Name, Weak<Line>>,
    gate_of_new: Gate,
}

impl Lines {
    pub fn new(settings: Arc<Settings>) -> Self {
        let directory = Mutex::new(Directory { lines: HashMap::new(), gate_of_new: Gate::Unknown });
        Self { inbox: Arc::default(), settings, directory }
    }

    pub fn get(self: &Arc<Self>, name: &str) -> Arc<Line> {
        let mut directory = self.directory.lock();
        if let Some(line) = directory.lines.get(name).and_then(Weak::upgrade) {
            return line;
        }
        let line = Arc::new(Line {
            name: name.into(),
            lines: Arc::clone(self),
            seats: Mutex::new(Seats::new(directory.gate_of_new.clone(), Instant::now())),
            paced: AtomicBool::new(false),
            tell_of_use: AtomicBool::new(false),
        });
        directory.lines.insert(Arc::clone(&line.name), Arc::downgrade(&line));
        line
    }

    /// From now on a name that the driver has not opened is no function's.
    pub fn mark_complete(&self) {
        for line in self.all(Gate::Absent) {
            let mut seats = line.seats();
            if *seats.gate() == Gate::Unknown {
                seats.set_gate(Gate::Absent);
            }
        }
    }

    /// Forgets every instance at once.
    pub fn purge(&self, gate: &Gate) {
        for line in self.all(gate.clone()) {
            let mut seats = line.seats();
            seats.seats.clear();
            seats.set_gate(gate.clone());
        }
    }

    fn all(&self, gate_of_new: Gate) -> Vec<Arc<Line>> {
        let mut directory = self.directory.lock();
        directory.gate_of_new = gate_of_new;
        directory.lines.values().filter_map(Weak::upgrade).collect()
    }
}

pub struct Line {
    pub name: Name,
    lines: Arc<Lines>,
    seats: Mutex<Seats>,
    /// The driver will look at the queue shortly, so a new waiter need not wake it. Set under the lock.
    paced: AtomicBool,
    /// The driver wants to hear of the next call. Set under the lock.
    tell_of_use: AtomicBool,
}

impl Line {
    pub fn seats(&self) -> MutexGuard<'_, Seats> {
        self.seats.lock()
    }

    pub fn set_paced(&self, paced: bool) {
        self.paced.store(paced, Relaxed);
    }

    pub fn tell_of_next_use(&self) {
        self.tell_of_use.store(true, Relaxed);
    }

    pub fn add_seat(self: &Arc<Self>, name: Name, endpoint: Arc<Endpoint>) {
        let door = |seat| Arc::new(Door { line: Arc::downgrade(self), seat, endpoint }) as Arc<dyn Lender>;
        self.seats().add(name, door, Instant::now());
    }

    fn wake_driver(&self) {
        self.lines.inbox.raise(Topic::Function(Arc::clone(&self.name)));
    }

    fn warm(&self, grant: Grant) -> Lease {
        if self.tell_of_use.load(Relaxed) {
            self.tell_of_use.store(false, Relaxed);
            self.wake_driver();
        }
        Lease::warm(grant.lender)
    }

    async fn wait_for_lease(&self, is_handshake: bool) -> Result<Lease, Refusal> {
        let began = Instant::now();
        let mut place = {
            let mut seats = self.seats();
            if let Some(grant) = seats.take(is_handshake, began) {
                return Ok(self.warm(grant));
            }
            if let Gate::Refusing(refusal) = seats.gate() {
                return Err(refusal.clone());
            }
            if seats.waiting() >= self.lines.settings.queue_length {
                return Err(busy(format!("{} calls are waiting for this function already", seats.waiting())));
            }
            let (sender, answer) = oneshot::channel();
            Place { line: self, ticket: seats.enqueue(sender, is_handshake, began), answer }
        };
        if !self.paced.load(Relaxed) {
            self.wake_driver();
        }
        let mut was_absent = false;
        loop {
            if let Ok(answer) = timeout(FEED_LAG, &mut place.answer).await {
                let grant = answer.unwrap_or(Err(Refusal::Gone))?;
                return Ok(if grant.first { Lease::cold(grant.lender) } else { self.warm(grant) });
            }
            let (seats, waited) = (self.seats(), began.elapsed());
            let is_absent = *seats.gate() == Gate::Absent;
            if is_absent && was_absent {
                return Err(Refusal::Gone);
            }
            was_absent = is_absent;
            let at_work = seats.serving() + seats.in_flight() > 0;
            if at_work && waited >= self.lines.settings.queue_timeout.max(FEED_LAG * 2) {
                // Time spent waiting for a slow start is not held against the calls behind the first.
                if seats.seats.iter().any(|seat| seat.served > 1) || waited >= seats.rules.start_timeout {
                    return Err(busy(format!("every instance stayed busy for {} s", waited.as_secs())));
                }
            } else if !at_work && waited >= seats.rules.start_timeout {
                let why = format!(
                    "no instance became ready in {} s; see the function's conditions",
                    waited.as_secs()
                );
                return Err(Refusal::Failed { why: why.into() });
            }
        }
    }
}

fn busy(why: String) -> Refusal {
    Refusal::Busy { why: why.into(), retry_after: Duration::from_secs(1) }
}

impl Instances for Line {
    fn try_lease(&self) -> Option<Lease> {
        let grant = self.seats().take(false, Instant::now())?;
        Some(self.warm(grant))
    }

    fn lease(&self) -> BoxFuture<'_, Result<Lease, Refusal>> {
        Box::pin(self.wait_for_lease(false))
    }

    fn lease_for_socket(&self) -> BoxFuture<'_, Result<Lease, Refusal>> {
        Box::pin(self.wait_for_lease(true))
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let mut directory = self.lines.directory.lock();
        if directory.lines.get(&self.name).is_some_and(|line| line.strong_count() == 0) {
            directory.lines.remove(&self.name);
        }
    }
}

/// A place in the queue. Dropping it leaves, and passes on a grant that came too late.
struct Place<'a> {
    line: &'a Line,
    ticket: u64,
    answer: oneshot::Receiver<Answer>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let (mut seats, now) = (self.line.seats(), Instant::now());
        seats.leave_queue(self.ticket, now);
        if let Ok(Ok(grant)) = self.answer.try_recv() {
            seats.give_back(grant.seat, now);
            self.line.wake_driver();
        }
    }
}

struct Door {
    line: Weak<Line>,
    seat: u64,
    endpoint: Arc<Endpoint>,
}

impl Lender for Door {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn note(&self, event: Event) {
        if let Some(line) = self.line.upgrade()
            && line.seats().note(self.seat, event, Instant::now())
        {
            line.wake_driver();
        }
    }

    fn release(self: Arc<Self>, outcome: Outcome) {
        if let Some(line) = self.line.upgrade()
            && line.seats().release(self.seat, outcome, Instant::now())
        {
            line.wake_driver();
        }
    }
}

#[cfg(test)]
mod tests;
