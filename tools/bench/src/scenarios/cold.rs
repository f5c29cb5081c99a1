//! First calls.

use std::time::Instant;

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::{Bench, POOL};
use crate::{
    floor::Mould,
    load::{self, Tally},
    results::Record,
    tenant::{Function, Tenant, strategy},
    wait,
    wire::Client,
};

const BURST: usize = 10;

pub fn plain(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    let tally = one_by_one(bench, bench.size(2, 15, 30), |tenant, name| tenant.add_hello(name, json!({})))?;
    record.time("cold", &tally, 50)
}

/// Each function has its own ten objects, and answers with what it reads from them.
pub fn with_secrets(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    let tally = one_by_one(bench, bench.size(2, 15, 30), |tenant, name| {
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
    record.time("cold-secrets", &tally, 50)
}

/// Fission starts a new Deployment at once, so each call waits until the instance before it has idled out.
pub fn newdeploy(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    let site = bench.site;
    Tenant::with_default(site, 0, |tenant| {
        let idle_seconds = if site.is_cluster() { 3 } else { 1 };
        let fields = json!({"InvokeStrategy": strategy("newdeploy"), "idletimeout": idle_seconds});
        let function = tenant.add_hello("deployed", fields)?;
        tenant.enable([&function])?;
        function.warm_up()?;
        let mut tally = Tally::default();
        for _ in 0..bench.size(1, 5, 5) {
            let with_one = tenant.footprint()?;
            wait::until("the instance has idled out", || Ok(tenant.footprint()? < with_one))?;
            tenant.settle(0)?;
            let mut client = Client::to(&site.router)?;
            let start = Instant::now();
            tally.add(client.check(&function.call), start);
        }
        record.time("newdeploy", &tally, 50)
    })
}

/// Calls `count` new functions once each, with the pool full and the platform at rest before each call.
fn one_by_one(
    bench: &Bench<'_>,
    count: usize,
    add: impl Fn(&Tenant<'_>, &str) -> Result<Function>,
) -> Result<Tally> {
    Tenant::with_default(bench.site, POOL, |tenant| {
        let functions =
            (0..count).map(|number| add(tenant, &format!("f{number}"))).collect::<Result<Vec<_>>>()?;
        tenant.enable(&functions)?;
        let mut tally = Tally::default();
        for function in &functions {
            tenant.settle(tally.times.len())?;
            let mut client = Client::to(&bench.site.router)?;
            let start = Instant::now();
            tally.add(client.check(&function.call), start);
        }
        Ok(tally)
    })
}

pub fn burst_to_one(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    record.time("burst-one", &bursts(bench, 1)?, 95)
}

pub fn burst_to_many(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    record.time("burst-many", &bursts(bench, BURST)?, 50)
}

/// Each round has a new Environment, so that no pool has grown from the round before.
fn bursts(bench: &Bench<'_>, functions: usize) -> Result<Tally> {
    let mut tally = Tally::default();
    for _ in 0..bench.size(1, 2, 5) {
        tally.merge(Tenant::with_default(bench.site, POOL, |tenant| {
            let add = |number| tenant.add_hello(&format!("f{number}"), json!({}));
            let functions = (0..functions).map(add).collect::<Result<Vec<_>>>()?;
            tenant.enable(&functions)?;
            let calls = functions.iter().map(|function| &function.call).cycle().take(BURST);
            load::at_once(&calls.collect::<Vec<_>>())
        })?);
    }
    Ok(tally)
}

pub fn bare(bench: &Bench<'_>, record: &mut Record) -> Result<()> {
    Tenant::with_default(bench.site, 1, |tenant| {
        tenant.enable([])?;
        let mould = Mould::new(tenant)?;
        let (mut starts, mut loads) = (Tally::default(), Tally::default());
        for _ in 0..bench.size(1, 7, 11) {
            let start = Instant::now();
            let server = mould.start()?;
            starts.add(server.load_and_call(&mut Client::default()), start);
            drop(server);
            tenant.settle(0)?;

            // This one has waited, as one in a pool has.
            let server = mould.start()?;
            tenant.settle_with(0, server.process_id())?;
            let mut client = Client::to(&server.address)?;
            let start = Instant::now();
            loads.add(server.load_and_call(&mut client), start);
        }
        record.time("bare-start", &starts, 50)?;
        record.time("bare-load", &loads, 50)
    })
}
