//! Prometheus's text format. Series are written from the tenants' own state at each scrape, so a
//! removed tenant leaves none behind.

use std::{collections::BTreeMap, fmt::Write};

pub type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Family {
    pub name: &'static str,
    pub kind: &'static str,
    pub help: &'static str,
}

pub const fn counter(name: &'static str, help: &'static str) -> Family {
    Family { name, kind: "counter", help }
}

pub const fn gauge(name: &'static str, help: &'static str) -> Family {
    Family { name, kind: "gauge", help }
}

pub const fn histogram(name: &'static str, help: &'static str) -> Family {
    Family { name, kind: "histogram", help }
}

pub struct Distribution<'a> {
    pub bounds: &'a [f64],
    /// Not cumulative.
    pub buckets: &'a [u64],
    pub count: u64,
    pub sum: f64,
}

/// Samples with equal labels add up.
#[derive(Default)]
pub struct Exposition(BTreeMap<Family, BTreeMap<String, Sample>>);

#[derive(Default)]
struct Sample {
    value: f64,
    count: u64,
    buckets: Vec<(f64, u64)>,
}

impl Exposition {
    fn sample(&mut self, family: Family, labels: Labels) -> &mut Sample {
        let escaped = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let labels: Vec<String> =
            labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect();
        self.0.entry(family).or_default().entry(labels.join(",")).or_default()
    }

    pub fn add(&mut self, family: Family, labels: Labels, value: f64) {
        self.sample(family, labels).value += value;
    }

    pub fn observe(&mut self, family: Family, labels: Labels, distribution: &Distribution) {
        let sample = self.sample(family, labels);
        sample.value += distribution.sum;
        sample.count += distribution.count;
        sample.buckets.resize(distribution.bounds.len(), (0.0, 0));
        for (bucket, (bound, count)) in
            sample.buckets.iter_mut().zip(distribution.bounds.iter().zip(distribution.buckets))
        {
            *bucket = (*bound, bucket.1 + count);
        }
    }

    pub fn finish(self) -> String {
        let mut text = String::new();
        for (Family { name, kind, help }, samples) in self.0 {
            let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for (labels, sample) in samples {
                let braced = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
                if kind != "histogram" {
                    let _ = writeln!(text, "{name}{braced} {}", sample.value);
                    continue;
                }
                let (comma, mut below) = (if labels.is_empty() { "" } else { "," }, 0);
                for (bound, count) in sample.buckets {
                    below += count;
                    let _ = writeln!(text, "{name}_bucket{{{labels}{comma}le=\"{bound}\"}} {below}");
                }
                let _ = writeln!(text, "{name}_bucket{{{labels}{comma}le=\"+Inf\"}} {}", sample.count);
                let _ = writeln!(
                    text,
                    "{name}_sum{braced} {}\n{name}_count{braced} {}",
                    sample.value, sample.count
                );
            }
        }
        text
    }
}
