//! What an idle tenant costs. `TENANCY_IDLE_TENANTS=10000` with `--nocapture` prints the figures.

#![cfg(target_os = "linux")]

use std::{process::Command, time::Instant};

use meitner_tenancy::{Phase, Settings, WatchScope};
use serde_json::json;

use crate::world::*;

const COUNT: &str = "TENANCY_IDLE_TENANTS";

fn resident_kib() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[tokio::test(start_paused = true)]
async fn an_idle_tenant_costs_little_memory_and_no_request() {
    let Ok(count) = std::env::var(COUNT) else {
        // Memory can be measured only in a process that runs nothing else.
        let child =
            Command::new(std::env::current_exe().unwrap()).arg("scale::").env(COUNT, "500").output().unwrap();
        let output = String::from_utf8_lossy(&child.stdout);
        return assert!(child.status.success() && output.contains("1 passed"), "{output}");
    };
    let names: Vec<_> = (0..count.parse().unwrap()).map(|number: usize| format!("tenant-{number}")).collect();
    let world = World::in_memory();
    for name in &names {
        world.add_namespace(name, json!({})).await;
        world.add_timer(name, "a", "@daily").await;
    }
    let before = resident_kib();
    let tenancy =
        world.start(Settings { event_source: None, ..settings(WatchScope::Cluster) }, &["first"]).await;
    pass(1).await;
    let requests = world.faults.requests("");
    let mut tenths = Vec::new();
    for tenth in names.chunks(names.len() / 10) {
        let began = Instant::now();
        for name in tenth {
            world.label(name, MANAGED, true).await;
            phase(&tenancy, name, Phase::Active).await;
        }
        tenths.push(began.elapsed() / tenth.len() as u32);
    }
    pass(1).await;
    let each = (resident_kib() - before) / names.len();
    println!("{each} KiB per tenant; time per onboarding, by tenth: {tenths:.0?}");
    assert!(each < 48, "{each} KiB per tenant");
    assert_eq!((world.faults.requests(""), tenancy.counts().watches), (requests, 3));
}
