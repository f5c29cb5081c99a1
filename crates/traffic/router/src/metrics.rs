//! One tenant's call counters. A route holds its own series, so a request looks nothing up by name.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{Method, StatusCode};
use meitner_dispatch::Totals;
use meitner_resources::HTTP_METHODS;
use parking_lot::Mutex;

use crate::Reason;

/// The upper bounds of the latency buckets, in seconds.
pub const LATENCY_BOUNDS: [f64; 15] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 60.0];

/// Past this many pairs of method and status, a series counts a new status as its hundred.
const EXACT_PAIRS: usize = 24;

/// All of one tenant's counters since it was onboarded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics {
    /// Those that have had a call.
    pub series: Vec<SeriesMetrics>,
    pub failures: Vec<(Reason, u64)>,
}

/// The calls of one function through one trigger.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SeriesMetrics {
    /// Empty for in-process calls, as is `path`.
    pub trigger: String,
    pub function: String,
    pub path: String,
    /// Calls that wait for the response's head.
    pub in_flight: u64,
    pub calls: Vec<CallCount>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CallCount {
    /// A standard method, or `OTHER`.
    pub method: String,
    pub code: u16,
    pub count: u64,
    /// The sum of the times to the response's head.
    pub seconds: f64,
    /// Not cumulative: each holds the calls above the bound before it. Slower ones are only in `count`.
    pub buckets: [u64; LATENCY_BOUNDS.len()],
}

impl Metrics {
    /// The calls of one function, through any trigger or none.
    pub fn calls_of(&self, function: &str) -> impl Iterator<Item = &CallCount> {
        self.series.iter().filter(move |series| series.function == function).flat_map(|series| &series.calls)
    }
}

#[derive(Default)]
pub(crate) struct Series(Mutex<SeriesMetrics>);

impl Series {
    /// The call is in flight until it is recorded.
    pub fn begin(&self) {
        self.0.lock().in_flight += 1;
    }

    pub fn record(&self, method: &Method, status: StatusCode, took: Duration) {
        let method = Some(method.as_str()).filter(|method| HTTP_METHODS.contains(method)).unwrap_or("OTHER");
        let seconds = took.as_secs_f64();
        let mut series = self.0.lock();
        series.in_flight = series.in_flight.saturating_sub(1);
        let all = &mut series.calls;
        let find = |all: &[CallCount], code| all.iter().position(|it| it.code == code && it.method == method);
        let index = find(all, status.as_u16()).unwrap_or_else(|| {
            let code = if all.len() < EXACT_PAIRS { status.as_u16() } else { status.as_u16() / 100 * 100 };
            find(all, code).unwrap_or_else(|| {
                all.push(CallCount { method: method.into(), code, ..CallCount::default() });
                all.len() - 1
            })
        });
        let calls = &mut all[index];
        calls.count += 1;
        calls.seconds += seconds;
        if let Some(bucket) = LATENCY_BOUNDS.iter().position(|bound| seconds <= *bound) {
            calls.buckets[bucket] += 1;
        }
    }

    pub fn path(&self) -> String {
        self.0.lock().path.clone()
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    series: Mutex<BTreeMap<(String, String), Arc<Series>>>,
    failures: [AtomicU64; Reason::ALL.len()],
}

impl Counters {
    /// The same series for as long as the trigger names the function, through edits of either.
    pub fn series(&self, trigger: &str, function: &str, path: &str) -> Arc<Series> {
        let series = Arc::clone(self.series.lock().entry((trigger.into(), function.into())).or_default());
        let mut labels = series.0.lock();
        (labels.trigger, labels.function, labels.path) = (trigger.into(), function.into(), path.into());
        drop(labels);
        series
    }

    pub fn retain(&self, exists: impl Fn(&str, &str) -> bool) {
        self.series.lock().retain(|(trigger, function), _| exists(trigger, function));
    }

    pub fn count_failure(&self, reason: Reason) {
        self.failures[reason as usize].fetch_add(1, Relaxed);
    }

    pub fn totals(&self, trigger: &str, function: &str) -> Totals {
        let all = self.series.lock();
        let Some(series) = all.get(&(trigger.into(), function.into())) else { return Totals::default() };
        let calls = &series.0.lock().calls;
        let from = |least| calls.iter().filter(|calls| calls.code >= least).map(|calls| calls.count).sum();
        Totals { calls: from(0), errors: from(400) }
    }

    pub fn snapshot(&self) -> Metrics {
        let all = self.series.lock();
        let is_used = |series: &SeriesMetrics| series.in_flight > 0 || !series.calls.is_empty();
        let series = all.values().map(|series| series.0.lock().clone()).filter(is_used);
        let counts =
            Reason::ALL.iter().zip(&self.failures).map(|(reason, count)| (*reason, count.load(Relaxed)));
        Metrics { series: series.collect(), failures: counts.filter(|(_, count)| *count > 0).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_and_functions_cannot_make_labels_without_bound() {
        let counters = Counters::default();
        let series = counters.series("route", "function", "/a");
        for code in 200..1000 {
            let method = Method::from_bytes(format!("M{code}").as_bytes()).unwrap();
            series.record(&method, StatusCode::from_u16(code).unwrap(), Duration::from_millis(3));
        }
        assert_eq!(counters.totals("route", "function"), Totals { calls: 800, errors: 600 });
        let calls = &counters.snapshot().series[0].calls;
        assert_eq!(calls.len(), EXACT_PAIRS + 7);
        assert!(calls.iter().all(|calls| calls.method == "OTHER" && calls.buckets[3] == calls.count));
    }
}
