//! What `/metrics` shows.

mod process;
mod tenants;
mod text;

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use meitner_archives::Archives;
use meitner_executor::Histogram;
use meitner_tenancy::{LifecycleEvent, Phase};
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::text::{Distribution, Exposition, Family, counter, gauge, histogram};
use crate::serve::Platform;

const TENANTS: Family = gauge("meitner_tenants", "Tenants by phase.");
const ONBOARDING: Family = histogram("meitner_onboarding_seconds", "Time until a new tenant was Active.");
const OFFBOARDING: Family = histogram("meitner_offboarding_seconds", "Time until a removed tenant was gone.");
const TASKS: Family = gauge("meitner_tasks", "Tasks that belong to tenants or to their manager.");
const RUNTIME_TASKS: Family =
    gauge("meitner_runtime_tasks", "All tasks of the process, connections included.");
const WATCHES: Family = gauge("meitner_watches", "Watches on the resource API.");
const LEADER: Family = gauge("meitner_leader", "Whether this replica provisions.");
const SUBSCRIBER_RETRIES: Family =
    counter("meitner_subscriber_retries_total", "Failed attempts at onboarding.");
const WATCH_RETRIES: Family = counter("meitner_watch_retries_total", "Failed lists and watches.");
const ARCHIVES: Family = gauge("fission_archives", "Archives in the store.");
const ARCHIVE_BYTES: Family = gauge("fission_archive_memory_bytes", "Size of the archives in the store.");
const DISK_FULL: Family = gauge("meitner_disk_full", "Whether a disk that the server writes to is full.");
const LINES_DROPPED: Family =
    counter("meitner_log_lines_dropped_total", "Log lines that standard error did not take.");
const TRACES_EXPORTED: Family = counter("meitner_traces_exported_total", "Requests sent to the collector.");
const TRACES_DROPPED: Family =
    counter("meitner_traces_dropped_total", "Sampled requests that did not reach the collector.");

const LIFECYCLE_BOUNDS: [f64; 12] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0];
const LISTING_INTERVAL: Duration = Duration::from_secs(60);

/// The metrics that no tenant's state holds.
#[derive(Default)]
pub struct ServerMetrics {
    onboarding: Mutex<Histogram>,
    offboarding: Mutex<Histogram>,
    /// Their number and bytes.
    archives: Mutex<Option<(usize, u64)>>,
    scraped: Notify,
}

impl ServerMetrics {
    /// Takes a tenant's latest events, whenever it has a new one.
    pub fn record_phase(&self, events: &[LifecycleEvent]) {
        let is_trying = |event: &LifecycleEvent| matches!(event.phase, Phase::Registering | Phase::Failed);
        let (times, spent) = match events {
            [first, between @ .., last]
                if (first.phase, last.phase) == (Phase::Registering, Phase::Active)
                    && between.iter().all(is_trying) =>
            {
                (&self.onboarding, &events[1..])
            }
            [.., before, last] if (before.phase, last.phase) == (Phase::Deregistering, Phase::Removed) => {
                (&self.offboarding, std::slice::from_ref(last))
            }
            _ => return,
        };
        let seconds: f64 = spent.iter().map(|event| event.duration_micros as f64 / 1e6).sum();
        times.lock().record(&LIFECYCLE_BOUNDS, seconds);
    }

    /// Listing a bucket takes time and money, so no scrape waits for it, and without scrapes it stops.
    pub async fn keep_archives_counted(&self, archives: &Archives) {
        loop {
            let totals = archives.totals().await;
            *self.archives.lock() =
                totals.inspect_err(|error| tracing::warn!(%error, "cannot count the archives")).ok();
            tokio::time::sleep(LISTING_INTERVAL).await;
            self.scraped.notified().await;
        }
    }

    fn add_to(&self, out: &mut Exposition) {
        for (family, times) in [(ONBOARDING, &self.onboarding), (OFFBOARDING, &self.offboarding)] {
            let Histogram { ref buckets, count, sum } = *times.lock();
            out.observe(family, &[], &Distribution { bounds: &LIFECYCLE_BOUNDS, buckets, count, sum });
        }
        if let Some((count, bytes)) = *self.archives.lock() {
            out.add(ARCHIVES, &[], count as f64);
            out.add(ARCHIVE_BYTES, &[], bytes as f64);
        }
        self.scraped.notify_one();
    }
}

/// Series that name a tenant appear only for those that `is_shown`.
pub async fn render(platform: &Platform, is_shown: impl Fn(&str) -> bool) -> String {
    let mut out = Exposition::default();
    let phases: Vec<Phase> = platform.tenancy.records().into_iter().map(|record| record.phase).collect();
    for phase in [Phase::Registering, Phase::Active, Phase::Failed, Phase::Deregistering, Phase::Removed] {
        let count = phases.iter().filter(|it| **it == phase).count();
        out.add(TENANTS, &[("phase", &phase.to_string())], count as f64);
    }
    let counts = platform.tenancy.counts();
    let mut totals = vec![
        (TASKS, counts.tasks),
        (RUNTIME_TASKS, tokio::runtime::Handle::current().metrics().num_alive_tasks() as u64),
        (WATCHES, counts.watches),
        (LEADER, platform.tenancy.leadership().is_leader().into()),
        (SUBSCRIBER_RETRIES, counts.subscriber_retries),
        (WATCH_RETRIES, counts.watch_retries),
        (DISK_FULL, platform.disk.problem().is_some().into()),
        (LINES_DROPPED, meitner_agent::stderr::dropped_lines()),
    ];
    if let Some(traces) = &platform.traces {
        totals.push((TRACES_EXPORTED, traces.counts.exported.load(Relaxed)));
        totals.push((TRACES_DROPPED, traces.counts.dropped.load(Relaxed)));
    }
    totals.into_iter().for_each(|(family, value)| out.add(family, &[], value as f64));
    platform.metrics.add_to(&mut out);
    process::add_to(&mut out);
    tenants::add_to(&mut out, platform, is_shown).await;
    out.finish()
}

#[cfg(test)]
mod tests {
    use Phase::*;

    use super::*;

    #[test]
    fn onboarding_includes_its_retries_and_no_later_recovery() {
        let phases = [Registering, Failed, Active, Failed, Active, Deregistering, Removed];
        let events = phases.map(|phase| LifecycleEvent {
            tenant: "shop".into(),
            phase,
            at: jiff::Timestamp::UNIX_EPOCH,
            duration_micros: 1_000_000,
            message: String::new(),
        });
        let metrics = ServerMetrics::default();
        (1..=events.len()).for_each(|count| metrics.record_phase(&events[..count]));
        let (onboarding, offboarding) = (metrics.onboarding.lock(), metrics.offboarding.lock());
        assert_eq!(
            [(onboarding.count, onboarding.sum), (offboarding.count, offboarding.sum)],
            [(1, 2.0), (1, 1.0)]
        );
    }
}
