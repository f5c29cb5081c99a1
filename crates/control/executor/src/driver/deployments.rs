//! Functions whose pods a cluster runs: routing to them, and scaling to and from zero.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use meitner_backend::{Deployment, DeploymentState, Problem, Reason, Workload};
use meitner_dispatch::{Address, Endpoint};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{Driver, Job, functions::Tracked};
use crate::{backoff::Failure, recipe::Recipe};

/// How long a scale may take to show in the Deployment's state.
const SCALE_LAG: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// The shortest idle time, so that a pod gets to serve the call it was started for.
const LEAST_IDLE: Duration = Duration::from_secs(1);

pub struct Deployed {
    handle: Arc<dyn Deployment>,
    pub state: watch::Receiver<DeploymentState>,
    /// The generation, key and most replicas that this leader last applied.
    pub applied: Option<(Option<i64>, String, usize)>,
    /// A scale that the state does not show yet, and until when to believe it.
    asked: Option<(usize, Instant)>,
    writing: Option<Job>,
    /// The latest write or use by another replica.
    pub idle_from: Instant,
    gives_way: bool,
    /// The time of the latest restart that was noted.
    restarted: String,
    pub failure: Option<Failure>,
    _watch: Job,
}

impl Deployed {
    fn replicas(&mut self, now: Instant) -> usize {
        let shown = self.state.borrow().replicas as usize;
        self.asked.take_if(|(asked, until)| *asked == shown || *until <= now);
        self.asked.map_or(shown, |(asked, _)| asked)
    }

    fn may_write(&self, now: Instant) -> bool {
        self.writing.is_none() && !self.failure.as_ref().is_some_and(|failure| failure.holds(now))
    }

    /// Whether the newest pods are those of this recipe.
    pub fn runs(&self, key: &str) -> bool {
        self.writing.is_none() && self.applied.as_ref().is_some_and(|applied| applied.1 == key)
    }

    pub fn problem(&self) -> Option<Problem> {
        self.failure
            .as_ref()
            .map(|failure| failure.problem.clone())
            .or_else(|| self.state.borrow().problem.clone())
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
    pub(super) fn tend_deployment(&mut self, tracked: &mut Tracked, recipe: &Recipe, now: Instant) {
        let Some(mut deployed) = tracked.deployed.take().or_else(|| self.open_deployment(tracked, now))
        else {
            return;
        };
        if self.leads {
            self.steer(tracked, &mut deployed, recipe, now);
        }
        self.count_replicas(tracked, &mut deployed, now);
        let parked = deployed.replicas(now) == 0;
        let ready = if parked { Vec::new() } else { deployed.state.borrow().ready.clone() };
        let mut seats = tracked.line.seats();
        let is_ready = |seat: &crate::seats::Seat| {
            ready
                .iter()
                .any(|(name, address)| *seat.name == *name && *seat.address() == Address::Tcp(*address))
        };
        seats.seats.iter_mut().filter(|seat| !is_ready(seat)).for_each(|seat| seat.retire(now));
        let seated = |name: &str| seats.seats.iter().any(|seat| *seat.name == *name && !seat.is_retired());
        let new: Vec<_> = ready.iter().filter(|(name, _)| !seated(name)).collect();
        drop(seats);
        for (name, address) in new {
            tracked.line.add_seat(name.as_str().into(), Arc::new(Endpoint::new(Address::Tcp(*address))));
        }

        let unfetched = tracked.failure.as_ref().filter(|failure| failure.holds(now));
        let unwritten = deployed.failure.as_ref().filter(|failure| failure.holds(now));
        let problem = unfetched.or(unwritten).map(|failure| failure.problem.clone());
        let problem = problem.or_else(|| deployed.state.borrow().problem.clone().filter(|_| !parked));
        let is_current = deployed.runs(&recipe.key);
        let restart = deployed.state.borrow().death.clone().filter(|it| it.time > deployed.restarted);
        if let Some(restart) = restart {
            deployed.restarted = restart.time;
            self.note_death(tracked, &restart.pod, restart.cause, true);
        }
        match problem {
            Some(problem) if ready.is_empty() => tracked.refuse(&problem),
            Some(problem) => {
                tracked.probes.drain(..).for_each(|probe| drop(probe.send(Err(problem.clone()))))
            }
            None if !ready.is_empty() && (is_current || !self.leads) => tracked.answer_probes(),
            None => {}
        }
        tracked.deployed = Some(deployed);
        if !self.leads {
            self.follow_deployment(tracked, ready.is_empty(), now);
        }
    }

    fn open_deployment(&self, tracked: &Tracked, now: Instant) -> Option<Box<Deployed>> {
        let handle = self.cluster()?.deployment(&tracked.object);
        let (state, inbox, topic) = (handle.state(), Arc::clone(&self.inbox), tracked.topic());
        let mut changes = state.clone();
        let watch = async move {
            while changes.changed().await.is_ok() {
                inbox.raise(topic.clone());
            }
        };
        Some(Box::new(Deployed {
            handle,
            state,
            applied: None,
            asked: None,
            writing: None,
            idle_from: now,
            gives_way: false,
            restarted: String::new(),
            failure: None,
            _watch: self.job(watch, |_, ()| {}),
        }))
    }

    fn count_replicas(&mut self, tracked: &Tracked, deployed: &mut Deployed, now: Instant) {
        match deployed.replicas(now) {
            0 => self.room.replicas.remove(&tracked.line.name),
            replicas => self.room.replicas.insert(tracked.name(), replicas),
        };
        let retry = deployed.failure.iter().chain(&tracked.failure).map(|failure| failure.retry_at);
        for time in retry.chain(deployed.asked.map(|(_, until)| until)).filter(|time| *time > now) {
            self.alarms.set(tracked.topic(), time);
        }
    }

    /// Makes the one write that is due next, if any.
    fn steer(&mut self, tracked: &mut Tracked, deployed: &mut Deployed, recipe: &Recipe, now: Instant) {
        let (replicas, most) = (deployed.replicas(now), self.allowance(tracked));
        let seats = tracked.line.seats();
        let called = seats.waiting() + tracked.probes.len() > 0;
        let last_use =
            if called || seats.in_flight() > 0 { now } else { seats.last_used.max(deployed.idle_from) };
        drop(seats);
        if most == 0 && called {
            if self.make_room_for_first(tracked, now) {
                self.room.needy.insert(tracked.name());
            } else {
                tracked.refuse(&self.over_limit());
            }
        }
        if !deployed.may_write(now) {
            return;
        }
        let wish = (tracked.object.metadata.generation, recipe.key.clone(), most);
        if most > 0
            && deployed.applied.as_ref() != Some(&wish)
            && self.apply(tracked, deployed, recipe, wish, now)
        {
            return;
        }
        let idle_at = last_use + tracked.object.idle_timeout().max(LEAST_IDLE);
        let idle = idle_at <= now || (std::mem::take(&mut deployed.gives_way) && last_use < now);
        // An instance that was freed for a waiting function must not be taken back for MinScale.
        let least = tracked.object.min_scale().min(if self.room.needy.is_empty() { most } else { replicas });
        if replicas > least && !idle {
            self.alarms.set(tracked.topic(), idle_at);
        }
        if deployed.asked.is_none()
            && (deployed.applied.is_some() || most < replicas)
            && let Some(count) = scale_to(replicas, least, most, called, idle)
        {
            tracked.cold_starts += u64::from(replicas == 0);
            self.scale(tracked, deployed, count, now);
        }
    }

    /// False while the code is not here.
    fn apply(
        &mut self,
        tracked: &mut Tracked,
        deployed: &mut Deployed,
        recipe: &Recipe,
        wish: (Option<i64>, String, usize),
        now: Instant,
    ) -> bool {
        let workload = match &recipe.program {
            None => Workload::Container { function: Arc::clone(&recipe.function), key: recipe.key.clone() },
            Some(_) if tracked.failure.as_ref().is_some_and(|failure| failure.holds(now)) => return false,
            Some(program) => {
                let Some(code) = self.code_for(tracked, recipe, true) else { return false };
                Workload::NewDeploy { template: program.template.clone(), claim: recipe.claim(code) }
            }
        };
        let (handle, most) = (Arc::clone(&deployed.handle), as_count(wish.2));
        if deployed.applied.as_ref().is_none_or(|applied| applied.1 != wish.1) {
            deployed.idle_from = now;
        }
        self.write(tracked, deployed, Some(wish), async move { handle.apply(workload, most).await }.boxed());
        true
    }

    fn scale(&mut self, tracked: &Tracked, deployed: &mut Deployed, count: usize, now: Instant) {
        (deployed.asked, deployed.idle_from) = (Some((count, now + SCALE_LAG)), now);
        let handle = Arc::clone(&deployed.handle);
        self.write(tracked, deployed, None, async move { handle.scale(as_count(count)).await }.boxed());
    }

    fn write(
        &self,
        tracked: &Tracked,
        deployed: &mut Deployed,
        applies: Option<(Option<i64>, String, usize)>,
        write: BoxFuture<'static, Result<(), Problem>>,
    ) {
        let name = tracked.name();
        deployed.writing = Some(self.job(timeout(WRITE_TIMEOUT, write), move |driver, result| {
            let silent = |_| Err(Problem::new(Reason::ApiTimedOut, "the API server does not answer"));
            driver.with_function(&name, |_, tracked| {
                let Some(deployed) = &mut tracked.deployed else { return };
                deployed.writing = None;
                match result.unwrap_or_else(silent) {
                    Ok(()) => {
                        (deployed.failure, deployed.applied) = (None, applies.or(deployed.applied.take()))
                    }
                    Err(problem) => {
                        let failure = Failure::after(deployed.failure.as_ref(), problem, Instant::now());
                        // The objects may have been deleted, which applying cures.
                        (deployed.failure, deployed.asked, deployed.applied) = (Some(failure), None, None);
                    }
                }
            });
        }));
    }

    /// A function that cannot run keeps its objects, but no pods.
    pub(super) fn halt_deployment(&mut self, tracked: &mut Tracked, now: Instant) {
        let Some(mut deployed) = tracked.deployed.take().or_else(|| {
            let is_deployed = tracked.line.seats().rules.deployed;
            is_deployed.then(|| self.open_deployment(tracked, now)).flatten()
        }) else {
            return;
        };
        let busy = tracked.line.seats().in_flight() > 0;
        if self.leads && !busy && deployed.may_write(now) && deployed.replicas(now) > 0 {
            self.scale(tracked, &mut deployed, 0, now);
        }
        self.count_replicas(tracked, &mut deployed, now);
        tracked.deployed = Some(deployed);
    }

    /// Has an unused Deployment go to its MinScale now. False if none is above it.
    pub(super) fn rest_a_deployment(&mut self, now: Instant) -> bool {
        let unused = self.functions.values_mut().filter_map(|tracked| {
            let seats = tracked.line.seats();
            let last_used = seats.last_used.max(tracked.deployed.as_ref()?.idle_from);
            let busy = seats.in_flight() + seats.waiting() + tracked.probes.len() > 0;
            drop(seats);
            let spare =
                self.room.replicas.get(&tracked.line.name).is_some_and(|it| *it > tracked.object.min_scale());
            (spare && !busy && last_used < now).then_some((last_used, tracked))
        });
        let Some((_, tracked)) = unused.min_by_key(|(last_used, _)| *last_used) else { return false };
        tracked.deployed.iter_mut().for_each(|deployed| deployed.gives_way = true);
        self.inbox.raise(tracked.topic());
        true
    }

    pub(super) fn drop_deployment(&mut self, tracked: &mut Tracked) {
        self.room.replicas.remove(&tracked.line.name);
        let Some(deployed) = tracked.deployed.take().filter(|_| self.leads) else { return };
        let handle = Arc::clone(&deployed.handle);
        self.chore(async move { timeout(WRITE_TIMEOUT, handle.remove()).await }, |driver, result| {
            if !matches!(result, Ok(Ok(()))) {
                driver.survey_again_later(Problem::new(
                    Reason::RemoveFailed,
                    "a Deployment could not be removed",
                ));
            }
        });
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
