//! Calls to instances that are there.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::{Bench, POOL};
use crate::{
    baseline::{Nginx, ServerTemplate},
    client::Call,
    load::{self, CallStats},
    procfs,
    results::Record,
    tenant::Tenant,
};

const ROUND_LIMIT: Duration = Duration::from_secs(5);

/// A proxy in front of one instance, and what its rounds have added up to.
struct Proxy<'a> {
    name: &'static str,
    call: &'a Call,
    processes: Vec<u32>,
    paced: CallStats,
    serial: (CallStats, Duration),
    concurrent: (CallStats, Duration),
}

impl<'a> Proxy<'a> {
    fn new(name: &'static str, call: &'a Call, processes: Vec<u32>) -> Self {
        let (paced, serial, concurrent) = Default::default();
        Self { name, call, processes, paced, serial, concurrent }
    }

    fn round(&mut self, calls: usize) -> Result<()> {
        self.paced.merge(load::at_rate(self.call, 200, Duration::from_millis(500), 2)?);
        let (stats, took) = load::closed_loop(self.call, 1, calls / 4, ROUND_LIMIT)?;
        self.serial.0.merge(stats);
        self.serial.1 += took;
        let before = procfs::cpu(&self.processes)?;
        self.concurrent.0.merge(load::closed_loop(self.call, 16, calls, ROUND_LIMIT)?.0);
        self.concurrent.1 += procfs::cpu(&self.processes)?.saturating_sub(before);
        Ok(())
    }

    fn report(&self, record: &mut Record) -> Result<()> {
        let (name, (serial, took), (concurrent, cpu)) = (self.name, &self.serial, &self.concurrent);
        record.time(&format!("{name}-latency"), &self.paced, 50)?;
        record.count(serial);
        record.set(&format!("{name}-rate"), serial.times.len() as f64 / took.as_secs_f64());
        record.count(concurrent);
        record.set(&format!("{name}-cpu"), cpu.as_secs_f64() * 1e6 / concurrent.times.len() as f64);
        Ok(())
    }
}

/// The two take turns, so that a change in the machine's speed meets both.
pub fn beside_nginx(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    Tenant::with_default(bench.testbed, 1, |tenant| {
        // Fission frees a slot some time after the answer, and refuses calls if it runs out of them.
        let function = tenant.add_hello("warm", json!({"concurrency": 1, "requestsPerPod": 100_000}))?;
        tenant.enable([&function])?;
        let template = ServerTemplate::new(tenant)?;
        let (nginx, _backend) = Nginx::proxy(&template)?;
        function.warm_up()?;
        tenant.settle(1)?;
        let mut proxies = [
            Proxy::new("warm", &function.call, bench.testbed.processes()?),
            Proxy::new("nginx", &nginx.call, nginx.processes()?),
        ];
        for proxy in &proxies {
            record.count(&load::closed_loop(proxy.call, 16, 500, ROUND_LIMIT)?.0);
        }
        for _ in 0..bench.size(1, 3, 3) {
            proxies.iter_mut().try_for_each(|proxy| proxy.round(bench.size(2_000, 10_000, 20_000)))?;
        }
        proxies.iter().try_for_each(|proxy| proxy.report(record))
    })
}

pub fn overload(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    Tenant::with_default(bench.testbed, POOL, |tenant| {
        let function = tenant.add_hello("busy", json!({"concurrency": 20}))?;
        tenant.enable([&function])?;
        let length = Duration::from_secs(bench.options.overload_seconds.unwrap_or(bench.size(2, 30, 10)));
        let (stats, took) = load::closed_loop(&function.call, bench.size(50, 500, 500), 2_000_000, length)?;
        let (right, failed) = (stats.times.len() as f64, stats.failed() as f64);
        // Waiting out a few calls that hang must not lower the rate.
        record.set("overload-rate", right / took.min(length).as_secs_f64());
        record.set("overload-errors", 100.0 * failed / (right + failed));
        record.count(&stats);
        // A caller who waits and then gets an error has waited too.
        record.set("overload-p99", load::percentile(&[stats.times, stats.times_to_fail].concat(), 99)?);
        Ok(())
    })
}
