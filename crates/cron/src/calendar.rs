//! Finds the next moment whose wall-clock time matches six fields.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::field::{DAY, Field, HOUR, MINUTE, MONTH, SECOND, WEEKDAY};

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

    /// Searches each stretch of constant UTC offset in turn, so clock changes need no special case.
    pub fn first_from(&self, mut start: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
        let last_year = zone.to_datetime(start).year() + HORIZON_YEARS;
        loop {
            let offset = zone.to_offset(start);
            let found =
                offset.to_timestamp(self.first_on_wall(offset.to_datetime(start), last_year)?).ok()?;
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
