//! Waiting longer after each failure.

use std::time::Duration;

use meitner_backend::Problem;
use tokio::time::Instant;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(30);

/// The wait after this many failures in a row, with jitter so that tenants do not retry together.
pub fn delay(failures: u32) -> Duration {
    let full = FIRST.saturating_mul(1 << failures.saturating_sub(1).min(16)).min(LONGEST);
    full.mul_f64(0.75 + fastrand::f64() / 4.0)
}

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
                Self { problem, retry_at: now + delay(count), count }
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
        assert!(delay(1) <= FIRST && delay(2) > FIRST && delay(3) > FIRST * 2);
        assert!(delay(u32::MAX) <= LONGEST && delay(u32::MAX) > LONGEST / 2);
    }

    #[test]
    fn failures_side_by_side_count_once() {
        let (problem, now) = (Problem::new(meitner_backend::Reason::Crashed, "broken"), Instant::now());
        let first = Retry::after(None, problem.clone(), now);
        assert_eq!(Retry::after(Some(&first), problem.clone(), now).retry_at, first.retry_at);
        assert_eq!(Retry::after(Some(&first), problem, first.retry_at).count, 2);
    }
}
