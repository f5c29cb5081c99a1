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

fn unsigned_nanos(mut rest: &str) -> Option<u64> {
    if rest == "0" {
        return Some(0);
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0u64;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let unit: u64 = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.is_empty() && fraction.is_empty() {
            return None;
        }
        let whole = format!("0{whole}").parse::<u64>().ok()?.checked_mul(unit)?;
        let fraction = format!("0.{fraction}").parse::<f64>().ok()? * unit as f64;
        total = total.checked_add(whole)?.checked_add(fraction.round() as u64)?;
        if tail.is_empty() {
            return Some(total);
        }
        rest = tail;
    }
}
