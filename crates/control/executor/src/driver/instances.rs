//! The handles on pool instances, from their start until they are gone.

use std::{sync::Arc, time::Duration};

use meitner_backend::{Instance, Problem};
use meitner_control_api::{InstanceState, InstanceView};
use tokio::time::{Instant, timeout};

use super::{Driver, io::Job};
use crate::{
    queue::{RevisionQueue, SlotState},
    state::{Role, budget::Reservation},
    symptoms,
    work_queue::{Name, Work},
};

const STOP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Running {
    pub instance: Arc<dyn Instance>,
    /// That of the revision which it has loaded.
    pub queue: Option<Arc<RevisionQueue>>,
    since: Instant,
    has_ended: bool,
    _reservation: Reservation,
}

impl Driver {
    pub(super) fn register(&mut self, instance: Arc<dyn Instance>, reservation: Reservation) -> Name {
        let name = Name::from(instance.name());
        let running = Running {
            instance,
            queue: None,
            since: Instant::now(),
            has_ended: false,
            _reservation: reservation,
        };
        self.instances.insert(Arc::clone(&name), running);
        name
    }

    /// Puts an instance in service that has the function's current revision loaded already.
    pub(super) fn add_loaded(&mut self, function: &Name, instance: Arc<dyn Instance>, now: Instant) -> Name {
        let address = instance.address();
        let name = self.register(instance, self.quota.budget.take());
        self.update(function, |function| function.current.add_instance(Arc::clone(&name), address, now));
        self.watch_loaded(Arc::clone(&name), function);
        name
    }

    pub(super) fn watch_loaded(&mut self, name: Name, function: &str) {
        let Some(running) = self.instances.get_mut(&name) else { return };
        running.queue = self.functions.get(function).map(|function| Arc::clone(&function.current.queue));
        let key = Job::Instance(Arc::clone(&name));
        self.io.spawn(key, running.instance.ended(), move |driver, cause| driver.ended(&name, cause));
    }

    pub(super) fn loaded_count(&self) -> usize {
        // An adopted instance of an outdated revision has no queue.
        let outdated =
            self.leaving().filter_map(|(name, _)| self.instances.get(name)).filter(|it| it.queue.is_none());
        self.instances.values().filter(|running| running.queue.is_some()).chain(outdated).count()
    }

    pub(super) fn snapshot(&self, name: &Name, state: InstanceState) -> Option<InstanceView> {
        let age_seconds = self.instances.get(name)?.since.elapsed().as_secs();
        Some(InstanceView { name: name.to_string(), state, in_flight: 0, age_seconds, usage: None })
    }

    pub(crate) fn all_instances(&self) -> Vec<Arc<dyn Instance>> {
        self.instances.values().map(|running| Arc::clone(&running.instance)).collect()
    }

    /// It takes no more calls. False if that was so already.
    pub(super) fn retire(&self, name: &str, now: Instant) -> bool {
        let Some(queue) = self.instances.get(name).and_then(|running| running.queue.as_ref()) else {
            return false;
        };
        queue.wake_driver();
        queue.slots().named(name).filter(|slot| !slot.is_retired()).map(|slot| slot.retire(now)).is_some()
    }

    /// It drains first: a pod that is being deleted still finishes its calls.
    fn ended(&mut self, name: &str, cause: Problem) {
        let Some(running) = self.instances.get_mut(name).filter(|running| !running.has_ended) else { return };
        running.has_ended = true;
        let Some(queue) = running.queue.clone() else { return };
        let (tenant, function) = (self.io.scope.name(), &queue.function);
        tracing::info!(tenant, %function, instance = name, cause = cause.headline(), "an instance ended");
        if self.retire(name, Instant::now()) {
            let mut slots = queue.slots();
            slots.crashes = slots.crashes.saturating_add(1);
        }
        self.note_death(&queue, name, cause);
    }

    pub(super) fn note_death(&mut self, queue: &Arc<RevisionQueue>, instance: &str, cause: Problem) {
        let function = self.functions.get_mut(&queue.function);
        let Some(function) = function.filter(|_| symptoms::is_of_dying(&cause)) else { return };
        let problem = symptoms::died(&function.object, cause);
        self.io.backend.note(&queue.function, &format!("{instance}: {}", problem.headline()));
        if Arc::ptr_eq(queue, &function.current.queue) {
            function.current.health.death = Some((problem, Instant::now()));
        }
    }

    /// The queues of a function's current and replaced revisions.
    pub(super) fn queues_of(&self, function: &str) -> impl Iterator<Item = &Arc<RevisionQueue>> {
        let current = self.functions.get(function).map(|function| &function.current.queue);
        self.draining.get(function).into_iter().flatten().chain(current)
    }

    /// Releases the function's retired instances whose calls have ended, or are out of time.
    pub(super) fn release_drained(&mut self, function: &Name, now: Instant) {
        for queue in self.queues_of(function).cloned().collect::<Vec<_>>() {
            let mut slots = queue.slots();
            let limit = self.io.common.settings.drain_timeout.max(slots.rules.call_timeout);
            let (drained, next) = slots.remove_drained(limit, now);
            drop(slots);
            next.into_iter().for_each(|time| self.io.timers.set(Work::Function(Arc::clone(function)), time));
            for slot in drained {
                let is_faulty = matches!(slot.state, SlotState::Retired { faulty: true, .. });
                if slot.broke {
                    self.release_once_explained(slot.name, is_faulty, now + limit);
                } else {
                    self.release(&slot.name, is_faulty, now + limit);
                }
            }
        }
        let mut replaced = self.draining.remove(function).unwrap_or_default();
        for empty in replaced.extract_if(.., |queue| queue.slots().slots.is_empty()) {
            let durations = self.functions.get_mut(function).map(|it| &mut it.earlier_durations);
            durations.into_iter().for_each(|durations| durations.add(&empty.slots().durations));
        }
        self.draining.extend((!replaced.is_empty()).then(|| (Arc::clone(function), replaced)));
    }

    /// A broken connection comes before the news of a death, and stopping the instance would hide that news.
    fn release_once_explained(&mut self, name: Name, is_faulty: bool, stop_by: Instant) {
        let Some(Running { instance, .. }) = self.instances.get(&name).filter(|it| !it.has_ended) else {
            return self.release(&name, is_faulty, stop_by);
        };
        self.quota.stopping += 1;
        self.io.spawn_detached(timeout(instance.ending_lag(), instance.ended()), move |driver, cause| {
            driver.stopped();
            if let Ok(cause) = cause {
                driver.ended(&name, cause);
            }
            driver.release(&name, is_faulty, stop_by);
        });
    }

    /// This replica has finished with it. The leader stops it once the others have too.
    pub(super) fn release(&mut self, name: &Name, is_faulty: bool, stop_by: Instant) {
        if !self.instances.contains_key(name) {
            return;
        }
        match &mut self.role {
            Role::Leader(leader) => {
                if leader.release(name, stop_by, Instant::now()) {
                    return self.stop(name);
                }
            }
            Role::Follower(follower) => {
                follower.release(name, is_faulty);
                self.forget(name);
            }
        }
        self.io.work.push(Work::Peers);
    }

    /// Drops the handle, which leaves a pod running.
    pub(super) fn forget(&mut self, name: &Name) -> Option<Running> {
        self.io.cancel(&Job::Instance(Arc::clone(name)));
        // A `onceOnly` function may have been waiting for it to go.
        self.instances
            .remove(name)
            .inspect(|running| running.queue.iter().for_each(|queue| queue.wake_driver()))
    }

    /// It counts against the quota until it is gone.
    pub(super) fn stop(&mut self, name: &Name) {
        let Some(running) = self.forget(name) else { return };
        self.quota.stopping += 1;
        let stop = async move { (timeout(STOP_TIMEOUT, running.instance.stop()).await.is_ok(), running) };
        self.io.spawn_detached(stop, |driver, (is_gone, running)| {
            if !is_gone {
                let (tenant, instance) = (driver.io.scope.name(), running.instance.name());
                tracing::warn!(tenant, instance, "an instance does not stop");
            }
            driver.stopped();
        });
    }

    fn stopped(&mut self) {
        self.quota.stopping -= 1;
        self.io.work.push(Work::Quota);
    }
}
