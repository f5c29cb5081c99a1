//! When a timer is due.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, sleep, sleep_until};

use crate::cron::Schedule;

/// Sleep does not follow the wall clock, so that is read at least this often.
const MAX_SLEEP: Duration = Duration::from_secs(10);
/// A tick that is noticed later than this is missed.
const GRACE: SignedDuration = SignedDuration::from_secs(60);
/// A clock that goes back further was wrong before, and waiting for it could silence a timer for years.
const MAX_CLOCK_SETBACK: SignedDuration = SignedDuration::from_hours(3);

/// The ticks of a schedule that lie after the moment when this was made. An interval follows elapsed
/// time, whatever the wall clock does.
pub(super) struct Ticks<C> {
    schedule: Schedule,
    clock: C,
    /// Intervals count from here.
    last_interval: Instant,
    /// No calendar tick up to here fires.
    passed: Timestamp,
}

impl<C: Fn() -> Timestamp> Ticks<C> {
    pub fn new(schedule: Schedule, clock: C) -> Self {
        Self { schedule, last_interval: Instant::now(), passed: clock(), clock }
    }

    /// Restarts if the schedule has changed.
    pub fn set_schedule(&mut self, schedule: &Schedule) {
        if self.schedule != *schedule {
            (self.schedule, self.last_interval) = (schedule.clone(), Instant::now());
            self.skip_missed();
        }
    }

    /// Forgets the ticks that have come due by now.
    pub fn skip_missed(&mut self) {
        self.passed = self.passed.max((self.clock)());
        if let Some(interval) = self.schedule.interval() {
            let seconds = self.last_interval.elapsed().as_secs();
            self.last_interval += Duration::from_secs(seconds - seconds % interval.as_secs().max(1));
        }
    }

    /// Waits for a tick, and returns the time that it was due. Cancel-safe.
    pub async fn next(&mut self) -> Timestamp {
        if let Some(interval) = self.schedule.interval() {
            sleep_until(self.last_interval + interval).await;
            self.skip_missed();
            return (self.clock)();
        }
        loop {
            let now = (self.clock)();
            if self.passed.duration_since(now) > MAX_CLOCK_SETBACK {
                self.passed = now;
            }
            self.passed = self.passed.max(now.checked_sub(GRACE).unwrap_or(now));
            match self.schedule.next_after(self.passed) {
                Some(due) if due <= now => {
                    self.passed = now;
                    return due;
                }
                Some(due) => sleep(due.duration_since(now).unsigned_abs().min(MAX_SLEEP)).await,
                None => std::future::pending().await,
            }
        }
    }

    /// How long it is until the next tick.
    pub fn time_left(&self) -> Duration {
        match self.schedule.interval() {
            Some(interval) => interval.saturating_sub(self.last_interval.elapsed()),
            None => self.schedule.next_after(self.passed).map_or(Duration::MAX, |due| {
                due.duration_since((self.clock)()).try_into().unwrap_or_default()
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, rc::Rc};

    use super::*;

    /// Starts at 12:00:30 on the paused clock. The cell moves the wall clock by minutes.
    fn ticks(cron: &str) -> (Ticks<impl Fn() -> Timestamp>, Rc<Cell<i64>>) {
        let (start, jump) = (Instant::now(), Rc::new(Cell::new(0)));
        let (noon, minutes) = ("2030-01-02T12:00:30Z".parse::<Timestamp>().unwrap(), jump.clone());
        let clock = move || noon + start.elapsed() + SignedDuration::from_mins(minutes.get());
        (Ticks::new(Schedule::parse(cron).unwrap(), clock), jump)
    }

    async fn next(ticks: &mut Ticks<impl Fn() -> Timestamp>) -> String {
        ticks.next().await.strftime("%T").to_string()
    }

    #[tokio::test(start_paused = true)]
    async fn the_present_moment_and_ticks_during_a_call_do_not_fire() {
        for (cron, first, later) in
            [("30 * * * * *", "12:01:30", "12:04:30"), ("@every 50s", "12:01:20", "12:04:40")]
        {
            let (mut ticks, _) = ticks(cron);
            assert_eq!(next(&mut ticks).await, first);
            sleep(Duration::from_secs(155)).await;
            ticks.skip_missed();
            assert_eq!(next(&mut ticks).await, later);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_jump_ahead_is_noticed_and_not_made_up() {
        let (mut ticks, jump) = ticks("@hourly");
        let start = Instant::now();
        let jumping = async {
            sleep(Duration::from_secs(1)).await;
            jump.set(5 * 60 + 58);
        };
        assert_eq!(tokio::join!(next(&mut ticks), jumping).0, "18:00:00");
        assert_eq!(start.elapsed().as_secs(), 90);
    }

    #[tokio::test(start_paused = true)]
    async fn a_jump_back_repeats_nothing_unless_the_clock_was_far_off() {
        let (mut ticks, jump) = ticks("* * * * *");
        assert_eq!(next(&mut ticks).await, "12:01:00");
        jump.set(-10);
        ticks.skip_missed();
        assert_eq!(next(&mut ticks).await, "12:02:00");
        jump.set(-10 - 5 * 60);
        assert_eq!(next(&mut ticks).await, "07:03:00");
    }

    #[tokio::test(start_paused = true)]
    async fn an_interval_is_reset_only_by_another_schedule() {
        let (mut ticks, jump) = ticks("@every 1m");
        sleep(Duration::from_secs(40)).await;
        ticks.set_schedule(&Schedule::parse("@every 60s").unwrap());
        jump.set(-60);
        assert_eq!(ticks.time_left().as_secs(), 20);
        assert_eq!(next(&mut ticks).await, "11:01:30");
        sleep(Duration::from_secs(40)).await;
        ticks.set_schedule(&Schedule::parse("@every 2m").unwrap());
        assert_eq!(next(&mut ticks).await, "11:04:10");
    }
}
