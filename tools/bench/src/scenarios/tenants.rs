//! What it costs to add a tenant, and to keep one.

use std::{
    ops::Range,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Bench, POOL};
use crate::{
    api::NAMESPACES,
    client::Client,
    load::{self, CallStats, joined, percentile},
    procfs,
    results::{Platform, Record},
    tenant::{Function, Tenant},
    testbed::Testbed,
    wait,
};

pub fn idle_memory(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    bench.testbed.until_idle()?;
    record.set("idle-memory", procfs::pss(&bench.testbed.processes()?)? / 1024.0);
    Ok(())
}

pub fn onboarding(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    let (mut events, mut routes, mut removals) = (Vec::new(), Vec::new(), Vec::new());
    let mut answers = CallStats::default();
    for _ in 0..bench.size(1, 7, 15) {
        Tenant::with(bench.testbed, POOL, |tenant| {
            let function = tenant.add_hello("hello", json!({}))?;
            bench.testbed.until_idle()?;
            events.push(label_to_event(tenant)?);
            bench.testbed.until_idle()?;
            let (start, routed) = switch(tenant, &function, true)?;
            routes.push(routed);
            let mut client = Client::default();
            wait::until_timed("the function answers", || {
                let answered = answers.times.len();
                answers.add(client.check(&function.call), start);
                Ok(answers.times.len() > answered)
            })?;
            // Fission keeps a tenant whose label is removed.
            if bench.testbed.subject.platform == Platform::Meitner {
                tenant.settle(1)?;
                removals.push(switch(tenant, &function, false)?.1);
            }
            Ok(())
        })?;
    }
    record.set("label-event", percentile(&events, 50)?);
    record.set("label-route", percentile(&routes, 50)?);
    if !removals.is_empty() {
        record.set("unlabel-404", percentile(&removals, 50)?);
    }
    record.time("label-answer", &answers, 50)
}

/// Sets or removes the label. Returns when that request was sent, and how soon the router followed.
fn switch(tenant: &Tenant<'_>, function: &Function, on: bool) -> Result<(Instant, Duration)> {
    let mut client = Client::to(&tenant.testbed.router)?;
    let was_routed = function.is_routed(&mut client)?;
    ensure!(was_routed != on, "the route of {} did not wait for the label", tenant.name);
    thread::scope(|scope| {
        let start = Instant::now();
        let labelling = scope.spawn(|| tenant.set_label(on));
        let followed =
            wait::until_timed("the router follows the label", || Ok(function.is_routed(&mut client)? == on));
        let took = start.elapsed();
        joined(labelling).and(followed).map(|()| (start, took))
    })
}

/// With a label that means nothing to the platform.
fn label_to_event(tenant: &Tenant<'_>) -> Result<Duration> {
    let api = &tenant.testbed.api;
    let (opened, open) = mpsc::sync_channel(1);
    thread::scope(|scope| {
        let watching = scope.spawn(move || {
            let labelled = |namespace: &Value| namespace["metadata"]["labels"]["bench"] == "seen";
            api.watch(NAMESPACES, &tenant.name, || _ = opened.send(()), labelled).map(|_| Instant::now())
        });
        // If the watch fails to open, joining it says why.
        let _ = open.recv();
        // The watch has taken the open connection.
        api.get(&tenant.path())?;
        let start = Instant::now();
        api.patch(&tenant.path(), &json!({"metadata": {"labels": {"bench": "seen"}}}))?;
        Ok(joined(watching)? - start)
    })
}

/// The first and the last tenants are onboarded one by one and timed; those between, several at a time.
pub fn idle(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    const TIMED: usize = 15;
    let testbed = bench.testbed;
    let count = bench.options.tenants.map_or(bench.size(60, 1_000, 10_000), usize::from);
    let prefix = format!("bench-{:04x}", fastrand::u16(..));
    let add = |number: usize| {
        let tenant = Tenant::create(testbed, format!("{prefix}-{number}"), 0)?;
        let function = tenant.add_hello("hello", json!({}))?;
        anyhow::Ok((tenant, function))
    };
    let time = |numbers: Range<usize>| {
        let mut times = Vec::new();
        for number in numbers {
            let (tenant, function) = add(number)?;
            testbed.until_idle()?;
            times.push(switch(&tenant, &function, true)?.1);
            // Checked early, as a thousand pods would take the machine down.
            ensure!(testbed.pods(&tenant.name)?.is_empty(), "a pool of 0 has pods");
        }
        percentile(&times, 50)
    };
    let mut measure = || {
        testbed.until_idle()?;
        let before = procfs::pss(&testbed.processes()?)?;
        record.set("tenant-first", time(0..TIMED)?);
        let functions = in_parallel(TIMED..count - TIMED, |number| {
            let (tenant, function) = add(number)?;
            tenant.set_label(true).map(|()| function)
        })?;
        let mut client = Client::default();
        for function in &functions {
            wait::until("every route is there", || function.is_routed(&mut client))?;
        }
        record.set("tenant-last", time(count - TIMED..count)?);
        testbed.until_idle()?;
        record.set("tenants", count as f64);
        record.set("tenant-memory", (procfs::pss(&testbed.processes()?)? - before) / count as f64);
        let sample = functions.iter().step_by(functions.len().div_ceil(3)).map(|function| &function.call);
        record.count(&load::at_once(&sample.collect::<Vec<_>>())?);
        Ok(())
    };
    let result = measure();
    result.and(if testbed.is_cluster() { remove_namespaces(testbed, &prefix) } else { Ok(()) })
}

fn remove_namespaces(testbed: &Testbed, prefix: &str) -> Result<()> {
    let namespaces = testbed.api.list(NAMESPACES)?;
    let names = namespaces.iter().filter_map(|namespace| namespace["metadata"]["name"].as_str());
    let names: Vec<&str> = names.filter(|name| name.starts_with(&format!("{prefix}-"))).collect();
    in_parallel(0..names.len(), |index| testbed.api.delete(&format!("{NAMESPACES}/{}", names[index])))
        .map(drop)
}

fn in_parallel<R: Send>(numbers: Range<usize>, work: impl Fn(usize) -> Result<R> + Sync) -> Result<Vec<R>> {
    const THREADS: usize = 8;
    let share = |thread| numbers.clone().skip(thread).step_by(THREADS).map(&work).collect::<Result<Vec<_>>>();
    Ok(load::on_threads(0..THREADS, share)?.into_iter().flatten().collect())
}
