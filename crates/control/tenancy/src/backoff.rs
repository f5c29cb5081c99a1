//! Pauses between retries.

use std::time::Duration;

/// Pauses that double up to a limit. Each is cut by up to half at random, so that clients that
/// failed together do not come back together.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    limit: Duration,
    next: Duration,
}

impl Backoff {
    /// Starts at `first` and never exceeds `limit`.
    pub fn new(first: Duration, limit: Duration) -> Self {
        let first = first.min(limit);
        Self { first, limit, next: first }
    }

    /// The pause before the next try.
    pub fn next_delay(&mut self) -> Duration {
        let full = self.next;
        self.next = full.saturating_mul(2).min(self.limit);
        full - full / 2000 * fastrand::u32(0..=1000)
    }

    /// Sleeps for [`next_delay`](Self::next_delay).
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Starts again from the first pause.
    pub fn reset(&mut self) {
        self.next = self.first;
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
    }

    #[test]
    fn clients_spread_out() {
        let delays: std::collections::HashSet<_> =
            (0..100).map(|_| Backoff::default().next_delay()).collect();
        assert!(delays.len() > 10);
    }
}
