//! How a function's latest calls went. No I/O, and time is passed in.

use std::time::Duration;

use meitner_dispatch::Outcome;
use tokio::time::Instant;

/// Failures in a row that mark a revision as failing. One does if it has never worked.
const IN_A_ROW: u32 = 3;
/// How long a success outweighs later failures, so that mixed results do not make the status flap.
const CREDIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct RecentCalls {
    /// The driver wants to hear of the next success.
    pub is_watched: bool,
    /// A Deployment's pods up to this number hold an earlier revision.
    outdated: u64,
    succeeded: Option<Instant>,
    /// How many have failed since then, and how.
    failed: Option<(u32, Outcome)>,
    has_new_success: bool,
    has_new_failure: bool,
    /// Until then, failures do not wake the driver, which looks by itself.
    muted_until: Option<Instant>,
}

impl RecentCalls {
    pub fn after(outdated: u64) -> Self {
        Self { outdated, ..Self::default() }
    }

    /// True if the driver must hear of it.
    pub fn record(&mut self, instance: u64, outcome: Outcome, now: Instant) -> bool {
        if instance <= self.outdated || matches!(outcome, Outcome::Abandoned | Outcome::SocketClosed) {
            return false;
        }
        // An endless stream only ever ends by its caller's leaving.
        if matches!(outcome, Outcome::Fine | Outcome::Interrupted) {
            (self.succeeded, self.failed, self.has_new_success) = (Some(now), None, true);
            return std::mem::take(&mut self.is_watched);
        }
        self.has_new_failure = true;
        let is_muted = self.muted_until.is_some_and(|until| now < until);
        let (count, told) = self.failed.unwrap_or((0, outcome));
        // Changing statuses must not make a write of each call.
        let keeps_told = is_muted && self.is_watched && outcome != Outcome::Broken;
        self.failed = Some((count.saturating_add(1), if keeps_told { told } else { outcome }));
        let wakes = !is_muted && self.streak().is_some();
        if wakes {
            self.muted_until = Some(now + CREDIT);
        }
        wakes
    }

    fn streak(&self) -> Option<Outcome> {
        self.failed.filter(|(count, _)| *count >= IN_A_ROW || self.succeeded.is_none()).map(|(_, how)| how)
    }

    /// How the calls fail, if they all do.
    pub fn failing(&self, now: Instant) -> Option<Outcome> {
        self.streak().filter(|_| self.succeeded.is_none_or(|time| time + CREDIT <= now))
    }

    /// When [`Self::failing`] may have changed without a word to the driver.
    pub fn next_look(&self, now: Instant) -> Option<Instant> {
        let credit_ends = self.streak().and(self.succeeded).map(|time| time + CREDIT);
        credit_ends.into_iter().chain(self.muted_until).filter(|time| *time > now).min()
    }

    /// For the leader: that a call has succeeded since the last summary, or how they all fail.
    pub fn take_summary(&mut self, now: Instant) -> Option<Outcome> {
        if std::mem::take(&mut self.has_new_success) {
            return Some(Outcome::Fine);
        }
        self.failing(now).filter(|_| std::mem::take(&mut self.has_new_failure))
    }

    /// Takes in a follower's summary. True if the driver must hear of it.
    pub fn record_summary(&mut self, outcome: Outcome, now: Instant) -> bool {
        (0..IN_A_ROW).fold(false, |is_news, _| self.record(u64::MAX, outcome, now) | is_news)
    }

    pub fn broke_off(&self) -> bool {
        matches!(self.failed, Some((_, Outcome::Broken)))
    }

    pub fn succeeded_since(&self, time: Instant) -> bool {
        self.succeeded.is_some_and(|succeeded| succeeded >= time)
    }

    pub fn forget_failures(&mut self) {
        self.failed = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ERROR: Outcome = Outcome::ServerError(500);

    #[test]
    fn mixed_results_never_count_as_failing_and_seldom_wake_the_driver() {
        let (mut calls, start, mut wakes) = (RecentCalls::default(), Instant::now(), 0);
        for call in 0..10_000 {
            let now = start + Duration::from_millis(call);
            wakes += u32::from(calls.record(1, if call % 10 == 0 { Outcome::Fine } else { ERROR }, now));
            assert_eq!(calls.failing(now), None);
        }
        assert_eq!(wakes, 2);
        let end = start + Duration::from_secs(10);
        assert!(calls.next_look(end).is_some());
        assert_eq!(calls.failing(end + CREDIT), Some(ERROR));
    }

    #[test]
    fn only_this_versions_finished_calls_count() {
        let (mut calls, now) = (RecentCalls::after(4), Instant::now());
        assert!(!calls.record(4, ERROR, now) && !calls.record(5, Outcome::Abandoned, now));
        assert_eq!(calls.failing(now), None);
        assert!(calls.record(5, Outcome::TimedOut, now));
        assert_eq!(calls.failing(now), Some(Outcome::TimedOut));
    }
}
