//! Delays between retries.

use std::time::Duration;

/// Delays that double up to a limit. Each is cut at random, so that clients that failed together
/// do not come back together.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    jitter: f64,
    failures: u32,
}

impl Backoff {
    /// Starts at `first` and never exceeds `longest`. Each delay is cut by up to half.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, jitter: 0.5, failures: 0 }
    }

    /// Cuts each delay by up to this fraction instead.
    pub const fn with_jitter(self, fraction: f64) -> Self {
        Self { jitter: fraction.max(0.0).min(1.0), ..self }
    }

    /// The delay after this many failures in a row, for a caller that counts them itself.
    pub fn delay(&self, failures: u32) -> Duration {
        let factor = 2u32.saturating_pow(failures.saturating_sub(1));
        let full = self.first.saturating_mul(factor).min(self.longest);
        full.saturating_sub(full.mul_f64(self.jitter * fastrand::f64()))
    }

    /// Counts a failure, and returns the delay before the next try.
    pub fn next_delay(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.delay(self.failures)
    }

    /// Sleeps for [`next_delay`](Self::next_delay).
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Starts again from the first delay.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

/// From 100 ms up to 30 s.
impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_millis(100), Duration::from_secs(30))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_to_the_limit_and_resets() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        for full in [1, 2, 4, 5, 5].map(Duration::from_secs) {
            assert!((full / 2..=full).contains(&backoff.next_delay()));
        }
        backoff.reset();
        assert!(backoff.next_delay() <= Duration::from_secs(1));
        assert_eq!(backoff.with_jitter(0.0).delay(u32::MAX), Duration::from_secs(5));
    }

    #[test]
    fn clients_spread_out() {
        let delays: std::collections::HashSet<_> =
            (0..100).map(|_| Backoff::default().next_delay()).collect();
        assert!(delays.len() > 10);
    }
}
