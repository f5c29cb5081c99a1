//! Schedules in the dialect of robfig/cron v3, which Fission's time triggers use.
//!
//! | Form | Example |
//! |---|---|
//! | Minute, hour, day, month, weekday | `*/15 9-17 * * mon-fri` |
//! | The same with seconds first | `30 0 12 1,15 * ?` |
//! | `@yearly`, `@annually`, `@monthly`, `@weekly`, `@daily`, `@midnight`, `@hourly` | `@daily` |
//! | An interval, in whole seconds | `@every 1h30m` |
//! | Any of these in a time zone other than UTC | `CRON_TZ=Europe/Vienna 0 6 * * *` |
//!
//! Unlike there, a time of day that daylight saving skips fires when the clock jumps, and one that it
//! repeats fires once. Schedules for every hour, or for a range of minutes, go on through a repeated hour.

mod calendar;
mod field;

use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use meitner_resources::parse_go_duration;

use crate::cron::calendar::Calendar;

/// Why a text is not a schedule, and what to write instead.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a cron schedule: {problem}")]
pub struct CronError {
    text: String,
    problem: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Schedule(Form);

#[derive(Clone, Debug, PartialEq)]
enum Form {
    Every { seconds: i64 },
    Calendar(Calendar, TimeZone),
}

impl Schedule {
    pub fn parse(text: &str) -> Result<Self, CronError> {
        parse(text.trim()).map(Self).map_err(|problem| CronError { text: text.to_owned(), problem })
    }

    /// Of an `@every` schedule.
    pub(crate) fn interval(&self) -> Option<Duration> {
        let Form::Every { seconds } = self.0 else { return None };
        Some(Duration::from_secs(seconds.unsigned_abs()))
    }

    /// The first firing later than `time`. `None` if there is none, as for February 30.
    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let second = time.as_second() - i64::from(time.subsec_nanosecond() < 0);
        match &self.0 {
            Form::Every { seconds } => Timestamp::from_second(second + seconds).ok(),
            Form::Calendar(calendar, zone) => {
                calendar.first_from(Timestamp::from_second(second + 1).ok()?, zone)
            }
        }
    }
}

fn parse(text: &str) -> Result<Form, String> {
    let (zone, text) = split_zone(text)?;
    if let Some(interval) = text.strip_prefix("@every ") {
        let interval = parse_go_duration(interval.trim()).map_err(|error| error.to_string())?;
        return Ok(Form::Every { seconds: interval.as_secs().max(1).cast_signed() });
    }
    let fields = match text {
        "@yearly" | "@annually" => "0 0 1 1 *",
        "@monthly" => "0 0 1 * *",
        "@weekly" => "0 0 * * 0",
        "@daily" | "@midnight" => "0 0 * * *",
        "@hourly" => "0 * * * *",
        _ if text.starts_with('@') => {
            return Err(
                "use @yearly, @monthly, @weekly, @daily, @hourly, or an interval like @every 5m".to_owned()
            );
        }
        _ => text,
    };
    Ok(Form::Calendar(Calendar::parse(fields)?, zone))
}

fn split_zone(text: &str) -> Result<(TimeZone, &str), String> {
    let Some(rest) = text.strip_prefix("CRON_TZ=").or_else(|| text.strip_prefix("TZ=")) else {
        return Ok((TimeZone::UTC, text));
    };
    let (name, rest) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    let zone = match name {
        // The server's own zone would make a schedule depend on where it runs.
        "" | "Local" => TimeZone::UTC,
        _ => TimeZone::get(name)
            .map_err(|_| format!("{name:?} is not a time zone; use one like Europe/Vienna"))?,
    };
    Ok((zone, rest.trim_start()))
}
