//! Judges a revision by how its code loads, runs and ends. A failure stands until the code works.

use std::time::Duration;

use meitner_backend::{Problem, Reason};
use meitner_resources::Function;
use tokio::time::Instant;

use super::function::FunctionState;
use crate::{conditions, queue::Slots, snapshot::Death, symptoms};

/// Most loads are over by then, and cost no write.
const SLOW_LOAD: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Health {
    /// With when it was last seen to hold.
    failure: Option<(Problem, Instant)>,
    /// The latest instance to die, and when that became known.
    pub death: Option<(Problem, Instant)>,
    loading_since: Option<Instant>,
    /// This leader has read what an earlier one recorded.
    pub has_recalled: bool,
    /// What the function's log was last told of `Ready`, and of `FieldsHonored`.
    pub logged: [String; 2],
}

impl Health {
    pub fn failure(&self) -> Option<&Problem> {
        self.failure.as_ref().map(|(problem, _)| problem)
    }

    pub fn latest_death(&self, now: Instant) -> Option<Death> {
        self.death.as_ref().map(|(problem, time)| Death { problem: problem.clone(), ago: now - *time })
    }

    /// For how long instances have been loading, if that is unusually long.
    pub fn slow_load(&self, now: Instant) -> Option<Duration> {
        self.loading_since.map(|since| now.saturating_duration_since(since)).filter(|took| *took >= SLOW_LOAD)
    }

    /// Calls that overran another timeout say nothing of this one.
    pub fn follow_timeout(&mut self, old: &Function, new: &Function, slots: &mut Slots) {
        if (old.timeout(), &old.spec.streaming) != (new.timeout(), &new.spec.streaming)
            && self.failure.take_if(|(it, _)| it.reason == Reason::CallsTimingOut).is_some()
        {
            slots.recent.forget_failures();
        }
    }
}

/// The time that a condition states. It doubles, so that a long load costs few writes.
pub fn rounded(took: Duration) -> Duration {
    Duration::from_secs(1 << took.as_secs().max(1).ilog2())
}

/// Takes over the failure that an earlier leader recorded in the function's status.
pub fn recall(function: &mut FunctionState, now: Instant) {
    let health = &mut function.current.health;
    if let Some(revision) = &function.current.revision
        && !std::mem::replace(&mut health.has_recalled, true)
        && health.failure.is_none()
    {
        health.failure = conditions::recorded_failure(&function.object, &revision.key).map(|it| (it, now));
    }
}

/// `of_pods` is why the pods of its Deployment do not start. Returns when to judge again.
pub fn judge(function: &mut FunctionState, of_pods: Option<Problem>, now: Instant) -> Option<Instant> {
    let is_crash_loop = function.current.is_crash_loop();
    let (object, current) = (&function.object, &mut function.current);
    let (health, mut slots) = (&mut current.health, current.queue.slots());
    health.loading_since = (!current.loading.is_empty()).then(|| health.loading_since.unwrap_or(now));
    let serves = slots.serving() > 0;
    let own = current.failure.as_ref().filter(|_| !serves).map(|failure| failure.problem.clone());
    let of_loading = if slots.rules.deployed { of_pods } else { own };
    let death = health.death.as_ref().filter(|(_, time)| !slots.recent.succeeded_since(*time));
    let death = death.map(|(problem, _)| problem);
    let of_running = || match death {
        _ if is_crash_loop && slots.crashes > 0 => Some(symptoms::crash_loop(object, death)),
        Some(death) if slots.crashes > 0 || slots.recent.broke_off() => Some(death.clone()),
        _ => slots.recent.failing(now).map(|how| symptoms::calls_failing(object, how)),
    };
    let is_over = |(problem, seen): &(Problem, Instant)| match symptoms::is_of_loading(problem) {
        true => serves || (current.has_loaded && current.failure.is_none()),
        false => slots.recent.succeeded_since(*seen),
    };
    health.failure = match of_loading.filter(symptoms::is_of_loading).or_else(of_running) {
        Some(problem) => Some((problem, now)),
        None => health.failure.take().filter(|failure| !is_over(failure)),
    };
    slots.recent.is_watched = health.failure.is_some();

    let next_statement = |since| since + health.slow_load(now).map_or(SLOW_LOAD, |took| rounded(took) * 2);
    slots.recent.next_look(now).into_iter().chain(health.loading_since.map(next_statement)).min()
}
