//! What the control API shows of functions and pools. The counts are this replica's.

use std::time::Duration;

use meitner_backend::Problem;
use meitner_control_api::InstanceView;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FunctionSnapshot {
    pub name: String,
    pub observed_generation: i64,
    pub package_resource_version: Option<String>,
    pub problem: Option<Problem>,
    pub progress: Option<String>,
    /// Set while its code takes unusually long to load.
    pub slow_load: Option<Problem>,
    /// The latest instance of this version to die.
    pub death: Option<Death>,
    /// Its own fields that have no effect.
    pub warnings: Vec<String>,
    /// Calls in the queue.
    pub waiting: usize,
    pub instances: Vec<InstanceView>,
    pub cold_starts: u64,
    pub cold_start_errors: u64,
    /// How long calls held an instance.
    pub running_seconds: Histogram,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Death {
    pub problem: Problem,
    pub ago: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolSnapshot {
    pub environment: String,
    /// The Environment's `poolsize`.
    pub size: usize,
    /// How many warm instances it aims for just now.
    pub target: usize,
    pub warm: Vec<InstanceView>,
    pub starting: usize,
    /// The Environment's fields that have no effect.
    pub warnings: Vec<String>,
    pub problem: Option<Problem>,
    pub progress: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    /// For each bound, the calls above the bound before it and up to this one.
    pub buckets: [u64; 12],
    /// All calls, those above the last bound too.
    pub count: u64,
    pub sum: f64,
}

impl Histogram {
    /// Those of a function's calls, in seconds.
    pub const BOUNDS: [f64; 12] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 15.0, 60.0];

    pub(crate) fn add(&mut self, other: &Self) {
        self.buckets.iter_mut().zip(other.buckets).for_each(|(sum, count)| *sum += count);
        self.count += other.count;
        self.sum += other.sum;
    }

    pub fn record(&mut self, bounds: &[f64; 12], seconds: f64) {
        if let Some(bucket) = self.buckets.get_mut(bounds.partition_point(|bound| *bound < seconds)) {
            *bucket += 1;
        }
        self.count += 1;
        self.sum += seconds;
    }
}
