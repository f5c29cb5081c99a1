//! Giving a function the pool instances that its calls need, and reaping those they do not.

use std::{sync::Arc, time::Duration};

use meitner_backend::{Claim, Problem, Reason};
use meitner_resources::{ExecutorType, Function};
use tokio::time::{Instant, timeout};

use super::{
    Driver, Job,
    functions::Tracked,
    instances::Held,
    pools::Warm,
    room::{Need, Verdict},
};
use crate::{
    agenda::Name,
    backoff, pacing,
    recipe::{self, Recipe},
    symptoms,
};

/// How often a queue is looked at while instances serve it.
const PACE: Duration = Duration::from_millis(25);
const MOST_LOST: u32 = 5;
const CRASH_LOOP: u32 = 3;
const LONGEST_CRASH_DELAY: Duration = Duration::from_secs(5);
/// An instance that lives this long ends a crash loop.
const STABLE: Duration = Duration::from_secs(15);

pub struct Loading {
    pub held: Held,
    _job: Job,
}

pub struct Crashes {
    count: u32,
    latest: Instant,
}

impl Crashes {
    pub fn new(now: Instant) -> Self {
        Self { count: 0, latest: now }
    }

    pub fn is_loop(&self) -> bool {
        self.count >= CRASH_LOOP
    }

    fn next_start(&self) -> Option<Instant> {
        let beyond = self.count.checked_sub(CRASH_LOOP)?;
        Some(self.latest + backoff::delay(beyond + 1).min(LONGEST_CRASH_DELAY))
    }
}

/// How many instances a function may have, and keeps when idle.
struct Bounds {
    least: usize,
    most: usize,
    kept: usize,
    /// At `most`, calls share instances and do not queue.
    overflows: bool,
}

impl Bounds {
    fn of(function: &Function, leads: bool) -> Self {
        let own = |count: usize| if leads { count } else { 0 };
        if function.executor_type() == ExecutorType::PoolMgr {
            Self {
                least: 0,
                most: function.concurrency(),
                kept: own(function.retain_pods()),
                overflows: false,
            }
        } else {
            let least = own(function.min_scale());
            Self { least, most: function.max_scale().max(least).max(1), kept: least, overflows: true }
        }
    }
}

impl Driver {
    pub(super) fn supply(&mut self, tracked: &mut Tracked, recipe: &Recipe, now: Instant) {
        let bounds = Bounds::of(&tracked.object, self.leads);
        self.follow_crashes(tracked, now);
        if tracked.proved {
            tracked.answer_probes();
        }
        self.answer_asks(tracked, bounds.most, now);
        let lent = self.lent_for_good(&tracked.line.name);

        let line = Arc::clone(&tracked.line);
        let mut seats = line.seats();
        seats.end_pauses(now);
        seats.retire_beyond(bounds.most, now);
        if let Some(time) = seats.reap(tracked.object.idle_timeout(), bounds.kept, now) {
            self.alarms.set(tracked.topic(), time);
        }
        let (demand, once_only) = (seats.demand(now), seats.rules.once_only);
        let asked = tracked.asks.iter().map(|ask| ask.request.wanted.clamp(1, bounds.most)).sum::<usize>();
        let for_calls = match (once_only, bounds.overflows) {
            (true, _) => demand.serving + demand.waiting,
            (_, true) => pacing::instances_wanted(&demand, 1),
            _ => pacing::instances_wanted(&demand, seats.rules.calls_each),
        };
        let wanted = (for_calls + asked).max(bounds.least).max(tracked.probes.len().min(1));
        let occupied = lent + seats.seats.iter().filter(|seat| once_only || !seat.is_retired()).count();
        let short = wanted.saturating_sub(demand.serving);
        let missing = short.min(bounds.most.saturating_sub(occupied));
        if short > missing && seats.give_up_on_one(now) {
            self.inbox.raise(tracked.topic());
        }
        let paced = demand.waiting > 0 && !once_only && seats.seats.iter().any(|seat| !seat.is_retired());
        line.set_paced(paced);
        drop(seats);
        if paced {
            self.alarms.set(tracked.topic(), now + PACE);
        }

        let called = demand.waiting + tracked.asks.len() + tracked.probes.len() > 0;
        let need = if called && demand.serving == 0 && tracked.loading.is_empty() {
            Need::First
        } else {
            Need::More
        };
        let can_grow = self.grow(tracked, recipe, missing, need, now);
        if bounds.overflows {
            let mut seats = line.seats();
            seats.rules.calls_each = if can_grow && demand.serving < bounds.most { 1 } else { usize::MAX };
            seats.serve_queue(now);
            if !can_grow {
                // Calls that share do not queue, so nothing else would lead to another try.
                line.tell_of_next_use();
            }
        }
    }

    fn follow_crashes(&mut self, tracked: &mut Tracked, now: Instant) {
        let (topic, mut seats) = (tracked.topic(), tracked.line.seats());
        if seats.crashes > tracked.crashes.count {
            tracked.crashes.latest = now;
        }
        if seats.crashes >= CRASH_LOOP && seats.serving() > 0 {
            if now >= tracked.crashes.latest + STABLE {
                seats.crashes = 0;
            } else {
                // Calls that go well end it sooner, and they do not wake the driver.
                self.alarms.set(topic, now + Duration::from_secs(1));
            }
        }
        tracked.crashes.count = seats.crashes;
    }

    /// Works towards `missing` more instances. False if something stands in the way.
    fn grow(
        &mut self,
        tracked: &mut Tracked,
        recipe: &Recipe,
        missing: usize,
        need: Need,
        now: Instant,
    ) -> bool {
        let serves = tracked.line.seats().serving() > 0;
        if let Some(failure) = tracked.failure.clone() {
            if failure.holds(now) {
                if !serves && tracked.loading.is_empty() {
                    tracked.keep_refusing(&failure.problem);
                }
                self.alarms.set(tracked.topic(), failure.retry_at);
                self.await_from_pool(tracked, 0, false);
                return false;
            } else if serves {
                tracked.failure = None;
            }
        }
        let mut missing = missing.saturating_sub(tracked.loading.len());
        if missing > 0
            && let Some(time) = tracked.crashes.next_start().filter(|time| *time > now)
        {
            self.alarms.set(tracked.topic(), time);
            missing = 0;
        }
        if !self.leads && missing > 0 {
            self.ask_for_instance(tracked, recipe, missing, now);
        }
        let environment = tracked.object.environment_name().to_owned();
        let missing = if self.leads && !self.survey.holds_back { missing } else { 0 };
        let code = self.code_for(tracked, recipe, missing > 0);
        let Some(code) = code.filter(|_| missing > 0) else {
            self.await_from_pool(tracked, 0, false);
            return true;
        };

        let mut claimed = 0;
        while claimed < missing
            && let Some(warm) = self.take_warm(&environment, now)
        {
            self.load(tracked, warm, recipe.claim(code.clone()));
            claimed += 1;
        }
        let need = if claimed > 0 { Need::More } else { need };
        self.start_for(tracked, missing - claimed, need, claimed > 0, now)
    }

    /// Sees that the pool has `count` instances on their way for this function.
    fn start_for(
        &mut self,
        tracked: &mut Tracked,
        count: usize,
        need: Need,
        served: bool,
        now: Instant,
    ) -> bool {
        let environment: Name = tracked.object.environment_name().into();
        let Some(pool) = self.pools.get(&environment) else { return false };
        let mut covered = pool.starting_free_for(&tracked.line.name).min(count);
        let mut problem = None;
        if let Some(failure) = pool.failure.as_ref().filter(|failure| failure.holds(now) && count > 0) {
            self.alarms.set(tracked.topic(), failure.retry_at);
            problem = Some(recipe::of_environment(&environment, &failure.problem));
        }
        while covered < count && problem.is_none() {
            let need = if covered > 0 { Need::More } else { need };
            match self.find_room(tracked, &environment, need, now) {
                Verdict::Go => self.start(&environment),
                Verdict::Wait => break,
                Verdict::Refuse(over_limit) => {
                    problem = Some(over_limit);
                    break;
                }
            }
            covered += 1;
        }
        if let Some(problem) = &problem
            && need == Need::First
            && (covered == 0 || problem.reason != Reason::OverLimit)
        {
            tracked.cold_start_errors += 1;
            tracked.refuse(problem);
            covered = 0;
        }
        self.await_from_pool(tracked, covered, served);
        problem.is_none()
    }

    fn load(&mut self, tracked: &mut Tracked, warm: Warm, claim: Claim) {
        let held = warm.held;
        let (instance, function, name) = (Arc::clone(&held.instance), tracked.name(), Arc::clone(&held.name));
        let (progress, limit) =
            (self.progress(tracked.topic(), &tracked.progress), tracked.object.specialization_timeout());
        let load = async move {
            let loaded = timeout(limit, instance.load(&claim, progress)).await;
            loaded.unwrap_or_else(|_| Err(symptoms::load_timed_out(&claim.function)))
        };
        let job = self.job(load, move |driver, result| {
            driver.with_function(&function, |driver, tracked| driver.loaded(tracked, &name, result));
        });
        tracked.loading.push(Loading { held, _job: job });
    }

    fn loaded(&mut self, tracked: &mut Tracked, name: &Name, result: Result<(), Problem>) {
        let Some(index) = tracked.loading.iter().position(|loading| loading.held.name == *name) else {
            return;
        };
        let held = tracked.loading.remove(index).held;
        *tracked.progress.lock() = None;
        match result {
            Ok(()) => {
                tracked.cold_starts += 1;
                self.seat(tracked, held);
            }
            Err(problem) => {
                self.stop(held);
                if problem.reason == Reason::InstanceLost && tracked.lost < MOST_LOST {
                    tracked.lost += 1;
                } else {
                    tracked.lost = 0;
                    tracked.fail(problem);
                }
            }
        }
    }
}
