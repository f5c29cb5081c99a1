//! Judging a function by how its code loads, runs and ends. A failure stands until the code changes or works.

use std::time::Duration;

use meitner_backend::{Problem, Reason};
use meitner_resources::Function;
use meitner_tenancy::Condition;
use tokio::time::Instant;

use super::{Driver, functions::Tracked};
use crate::{conditions, snapshot::Death, symptoms};

/// Most loads are over by then, and cost no write.
const SLOW_LOAD: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Health {
    /// With when it was last seen to hold.
    failure: Option<(Problem, Instant)>,
    /// The latest instance of this version to die, and when that became known.
    death: Option<(Problem, Instant)>,
    loading_since: Option<Instant>,
    /// This leader has read what an earlier one recorded.
    has_recalled: bool,
    /// What the function's log was last told of `Ready`, and of `FieldsHonored`.
    logged: [String; 2],
}

impl Health {
    pub fn failure(&self) -> Option<&Problem> {
        self.failure.as_ref().map(|(problem, _)| problem)
    }

    pub fn death(&self) -> Option<Death> {
        self.death.as_ref().map(|(problem, time)| Death { problem: problem.clone(), ago: time.elapsed() })
    }

    /// For how long instances have been loading, if that is unusually long.
    pub fn slow_load(&self, now: Instant) -> Option<Duration> {
        self.loading_since.map(|since| now.saturating_duration_since(since)).filter(|took| *took >= SLOW_LOAD)
    }
}

/// The time that a condition states. It doubles, so that a long load costs few writes.
pub fn stated(took: Duration) -> Duration {
    Duration::from_secs(1 << took.as_secs().max(1).ilog2())
}

impl Tracked {
    /// Nothing that the last version did speaks against this one.
    pub(super) fn judge_afresh(&mut self) {
        self.health = Health::default();
        self.line.seats().forget_calls();
    }

    /// Calls that overran another deadline say nothing of this one.
    pub(super) fn follow_deadline(&mut self, next: &Function) {
        if (self.object.timeout(), &self.object.spec.streaming) != (next.timeout(), &next.spec.streaming)
            && self.health.failure.take_if(|(it, _)| it.reason == Reason::CallsTimingOut).is_some()
        {
            self.line.seats().recent.forget_failures();
        }
    }
}

impl Driver {
    pub(super) fn judge(&mut self, tracked: &mut Tracked, now: Instant) {
        let Some(key) = tracked.recipe.as_ref().map(|recipe| &recipe.key) else { return };
        let (topic, function, health) = (tracked.topic(), &tracked.object, &mut tracked.health);
        if !std::mem::replace(&mut health.has_recalled, self.leads) && self.leads && health.failure.is_none()
        {
            health.failure = conditions::recorded_failure(function, key).map(|problem| (problem, now));
        }
        health.loading_since = (!tracked.loading.is_empty()).then(|| health.loading_since.unwrap_or(now));

        let mut seats = tracked.line.seats();
        let serves = seats.serving() > 0;
        let of_loading = match &tracked.deployed {
            Some(deployed) => deployed.problem().filter(|_| deployed.runs(key)),
            None => tracked.failure.as_ref().filter(|_| !serves).map(|failure| failure.problem.clone()),
        };
        let death = health.death.as_ref().filter(|(_, time)| !seats.recent.succeeded_since(*time));
        let death = death.map(|(problem, _)| problem);
        let of_running = || match death {
            _ if tracked.crashes.is_loop() && seats.crashes > 0 => {
                Some(symptoms::crash_loop(function, death))
            }
            Some(death) if seats.crashes > 0 || seats.recent.broke_off() => Some(death.clone()),
            _ => seats.recent.failing(now).map(|how| symptoms::calls_failing(function, how)),
        };
        let is_over = |(problem, seen): &(Problem, Instant)| match symptoms::is_of_loading(problem) {
            true => serves || (tracked.proved && tracked.failure.is_none()),
            false => seats.recent.succeeded_since(*seen),
        };
        health.failure = match of_loading.filter(symptoms::is_of_loading).or_else(of_running) {
            Some(problem) => Some((problem, now)),
            None => health.failure.take().filter(|failure| !is_over(failure)),
        };
        seats.recent.is_watched = health.failure.is_some();

        let restated = |since| since + health.slow_load(now).map_or(SLOW_LOAD, |took| stated(took) * 2);
        for time in seats.recent.next_look(now).into_iter().chain(health.loading_since.map(restated)) {
            self.alarms.set(topic.clone(), time);
        }
    }

    /// `is_current` is false for an instance of an earlier version.
    pub(super) fn note_death(&self, tracked: &mut Tracked, instance: &str, cause: Problem, is_current: bool) {
        if !symptoms::is_of_dying(&cause) {
            return;
        }
        let problem = symptoms::died(&tracked.object, cause);
        self.runtime.note(&tracked.line.name, &format!("{instance}: {}", problem.headline()));
        if is_current {
            tracked.health.death = Some((problem, Instant::now()));
        }
    }

    /// Tells the function's log what its code could not have printed there.
    pub(super) fn log_conditions(&self, tracked: &mut Tracked, ready: &Condition, fields: &Condition) {
        let is_news = match Reason::from(ready.reason.as_str()) {
            Reason::Loading | Reason::LoadTimedOut => true,
            Reason::CallsFailing | Reason::CallsTimingOut => true,
            Reason::BuildPending => self.is_queued(tracked.object.package_name()),
            // The process died as it loaded. A traceback is in the log already.
            Reason::LoadFailed => ready.message.starts_with(Problem::WHILE_LOADING),
            _ => false,
        };
        let headline = ready.message.lines().next().filter(|_| is_news).unwrap_or_default();
        for (logged, text) in tracked.health.logged.iter_mut().zip([headline, &fields.message]) {
            if logged != text {
                text.clone_into(logged);
                if !text.is_empty() {
                    self.runtime.note(&tracked.line.name, text);
                }
            }
        }
    }

    fn is_queued(&self, package: &str) -> bool {
        matches!(self.catalog.packages.get(package), Some(Ok(package)) if package.queued_because().is_some())
    }
}
