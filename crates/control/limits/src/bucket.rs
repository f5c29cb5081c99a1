//! A token bucket, and a meter of calls per second.

use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct TokenBucket {
    /// Tokens taken and not yet refilled. Counting these lets a new rate apply at once. Beyond `size` it is a debt.
    spent: f64,
    size: f64,
    refilled_at: Option<Instant>,
}

impl TokenBucket {
    /// Says whether it then has a token.
    pub fn refill(&mut self, per_second: f64, size: f64, now: Instant) -> bool {
        if size < std::mem::replace(&mut self.size, size) {
            self.spent = self.spent.min(size);
        }
        let elapsed = self.refilled_at.replace(now).map_or(0.0, |then| (now - then).as_secs_f64());
        self.spent = (self.spent - elapsed * per_second).max(0.0);
        self.spent + 1.0 <= size
    }

    /// Keeps the tokens that it has. A size that wavers would otherwise give new ones with each rise.
    pub fn resize(&mut self, size: f64) {
        if self.refilled_at.is_some() {
            self.spent = (self.spent + size - self.size).max(0.0);
        }
        self.size = size;
    }

    pub fn spend(&mut self, tokens: f64) {
        self.spent += tokens;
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

    pub fn count(&mut self, events: u64, now: Instant) {
        self.last_second(now);
        self.current = self.current.saturating_add(events);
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
