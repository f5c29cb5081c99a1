//! Loaded instances, from their first call until they are gone.

use std::{sync::Arc, time::Duration};

use meitner_backend::{Instance, Problem};
use meitner_dispatch::Endpoint;
use tokio::time::{Instant, timeout};

use super::{Driver, Job, functions::Tracked};
use crate::{
    agenda::{Name, Topic},
    budget::Slot,
    snapshot::{InstanceSnapshot, InstanceState},
};

const STOP_TIMEOUT: Duration = Duration::from_secs(60);

/// An instance and its place in the count.
pub struct Held {
    pub name: Name,
    pub instance: Arc<dyn Instance>,
    pub since: Instant,
    _slot: Slot,
}

impl Held {
    pub fn new(instance: Arc<dyn Instance>, slot: Slot) -> Self {
        Self { name: instance.name().into(), instance, since: Instant::now(), _slot: slot }
    }

    pub fn snapshot(&self, state: InstanceState) -> InstanceSnapshot {
        let (name, address) = (self.name.to_string(), self.instance.address().to_string());
        InstanceSnapshot { name, address, state, in_flight: 0, age_seconds: self.since.elapsed().as_secs() }
    }
}

pub struct Running {
    pub held: Held,
    pub function: Name,
    /// The other replicas that may send it calls, each until when unless it reports again.
    pub holders: Vec<(String, Instant)>,
    /// Given to one follower for its only call.
    pub exclusive: bool,
    leave_by: Option<Instant>,
    /// Of the recipe that it was put in service for.
    key: Option<String>,
    has_ended: bool,
    _watch: Job,
}

impl Running {
    pub fn hold(&mut self, replica: &str, until: Instant) {
        self.holders.retain(|(holder, end)| holder != replica && *end > Instant::now());
        self.holders.push((replica.to_owned(), until));
    }

    pub fn held_until(&self) -> Option<Instant> {
        self.holders.iter().map(|(_, until)| *until).max()
    }
}

impl Driver {
    /// Puts a loaded instance in service.
    pub(super) fn seat(&mut self, tracked: &mut Tracked, held: Held) {
        let endpoint = Arc::new(Endpoint::new(held.instance.address()));
        tracked.line.add_seat(Arc::clone(&held.name), endpoint);
        (tracked.proved, tracked.failure, tracked.lost) = (true, None, 0);
        let name = Arc::clone(&held.name);
        self.keep(tracked.name(), held);
        if let Some(running) = self.running.get_mut(&name) {
            running.key = tracked.recipe.as_ref().map(|recipe| recipe.key.clone());
        }
    }

    pub(super) fn keep(&mut self, function: Name, held: Held) {
        let name = Arc::clone(&held.name);
        let watch = self.job(held.instance.ended(), move |driver, cause| driver.ended(&name, cause));
        let (name, holders) = (Arc::clone(&held.name), Vec::new());
        self.running.insert(
            name,
            Running {
                held,
                function,
                holders,
                exclusive: false,
                leave_by: None,
                key: None,
                has_ended: false,
                _watch: watch,
            },
        );
        if !self.leads {
            self.inbox.raise(Topic::Report);
        }
    }

    /// It drains first: a pod that is being deleted still finishes its calls.
    fn ended(&mut self, name: &str, cause: Problem) {
        let Some(running) = self.running.get_mut(name).filter(|running| !running.has_ended) else { return };
        running.has_ended = true;
        let (function, key) = (Arc::clone(&running.function), running.key.take());
        tracing::info!(tenant = self.scope.name(), %function, instance = name, cause = cause.headline(), "an instance ended");
        self.with_function(&function, |driver, tracked| {
            let mut seats = tracked.line.seats();
            if let Some(seat) = seats.named(name).filter(|seat| !seat.is_retired()) {
                seat.retire(Instant::now());
                seats.crashes = seats.crashes.saturating_add(1);
            }
            drop(seats);
            let is_current = tracked.recipe.as_ref().is_some_and(|recipe| Some(&recipe.key) == key.as_ref());
            driver.note_death(tracked, name, cause, is_current);
        });
    }

    /// A broken connection comes before the news of a death, and stopping the instance would hide that news.
    pub(super) fn let_go_once_explained(&mut self, name: Name, faulty: bool, at_the_latest: Instant) {
        let unexplained = self.running.get(&name).filter(|running| !running.has_ended);
        let Some(instance) = unexplained.map(|running| Arc::clone(&running.held.instance)) else {
            return self.let_go(&name, faulty, at_the_latest);
        };
        self.room.stopping += 1;
        self.chore(timeout(instance.ending_lag(), instance.ended()), move |driver, cause| {
            driver.room.stopping -= 1;
            driver.inbox.raise(Topic::Room);
            if let Ok(cause) = cause {
                driver.ended(&name, cause);
            }
            driver.let_go(&name, faulty, at_the_latest);
        });
    }

    /// This replica has finished with it. The leader stops it once the others have too.
    pub(super) fn let_go(&mut self, name: &Name, faulty: bool, at_the_latest: Instant) {
        let Some(running) = self.running.get_mut(name) else { return };
        if self.leads && running.held_until().is_some_and(|until| until > Instant::now()) {
            running.leave_by = Some(at_the_latest);
            self.leaving.insert(Arc::clone(name));
            self.inbox.raise(Topic::Leaving);
        } else if let Some(running) = self.running.remove(name) {
            // A onceOnly function may have been waiting for the place.
            self.inbox.raise(Topic::Function(running.function));
            if self.leads {
                self.stop(running.held);
            } else {
                self.release_to_leader(name, faulty);
            }
        }
    }

    pub(super) fn step_leaving(&mut self, now: Instant) {
        for name in std::mem::take(&mut self.leaving) {
            let Some(running) = self.running.get(&name) else { continue };
            if let Some(end) = running.held_until().min(running.leave_by).filter(|end| *end > now) {
                self.alarms.set(Topic::Leaving, end);
                self.leaving.insert(name);
            } else if let Some(running) = self.running.remove(&name) {
                self.inbox.raise(Topic::Function(running.function));
                self.stop(running.held);
            }
        }
    }

    /// It counts against the limits until it is gone.
    pub(super) fn stop(&mut self, held: Held) {
        self.room.stopping += 1;
        let stop = async move { (timeout(STOP_TIMEOUT, held.instance.stop()).await.is_ok(), held) };
        self.chore(stop, |driver, (gone, held)| {
            if !gone {
                tracing::warn!(tenant = driver.scope.name(), instance = %held.name, "an instance does not stop");
            }
            driver.room.stopping -= 1;
            driver.inbox.raise(Topic::Room);
        });
    }
}
