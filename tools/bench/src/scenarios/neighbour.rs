//! One tenant misbehaves in three ways at once, and another is timed.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use serde_json::json;

use super::Bench;
use crate::{
    baseline::Nginx,
    client::Call,
    load::{self, CallStats, joined},
    results::Record,
    tenant::Tenant,
};

/// The noisy tenant's calls per second.
const LIMIT: u32 = 200;
const CRASH: &str = "import os\n\ndef main():\n    os._exit(1)\n";

/// One call makes it write lines as fast as they are taken, for so long.
fn log_flood(length: Duration) -> String {
    format!(
        "import threading, time

def flood():
    end = time.monotonic() + {}
    while time.monotonic() < end:
        print(('noise ' * 16 + '\\n') * 100, end='', flush=True)

def main():
    threading.Thread(target=flood, daemon=True).start()
    return 'flooding'
",
        length.as_secs_f64()
    )
}

pub fn noisy(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    let length = Duration::from_secs(bench.size(1, 8, 4));
    let steady = |call: &Call| load::at_rate(call, 400, length, 8);
    record.time("generator-p99", &steady(&Nginx::idle()?.call)?, 99)?;
    Tenant::with(bench.testbed, 1, |neighbour| {
        let hello = neighbour.add_hello("hello", json!({"concurrency": 1, "requestsPerPod": 100}))?;
        neighbour.enable([&hello])?;
        hello.warm_up()?;
        neighbour.settle(1)?;
        record.time("neighbour-quiet", &steady(&hello.call)?, 99)?;
        let stats = under_noise(bench, length, || steady(&hello.call))?;
        record.set("neighbour-failures", stats.failed() as f64);
        record.time("neighbour-noisy", &stats, 99)
    })
}

fn under_noise(
    bench: &Bench<'_>,
    length: Duration,
    measure: impl FnOnce() -> Result<CallStats>,
) -> Result<CallStats> {
    // The noise starts earlier and ends later, so that its first second's burst is spent.
    const LEAD: Duration = Duration::from_millis(500);
    let length = length + 2 * LEAD;
    Tenant::with(bench.testbed, 1, |noisy| {
        let limits =
            json!({"meitner/max-requests-per-second": LIMIT.to_string(), "meitner/max-instances": "8"});
        bench.testbed.api.patch(&noisy.path(), &json!({"metadata": {"annotations": limits}}))?;
        let flooded = noisy.add_hello("flooded", json!({"concurrency": 2}))?;
        let crashing = noisy.add_function("crashing", CRASH, "", json!({}))?;
        let logging = noisy.add_function("logging", &log_flood(length), "flooding", json!({}))?;
        noisy.enable([&flooded, &crashing, &logging])?;
        flooded.warm_up()?;
        noisy.settle(1)?;
        logging.warm_up()?;
        thread::scope(|scope| {
            let flood = scope.spawn(|| load::at_rate(&flooded.call, 10 * LIMIT, length, 16));
            let crashes = scope.spawn(|| load::closed_loop(&crashing.call, 2, 10_000, length));
            thread::sleep(LEAD);
            let stats = measure()?;
            let (flood, (crashes, _)) = (joined(flood)?, joined(crashes)?);
            eprintln!("  the flood got {} answers and {:?}", flood.times.len(), flood.failures);
            eprintln!("  the crashing function got {:?}", crashes.failures);
            ensure!(flood.failures.contains_key("status 429"), "the flood never met its limit");
            let crashed = crashes.failures.keys().any(|cause| cause.starts_with("status 5"));
            ensure!(crashed, "the crashing function never crashed");
            Ok(stats)
        })
    })
}
