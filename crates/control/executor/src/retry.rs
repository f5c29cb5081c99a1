//! Waiting longer after each failure.

use std::time::Duration;

use meitner_backend::Problem;
use meitner_tenancy::Backoff;
use tokio::time::Instant;

pub const BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(250), Duration::from_secs(30)).with_jitter(0.25);

/// The latest of a run of failures.
#[derive(Clone, Debug)]
pub struct Retry {
    pub problem: Problem,
    pub retry_at: Instant,
    count: u32,
}

impl Retry {
    /// Attempts that ran side by side count as one.
    pub fn after(earlier: Option<&Self>, problem: Problem, now: Instant) -> Self {
        match earlier {
            Some(earlier) if earlier.holds(now) => Self { problem, ..*earlier },
            _ => {
                let count = earlier.map_or(1, |earlier| earlier.count.saturating_add(1));
                Self { problem, retry_at: now + BACKOFF.delay(count), count }
            }
        }
    }

    pub fn holds(&self, now: Instant) -> bool {
        now < self.retry_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_a_limit() {
        let (delay, first, longest) =
            (|count| BACKOFF.delay(count), Duration::from_millis(250), Duration::from_secs(30));
        assert!(delay(1) <= first && delay(2) > first && delay(3) > first * 2);
        assert!(delay(u32::MAX) <= longest && delay(u32::MAX) > longest / 2);
    }

    #[test]
    fn failures_side_by_side_count_once() {
        let (problem, now) = (Problem::new(meitner_backend::Reason::Crashed, "broken"), Instant::now());
        let first = Retry::after(None, problem.clone(), now);
        assert_eq!(Retry::after(Some(&first), problem.clone(), now).retry_at, first.retry_at);
        assert_eq!(Retry::after(Some(&first), problem, first.retry_at).count, 2);
    }
}
