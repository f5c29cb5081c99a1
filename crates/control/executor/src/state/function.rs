//! One Function: which revision takes its calls, and how many instances that needs.

use std::{sync::Arc, time::Duration};

use meitner_backend::{Code, Problem, Reason};
use meitner_dispatch::{Address, Refusal};
use meitner_resources::{ExecutorType, Function};
use meitner_tenancy::Condition;
use tokio::{sync::oneshot, time::Instant};

use super::{CRASH_LOOP, ProgressText, health::Health, leader::Ask, quota::Need, status_hold::StatusHold};
use crate::{
    Histogram, PeerResponse,
    queue::{FunctionQueue, Gate, RevisionQueue, Rules, scaling},
    retry::{BACKOFF, Retry},
    revision::{Obstacle, ObstacleKind, Revision},
    work_queue::{Name, Work},
};

/// How often a queue is looked at while instances serve it.
const POLL_INTERVAL: Duration = Duration::from_millis(25);
const MAX_LOST: u32 = 5;
const MAX_CRASH_DELAY: Duration = Duration::from_secs(5);
/// An instance that lives this long ends a crash loop.
const STABLE: Duration = Duration::from_secs(15);

/// Learns whether an instance could load the function.
pub type Probe = oneshot::Sender<Result<(), Problem>>;

pub enum Action {
    /// Get so many more instances, and say with [`FunctionState::grew`] how it went. 0 ends a wait at the pool.
    Grow(usize, Need),
    /// Bring its Deployment in line with the revision.
    Deploy,
    /// It cannot run: its Deployment keeps its objects, but no pods.
    Halt,
    RemoveDeployment,
    /// Stop this loading instance.
    Stop(Name),
    /// Stop this queue's instances as their calls end.
    Drain(Arc<RevisionQueue>),
    /// Forget a request to the leader.
    CancelAsk,
    CancelFetch,
    WakeAt(Instant),
}

/// Where instances come from.
#[derive(Clone, Copy)]
pub enum Source {
    /// `lent` counts the `onceOnly` instances that followers have.
    Pool {
        lent: usize,
    },
    Leader,
}

pub struct FunctionState {
    pub object: Arc<Function>,
    pub queue: Arc<FunctionQueue>,
    pub current: RevisionState,
    /// It or something that it names has changed.
    pub is_stale: bool,
    /// Why there is no new revision, and from when calls are refused for it.
    pub obstacle: Option<(Obstacle, Instant)>,
    pub package_version: Option<String>,
    pub probes: Vec<Probe>,
    pub progress: ProgressText,
    /// Its own fields that have no effect.
    pub warnings: Vec<String>,
    pub environment_warnings: Vec<String>,
    pub reported: Vec<Condition>,
    pub status_hold: Option<StatusHold>,
    pub cold_starts: u64,
    pub cold_start_errors: u64,
    /// Of the calls of replaced revisions.
    pub earlier_durations: Histogram,
}

pub struct RevisionState {
    /// The latest that could be made.
    pub revision: Option<Arc<Revision>>,
    pub queue: Arc<RevisionQueue>,
    pub code: CodeState,
    pub loading: Vec<Name>,
    pub has_loaded: bool,
    pub failure: Option<Retry>,
    pub health: Health,
    /// Followers' requests, on the leader.
    pub asks: Vec<Ask>,
    /// When a follower may ask the leader again.
    pub ask_after: Option<Instant>,
    /// How many instances in a row have crashed, and when the latest did.
    crashes: Option<(u32, Instant)>,
    /// Instances in a row that were gone by the time they were claimed.
    lost: u32,
}

#[derive(Clone, Default)]
pub enum CodeState {
    #[default]
    Absent,
    Fetching {
        /// A call waits for it.
        is_urgent: bool,
    },
    Fetched(Code),
}

impl RevisionState {
    fn new(revision: Option<Arc<Revision>>, queue: Arc<RevisionQueue>, code: CodeState) -> Self {
        let (loading, has_loaded, failure, health, asks, ask_after, crashes, lost) = Default::default();
        Self { revision, queue, code, loading, has_loaded, failure, health, asks, ask_after, crashes, lost }
    }

    pub fn is_crash_loop(&self) -> bool {
        self.crashes.is_some_and(|(count, _)| count >= CRASH_LOOP)
    }

    pub fn add_instance(&mut self, name: Name, address: Address, now: Instant) {
        self.queue.add_instance(name, address, now);
        (self.has_loaded, self.failure, self.lost) = (true, None, 0);
    }
}

pub fn refusal(problem: &Problem) -> Refusal {
    let why = problem.message.as_str().into();
    if problem.reason == Reason::OverLimit { Refusal::OverLimit { why } } else { Refusal::Failed { why } }
}

impl FunctionState {
    pub fn new(object: Arc<Function>, queue: Arc<FunctionQueue>) -> Self {
        Self {
            object,
            current: RevisionState::new(None, queue.current(), CodeState::Absent),
            queue,
            is_stale: true,
            obstacle: None,
            package_version: None,
            probes: Vec::new(),
            progress: ProgressText::default(),
            warnings: Vec::new(),
            environment_warnings: Vec::new(),
            reported: Vec::new(),
            status_hold: None,
            cold_starts: 0,
            cold_start_errors: 0,
            earlier_durations: Histogram::default(),
        }
    }

    pub fn work(&self) -> Work {
        Work::Function(Arc::clone(&self.queue.name))
    }

    /// Whether calls or probes wait.
    pub fn is_called(&self) -> bool {
        self.current.queue.slots().waiting() + self.probes.len() > 0
    }

    pub fn serves(&self) -> bool {
        self.current.queue.slots().serving() > 0
    }

    fn is_pooled(&self) -> bool {
        self.object.executor_type() == ExecutorType::PoolMgr
    }

    pub fn max_instances(&self) -> usize {
        let object = &self.object;
        if self.is_pooled() {
            object.concurrency()
        } else {
            object.max_scale().max(object.min_scale()).max(1)
        }
    }

    /// Takes the object as it is now, and the revision that follows from it.
    pub fn update(
        &mut self,
        object: Arc<Function>,
        revision: Result<Revision, Obstacle>,
        has_cluster: bool,
        now: Instant,
    ) -> Vec<Action> {
        let earlier = std::mem::replace(&mut self.object, object);
        let rules = self.rules(has_cluster);
        let mut actions = Vec::new();
        if earlier.executor_type() != self.object.executor_type() && has_cluster {
            actions = self.retire_all(now);
            actions.push(Action::RemoveDeployment);
        } else if rules.once_only && !self.current.queue.slots().rules.once_only {
            actions = self.retire_all(now);
        }
        self.current.health.follow_timeout(&earlier, &self.object, &mut self.current.queue.slots());
        self.reported.clear();
        match revision {
            Ok(revision) => {
                if let Some(earlier) = self.current.revision.take().filter(|it| it.key != revision.key) {
                    // A Deployment rolls its own pods, so its revisions share one queue.
                    if rules.deployed {
                        self.current.queue.slots().forget_calls();
                    } else {
                        actions.extend(self.retire_all(now));
                        actions.push(Action::Drain(self.queue.replace(Gate::Open, now)));
                    }
                    let code = Some(self.current.code.clone()).filter(|_| earlier.has_code_of(&revision));
                    actions.extend(code.is_none().then_some(Action::CancelFetch));
                    self.current = RevisionState::new(None, self.queue.current(), code.unwrap_or_default());
                }
                (self.current.revision, self.obstacle) = (Some(Arc::new(revision)), None);
            }
            Err(obstacle) => {
                let from = now + obstacle.kind.grace();
                let earlier = self.obstacle.take().filter(|(earlier, _)| *earlier == obstacle);
                self.obstacle = earlier.or(Some((obstacle, from)));
            }
        }
        self.current.queue.slots().rules = rules;
        actions
    }

    fn rules(&self, has_cluster: bool) -> Rules {
        let (deployed, once_only) =
            (has_cluster && !self.is_pooled(), self.object.spec.once_only && self.is_pooled());
        let max_calls = if self.is_pooled() && !once_only { self.object.requests_per_pod() } else { 1 };
        Rules {
            max_calls: if deployed { usize::MAX } else { max_calls },
            once_only,
            deployed,
            call_timeout: self.object.timeout(),
            start_timeout: self.object.specialization_timeout(),
        }
    }

    /// The object is gone, or another has its name. Calls in flight finish.
    pub fn remove(&mut self, is_deleted: bool, now: Instant) -> Vec<Action> {
        let mut actions = self.retire_all(now);
        self.current.queue.slots().durations = Histogram::default();
        if is_deleted {
            self.current.queue.slots().set_gate(Gate::Refusing(Refusal::Gone));
        }
        actions.extend([Action::CancelFetch, Action::RemoveDeployment, Action::Grow(0, Need::More)]);
        actions.push(Action::Drain(self.queue.replace(Gate::Absent, now)));
        actions
    }

    /// No instance that it has, or is about to have, takes another call.
    fn retire_all(&mut self, now: Instant) -> Vec<Action> {
        let current = &mut self.current;
        current.queue.slots().retire_all(now);
        (current.has_loaded, current.ask_after) = (false, None);
        current.asks.clear();
        current.loading.drain(..).map(Action::Stop).chain([Action::CancelAsk]).collect()
    }

    /// Forgets what it knew as a leader or as a follower.
    pub fn change_role(&mut self) {
        (self.reported, self.current.asks, self.current.ask_after, self.current.health.has_recalled) =
            Default::default();
    }

    /// Whether an obstacle is known for long enough to stop its instances.
    pub fn is_halted(&self, now: Instant) -> bool {
        self.obstacle.as_ref().is_some_and(|(it, from)| *from <= now && it.kind != ObstacleKind::NotListed)
    }

    pub fn step(&mut self, source: Source, now: Instant) -> Vec<Action> {
        self.probes.retain(|probe| !probe.is_closed());
        self.current.asks.retain(|ask| !ask.reply.is_closed());
        let mut slots = self.current.queue.slots();
        self.current.queue.set_polled(false);
        slots.set_gate(Gate::Open);
        let (pause_ends, is_deployed) = (slots.end_pauses(now), slots.rules.deployed);
        drop(slots);
        let mut actions = match self.obstacle.clone() {
            Some((_, from)) if now < from => vec![Action::WakeAt(from)],
            Some((obstacle, _)) => {
                self.keep_refusing(&obstacle.problem);
                let mut actions = vec![Action::Grow(0, Need::More)];
                if self.is_halted(now) {
                    actions.extend(self.retire_all(now));
                    actions.extend(is_deployed.then_some(Action::Halt));
                }
                actions
            }
            None if is_deployed => vec![Action::Deploy],
            None => self.scale(source, now),
        };
        actions.extend(pause_ends.map(Action::WakeAt));
        actions
    }

    /// Reaps the pool instances that its calls do not need, and asks for those that they do.
    fn scale(&mut self, source: Source, now: Instant) -> Vec<Action> {
        let mut wake_at = Vec::from_iter(self.count_crashes(now));
        if self.current.has_loaded {
            self.answer_probes(&Ok(()));
        }
        let (least, kept, lent) = match source {
            Source::Leader => (0, 0, 0),
            Source::Pool { lent } if self.is_pooled() => (0, self.object.retain_pods(), lent),
            Source::Pool { lent } => (self.object.min_scale(), self.object.min_scale(), lent),
        };
        let (most, current) = (self.max_instances(), &self.current);
        let mut slots = current.queue.slots();
        slots.retire_beyond(most, now);
        wake_at.extend(slots.reap(self.object.idle_timeout(), kept, now));
        let (demand, Rules { once_only, max_calls, .. }) = (slots.demand(now), slots.rules);
        let for_calls = match once_only {
            true => demand.serving + demand.waiting,
            false => scaling::instances_wanted(&demand, if self.is_pooled() { max_calls } else { 1 }),
        };
        let asked = current.asks.iter().map(|ask| ask.request.wanted.clamp(1, most)).sum::<usize>();
        let short =
            (for_calls + asked).max(least).max(self.probes.len().min(1)).saturating_sub(demand.serving);
        let counted = lent + slots.slots.iter().filter(|slot| once_only || !slot.is_retired()).count();
        let missing = short.min(most.saturating_sub(counted));
        if short > missing && slots.replace_a_stuck_one(now) {
            wake_at.push(now);
        }
        let is_polled = demand.waiting > 0 && !once_only && slots.slots.iter().any(|slot| !slot.is_retired());
        current.queue.set_polled(is_polled);
        drop(slots);
        wake_at.extend(is_polled.then_some(now + POLL_INTERVAL));

        let is_called = demand.waiting + current.asks.len() + self.probes.len() > 0;
        let has_none = demand.serving == 0 && current.loading.is_empty();
        let mut missing = missing.saturating_sub(current.loading.len());
        if let Some(failure) = current.failure.clone().filter(|failure| failure.holds(now)) {
            if has_none {
                self.keep_refusing(&failure.problem);
            }
            wake_at.push(failure.retry_at);
            missing = 0;
        } else if demand.serving > 0 {
            self.current.failure = None;
        }
        if let Some(time) = self.next_start().filter(|time| *time > now && missing > 0) {
            wake_at.push(time);
            missing = 0;
        }
        let grow = Action::Grow(missing, if is_called && has_none { Need::First } else { Need::More });
        wake_at.into_iter().min().map(Action::WakeAt).into_iter().chain([grow]).collect()
    }

    /// At `MaxScale`, or when it cannot grow, the calls of a `newdeploy` function share instances and do not queue.
    pub fn grew(&mut self, can_grow: bool, now: Instant) {
        let mut slots = self.current.queue.slots();
        if self.is_pooled() || slots.rules.deployed || self.obstacle.is_some() {
            return;
        }
        let can_grow = can_grow && !self.current.failure.as_ref().is_some_and(|failure| failure.holds(now));
        slots.rules.max_calls =
            if can_grow && slots.serving() < self.max_instances() { 1 } else { usize::MAX };
        slots.serve_queue(now);
        if !can_grow {
            // Calls that share do not queue, so nothing else would lead to another try.
            self.current.queue.wake_on_next_use();
        }
    }

    /// Returns when to look again.
    fn count_crashes(&mut self, now: Instant) -> Option<Instant> {
        let mut slots = self.current.queue.slots();
        let earlier = self.current.crashes.filter(|(count, _)| *count >= slots.crashes);
        let latest = earlier.map_or(now, |(_, latest)| latest);
        let may_recover = slots.crashes >= CRASH_LOOP && slots.serving() > 0;
        if may_recover && now >= latest + STABLE {
            slots.crashes = 0;
        }
        self.current.crashes = Some((slots.crashes, latest));
        // Calls that go well end a crash loop sooner, and they do not wake the driver.
        (may_recover && slots.crashes > 0).then(|| now + Duration::from_secs(1))
    }

    fn next_start(&self) -> Option<Instant> {
        let (count, latest) = self.current.crashes?;
        Some(latest + BACKOFF.delay(count.checked_sub(CRASH_LOOP)? + 1).min(MAX_CRASH_DELAY))
    }

    pub fn loaded(&mut self, instance: &Name, result: Result<Address, Problem>, now: Instant) {
        self.current.loading.retain(|loading| loading != instance);
        *self.progress.lock() = None;
        match result {
            Ok(address) => {
                self.cold_starts += 1;
                self.current.add_instance(Arc::clone(instance), address, now);
            }
            Err(problem) if problem.reason == Reason::InstanceLost && self.current.lost < MAX_LOST => {
                self.current.lost += 1;
            }
            Err(problem) => {
                self.current.lost = 0;
                self.fail(problem, now);
            }
        }
    }

    pub fn fetched(&mut self, result: Result<Code, Problem>, now: Instant) {
        match result {
            Ok(code) => (self.current.code, self.current.failure) = (CodeState::Fetched(code), None),
            Err(problem) => {
                self.current.code = CodeState::Absent;
                self.fail(problem, now);
            }
        }
    }

    fn fail(&mut self, problem: Problem, now: Instant) {
        self.cold_start_errors += 1;
        self.current.failure = Some(Retry::after(self.current.failure.as_ref(), problem, now));
    }

    pub fn answer_probes(&mut self, answer: &Result<(), Problem>) {
        for probe in self.probes.drain(..) {
            probe.send(answer.clone()).ok();
        }
    }

    /// Fails all who wait now. Later calls are looked at afresh.
    pub fn refuse(&mut self, problem: &Problem) {
        let mut slots = self.current.queue.slots();
        slots.set_gate(Gate::Refusing(refusal(problem)));
        slots.set_gate(Gate::Open);
        drop(slots);
        self.answer_probes(&Err(problem.clone()));
        for ask in self.current.asks.drain(..) {
            ask.reply.send(PeerResponse::Refused { problem: problem.clone() }).ok();
        }
    }

    /// Fails later calls too, until the next step.
    fn keep_refusing(&mut self, problem: &Problem) {
        self.refuse(problem);
        self.current.queue.slots().set_gate(Gate::Refusing(refusal(problem)));
    }
}
