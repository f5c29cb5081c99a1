//! A scrape of `/metrics`.

use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub struct Metrics {
    /// By name and labels, as they were written.
    pub series: BTreeMap<String, f64>,
}

impl Metrics {
    pub fn parse(text: &str) -> Self {
        let samples =
            text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
        Self { series: samples.map(|(name, value)| (name.to_owned(), value.parse().unwrap())).collect() }
    }

    /// The value of a series that must exist.
    pub fn value(&self, series: &str) -> f64 {
        *self.series.get(series).unwrap_or_else(|| panic!("no series {series} in {self:#?}"))
    }

    /// Over the series of a family that have each of the labels, written as `code="200"`.
    pub fn sum(&self, family: &str, labels: &[&str]) -> f64 {
        let is_chosen = |series: &str| {
            series.split('{').next() == Some(family) && labels.iter().all(|label| series.contains(label))
        };
        self.series.iter().filter(|(series, _)| is_chosen(series)).map(|(_, value)| value).sum()
    }
}
