//! A tenant's limits hold for both replicas together.

use std::time::{Duration, Instant};

use futures::future::join_all;
use meitner_testkit::{Platform, Router, Tenant, check, eventually};
use tokio::time::sleep;

use crate::{
    replicas::{self, Replica, settled},
    shop::{self, until_routed},
};

const LIMIT: u32 = 10;
const CALLERS: usize = 24;
const PAUSE_WHEN_REFUSED: Duration = Duration::from_millis(100);
/// Not counted: the first burst, and the time for the limit to be divided anew.
const LEAD_IN: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(5);
const SLOW: &str = "import time\ndef main():\n    time.sleep(0.1)\n    return 'done'\n";

/// The calls that were let in, per second and at a time, as the callers saw them.
async fn overload(shop: &Tenant<'_>, path: &str, routers: &[&Router]) -> (f64, f64) {
    let (from, host) = (Instant::now() + LEAD_IN, shop.host());
    let window = from..from + WINDOW;
    let caller = async |router: &Router| {
        let (mut calls, mut busy) = (0.0, Duration::ZERO);
        while Instant::now() < window.end {
            let start = Instant::now();
            if router.get(&host, path).await.ok_or_status(&[429]).is_ok() {
                calls += f64::from(window.contains(&start));
                busy += Instant::now().min(window.end).saturating_duration_since(start.max(from));
            } else {
                sleep(PAUSE_WHEN_REFUSED).await;
            }
        }
        (calls, busy.as_secs_f64())
    };
    let tallies = join_all(routers.iter().cycle().take(CALLERS).map(|router| caller(router))).await;
    let (calls, busy) = tallies.iter().fold((0.0, 0.0), |sum, tally| (sum.0 + tally.0, sum.1 + tally.1));
    (calls / WINDOW.as_secs_f64(), busy / WINDOW.as_secs_f64())
}

pub async fn across_replicas(platform: &Platform) -> String {
    let replicas = settled(platform).await;
    let shop = shop::open(platform, &replicas, "limits", 1).await;
    shop::declare(&shop, "slow", SLOW).await;
    until_routed(&shop, &replicas, "/slow", true).await;
    for (Replica { router, .. }, path) in replicas.iter().flat_map(|it| [(it, "/hello"), (it, "/slow")]) {
        router.get(&shop.host(), path).await.ok();
    }
    let [leader, follower] = &replicas;
    let (both, one) = ([&leader.router, &follower.router], [&follower.router]);
    let mut seen = Vec::new();

    shop.cli(&format!("tenant set --max-in-flight {LIMIT}")).await.ok();
    seen.push(("in flight, even", overload(&shop, "/slow", &both).await.1));
    seen.push(("in flight, lopsided", overload(&shop, "/slow", &one).await.1));
    shop.cli(&format!("tenant set --max-in-flight default --max-requests-per-second {LIMIT}")).await.ok();
    seen.push(("rate, lopsided", overload(&shop, "/hello", &one).await.0));
    seen.push(("rate, even", overload(&shop, "/hello", &both).await.0));

    // It dies with half of the rate, and comes back to ask for it again.
    replicas::kill(platform, &leader.pod, "meitner").await;
    seen.push(("rate, leader killed", overload(&shop, "/hello", &one).await.0));
    eventually("the killed replica to serve again", async || {
        check(leader.router.get(&shop.host(), "/hello").await, |answer| answer.is_ok())
    })
    .await;
    seen.push(("rate, replica back", overload(&shop, "/hello", &both).await.0));

    let is_near = |(_, figure): &(&str, f64)| (0.8..=1.2).contains(&(figure / f64::from(LIMIT)));
    assert!(seen.iter().all(is_near), "with limits of {LIMIT}: {seen:?}");
    format!("With limits of {LIMIT}: {seen:.1?}")
}
