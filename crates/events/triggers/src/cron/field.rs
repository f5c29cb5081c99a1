//! One field of a schedule: a list of values, ranges and steps.

pub(crate) struct Unit {
    name: &'static str,
    min: u32,
    max: u32,
    /// Names of the values from `min` up.
    words: &'static [&'static str],
}

pub(crate) const SECOND: Unit = Unit { name: "second", min: 0, max: 59, words: &[] };
pub(crate) const MINUTE: Unit = Unit { name: "minute", min: 0, max: 59, words: &[] };
pub(crate) const HOUR: Unit = Unit { name: "hour", min: 0, max: 23, words: &[] };
pub(crate) const DAY: Unit = Unit { name: "day", min: 1, max: 31, words: &[] };
pub(crate) const MONTH: Unit = Unit {
    name: "month",
    min: 1,
    max: 12,
    words: &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"],
};
pub(crate) const WEEKDAY: Unit =
    Unit { name: "weekday", min: 0, max: 6, words: &["sun", "mon", "tue", "wed", "thu", "fri", "sat"] };

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Field {
    values: u64,
    /// Written as `*` or `?` without a step above 1.
    pub is_wildcard: bool,
    /// Written with a `*`, a range or a step, rather than as single values.
    pub has_range: bool,
}

impl Field {
    pub fn parse(text: &str, unit: &Unit) -> Result<Self, String> {
        let mut field = Self::default();
        for item in text.split(',').filter(|item| !item.is_empty()) {
            field.add(item, unit)?;
        }
        if field.values == 0 {
            return Err(format!("the {} field names no value; use * for any", unit.name));
        }
        Ok(field)
    }

    pub fn has(self, value: i8) -> bool {
        self.values >> value & 1 == 1
    }

    pub fn has_all(self, unit: &Unit) -> bool {
        self.values.count_ones() > unit.max - unit.min
    }

    fn add(&mut self, item: &str, unit: &Unit) -> Result<(), String> {
        let (range, step) = item.split_once('/').map_or((item, None), |(range, step)| (range, Some(step)));
        let stride = match step.map(str::parse::<usize>) {
            None => 1,
            Some(Ok(stride)) if stride > 0 => stride,
            Some(_) => return Err(format!("the step in {item:?} must be a number above 0")),
        };
        let (first, last) = match range.split_once('-') {
            None if matches!(range, "*" | "?") => {
                self.is_wildcard |= stride == 1;
                (unit.min, unit.max)
            }
            None if step.is_some() => (unit.value(range)?, unit.max),
            None => (unit.value(range)?, unit.value(range)?),
            Some((first, last)) => (unit.value(first)?, unit.value(last)?),
        };
        if first > last {
            return Err(format!("the range {range:?} runs backwards; write it as two ranges"));
        }
        self.has_range |= first < last;
        for value in (first..=last).step_by(stride) {
            self.values |= 1 << value;
        }
        Ok(())
    }
}

impl Unit {
    fn value(&self, text: &str) -> Result<u32, String> {
        let named = (self.min..).zip(self.words).find(|(_, word)| word.eq_ignore_ascii_case(text));
        let value = named.map(|(value, _)| value).or_else(|| text.parse().ok());
        value.filter(|value| (self.min..=self.max).contains(value)).ok_or_else(|| {
            let words = match self.words {
                [first, .., last] => format!(" or {first} to {last}"),
                _ => String::new(),
            };
            format!("{text:?} is no {}; use {} to {}{words}", self.name, self.min, self.max)
        })
    }
}
