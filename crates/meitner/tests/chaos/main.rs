//! Two replicas on the test cluster, with faults under steady load: `cargo xtask chaos`.
#![allow(clippy::unwrap_used)]

mod faults;
mod limits;
mod replicas;
mod shop;
mod tenants;
mod uninstall;

use std::{panic::AssertUnwindSafe, time::Instant};

use futures::FutureExt;
use meitner_testkit::{Platform, setup};

/// Returns what it saw, and panics if a promise is broken.
async fn run(row: &str, platform: &Platform) -> String {
    replicas::settled(platform).await;
    match row {
        "upgrade" => faults::rolling_upgrade(platform).await,
        "limits" => limits::across_replicas(platform).await,
        "leader" => faults::killed_leader(platform).await,
        "outage" => faults::api_outage(platform).await,
        "deleted-pods" => faults::deleted_pods(platform).await,
        "killed-pods" => faults::killed_pods(platform).await,
        "removal" => tenants::removal_during_a_call(platform).await,
        "uninstall" => uninstall::and_install_again(platform).await,
        "cycles-cluster" => tenants::cycles(platform, "cluster").await,
        "cycles-namespace" => tenants::cycles(platform, "namespace").await,
        _ => panic!("there is no row {row}"),
    }
}

/// A value that `cargo xtask chaos` passes.
fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run `cargo xtask chaos`"))
}

/// One test, because the faults must not overlap.
#[tokio::test]
async fn the_promises_hold() {
    let (mut table, mut broken) = (String::new(), 0);
    for row in setting("MEITNER_TEST_ROWS").split(',') {
        // Anew, because `uninstall` gives the router another address.
        let platform = setup!().join_cluster().await;
        println!("{row}: started");
        let start = Instant::now();
        let (verdict, seen) = match AssertUnwindSafe(Box::pin(run(row, &platform))).catch_unwind().await {
            Ok(seen) => ("passed", seen),
            Err(_) => {
                broken += 1;
                replicas::script(&platform, &["api", "start"]).await;
                ("FAILED", "see above".to_owned())
            }
        };
        let line = format!("| {row} | {verdict} | {} s | {seen} |\n", start.elapsed().as_secs());
        print!("{line}");
        table += &line;
    }
    println!("\n| Row | Result | Time | Seen |\n|---|---|---|---|\n{table}");
    assert_eq!(broken, 0, "rows failed");
}
