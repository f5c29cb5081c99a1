//! Tenants that come and go.

use futures::{SinkExt, channel::mpsc};
use meitner_testkit::{Platform, Tenant, check, eventually, setup};

use crate::HELLO_SCRIPT;

async fn greeter<'a>(platform: &'a Platform, prefix: &str) -> Tenant<'a> {
    let tenant = platform.tenant(prefix).await;
    tenant.environment("binary", 0).await;
    tenant.function("hello", "binary", HELLO_SCRIPT, "").await;
    tenant
}

/// All that could leak.
#[derive(Debug)]
struct ResourceCounts {
    tenant_tasks: f64,
    all_tasks: f64,
    watches: f64,
    series: usize,
    descriptors: usize,
    processes: usize,
}

impl ResourceCounts {
    async fn of(platform: &Platform) -> Self {
        let (open, processes) = (platform.server().descriptors(), platform.server().descendants().len());
        // The database opens up to four readers, each with two files, when reads happen to overlap.
        let database = open.iter().filter(|file| file.to_string_lossy().contains("/resources.db")).count();
        assert!(database <= 3 + 4 * 2, "{open:?}");
        let descriptors = open.len() - database;
        let metrics = platform.metrics().await;
        let [tenant_tasks, all_tasks, watches] =
            ["meitner_tasks", "meitner_runtime_tasks", "meitner_watches"].map(|name| metrics.value(name));
        Self { tenant_tasks, all_tasks, watches, series: metrics.series.len(), descriptors, processes }
    }

    /// Not equality: the start may have been counted while something was still ending.
    fn is_within(&self, start: &Self) -> bool {
        self.tenant_tasks <= start.tenant_tasks
            && self.all_tasks <= start.all_tasks
            && self.watches <= start.watches
            && self.series <= start.series
            && self.descriptors <= start.descriptors
            && self.processes <= start.processes
    }
}

/// How many connections a pool keeps depends on timing, so the counts are taken with none.
async fn until_idle(platform: &mut Platform, tenants: &[String]) {
    for name in tenants {
        platform.cli(&format!("tenant disable {name}")).await.ok();
    }
    platform.reconnect().await;
    eventually("all processes to end", async || check(platform.server().descendants(), Vec::is_empty)).await;
}

async fn cycles_leave_nothing_behind(watch_scope: &str, cycles: u32) {
    let mut platform = setup!().args(["--watch-scope", watch_scope]).start().await;
    let mut names = Vec::new();
    for prefix in ["guest", "neighbour"] {
        let tenant = greeter(&platform, prefix).await;
        assert_eq!(tenant.call("/hello").await.ok(), "hello");
        names.push(tenant.name.clone());
    }
    until_idle(&mut platform, &names).await;
    let start = ResourceCounts::of(&platform).await;

    {
        let (guest, neighbour) = (platform.existing(&names[0]), platform.existing(&names[1]));
        platform.cli(&format!("tenant enable {}", neighbour.name)).await.ok();
        let load = neighbour.load("/hello").await;
        for _ in 0..cycles {
            guest.label(true).await;
            let first = async || check(guest.call("/hello").await, |answer| answer.status != 404);
            assert_eq!(eventually("the route", first).await.ok(), "hello");
            guest.label(false).await;
            guest.until_routed("/hello", false).await;
        }
        load.stop_without_failure().await;
    }

    until_idle(&mut platform, &names).await;
    let what = format!("the counts to be back at {start:?}");
    eventually(&what, async || check(ResourceCounts::of(&platform).await, |now| now.is_within(&start))).await;
}

#[tokio::test]
async fn two_hundred_cycles_leave_nothing_behind() {
    cycles_leave_nothing_behind("cluster", 200).await;
}

#[tokio::test]
async fn cycles_with_watches_per_namespace_leave_nothing_behind() {
    cycles_leave_nothing_behind("namespace", 20).await;
}

#[tokio::test]
async fn a_namespace_that_is_no_tenant_gets_a_warning_until_kubectl_labels_it() {
    let platform = setup!().start().await;
    let kubectl = async |line: &str| platform.run("kubectl", &line.split(' ').collect::<Vec<_>>()).await.ok();
    kubectl("create namespace shop").await;
    let shop = platform.existing("shop");
    let created = shop.cli("env create --name binary --image ghcr.io/fission/binary-env --poolsize 1").await;
    assert!(created.is_ok() && created.stderr.contains("meitner tenant enable shop"), "{created:?}");
    shop.function("hello", "binary", HELLO_SCRIPT, "").await;
    assert_eq!((shop.call("/hello").await.status, shop.instances().await), (404, vec![]));

    kubectl("label namespace shop fission.io/managed=true").await;
    assert_eq!(shop.first_answer("/hello").await.ok(), "hello");
    assert!(kubectl("get functions -n shop").await.contains("hello"));

    kubectl("delete namespace shop").await;
    shop.until_routed("/hello", false).await;
    shop.until_nothing_runs().await;
}

#[tokio::test]
async fn a_call_in_flight_finishes_when_its_tenant_is_removed() {
    let platform = setup!().args(["--drain-timeout", "10m"]).start().await;
    let tenant = platform.tenant("leaving").await;
    tenant.environment("node", 0).await;
    tenant.function("echo", "node", "module.exports = (c) => ({ status: 200, body: c.request })", "").await;
    let (mut pieces, body) = mpsc::channel::<std::io::Result<&str>>(1);
    pieces.send(Ok("a")).await.unwrap();
    let mut echo =
        tenant.request("POST", "/echo").body(reqwest::Body::wrap_stream(body)).send().await.unwrap();
    assert_eq!(echo.chunk().await.unwrap().unwrap(), "a");

    tenant.label(false).await;
    tenant.until_routed("/echo", false).await;
    pieces.send(Ok("after the removal")).await.unwrap();
    drop(pieces);
    assert_eq!(echo.text().await.unwrap(), "after the removal");
    tenant.until_nothing_runs().await;
}

#[tokio::test]
async fn track_only_records_a_removal_and_stops_nothing() {
    let platform = setup!().args(["--removal-strategy", "track-only"]).start().await;
    let tenant = greeter(&platform, "tracked").await;
    let instances = tenant.instances().await;

    tenant.label(false).await;
    let removed = async || platform.metrics().await.value(r#"meitner_tenants{phase="Removed"}"#);
    eventually("the record to say Removed", async || check(removed().await, |count| *count == 1.0)).await;
    assert_eq!(tenant.call("/hello").await.ok(), "hello");
    assert_eq!((instances.len(), tenant.instances().await), (1, instances));

    platform.api.delete(&format!("/api/v1/namespaces/{}", tenant.name)).await;
    tenant.until_routed("/hello", false).await;
    tenant.until_nothing_runs().await;
}
