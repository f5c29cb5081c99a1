//! The warm instances of one Environment.

use std::time::Duration;

use meitner_backend::{Problem, Reason, Template};
use meitner_resources::{Environment, ObjectMeta, clamped_seconds};
use meitner_tenancy::Condition;
use tokio::time::Instant;

use super::{CRASH_LOOP, ProgressText, budget::Reservation};
use crate::{
    POOL_IDLE_ANNOTATION, Settings,
    catalog::Entry,
    retry::{BACKOFF, Retry},
    work_queue::Name,
};

/// Starting a replacement takes CPU, so it waits until the cold start is likely over.
const REFILL_DELAY: Duration = Duration::from_millis(100);
/// A warm instance that ends sooner than this has crashed.
const STABLE: Duration = Duration::from_secs(10);
const MAX_GROWTH: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Start one instance, if the quota allows.
    Refill,
    CancelStart(u64),
    Stop(Name),
    WakeAt(Instant),
}

pub struct Pool {
    pub environment: Entry<Environment>,
    pub template: Result<Template, Problem>,
    /// Set while the backend refuses the Environment, which installing something may cure.
    pub refused: Option<Retry>,
    /// Each with the time at which it came, oldest first.
    pub warm: Vec<(Name, Instant)>,
    pub starting: Vec<(u64, Reservation)>,
    /// The functions that wait for starting instances, in turn, and for how many.
    waiters: Vec<(Name, usize)>,
    pub failure: Option<Retry>,
    /// Whether an instance of this template has ever come up.
    pub has_started: bool,
    /// How many warm instances ended young in a row, and the latest cause.
    crashes: (u32, String),
    refill_at: Instant,
    head_start_until: Instant,
    shrink_after: Duration,
    growth: usize,
    /// So many instances that come too late for their callers stay for the next ones. Demand changes
    /// faster than pods start, and ending a start only to begin it again takes CPU from the calls.
    peak_awaited: usize,
    shrink_at: Option<Instant>,
    last_claim: Instant,
    pub target: usize,
    pub progress: ProgressText,
    pub reported: Vec<Condition>,
}

impl Pool {
    pub fn new(
        environment: Entry<Environment>,
        template: Result<Template, Problem>,
        settings: &Settings,
        now: Instant,
    ) -> Self {
        Self {
            environment,
            template,
            refused: None,
            warm: Vec::new(),
            starting: Vec::new(),
            waiters: Vec::new(),
            failure: None,
            has_started: false,
            crashes: (0, String::new()),
            refill_at: now,
            head_start_until: now + settings.pool_head_start,
            shrink_after: settings.pool_shrink_after,
            growth: 0,
            peak_awaited: 0,
            shrink_at: None,
            last_claim: now,
            target: 0,
            progress: ProgressText::default(),
            reported: Vec::new(),
        }
    }

    /// Takes an edit of the Environment that leaves the instances valid.
    pub fn update(&mut self, environment: Entry<Environment>, template: Result<Template, Problem>) {
        if environment.as_ref().is_ok_and(|environment| environment.pool_size() != self.size()) {
            (self.growth, self.peak_awaited, self.shrink_at) = (0, 0, None);
        }
        (self.environment, self.template) = (environment, template);
        self.reported.clear();
    }

    /// Gives up all instances. Their handles are the caller's to stop or drop.
    pub fn clear(&mut self) -> Vec<Action> {
        let cancels = self.starting.drain(..).map(|(id, _)| Action::CancelStart(id));
        cancels.chain(self.warm.drain(..).map(|(name, _)| Action::Stop(name))).collect()
    }

    pub fn size(&self) -> usize {
        self.environment.as_ref().map_or(0, |environment| environment.pool_size())
    }

    fn awaited(&self) -> usize {
        self.waiters.iter().map(|(_, count)| count).sum()
    }

    pub fn waiters(&self) -> impl Iterator<Item = &Name> {
        self.waiters.iter().map(|(function, _)| function)
    }

    /// Instances, warm or starting, that no function waits for.
    pub fn spare(&self) -> usize {
        (self.warm.len() + self.starting.len()).saturating_sub(self.awaited())
    }

    pub fn starting_free_for(&self, function: &Name) -> usize {
        let others = self.waiters.iter().filter(|(name, _)| name != function).map(|(_, count)| count);
        self.starting.len().saturating_sub(others.sum())
    }

    /// Set while its first instance has a head start.
    fn alone_until(&self, now: Instant) -> Option<Instant> {
        Some(self.head_start_until).filter(|time| *time > now && !self.has_started)
    }

    pub fn problem(&self) -> Option<Problem> {
        let (crashes, cause) = &self.crashes;
        let crash_loop =
            || Problem::new(Reason::CrashLoop, format!("its warm instances keep ending: {cause}"));
        let failure = self.failure.as_ref().map(|failure| failure.problem.clone());
        self.template.as_ref().err().cloned().or(failure).or((*crashes >= CRASH_LOOP).then(crash_loop))
    }

    /// The Environment's annotation, else the Namespace's. The error is a warning.
    pub fn idle_timeout(&self, namespace: &ObjectMeta) -> Result<Option<Duration>, String> {
        let sources = [self.environment.as_ref().ok().map(|it| &it.metadata), Some(namespace)];
        let text = sources.into_iter().find_map(|meta| meta?.annotations.as_ref()?.get(POOL_IDLE_ANNOTATION));
        let parse = |text: &String| match text.trim().parse() {
            Ok(seconds @ 0..) => Ok(clamped_seconds(seconds)),
            _ => Err(format!(
                "annotation {POOL_IDLE_ANNOTATION} is {text:?}; give whole seconds, such as \"300\""
            )),
        };
        text.map(parse).transpose()
    }

    pub fn step(&mut self, namespace: &ObjectMeta, now: Instant) -> Vec<Action> {
        if self.shrink_at.take_if(|time| *time <= now).is_some() {
            (self.growth, self.peak_awaited) = (0, 0);
        }
        let stable_at =
            self.warm.iter().map(|(_, since)| *since + STABLE).max().filter(|_| self.crashes.0 > 0);
        if stable_at.is_some_and(|time| time <= now) {
            self.crashes.0 = 0;
        }
        let idle_at = self.idle_timeout(namespace).ok().flatten().map(|idle| self.last_claim + idle);
        let is_idle = idle_at.is_some_and(|time| time <= now) || self.template.is_err();
        self.target = if is_idle { 0 } else { self.size().saturating_add(self.growth) };

        let wanted = self.target.saturating_add(self.awaited());
        let keeps_latecomers = self.shrink_at.is_some() && !is_idle;
        let most = wanted.saturating_add(if keeps_latecomers { self.peak_awaited } else { 0 });
        let starts = most.saturating_sub(self.warm.len()).max(self.awaited()).min(self.starting.len());
        let mut actions: Vec<_> =
            self.starting.drain(starts..).map(|(id, _)| Action::CancelStart(id)).collect();
        actions.extend(self.warm.drain(most.min(self.warm.len())..).map(|(name, _)| Action::Stop(name)));

        // One at a time while starts fail; a huge pool asks for its turns bit by bit.
        let alone_until = self.alone_until(now);
        let at_once = if self.failure.is_some() || alone_until.is_some() { 1 } else { MAX_GROWTH };
        let refills = wanted.saturating_sub(self.warm.len()).min(at_once).saturating_sub(self.starting.len());
        let refill_at =
            self.failure.iter().map(|failure| failure.retry_at).fold(self.refill_at, Instant::max);
        if refill_at <= now {
            actions.extend(std::iter::repeat_n(Action::Refill, refills));
        }
        let recheck_at = self.refused.as_ref().map(|refused| refused.retry_at);
        let times =
            [self.shrink_at, stable_at, idle_at, recheck_at, alone_until, (refills > 0).then_some(refill_at)];
        actions.extend(times.into_iter().flatten().filter(|time| *time > now).min().map(Action::WakeAt));
        actions
    }

    /// A function wants an instance. Gives the oldest warm one, if there is any.
    pub fn claim(&mut self, now: Instant) -> Option<Name> {
        (self.last_claim, self.shrink_at) = (now, Some(now + self.shrink_after));
        if self.refill_at <= now {
            self.refill_at = now + REFILL_DELAY;
        }
        (!self.warm.is_empty()).then(|| self.warm.remove(0).0)
    }

    /// Sets how many instances a function waits for. One that `was_served` goes to the back. True for a change.
    pub fn wait(&mut self, function: &Name, count: usize, was_served: bool, now: Instant) -> bool {
        let index = self.waiters.iter().position(|(name, _)| name == function);
        let before = index.map_or(0, |index| self.waiters.remove(index).1);
        if count > 0 {
            let index = index.filter(|_| !was_served).unwrap_or(self.waiters.len());
            self.waiters.insert(index, (Name::clone(function), count));
        }
        self.peak_awaited = self.peak_awaited.max(self.awaited()).min(MAX_GROWTH);
        // Each call that finds a pool in use empty makes it one larger.
        let is_in_use = self.target > 0 && self.alone_until(now).is_none();
        if before == 0 && count > 0 && is_in_use && self.starting.len() <= self.awaited() {
            self.growth = (self.growth + 1).min(self.size().saturating_mul(2)).min(MAX_GROWTH);
        }
        before != count
    }

    /// A start has got its turn. Gives what to start, or drops the start if it is no longer needed.
    pub fn begin(&mut self, id: u64) -> Option<Template> {
        let is_needed = self.warm.len() + self.starting.len() <= self.target.saturating_add(self.awaited());
        let template = self.template.clone().ok().filter(|_| is_needed);
        self.starting.retain(|(other, _)| *other != id || template.is_some());
        template
    }

    /// A start has ended. Its reservation passes to the instance.
    pub fn end_start(&mut self, id: u64, problem: Option<Problem>, now: Instant) -> Option<Reservation> {
        let index = self.starting.iter().position(|(other, _)| *other == id)?;
        *self.progress.lock() = None;
        match problem {
            None => self.failure = None,
            // A pod that was deleted while it started says nothing about the next.
            Some(problem) if problem.reason == Reason::InstanceLost && self.crashes.0 < CRASH_LOOP => {
                self.crashes = (self.crashes.0 + 1, problem.message);
            }
            Some(problem) => self.failure = Some(Retry::after(self.failure.as_ref(), problem, now)),
        }
        Some(self.starting.remove(index).1)
    }

    pub fn add(&mut self, instance: Name, now: Instant) {
        self.has_started = true;
        self.warm.push((instance, now));
    }

    pub fn warm_ended(&mut self, instance: &Name, cause: String, now: Instant) {
        let Some(index) = self.warm.iter().position(|(name, _)| name == instance) else { return };
        if now < self.warm.remove(index).1 + STABLE {
            self.crashes = (self.crashes.0.saturating_add(1), cause);
            self.refill_at = now + BACKOFF.delay(self.crashes.0);
        }
    }

    /// Gives up its newest instance for the quota.
    pub fn evict(&mut self) -> Option<Action> {
        let start = self.starting.pop().map(|(id, _)| Action::CancelStart(id));
        start.or_else(|| self.warm.pop().map(|(name, _)| Action::Stop(name)))
    }
}
