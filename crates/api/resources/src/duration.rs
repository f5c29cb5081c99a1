//! Durations from users' numbers and text.

use std::time::Duration;

/// No duration from this crate is longer, so adding a few to an `Instant` cannot overflow.
pub const LONGEST_DURATION: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DurationError {
    #[error("{0:?} is not a duration; write one like 30s, 2m or 1h30m (units: ns, us, ms, s, m, h)")]
    Malformed(String),
    #[error("{0:?} is negative; remove the minus sign")]
    Negative(String),
}

/// `seconds` brought between zero and [`LONGEST_DURATION`].
pub fn clamped_seconds(seconds: i64) -> Duration {
    Duration::from_secs(seconds.max(0).unsigned_abs()).min(LONGEST_DURATION)
}

/// Reads the syntax of Go's `time.ParseDuration`. The result is at most [`LONGEST_DURATION`].
pub fn parse_go_duration(text: &str) -> Result<Duration, DurationError> {
    let nanos = unsigned_nanos(text.strip_prefix(['+', '-']).unwrap_or(text))
        .ok_or_else(|| DurationError::Malformed(text.to_owned()))?;
    if nanos > 0 && text.starts_with('-') {
        return Err(DurationError::Negative(text.to_owned()));
    }
    Ok(Duration::from_nanos(nanos).min(LONGEST_DURATION))
}

fn unsigned_nanos(text: &str) -> Option<u64> {
    // kube also takes no text at all, a second sign, and a last zero without a unit.
    if text != "0" && (text.starts_with(['+', '-']) || !text.ends_with(char::is_alphabetic)) {
        return None;
    }
    Duration::from(text.parse::<kube::core::Duration>().ok()?).as_nanos().try_into().ok()
}
