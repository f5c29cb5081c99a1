//! Calls to instances that are there.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::{Bench, POOL};
use crate::{
    floor::{Mould, Nginx},
    load::{self, Tally},
    procfs,
    results::Record,
    tenant::Tenant,
    wire::Call,
};

const ROUND_LIMIT: Duration = Duration::from_secs(5);

/// A proxy in front of one instance, and what its rounds have added up to.
struct Proxy<'a> {
    name: &'static str,
    call: &'a Call,
    processes: Vec<u32>,
    paced: Tally,
    alone: (Tally, Duration),
    crowded: (Tally, Duration),
}

impl<'a> Proxy<'a> {
    fn new(name: &'static str, call: &'a Call, processes: Vec<u32>) -> Self {
        let (paced, alone, crowded) = Default::default();
        Self { name, call, processes, paced, alone, crowded }
    }

    fn round(&mut self, calls: usize) -> Result<()> {
        self.paced.merge(load::at_rate(self.call, 200, Duration::from_millis(500), 2)?);
        let (tally, took) = load::flat_out(self.call, 1, calls / 4, ROUND_LIMIT)?;
        self.alone.0.merge(tally);
        self.alone.1 += took;
        let before = procfs::cpu(&self.processes)?;
        self.crowded.0.merge(load::flat_out(self.call, 16, calls, ROUND_LIMIT)?.0);
        self.crowded.1 += procfs::cpu(&self.processes)?.saturating_sub(before);
        Ok(())
    }

    fn report(&self, record: &mut Record) -> Result<()> {
        let (name, (alone, took), (crowded, cpu)) = (self.name, &self.alone, &self.crowded);
        record.time(&format!("{name}-latency"), &self.paced, 50)?;
        record.count(alone);
        record.set(&format!("{name}-rate"), alone.times.len() as f64 / took.as_secs_f64());
        record.count(crowded);
        record.set(&format!("{name}-cpu"), cpu.as_secs_f64() * 1e6 / crowded.times.len() as f64);
        Ok(())
    }
}

/// The two take turns, so that a change in the machine's speed meets both.
pub fn beside_nginx(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    Tenant::with_default(bench.site, 1, |tenant| {
        // Fission frees a place some time after the answer, and refuses calls if it runs out of them.
        let function = tenant.add_hello("warm", json!({"concurrency": 1, "requestsPerPod": 100_000}))?;
        tenant.enable([&function])?;
        let mould = Mould::new(tenant)?;
        let (nginx, _backend) = Nginx::proxy(&mould)?;
        function.warm_up()?;
        tenant.settle(1)?;
        let mut proxies = [
            Proxy::new("warm", &function.call, bench.site.processes()?),
            Proxy::new("nginx", &nginx.call, nginx.processes()?),
        ];
        for proxy in &proxies {
            record.count(&load::flat_out(proxy.call, 16, 500, ROUND_LIMIT)?.0);
        }
        for _ in 0..bench.size(1, 3, 3) {
            proxies.iter_mut().try_for_each(|proxy| proxy.round(bench.size(2_000, 10_000, 20_000)))?;
        }
        proxies.iter().try_for_each(|proxy| proxy.report(record))
    })
}

pub fn overload(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    Tenant::with_default(bench.site, POOL, |tenant| {
        let function = tenant.add_hello("busy", json!({"concurrency": 20}))?;
        tenant.enable([&function])?;
        let length = Duration::from_secs(bench.options.overload_seconds.unwrap_or(bench.size(2, 30, 10)));
        let (tally, took) = load::flat_out(&function.call, bench.size(50, 500, 500), 2_000_000, length)?;
        let (right, failed) = (tally.times.len() as f64, tally.failed() as f64);
        // Waiting out a few calls that hang must not lower the rate.
        record.set("overload-rate", right / took.min(length).as_secs_f64());
        record.set("overload-errors", 100.0 * failed / (right + failed));
        record.count(&tally);
        // A caller who waits and then gets an error has waited too.
        record.set("overload-p99", load::percentile(&[tally.times, tally.times_to_fail].concat(), 99)?);
        Ok(())
    })
}
