//! First calls.

use std::time::Instant;

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::{Bench, POOL};
use crate::{
    baseline::ServerTemplate,
    client::Client,
    load::{self, CallStats},
    results::Record,
    tenant::{Function, Tenant, strategy},
    wait,
};

const BURST: usize = 10;

pub fn plain(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    let stats = one_by_one(bench, bench.size(2, 15, 30), |tenant, name| tenant.add_hello(name, json!({})))?;
    record.time("cold", &stats, 50)
}

/// Each function has its own ten objects, and answers with what it reads from them.
pub fn with_secrets(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    let stats = one_by_one(bench, bench.size(2, 15, 30), |tenant, name| {
        let (mut references, mut files, mut answer) = (Vec::new(), Vec::new(), String::new());
        for number in 0..5 {
            let object = format!("{name}-{number}-{:08x}", fastrand::u32(..));
            let (secret, setting) = (format!("secret of {object};"), format!("setting of {object};"));
            tenant.add_core("Secret", &object, "data", json!({"key": BASE64_STANDARD.encode(&secret)}))?;
            tenant.add_core("ConfigMap", &object, "data", json!({"key": setting}))?;
            references.push(tenant.reference(&object));
            files.extend(
                ["secrets", "configs"].map(|folder| format!("/{folder}/{}/{object}/key", tenant.name)),
            );
            answer.extend([secret, setting]);
        }
        let code =
            format!("def main():\n    return b''.join(open(file, 'rb', 0).read() for file in {files:?})\n");
        tenant.add_function(name, &code, &answer, json!({"secrets": references, "configmaps": references}))
    })?;
    record.time("cold-secrets", &stats, 50)
}

/// Fission starts a new Deployment at once, so each call waits until the instance before it has idled out.
pub fn newdeploy(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    let testbed = bench.testbed;
    Tenant::with_default(testbed, 0, |tenant| {
        let idle_seconds = if testbed.is_cluster() { 3 } else { 1 };
        let fields = json!({"InvokeStrategy": strategy("newdeploy"), "idletimeout": idle_seconds});
        let function = tenant.add_hello("deployed", fields)?;
        tenant.enable([&function])?;
        function.warm_up()?;
        let mut stats = CallStats::default();
        for _ in 0..bench.size(1, 5, 5) {
            let with_one = tenant.workload_size()?;
            wait::until("the instance has idled out", || Ok(tenant.workload_size()? < with_one))?;
            tenant.settle(0)?;
            let mut client = Client::to(&testbed.router)?;
            let start = Instant::now();
            stats.add(client.check(&function.call), start);
        }
        record.time("newdeploy", &stats, 50)
    })
}

/// Calls `count` new functions once each, with the pool full and the platform idle before each call.
fn one_by_one(
    bench: &Bench<'_>,
    count: usize,
    add: impl Fn(&Tenant<'_>, &str) -> Result<Function>,
) -> Result<CallStats> {
    Tenant::with_default(bench.testbed, POOL, |tenant| {
        let functions =
            (0..count).map(|number| add(tenant, &format!("f{number}"))).collect::<Result<Vec<_>>>()?;
        tenant.enable(&functions)?;
        let mut stats = CallStats::default();
        for function in &functions {
            tenant.settle(stats.times.len())?;
            let mut client = Client::to(&bench.testbed.router)?;
            let start = Instant::now();
            stats.add(client.check(&function.call), start);
        }
        Ok(stats)
    })
}

pub fn burst_to_one(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    record.time("burst-one", &bursts(bench, 1)?, 95)
}

pub fn burst_to_many(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    record.time("burst-many", &bursts(bench, BURST)?, 50)
}

/// Each round has a new Environment, so that no pool has grown from the round before.
fn bursts(bench: &Bench<'_>, functions: usize) -> Result<CallStats> {
    let mut stats = CallStats::default();
    for _ in 0..bench.size(1, 2, 5) {
        stats.merge(Tenant::with_default(bench.testbed, POOL, |tenant| {
            let add = |number| tenant.add_hello(&format!("f{number}"), json!({}));
            let functions = (0..functions).map(add).collect::<Result<Vec<_>>>()?;
            tenant.enable(&functions)?;
            let calls = functions.iter().map(|function| &function.call).cycle().take(BURST);
            load::at_once(&calls.collect::<Vec<_>>())
        })?);
    }
    Ok(stats)
}

pub fn bare(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    Tenant::with_default(bench.testbed, 1, |tenant| {
        tenant.enable([])?;
        let template = ServerTemplate::new(tenant)?;
        let (mut starts, mut loads) = (CallStats::default(), CallStats::default());
        for _ in 0..bench.size(1, 7, 11) {
            let start = Instant::now();
            let server = template.start()?;
            starts.add(server.load_and_call(&mut Client::default()), start);
            drop(server);
            tenant.settle(0)?;

            // This one has waited, as one in a pool has.
            let server = template.start()?;
            tenant.settle_with(0, server.process_id())?;
            let mut client = Client::to(&server.address)?;
            let start = Instant::now();
            loads.add(server.load_and_call(&mut client), start);
        }
        record.time("bare-start", &starts, 50)?;
        record.time("bare-load", &loads, 50)
    })
}
