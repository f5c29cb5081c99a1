//! Finds the next moment whose wall-clock time matches six fields.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::cron::field::{DAY, Field, HOUR, MINUTE, MONTH, SECOND, WEEKDAY};

/// February 29 can be eight years away.
const HORIZON_YEARS: i16 = 8;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Calendar {
    second: Field,
    minute: Field,
    hour: Field,
    day: Field,
    month: Field,
    weekday: Field,
}

impl Calendar {
    pub fn parse(text: &str) -> Result<Self, String> {
        let fields: Vec<&str> = text.split_whitespace().collect();
        let (second, [minute, hour, day, month, weekday]) = match fields[..] {
            [a, b, c, d, e] => ("0", [a, b, c, d, e]),
            [second, a, b, c, d, e] => (second, [a, b, c, d, e]),
            _ => {
                return Err(format!(
                    "expected 5 fields (minute hour day month weekday), or 6 with seconds first, but found {}",
                    fields.len()
                ));
            }
        };
        Ok(Self {
            second: Field::parse(second, &SECOND)?,
            minute: Field::parse(minute, &MINUTE)?,
            hour: Field::parse(hour, &HOUR)?,
            day: Field::parse(day, &DAY)?,
            month: Field::parse(month, &MONTH)?,
            weekday: Field::parse(weekday, &WEEKDAY)?,
        })
    }

    /// Searches each stretch of constant UTC offset in turn.
    pub fn first_from(&self, mut start: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let last_year = zone.to_datetime(start).year() + HORIZON_YEARS;
        let is_hourly = self.hour.has_all(&HOUR);
        loop {
            let offset = zone.to_offset(start);
            let mut wall = offset.to_datetime(start);
            if !is_hourly && let Some((change, left_at)) = last_change(zone, start) {
                // A time that the clock skipped is made up for at once.
                if change == start && self.first_on_wall(left_at, last_year)? < wall {
                    return Some(start);
                }
                // One that it repeats has fired already. A range of minutes is a rate, and goes on.
                if !self.minute.has_range {
                    wall = wall.max(left_at);
                }
            }
            let found = offset.to_timestamp(self.first_on_wall(wall, last_year)?).ok()?;
            match zone.following(start).next().map(|change| change.timestamp()) {
                Some(change) if start < change && change <= found => start = change,
                _ => return Some(found),
            }
        }
    }

    fn first_on_wall(&self, mut wall: DateTime, last_year: i16) -> Option<DateTime> {
        while wall.year() <= last_year {
            let into_minute = i64::from(wall.second());
            let skip = if !self.has_date(wall.date()) {
                24 * 3600 - wall.time().duration_since(Time::MIN).as_secs()
            } else if !self.hour.has(wall.hour()) {
                3600 - i64::from(wall.minute()) * 60 - into_minute
            } else if !self.minute.has(wall.minute()) {
                60 - into_minute
            } else if !self.second.has(wall.second()) {
                1
            } else {
                return Some(wall);
            };
            wall = wall.checked_add(SignedDuration::from_secs(skip)).ok()?;
        }
        None
    }

    /// As in every cron, if both day and weekday are restricted, either will do.
    fn has_date(&self, date: Date) -> bool {
        let day = self.day.has(date.day());
        let weekday = self.weekday.has(date.weekday().to_sunday_zero_offset());
        let both = self.day.is_wildcard || self.weekday.is_wildcard;
        self.month.has(date.month()) && if both { day && weekday } else { day || weekday }
    }
}

/// The zone's last change up to the whole second `time`, and what the clock showed as it was changed.
fn last_change(zone: &TimeZone, time: Timestamp) -> Option<(Timestamp, DateTime)> {
    let second = SignedDuration::from_secs(1);
    let change = zone.preceding(time.checked_add(second).ok()?).next()?.timestamp();
    Some((change, zone.to_offset(change.checked_sub(second).ok()?).to_datetime(change)))
}
