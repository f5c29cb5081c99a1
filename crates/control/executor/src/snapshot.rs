//! What the control API shows of functions and pools. The counts are this replica's.

use std::time::Duration;

use meitner_backend::Problem;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct FunctionSnapshot {
    pub name: String,
    pub uid: String,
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
    pub instances: Vec<InstanceSnapshot>,
    pub cold_starts: u64,
    pub cold_start_errors: u64,
    /// How long calls held an instance.
    pub running_seconds: Histogram,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Death {
    pub problem: Problem,
    pub ago: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InstanceSnapshot {
    pub name: String,
    pub address: String,
    pub state: InstanceState,
    pub in_flight: usize,
    pub age_seconds: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum InstanceState {
    Warm,
    Loading,
    Idle,
    Busy,
    Draining,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolSnapshot {
    pub environment: String,
    pub observed_generation: i64,
    /// The Environment's `poolsize`.
    pub size: usize,
    /// How many warm instances it aims for just now.
    pub target: usize,
    pub warm: Vec<InstanceSnapshot>,
    pub starting: usize,
    /// The Environment's fields that have no effect.
    pub warnings: Vec<String>,
    pub problem: Option<Problem>,
    pub progress: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Histogram {
    /// For each of [`Self::BOUNDS`], the calls above the bound before it and up to this one.
    pub buckets: [u64; 12],
    /// All calls, those above the last bound too.
    pub count: u64,
    pub sum: f64,
}

impl Histogram {
    /// In seconds.
    pub const BOUNDS: [f64; 12] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 15.0, 60.0];

    pub(crate) fn add(&mut self, other: &Self) {
        self.buckets.iter_mut().zip(other.buckets).for_each(|(sum, count)| *sum += count);
        self.count += other.count;
        self.sum += other.sum;
    }

    pub(crate) fn record(&mut self, duration: Duration) {
        let seconds = duration.as_secs_f64();
        if let Some(bucket) = self.buckets.get_mut(Self::BOUNDS.partition_point(|bound| *bound < seconds)) {
            *bucket += 1;
        }
        self.count += 1;
        self.sum += seconds;
    }
}
