//! A replica, the API server or a function's pod goes away.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures::{future::join_all, join};
use meitner_testkit::{Load, Platform, Tenant, check, eventually, is_ready};
use serde_json::{Value, json};
use tokio::time::{sleep, sleep_until};

use crate::{
    replicas::{self, kill, name, script, settled},
    shop::{self, Callers, POD_NAME, pods, until_pool_is_full, until_routed},
};

const TAKEOVER: Duration = Duration::from_secs(20);
const OUTAGE: Duration = Duration::from_secs(60);
const PODS_DELETED: usize = 10;
const PODS_KILLED: usize = 5;
/// Answers with all the ticks that it has had.
const TICKS: &str = "from flask import request
ticks = []
def main():
    if request.method == 'POST':
        ticks.append(request.headers['X-Meitner-Scheduled-Time'])
    return ' '.join(ticks)
";

/// The pods, once the claimed one has been replaced in a pool of one.
async fn until_pods_are(tenant: &Tenant<'_>, count: usize) -> BTreeSet<String> {
    let claimed = tenant.path("pods?labelSelector=functionName");
    eventually("claimed pods to be labelled", async || {
        check(tenant.platform.api.list(&claimed).await.len(), |claimed| claimed + 1 == count)
    })
    .await;
    until_pool_is_full(tenant, 1).await;
    eventually("the pods to settle", async || check(pods(tenant).await, |pods| pods.len() == count)).await
}

pub async fn rolling_upgrade(platform: &Platform) -> String {
    let old = settled(platform).await;
    let shop = shop::open(platform, &old, "upgrade", 1).await;
    let callers = Callers::start(&shop, &[&platform.router; 3]).await;
    let before = until_pods_are(&shop, 2).await;

    let new = replicas::upgrade(platform, &format!("podAnnotations.upgradedFor={}", shop.name)).await;
    assert!(new.iter().all(|new| old.iter().all(|old| name(&old.pod) != name(&new.pod))));
    assert_eq!(pods(&shop).await, before);
    shop::declare(&shop, "cold", POD_NAME).await;
    until_routed(&shop, &new, "/cold", true).await;
    let pod = new[1].router.get(&shop.host(), "/cold").await.ok();
    assert!(before.contains(&pod), "the pool's pod was not adopted");
    let (calls, answering) = callers.stop_without_failure().await;
    assert_eq!(answering.len(), 1, "{answering:?}");
    format!("0 of {calls} calls failed; the loaded pod and the pool's were kept")
}

pub async fn killed_leader(platform: &Platform) -> String {
    let both = settled(platform).await;
    let ([leader, follower], shop) = (&both, shop::open(platform, &both, "leader", 1).await);
    shop::declare(&shop, "cold", POD_NAME).await;
    shop::declare(&shop, "ticks", TICKS).await;
    let timer = json!({"cron": "* * * * * *", "functionref": {"type": "name", "name": "ticks"}});
    shop.create("TimeTrigger", "ticks", json!({"spec": timer})).await;
    until_routed(&shop, &both, "/ticks", true).await;
    let callers = Callers::start(&shop, &[&follower.router; 2]).await;
    let until_ticks = async |count: usize| {
        eventually("more ticks", async || {
            let ticks = follower.router.get(&shop.host(), "/ticks").await.ok();
            check(ticks.split_whitespace().map(str::to_owned).collect::<Vec<_>>(), |it| it.len() >= count)
        })
        .await
    };
    until_ticks(3).await;
    until_pool_is_full(&shop, 1).await;

    kill(platform, &leader.pod, "meitner").await;
    let killed = Instant::now();
    follower.router.get(&shop.host(), "/cold").await.ok();
    let resumed = killed.elapsed();
    let earlier = until_ticks(3).await;
    let ticks = until_ticks(earlier.len() + 5).await;

    let (calls, answering) = callers.stop_without_failure().await;
    assert_eq!(answering.len(), 1, "{answering:?}");
    assert!(resumed <= TAKEOVER, "the cold start took {resumed:?}");
    assert!(ticks.starts_with(&earlier), "the timer's pod was replaced");
    assert_eq!(ticks.iter().collect::<BTreeSet<_>>().len(), ticks.len(), "a tick came twice: {ticks:?}");
    format!(
        "0 of {calls} calls failed; a cold start after {resumed:.1?}; none of {} ticks twice",
        ticks.len()
    )
}

pub async fn api_outage(platform: &Platform) -> String {
    let both = settled(platform).await;
    let open = |prefix, size| shop::open(platform, &both, prefix, size);
    let (shop, at_leader, at_follower, leaving, joining) = join!(
        open("outage", 1),
        open("cold", 1),
        open("cold", 1),
        open("leaving", 1),
        shop::prepare(platform, "joining", 0)
    );
    shop::declare(&shop, "dropped", POD_NAME).await;
    until_routed(&shop, &both, "/dropped", true).await;
    let callers = Callers::start(&shop, &[&platform.router, &both[0].router, &both[1].router]).await;
    let before = until_pods_are(&shop, 2).await;
    let kept = [&shop, &at_leader, &at_follower];
    let bindings = async || {
        let bindings = join_all(kept.map(|tenant| tenant.get("rolebindings/meitner-tenant"))).await;
        bindings.into_iter().map(|mut binding| binding["metadata"]["uid"].take()).collect::<Vec<_>>()
    };
    let bound = bindings().await;

    script(platform, &["api", "stop"]).await;
    let stopped = tokio::time::Instant::now();
    // By then the Lease has run out.
    sleep(OUTAGE / 2).await;
    assert_eq!(platform.api.send("GET", "/version", &Value::Null).await.status, 0, "the API server is up");
    let cold = [(&at_leader, &both[0]), (&at_follower, &both[1])].map(async |(tenant, replica)| {
        let call =
            tokio::time::timeout_at(stopped + OUTAGE, replica.router.get(&tenant.host(), "/hello")).await;
        call.expect("a cold start waited for the API server").ok()
    });
    let cold = join_all(cold).await;
    sleep_until(stopped + OUTAGE).await;
    script(platform, &["api", "start"]).await;

    // Meitner's watches are backing off for up to 15 s.
    let back = Instant::now();
    let route = json!({"relativeurl": "/added", "methods": ["GET"], "functionref": {"type": "name", "name": "hello"}});
    let dropped = shop.path("httptriggers/dropped");
    join!(
        leaving.label(false),
        joining.label(true),
        shop.create("HTTPTrigger", "added", json!({"spec": route})),
        platform.api.delete(&dropped),
    );
    for (tenant, path, is_routed) in [
        (&shop, "/added", true),
        (&shop, "/dropped", false),
        (&leaving, "/hello", false),
        (&joining, "/hello", true),
    ] {
        until_routed(tenant, &both, path, is_routed).await;
    }
    let applied = back.elapsed();
    until_nodes_take_pods(platform).await;
    both[1].router.get(&joining.host(), "/hello").await.ok();
    leaving.until_nothing_runs().await;

    let (calls, answering) = callers.stop_without_failure().await;
    assert_eq!(answering.len(), 1, "{answering:?}");
    assert_eq!((pods(&shop).await, bindings().await), (before, bound));
    for (tenant, pod) in [&at_leader, &at_follower].into_iter().zip(cold) {
        assert_eq!(both[0].router.get(&tenant.host(), "/hello").await.ok(), pod);
    }
    format!("0 of {calls} calls failed; a cold start on each replica; 4 changes applied within {applied:.1?}")
}

/// After an outage, Kubernetes takes the nodes for lost until they next report, which can take a minute.
async fn until_nodes_take_pods(platform: &Platform) {
    let takes_pods = |node: &Value| is_ready(node) && node["spec"]["taints"].is_null();
    eventually("the nodes to be ready", async || {
        check(platform.api.list("/api/v1/nodes").await, |nodes| nodes.iter().all(takes_pods))
    })
    .await;
}

/// The pod that answers now, if it is not among `spent`, which it joins. Only `failures` may come before.
async fn next_pod(shop: &Tenant<'_>, spent: &mut Vec<String>, failures: &[u16]) -> String {
    let is_new = |answer: &meitner_testkit::Answer| answer.is_ok() && !spent.contains(&answer.body);
    let pod =
        eventually("a new pod", async || check(shop.call("/hello").await.ok_or_status(failures), is_new))
            .await
            .body;
    spent.push(pod.clone());
    shop.path(&format!("pods/{pod}"))
}

pub async fn deleted_pods(platform: &Platform) -> String {
    let both = settled(platform).await;
    let shop = shop::open(platform, &both, "deleted", 3).await;
    let callers = Callers::start(&shop, &[&platform.router, &both[0].router, &both[1].router]).await;
    let (mut spent, mut pace, start) =
        (Vec::new(), tokio::time::interval(Duration::from_secs(2)), Instant::now());
    for _ in 0..PODS_DELETED {
        pace.tick().await;
        platform.api.delete(&next_pod(&shop, &mut spent, &[]).await).await;
    }
    let took = start.elapsed();
    let last = next_pod(&shop, &mut spent, &[]).await;
    let first = shop.path(&format!("pods/{}", spent[0]));
    eventually("the first pod to go", async || check(platform.api.find(&first).await, Option::is_none)).await;
    assert!(platform.api.find(&last).await.is_some());
    let (calls, _) = callers.stop_without_failure().await;
    format!("0 of {calls} calls failed; {PODS_DELETED} pods deleted in {took:.0?}")
}

pub async fn killed_pods(platform: &Platform) -> String {
    let both = settled(platform).await;
    let shop = shop::open(platform, &both, "killed", 1).await;
    let Callers(loads) = Callers::start(&shop, &[&both[0].router, &both[1].router]).await;
    let mut spent = Vec::new();
    for _ in 0..PODS_KILLED {
        let path = next_pod(&shop, &mut spent, &[500]).await;
        let pod = eventually("the container's id", async || {
            check(platform.api.get(&path).await, |pod| pod["status"]["phase"] == "Running")
        })
        .await;
        kill(platform, &pod, "python").await;
    }
    next_pod(&shop, &mut spent, &[500]).await;
    join_all(loads.iter().map(|load| load.more_calls(5))).await;
    let tallies = join_all(loads.into_iter().map(Load::stop)).await;
    // A caller has one call in flight at a time.
    assert!(tallies.iter().all(|stats| stats.failed <= PODS_KILLED), "{tallies:#?}");
    let (failed, answered) = tallies.iter().fold((0, 0), |sum, it| (sum.0 + it.failed, sum.1 + it.answered));
    format!("{failed} of {} calls failed; {PODS_KILLED} pods killed under 2 callers", failed + answered)
}
