//! The warm instances of one Environment.

use std::{sync::Arc, time::Duration};

use meitner_backend::{Instance, Problem, Reason, Template};
use meitner_limits::Permit;
use meitner_resources::{Environment, ObjectMeta, clamped_seconds};
use meitner_tenancy::Condition;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, timeout},
};

use super::{Driver, Job, ProgressText, functions::Tracked, instances::Held};
use crate::{
    agenda::{Name, Topic},
    backoff::{self, Failure},
    budget::Slot,
    catalog::{self, Entry},
    recipe::{self, POOL_IDLE_ANNOTATION},
};

/// Starting a replacement takes CPU, so it waits until the cold start is likely over.
const REFILL_DELAY: Duration = Duration::from_millis(100);
/// A start that takes longer is waiting for something, and gives its turn to the next.
const LONGEST_TURN: Duration = Duration::from_secs(3);
const START_TIMEOUT: Duration = Duration::from_secs(900);
/// A warm instance that ends sooner than this has crashed.
const STABLE: Duration = Duration::from_secs(10);
const CRASH_LOOP: u32 = 3;
const MOST_GROWTH: usize = 16;

pub struct Warm {
    pub held: Held,
    _watch: Job,
}

pub struct Starting {
    id: u64,
    slot: Slot,
    _job: Job,
}

pub struct Pool {
    pub entry: Entry<Environment>,
    pub template: Result<Template, Problem>,
    /// Set while the runtime refuses the Environment, which installing something may cure.
    refused: Option<Failure>,
    pub warm: Vec<Warm>,
    pub starting: Vec<Starting>,
    /// The functions that wait for starting instances, in turn, and for how many.
    claimants: Vec<(Name, usize)>,
    pub failure: Option<Failure>,
    /// Whether an instance of this template has ever come up.
    pub proven: bool,
    /// How many warm instances ended young in a row, and the latest cause.
    crashes: (u32, String),
    refill_at: Instant,
    head_start_until: Instant,
    growth: usize,
    /// So many instances that come too late for their callers stay for the next ones. Demand wavers
    /// faster than pods start, and ending a start only to begin it again takes CPU from the calls.
    most_awaited: usize,
    in_demand_until: Option<Instant>,
    last_claim: Instant,
    pub target: usize,
    pub progress: ProgressText,
    pub reported: Vec<Condition>,
}

impl Pool {
    pub fn size(&self) -> usize {
        self.entry.as_ref().map_or(0, |environment| environment.pool_size())
    }

    pub fn awaited(&self) -> usize {
        self.claimants.iter().map(|(_, count)| count).sum()
    }

    pub fn starting_free_for(&self, function: &Name) -> usize {
        let others = self.claimants.iter().filter(|(name, _)| name != function).map(|(_, count)| count);
        self.starting.len().saturating_sub(others.sum())
    }

    /// Set while its first instance has a head start.
    fn alone_until(&self, now: Instant) -> Option<Instant> {
        Some(self.head_start_until).filter(|time| *time > now && !self.proven)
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
        let sources = [self.entry.as_ref().ok().map(|environment| &environment.metadata), Some(namespace)];
        let text = sources.into_iter().find_map(|meta| meta?.annotations.as_ref()?.get(POOL_IDLE_ANNOTATION));
        let parse = |text: &String| match text.trim().parse() {
            Ok(seconds @ 0..) => Ok(clamped_seconds(seconds)),
            _ => Err(format!(
                "annotation {POOL_IDLE_ANNOTATION} is {text:?}; give whole seconds, such as \"300\""
            )),
        };
        text.map(parse).transpose()
    }
}

impl Driver {
    /// Brings the pool in line with the Environment as last seen.
    pub(super) fn refresh_pool(&mut self, name: &str, now: Instant) {
        let (entry, pool) = (self.catalog.environments.get(name).cloned(), self.pools.get(name));
        let recheck = pool.and_then(|pool| pool.refused.as_ref()).is_some_and(|refused| !refused.holds(now));
        if pool.zip(entry.as_ref()).is_some_and(|(pool, entry)| catalog::same(&pool.entry, entry)) && !recheck
        {
            return;
        }
        let mut earlier = self.pools.remove(name);
        if let Some(entry) = entry {
            let mut refused = None;
            let template = entry.as_ref().map_err(|error| recipe::undecodable("Environment", name, error));
            let template = template.and_then(|environment| {
                recipe::valid(&environment.validate())?;
                self.runtime.check(environment).inspect_err(|problem| {
                    let before = earlier.as_ref().and_then(|pool| pool.refused.as_ref());
                    refused = Some(Failure::after(before, problem.clone(), now));
                })?;
                Ok(recipe::template(environment))
            });
            let key = |template: &Result<Template, Problem>| template.clone().map(|template| template.key);
            let pool = match earlier.take_if(|pool| key(&pool.template) == key(&template)) {
                Some(mut pool) => {
                    if entry.as_ref().is_ok_and(|environment| environment.pool_size() != pool.size()) {
                        (pool.growth, pool.most_awaited, pool.in_demand_until) = (0, 0, None);
                    }
                    (pool.entry, pool.template, pool.refused) = (entry, template, refused);
                    pool.reported.clear();
                    pool
                }
                None => {
                    self.mark_stale(|function| function.environment_name() == name);
                    Box::new(Pool {
                        entry,
                        template,
                        refused,
                        warm: Vec::new(),
                        starting: Vec::new(),
                        claimants: Vec::new(),
                        failure: None,
                        proven: false,
                        crashes: (0, String::new()),
                        refill_at: now,
                        head_start_until: now + self.common.settings.pool_head_start,
                        growth: 0,
                        most_awaited: 0,
                        in_demand_until: None,
                        last_claim: now,
                        target: 0,
                        progress: Arc::default(),
                        reported: Vec::new(),
                    })
                }
            };
            self.pools.insert(name.into(), pool);
            self.inbox.raise(Topic::Pool(name.into()));
        }
        for warm in earlier.into_iter().flat_map(|pool| pool.warm) {
            self.stop(warm.held);
        }
    }

    pub(super) fn step_pool(&mut self, name: &Name, now: Instant) {
        self.refresh_pool(name, now);
        let namespace = Arc::clone(&self.scope.namespace().borrow());
        let Some(pool) = self.pools.get_mut(name) else { return };
        let topic = Topic::Pool(Arc::clone(name));
        if pool.in_demand_until.take_if(|until| *until <= now).is_some() {
            (pool.growth, pool.most_awaited) = (0, 0);
        }
        let stable_at =
            pool.warm.iter().map(|warm| warm.held.since + STABLE).max().filter(|_| pool.crashes.0 > 0);
        if stable_at.is_some_and(|time| time <= now) {
            pool.crashes.0 = 0;
        }
        let quiet_at = pool.idle_timeout(&namespace).ok().flatten().map(|idle| pool.last_claim + idle);
        let resting = quiet_at.is_some_and(|time| time <= now) || pool.template.is_err();
        pool.target = if resting { 0 } else { pool.size().saturating_add(pool.growth) };
        let recheck_at = pool.refused.as_ref().map(|refused| refused.retry_at);
        let alone_until = pool.alone_until(now);
        for time in [pool.in_demand_until, stable_at, quiet_at, recheck_at, alone_until].into_iter().flatten()
        {
            if time > now {
                self.alarms.set(topic.clone(), time);
            }
        }

        let wanted = pool.target.saturating_add(pool.awaited());
        let keeps_latecomers = pool.in_demand_until.is_some() && !resting;
        let most = wanted.saturating_add(if keeps_latecomers { pool.most_awaited } else { 0 });
        pool.starting.truncate(most.saturating_sub(pool.warm.len()).max(pool.awaited()));
        let surplus: Vec<_> = pool.warm.drain(most.min(pool.warm.len())..).collect();
        let short = wanted.saturating_sub(pool.warm.len() + pool.starting.len());
        let refill_at =
            pool.failure.iter().map(|failure| failure.retry_at).fold(pool.refill_at, Instant::max);
        // One at a time while starts fail; a huge pool asks for its turns bit by bit.
        let at_once = if pool.failure.is_some() || alone_until.is_some() { 1 } else { MOST_GROWTH };
        let refills = short.min(at_once.saturating_sub(pool.starting.len()));
        surplus.into_iter().for_each(|warm| self.stop(warm.held));
        if refills > 0 && self.leads && !self.survey.holds_back {
            if refill_at > now {
                self.alarms.set(topic, refill_at);
            } else {
                for _ in 0..refills {
                    if self.room_for_warm(&topic, now) {
                        self.start(name);
                    }
                }
            }
        }
        self.report_pool(name, &namespace);
    }

    pub(super) fn take_warm(&mut self, environment: &str, now: Instant) -> Option<Warm> {
        let pool = self.pools.get_mut(environment)?;
        (pool.last_claim, pool.in_demand_until) = (now, Some(now + self.common.settings.pool_shrink_after));
        self.inbox.raise(Topic::Pool(environment.into()));
        if pool.refill_at <= now {
            pool.refill_at = now + REFILL_DELAY;
        }
        (!pool.warm.is_empty()).then(|| pool.warm.remove(0))
    }

    /// A function that has just been `served` goes to the back of the line.
    pub(super) fn await_from_pool(&mut self, tracked: &Tracked, count: usize, served: bool) {
        let environment = tracked.object.environment_name();
        let Some(pool) = self.pools.get_mut(environment) else { return };
        let place = pool.claimants.iter().position(|(name, _)| *name == tracked.line.name);
        let before = place.map_or(0, |place| pool.claimants.remove(place).1);
        if count > 0 {
            let place = place.filter(|_| !served).unwrap_or(pool.claimants.len());
            pool.claimants.insert(place, (tracked.name(), count));
        }
        pool.most_awaited = pool.most_awaited.max(pool.awaited()).min(MOST_GROWTH);
        // Each call that finds a pool in use empty makes it one larger.
        let is_in_use = pool.target > 0 && pool.alone_until(Instant::now()).is_none();
        if before == 0 && count > 0 && is_in_use && pool.starting.len() <= pool.awaited() {
            pool.growth = (pool.growth + 1).min(pool.size().saturating_mul(2)).min(MOST_GROWTH);
        }
        if before != count {
            self.inbox.raise(Topic::Pool(environment.into()));
        }
    }

    /// The caller has found room for it.
    pub(super) fn start(&mut self, environment: &Name) {
        self.ids += 1;
        let (id, name) = (self.ids, Arc::clone(environment));
        let (starts, tenant) = (self.common.starts.clone(), self.scope.name().to_owned());
        let own = Arc::clone(&self.own_starts);
        let turn = async move { (own.acquire_owned().await.ok(), starts.acquire(&tenant).await) };
        let job = self.job(turn, move |driver, permit| driver.start_in_turn(name, id, permit));
        if let Some(pool) = self.pools.get_mut(environment) {
            pool.starting.push(Starting { id, slot: self.budget.take(), _job: job });
        }
    }

    fn start_in_turn(&mut self, name: Name, id: u64, permit: (Option<OwnedSemaphorePermit>, Permit)) {
        let Some(pool) = self.pools.get_mut(&name) else { return };
        let Some(index) = pool.starting.iter().position(|starting| starting.id == id) else { return };
        let Starting { slot, .. } = pool.starting.remove(index);
        let needed = pool.warm.len() + pool.starting.len() < pool.target.saturating_add(pool.awaited());
        let (Ok(template), true) = (pool.template.clone(), needed) else { return };
        let (runtime, text) = (Arc::clone(&self.runtime), Arc::clone(&pool.progress));
        let progress = self.progress(Topic::Pool(Arc::clone(&name)), &text);
        let start = async move {
            let mut start = runtime.start(template, progress);
            if let Ok(started) = timeout(LONGEST_TURN, &mut start).await {
                return started;
            }
            drop(permit);
            let message = format!("an instance did not start within {} s", START_TIMEOUT.as_secs());
            timeout(START_TIMEOUT, start).await.map_err(|_| Problem::new(Reason::StartTimedOut, message))?
        };
        let environment = Arc::clone(&name);
        let job = self.job(start, move |driver, result| driver.started(&environment, id, result));
        if let Some(pool) = self.pools.get_mut(&name) {
            pool.starting.insert(index, Starting { id, slot, _job: job });
        }
    }

    fn started(&mut self, name: &Name, id: u64, result: Result<Arc<dyn Instance>, Problem>) {
        // A survey may have found it while it was starting.
        let known = result.as_ref().is_ok_and(|instance| self.knows(instance.name()));
        let Some(pool) = self.pools.get_mut(name) else { return };
        let Some(index) = pool.starting.iter().position(|starting| starting.id == id) else { return };
        let slot = pool.starting.remove(index).slot;
        *pool.progress.lock() = None;
        pool.claimants
            .iter()
            .for_each(|(function, _)| self.inbox.raise(Topic::Function(Arc::clone(function))));
        let earlier = pool.failure.take();
        let tell_functions = earlier.is_some() || result.is_err();
        match result {
            Ok(_) if known => {}
            Ok(instance) => self.add_warm(name, Held::new(instance, slot)),
            // A pod that was deleted while it started says nothing about the next.
            Err(problem) if problem.reason == Reason::InstanceLost && pool.crashes.0 < CRASH_LOOP => {
                (pool.crashes, pool.failure) = ((pool.crashes.0 + 1, problem.message), earlier);
            }
            Err(problem) => pool.failure = Some(Failure::after(earlier.as_ref(), problem, Instant::now())),
        }
        if tell_functions {
            self.raise_functions_of(name);
        }
        self.inbox.raise(Topic::Pool(Arc::clone(name)));
    }

    pub(super) fn raise_functions_of(&self, environment: &str) {
        let users =
            self.functions.values().filter(|tracked| tracked.object.environment_name() == environment);
        users.for_each(|tracked| self.inbox.raise(tracked.topic()));
    }

    pub(super) fn add_warm(&mut self, environment: &Name, held: Held) {
        let (pool, name) = (Arc::clone(environment), Arc::clone(&held.name));
        let watch = self
            .job(held.instance.ended(), move |driver, cause| driver.warm_ended(pool, &name, cause.message));
        if let Some(pool) = self.pools.get_mut(environment) {
            pool.proven = true;
            pool.warm.push(Warm { held, _watch: watch });
        }
    }

    fn warm_ended(&mut self, environment: Name, name: &Name, cause: String) {
        let Some(pool) = self.pools.get_mut(&environment) else { return };
        let Some(index) = pool.warm.iter().position(|warm| warm.held.name == *name) else { return };
        let warm = pool.warm.remove(index);
        if warm.held.since.elapsed() < STABLE {
            pool.crashes = (pool.crashes.0.saturating_add(1), cause);
            pool.refill_at = Instant::now() + backoff::delay(pool.crashes.0);
        }
        self.stop(warm.held);
        self.inbox.raise(Topic::Pool(environment));
    }
}
