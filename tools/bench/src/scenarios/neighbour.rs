//! One tenant misbehaves in five ways at once, and another is timed.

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

/// Each call keeps 16 MiB. It ends by itself where its memory limit has no effect.
const LEAK: &str = "import os

kept = []

def main():
    kept.append(b'x' * (16 << 20))
    if len(kept) > 24:
        os._exit(1)
    return 'leaking'
";

/// One call makes it keep every core busy twice over, for so long.
fn spin(length: Duration) -> String {
    format!(
        "import os, time

def main():
    end = time.monotonic() + {}
    for _ in range(2 * os.cpu_count()):
        if os.fork() == 0:
            while time.monotonic() < end:
                pass
            os._exit(0)
    return 'spinning'
",
        length.as_secs_f64()
    )
}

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
    Tenant::with(bench.testbed, 1, |neighbour| {
        let hello = neighbour.add_hello("hello", json!({"concurrency": 1, "requestsPerPod": 100}))?;
        neighbour.enable([&hello])?;
        hello.warm_up()?;
        neighbour.settle(1)?;
        let (runs, mut within, mut failures, mut worst) = (bench.size(1, 1, 6), 0, 0, 0.0);
        for run in 1..=runs {
            let (floor, quiet) = (steady(&Nginx::idle()?.call)?, steady(&hello.call)?);
            let noisy = under_noise(bench, length, || steady(&hello.call))?;
            neighbour.settle(1)?;
            [&floor, &quiet, &noisy].into_iter().for_each(|stats| record.count(stats));
            failures += noisy.failed();
            let (floor, quiet, noisy) = (floor.percentile(99)?, quiet.percentile(99)?, noisy.percentile(99)?);
            let budget = 2.0 * quiet + floor;
            eprintln!(
                "  run {run} of {runs}: p99 {noisy:.2} ms, of a budget of {budget:.2} (quiet {quiet:.2})"
            );
            within += u32::from(noisy <= budget);
            // The table shows the run that came closest to its budget, or went furthest past it.
            if noisy / budget > worst {
                worst = noisy / budget;
                record.set("generator-p99", floor);
                record.set("neighbour-quiet", quiet);
                record.set("neighbour-noisy", noisy);
            }
        }
        eprintln!("  {within} of {runs} runs were within their budget");
        record.set("neighbour-failures", failures as f64);
        Ok(())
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
            json!({"meitner/max-requests-per-second": LIMIT.to_string(), "meitner/max-instances": "10"});
        bench.testbed.api.patch(&noisy.path(), &json!({"metadata": {"annotations": limits}}))?;
        let flooded = noisy.add_hello("flooded", json!({"concurrency": 2}))?;
        let crashing = noisy.add_function("crashing", CRASH, "", json!({}))?;
        let logging = noisy.add_function("logging", &log_flood(length), "flooding", json!({}))?;
        let spinning = noisy.add_function("spinning", &spin(length), "spinning", json!({}))?;
        let small = json!({"concurrency": 1, "resources": {"limits": {"memory": "256Mi"}}});
        let leaking = noisy.add_function("leaking", LEAK, "leaking", small)?;
        noisy.enable([&flooded, &crashing, &logging, &spinning, &leaking])?;
        flooded.warm_up()?;
        noisy.settle(1)?;
        logging.warm_up()?;
        spinning.warm_up()?;
        thread::scope(|scope| {
            let flood = scope.spawn(|| load::at_rate(&flooded.call, 10 * LIMIT, length, 16));
            let crashes = scope.spawn(|| load::closed_loop(&crashing.call, 2, 10_000, length));
            let leaks = scope.spawn(|| load::at_rate(&leaking.call, 10, length, 1));
            thread::sleep(LEAD);
            let stats = measure()?;
            let (flood, (crashes, _), leaks) = (joined(flood)?, joined(crashes)?, joined(leaks)?);
            eprintln!("  the flood got {} answers and {:?}", flood.times.len(), flood.failures);
            eprintln!("  the crashing function got {:?}", crashes.failures);
            eprintln!("  the leaking function got {} answers and {:?}", leaks.times.len(), leaks.failures);
            ensure!(!leaks.times.is_empty(), "the leaking function never ran");
            ensure!(flood.failures.contains_key("status 429"), "the flood never met its limit");
            let crashed = crashes.failures.keys().any(|cause| cause.starts_with("status 5"));
            ensure!(crashed, "the crashing function never crashed");
            Ok(stats)
        })
    })
}
