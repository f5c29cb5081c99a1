//! A token bucket that holds one second's worth of requests.

use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct TokenBucket {
    /// Tokens taken and not yet refilled. Counting these lets a new rate apply at once.
    spent: f64,
    refilled_at: Option<Instant>,
}

impl TokenBucket {
    pub fn take(&mut self, per_second: u64, now: Instant) -> bool {
        let rate = per_second as f64;
        let elapsed = self.refilled_at.replace(now).map_or(0.0, |then| (now - then).as_secs_f64());
        self.spent = (self.spent.min(rate) - elapsed * rate).max(0.0);
        let granted = self.spent + 1.0 <= rate;
        if granted {
            self.spent += 1.0;
        }
        granted
    }
}

/// Counts events per whole second.
pub(crate) struct RateMeter {
    origin: Instant,
    second: u64,
    current: u64,
    previous: u64,
}

impl RateMeter {
    pub fn new(origin: Instant) -> Self {
        Self { origin, second: 0, current: 0, previous: 0 }
    }

    pub fn count(&mut self, now: Instant) {
        self.last_second(now);
        self.current += 1;
    }

    /// The count of the last complete second.
    pub fn last_second(&mut self, now: Instant) -> u64 {
        let second = (now - self.origin).as_secs();
        if second > self.second {
            self.previous = if second == self.second + 1 { self.current } else { 0 };
            (self.second, self.current) = (second, 0);
        }
        self.previous
    }
}
