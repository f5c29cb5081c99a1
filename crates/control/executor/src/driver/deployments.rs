//! Functions whose pods a cluster runs: routing to them, and scaling to and from zero.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use meitner_backend::{Deployment, DeploymentState, Problem, Reason, Workload};
use meitner_dispatch::Address;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{Driver, io::Job};
use crate::{
    queue::Slot,
    retry::Retry,
    state::{function::FunctionState, quota::Admission},
    work_queue::{Name, Work},
};

/// How long a scale may take to show in the Deployment's state.
const SCALE_LAG: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// The shortest idle time, so that a pod gets to serve the call it was started for.
const MIN_IDLE: Duration = Duration::from_secs(1);

#[derive(PartialEq, Eq)]
pub struct DesiredState {
    generation: Option<i64>,
    key: String,
    max_replicas: usize,
}

pub struct Deployed {
    handle: Arc<dyn Deployment>,
    pub state: watch::Receiver<DeploymentState>,
    /// What this leader last applied.
    pub applied: Option<DesiredState>,
    /// A scale that the state does not show yet, and until when to believe it.
    requested: Option<(usize, Instant)>,
    is_writing: bool,
    /// The latest write or use by another replica.
    pub idle_from: Instant,
    pub is_evicted: bool,
    /// The time of the latest restart that was noted.
    restarted: String,
    failure: Option<Retry>,
}

impl Deployed {
    fn replicas(&mut self, now: Instant) -> usize {
        let shown = self.state.borrow().replicas as usize;
        self.requested.take_if(|(count, until)| *count == shown || *until <= now);
        self.requested.map_or(shown, |(count, _)| count)
    }

    fn may_write(&self, now: Instant) -> bool {
        !self.is_writing && !self.failure.as_ref().is_some_and(|failure| failure.holds(now))
    }

    /// Whether the newest pods are those of the function's revision.
    fn is_current(&self, function: &FunctionState) -> bool {
        let keys = self.applied.as_ref().zip(function.current.revision.as_ref());
        !self.is_writing && keys.is_some_and(|(applied, revision)| applied.key == revision.key)
    }

    pub fn last_use(&self, function: &FunctionState, now: Instant) -> Instant {
        let (is_called, slots) = (function.is_called(), function.current.queue.slots());
        if is_called || slots.in_flight() > 0 { now } else { slots.last_used.max(self.idle_from) }
    }

    pub fn problem(&self) -> Option<Problem> {
        self.failure.as_ref().map(|it| it.problem.clone()).or_else(|| self.state.borrow().problem.clone())
    }
}

/// The count to scale to, if the cluster's own scaling does not see to it.
fn scale_to(replicas: usize, least: usize, most: usize, called: bool, idle: bool) -> Option<usize> {
    let wanted = if idle { least } else { replicas.max(least).max(usize::from(called)) };
    Some(wanted.min(most)).filter(|wanted| *wanted != replicas)
}

fn as_count(replicas: usize) -> u32 {
    u32::try_from(replicas).unwrap_or(u32::MAX)
}

impl Driver {
    /// Watches the function's Deployment from the first use on.
    fn deployed(&mut self, name: &Name, now: Instant) -> Option<(&mut FunctionState, &mut Deployed)> {
        let (function, cluster) = (self.functions.get_mut(name)?, self.io.cluster.clone()?);
        let deployed = self.deployments.entry(Arc::clone(name)).or_insert_with(|| {
            let handle = cluster.deployment(&function.object);
            let (mut changes, queue, work) = (handle.state(), Arc::clone(&self.io.work), function.work());
            let state = changes.clone();
            let watch = async move {
                while changes.changed().await.is_ok() {
                    queue.push(work.clone());
                }
            };
            self.io.spawn(Job::WatchDeployment(Arc::clone(name)), watch, |_, ()| {});
            let (applied, requested, is_writing, is_evicted, restarted, failure) = Default::default();
            Box::new(Deployed {
                handle,
                state,
                applied,
                requested,
                is_writing,
                idle_from: now,
                is_evicted,
                restarted,
                failure,
            })
        });
        Some((function, deployed))
    }

    /// Why the pods of the function's current revision do not start.
    pub(super) fn pods_problem(&self, name: &str) -> Option<Problem> {
        let (function, deployed) = (self.functions.get(name)?, self.deployments.get(name)?);
        deployed.problem().filter(|_| deployed.is_current(function))
    }

    pub(super) fn reconcile_deployment(&mut self, name: &Name, now: Instant) {
        let is_leader = self.role.is_leader();
        if is_leader {
            self.write_next(name, now);
        }
        let Some((function, deployed)) = self.deployed(name, now) else { return };
        let is_at_zero = deployed.replicas(now) == 0;
        let DeploymentState { mut ready, problem, death, .. } = deployed.state.borrow().clone();
        ready.retain(|_| !is_at_zero);
        let queue = Arc::clone(&function.current.queue);
        let mut slots = queue.slots();
        let is_ready = |slot: &Slot| {
            ready.iter().any(|(pod, at)| *slot.name == *pod && *slot.address() == Address::Tcp(*at))
        };
        slots.slots.iter_mut().filter(|slot| !is_ready(slot)).for_each(|slot| slot.retire(now));
        let is_known = |pod: &str| slots.slots.iter().any(|slot| *slot.name == *pod && !slot.is_retired());
        let new: Vec<_> = ready.iter().filter(|(pod, _)| !is_known(pod)).collect();
        drop(slots);
        new.into_iter().for_each(|(pod, at)| queue.add_instance(pod.as_str().into(), Address::Tcp(*at), now));

        let mut failures = function.current.failure.iter().chain(&deployed.failure);
        let own = failures.find(|failure| failure.holds(now)).map(|failure| failure.problem.clone());
        match own.or(problem.filter(|_| !is_at_zero)) {
            Some(problem) if ready.is_empty() => function.refuse(&problem),
            Some(problem) => function.answer_probes(&Err(problem)),
            None if !ready.is_empty() && (deployed.is_current(function) || !is_leader) => {
                function.answer_probes(&Ok(()))
            }
            None => {}
        }
        if let Some(restart) = death.filter(|restart| restart.time > deployed.restarted) {
            deployed.restarted = restart.time;
            self.note_death(&queue, &restart.pod, restart.cause);
        }
        self.count_replicas(name, now);
        self.follow_deployment(name, !ready.is_empty(), now);
    }

    fn count_replicas(&mut self, name: &Name, now: Instant) {
        let Some((function, deployed)) = self.functions.get(name).zip(self.deployments.get_mut(name)) else {
            return;
        };
        match deployed.replicas(now) {
            0 => self.quota.replicas.remove(name),
            replicas => self.quota.replicas.insert(Arc::clone(name), replicas),
        };
        let retries =
            deployed.failure.iter().chain(&function.current.failure).map(|failure| failure.retry_at);
        for time in retries.chain(deployed.requested.map(|(_, until)| until)).filter(|time| *time > now) {
            self.io.timers.set(function.work(), time);
        }
    }

    /// Makes the one write that is due next, if any.
    fn write_next(&mut self, name: &Name, now: Instant) -> Option<()> {
        let function = self.functions.get(name)?;
        let (object, is_called) = (Arc::clone(&function.object), function.is_called());
        let most = self.quota.max_replicas(name, self.loaded_count()).min(object.max_scale().max(1));
        if most == 0 && is_called {
            match self.quota.free_one_for(name, self.usage(name, now)) {
                Admission::Refused(problem) => self.functions.get_mut(name)?.refuse(&problem),
                Admission::Wait(Some(eviction)) => self.evict(&eviction, now),
                _ => {}
            }
        }
        let others_starve = !self.quota.starved.is_empty();
        let (function, deployed) =
            self.deployed(name, now).filter(|(_, deployed)| deployed.may_write(now))?;
        let key = function.current.revision.as_ref()?.key.clone();
        let desired = DesiredState { generation: object.metadata.generation, key, max_replicas: most };
        if most > 0 && deployed.applied.as_ref() != Some(&desired) && self.apply(name, desired, now).is_some()
        {
            return None;
        }
        let (function, deployed) = self.deployed(name, now)?;
        let (replicas, last_use) = (deployed.replicas(now), deployed.last_use(function, now));
        let idle_at = last_use + object.idle_timeout().max(MIN_IDLE);
        let is_idle = idle_at <= now || (std::mem::take(&mut deployed.is_evicted) && last_use < now);
        // An instance that was freed for a waiting function must not be taken back for MinScale.
        let least = object.min_scale().min(if others_starve { replicas } else { most });
        if deployed.requested.is_none()
            && (deployed.applied.is_some() || most < replicas)
            && let Some(count) = scale_to(replicas, least, most, is_called, is_idle)
        {
            function.cold_starts += u64::from(replicas == 0);
            self.scale(name, count, now);
        }
        (replicas > least && !is_idle).then(|| self.io.timers.set(Work::Function(Arc::clone(name)), idle_at))
    }

    /// `None` while the code is not here.
    fn apply(&mut self, name: &Name, desired: DesiredState, now: Instant) -> Option<()> {
        let current = &self.functions.get(name)?.current;
        let revision = current.revision.clone()?;
        let workload = match &revision.program {
            None => {
                Workload::Container { function: Arc::clone(&revision.function), key: revision.key.clone() }
            }
            Some(_) if current.failure.as_ref().is_some_and(|failure| failure.holds(now)) => return None,
            Some(program) => {
                let claim = revision.claim(self.code_for(name, true)?.1);
                Workload::NewDeploy { template: program.template.clone(), claim }
            }
        };
        let deployed = self.deployments.get_mut(name)?;
        if deployed.applied.as_ref().is_none_or(|applied| applied.key != desired.key) {
            deployed.idle_from = now;
        }
        let (handle, most) = (Arc::clone(&deployed.handle), as_count(desired.max_replicas));
        self.write(name, Some(desired), async move { handle.apply(workload, most).await }.boxed());
        Some(())
    }

    fn scale(&mut self, name: &Name, count: usize, now: Instant) {
        let Some(deployed) = self.deployments.get_mut(name) else { return };
        (deployed.requested, deployed.idle_from) = (Some((count, now + SCALE_LAG)), now);
        let handle = Arc::clone(&deployed.handle);
        self.write(name, None, async move { handle.scale(as_count(count)).await }.boxed());
    }

    fn write(
        &mut self,
        name: &Name,
        applies: Option<DesiredState>,
        write: BoxFuture<'static, Result<(), Problem>>,
    ) {
        self.deployments.get_mut(name).into_iter().for_each(|deployed| deployed.is_writing = true);
        let (key, name) = (Job::WriteDeployment(Arc::clone(name)), Arc::clone(name));
        self.io.spawn(key, timeout(WRITE_TIMEOUT, write), move |driver, result| {
            let Some(deployed) = driver.deployments.get_mut(&name) else { return };
            deployed.is_writing = false;
            match result
                .unwrap_or_else(|_| Err(Problem::new(Reason::ApiTimedOut, "the API server does not answer")))
            {
                Ok(()) => (deployed.failure, deployed.applied) = (None, applies.or(deployed.applied.take())),
                Err(problem) => {
                    let failure = Retry::after(deployed.failure.as_ref(), problem, Instant::now());
                    // The objects may have been deleted, which applying cures.
                    (deployed.failure, deployed.requested, deployed.applied) = (Some(failure), None, None);
                }
            }
            driver.io.work.push(Work::Function(name));
        });
    }

    pub(super) fn halt_deployment(&mut self, name: &Name, now: Instant) {
        let Some((function, deployed)) = self.deployed(name, now) else { return };
        let is_busy = function.current.queue.slots().in_flight() > 0;
        if !is_busy && deployed.may_write(now) && deployed.replicas(now) > 0 && self.role.is_leader() {
            self.scale(name, 0, now);
        }
        self.count_replicas(name, now);
    }

    pub(super) fn remove_deployment(&mut self, name: &Name) {
        self.quota.replicas.remove(name);
        self.io.cancel(&Job::WatchDeployment(Arc::clone(name)));
        self.io.cancel(&Job::WriteDeployment(Arc::clone(name)));
        let Some(deployed) = self.deployments.remove(name).filter(|_| self.role.is_leader()) else { return };
        self.io.spawn_detached(
            async move { timeout(WRITE_TIMEOUT, deployed.handle.remove()).await },
            |driver, result| {
                if !matches!(result, Ok(Ok(()))) {
                    driver.discover_again_later(Problem::new(
                        Reason::ApiFailed,
                        "a Deployment could not be removed",
                    ));
                }
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::scale_to;

    #[test]
    fn only_the_ends_of_the_range_are_ours_to_set() {
        assert_eq!(scale_to(0, 0, 5, true, false), Some(1));
        assert_eq!(scale_to(0, 0, 5, false, false), None);
        assert_eq!(scale_to(0, 0, 0, true, false), None);
        assert_eq!(scale_to(3, 1, 5, true, false), None);
        assert_eq!(scale_to(3, 1, 5, false, true), Some(1));
        assert_eq!(scale_to(3, 0, 2, true, false), Some(2));
    }
}
