//! Tenants come and go.

use futures::{StreamExt, future::join_all, join, stream};
use meitner_testkit::{Answer, Platform, Tenant, check, eventually};

use crate::{
    replicas::{self, Replica, settled},
    setting,
    shop::{self, Callers, until_routed},
};

const TENANTS: usize = 20;
/// Below this many cycles the caches are still filling, so memory says nothing.
const CYCLES_TO_CHECK_MEMORY: usize = 1000;
/// A POST takes longer than a follower's lease on an instance lasts unless it is renewed.
const SLOW: &str = "import time
from flask import request
def main():
    time.sleep(12 if request.method == 'POST' else 0)
    return 'done'
";

async fn until_nothing_is_left(tenant: &Tenant<'_>) {
    tenant.until_nothing_runs().await;
    let binding = tenant.path("rolebindings/meitner-tenant");
    eventually("the rights to go", async || check(tenant.platform.api.find(&binding).await, Option::is_none))
        .await;
}

pub async fn removal_during_a_call(platform: &Platform) -> String {
    let both = settled(platform).await;
    let (follower, shop) = (&both[1], shop::open(platform, &both, "removal", 0).await);
    shop::declare(&shop, "slow", SLOW).await;
    until_routed(&shop, &both, "/slow", true).await;
    follower.router.get(&shop.host(), "/slow").await.ok();
    let until_in_flight = async |count: f64| {
        eventually("the calls in flight", async || {
            check(follower.metrics().await.value("meitner_requests_in_flight"), |now| *now == count)
        })
        .await
    };
    until_in_flight(0.0).await;
    let (answer, ()) = join!(Answer::of(follower.router.request("POST", &shop.host(), "/slow")), async {
        until_in_flight(1.0).await;
        shop.label(false).await;
    });
    assert_eq!(answer.ok(), "done");
    until_nothing_is_left(&shop).await;
    "a call of 12 s on the follower finished; then pods and rights went".to_owned()
}

/// Tasks, watches and descriptors.
async fn held(replica: &Replica) -> [f64; 3] {
    let metrics = replica.metrics().await;
    ["meitner_tasks", "meitner_watches", "process_open_fds"].map(|name| metrics.value(name))
}

/// Each round adds and removes every tenant, and starts a pod for one of them.
async fn cycle(tenants: &[Tenant<'_>], both: &[Replica; 2], rounds: usize) {
    for round in 0..rounds {
        let one = async |(index, tenant): (usize, &Tenant<'_>)| {
            tenant.label(true).await;
            until_routed(tenant, both, "/hello", true).await;
            let binding = tenant.path("rolebindings/meitner-tenant");
            eventually("the rights", async || {
                check(tenant.platform.api.find(&binding).await, Option::is_some)
            })
            .await;
            if index == round % TENANTS {
                both[round % 2].router.get(&tenant.host(), "/hello").await.ok();
            }
            tenant.label(false).await;
            until_routed(tenant, both, "/hello", false).await;
        };
        stream::iter(tenants.iter().enumerate()).for_each_concurrent(4, one).await;
    }
    stream::iter(tenants).for_each(until_nothing_is_left).await;
}

pub async fn cycles(platform: &Platform, scope: &str) -> String {
    let half = setting("MEITNER_TEST_CYCLES").parse::<usize>().unwrap().div_ceil(2 * TENANTS);
    let both = replicas::upgrade(platform, &format!("watchScope={scope}")).await;
    let neighbour = shop::open(platform, &both, "neighbour", 0).await;
    let tenants: Vec<_> =
        stream::iter(0..TENANTS).then(|_| shop::prepare(platform, "cycled", 0)).collect().await;
    let callers = Callers::start(&neighbour, &[&both[0].router, &both[1].router]).await;
    let all_held = async || join_all(both.iter().map(held)).await;
    let start = all_held().await;
    // Connections to the API server and between the replicas fluctuate, by far less than one for each tenant.
    let is_back = |(now, start): (&[f64; 3], &[f64; 3])| {
        now[0] <= start[0] && now[1] <= start[1] && now[2] <= start[2] + 8.0
    };
    let run = async || {
        cycle(&tenants, &both, half).await;
        let metrics = join_all(both.iter().map(Replica::metrics)).await;
        let mib = metrics.iter().map(|it| it.value("process_resident_memory_bytes") / f64::from(1 << 20));
        mib.collect::<Vec<_>>()
    };
    let (warm, memory) = (run().await, run().await);
    let what = format!("tasks, watches and descriptors to be back at {start:?}");
    let end =
        eventually(&what, async || check(all_held().await, |now| now.iter().zip(&start).all(is_back))).await;
    let cycles = 2 * half * TENANTS;
    if cycles >= CYCLES_TO_CHECK_MEMORY {
        assert!(memory.iter().zip(&warm).all(|(now, warm)| *now <= warm * 1.1), "{warm:?} to {memory:?} MiB");
    }
    let (calls, _) = callers.stop_without_failure().await;
    format!(
        "{cycles} cycles; 0 of {calls} calls of a neighbour failed; tasks, watches and descriptors of leader and \
         follower from {start:.0?} to {end:.0?}; MiB in the second half from {warm:.1?} to {memory:.1?}"
    )
}
