//! Callers and tenants come and go, and leave nothing behind.

use std::time::Duration;

use futures::{StreamExt, future::join_all, stream};
use meitner_testkit::{Api, Platform, Router, Tenant, check, default_timeout, eventually, setup};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{greeter, size};

const MIB: f64 = (1 << 20) as f64;
const TENANTS: usize = 20;
/// Below this many cycles the server's caches are still filling, so its memory says nothing.
const CYCLES_TO_WARM_UP: usize = 1000;

#[tokio::test]
async fn callers_that_hang_up_leave_no_lease_and_no_instance() {
    const SOURCE: &str = "import time\ndef main():\n  time.sleep(0.01)\n  return 'x' * 100000 + 'end'";
    let clients = size("MEITNER_TEST_CLIENTS", 300);
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.current.max(Some(clients as u64 + 500)), ..limit })
        .unwrap();
    let platform = setup!().start().await;
    let (shop, server) = (platform.tenant("shop").await, platform.server());
    shop.environment("python", 0).await;
    shop.function("slow", "python", SOURCE, "--concurrency 4 --requestsperpod 4 --idletimeout 1").await;

    let head = format!(
        "POST /slow HTTP/1.1\r\nHost: {}\r\nConnection: close\r\nContent-Length: 2\r\n\r\n",
        shop.host()
    );
    let client = async |index: usize| {
        let mut socket = TcpStream::connect(server.functions).await.unwrap();
        let body = if index.is_multiple_of(9) { "h" } else { "hi" };
        socket.write_all(format!("{head}{body}").as_bytes()).await.unwrap();
        match index % 9 {
            // In the middle of the request, while it waits or runs, and in the middle of the answer.
            0 | 3 => tokio::time::sleep(Duration::from_millis(index as u64 % 200)).await,
            6 => drop(socket.read_u8().await.unwrap()),
            _ => {
                let mut answer = String::new();
                socket.read_to_string(&mut answer).await.unwrap();
                assert!(answer.starts_with("HTTP/1.1 200") && answer.ends_with("end"), "{answer:.400}");
            }
        }
    };
    tokio::time::timeout(default_timeout() * 3, join_all((0..clients).map(client))).await.unwrap();

    // An instance that started too late for any call would stay in the pool for a minute.
    shop.patch(
        "environments/python",
        json!({"metadata": {"annotations": {"meitner/pool-idle-timeout": "1"}}}),
    )
    .await;
    eventually("all leases and instances to go", async || {
        let metrics = platform.metrics().await;
        let gauges = ["meitner_requests_in_flight", "meitner_queue_depth", "meitner_instances"];
        check(gauges.map(|name| metrics.value(name)), |gauges| *gauges == [0.0; 3])
    })
    .await;
    eventually("all processes to be reaped", async || check(server.descendants(), Vec::is_empty)).await;
    let peak = server.memory("VmHWM") as f64 / MIB;
    println!("{clients} clients: peak memory {peak:.1} MiB");
    assert!(peak < 256.0);
    shop.call("/slow").await.ok();
}

#[derive(Debug)]
struct ResourceCounts {
    tasks: f64,
    watches: f64,
    all_tasks: f64,
    descriptors: f64,
}

impl ResourceCounts {
    async fn by(platform: &Platform) -> Self {
        let metrics = platform.metrics().await;
        let descriptors = platform.server().descriptors();
        // The store opens its few readers when it first needs them.
        let lasting = descriptors.iter().filter(|path| !path.to_string_lossy().contains("resources.db"));
        Self {
            tasks: metrics.value("meitner_tasks"),
            watches: metrics.value("meitner_watches"),
            all_tasks: metrics.value("meitner_runtime_tasks"),
            descriptors: lasting.count() as f64,
        }
    }

    /// The neighbour's calls make the last two figures fluctuate, by far less than one for each tenant.
    fn is_back_at(&self, start: &Self) -> bool {
        self.tasks <= start.tasks
            && self.watches == start.watches
            && self.all_tasks <= start.all_tasks + 4.0
            && self.descriptors <= start.descriptors + 4.0
    }
}

/// With clients of its own, so that no connection outlasts it.
async fn cycle(platform: &Platform, tenants: &[Tenant<'_>], cycles: usize) {
    let (api, router) = (Api::connect(&platform.kubeconfig).await, Router::new(&platform.router.url));
    let one = async |tenant: &Tenant<'_>| {
        let label = async |value: Option<&str>| {
            let patch = json!({"metadata": {"labels": {"fission.io/managed": value}}});
            api.patch(&format!("/api/v1/namespaces/{}", tenant.name), patch).await
        };
        let call = async || router.get(&tenant.host(), "/hello").await;
        label(Some("true")).await;
        let first =
            eventually("the route", async || check(call().await, |answer| answer.status != 404)).await;
        assert_eq!(first.ok(), "hello");
        label(None).await;
        let record =
            async || api.control("GET", &format!("/tenants/{}", tenant.name), b"").await.ok_or_status(&[404]);
        eventually("the removal", async || check(record().await, |answer| answer.status == 404)).await;
        assert_eq!(call().await.status, 404);
    };
    for _ in 0..cycles.div_ceil(tenants.len()) {
        stream::iter(tenants).for_each_concurrent(5, one).await;
    }
}

async fn cycles_leave_nothing(scope: &str) {
    let cycles = size("MEITNER_TEST_CYCLES", 40);
    let platform = setup!().args(["--watch-scope", scope]).start().await;
    let neighbour = greeter(&platform, "neighbour").await;
    // A second instance, started during a stall, would look like a leak.
    neighbour.cli("fn update --name hello --concurrency 1").await.ok();
    let environment = json!({"spec": neighbour.get("environments/binary").await["spec"]});
    let mut tenants = Vec::new();
    for _ in 0..TENANTS {
        let tenant = platform.namespace("cycled").await;
        tenant.create("Environment", "binary", environment.clone()).await;
        tenant.create("Secret", "db", json!({"stringData": {"password": "sesame"}})).await;
        let spec = json!({"secrets": [{"name": "db", "namespace": tenant.name}]});
        tenant.declare_function("hello", "binary", "#!/bin/sh\nprintf hello\n", spec).await;
        tenants.push(tenant);
    }
    let load = neighbour.load("/hello").await;
    let start = ResourceCounts::by(&platform).await;
    let run = async |cycles| {
        cycle(&platform, &tenants, cycles).await;
        let what = format!("the server to be back at {start:?}");
        let end = eventually(&what, async || {
            check(ResourceCounts::by(&platform).await, |now| now.is_back_at(&start))
        })
        .await;
        let memory = platform.server().memory("VmRSS") as f64 / MIB;
        println!("{scope}: from {start:?} to {end:?} and {memory:.1} MiB after {cycles} cycles");
        memory
    };
    if cycles < CYCLES_TO_WARM_UP {
        run(cycles).await;
    } else {
        let (warm, after) = (run(CYCLES_TO_WARM_UP).await, run(cycles).await);
        assert!(after <= warm * 1.1, "memory grew from {warm} to {after} MiB");
    }
    for tenant in &tenants {
        assert_eq!(tenant.instances().await, [""; 0]);
    }
    println!("{scope}: {} calls of the neighbour", load.stop_without_failure().await.answered);
}

#[tokio::test]
async fn cycles_leave_nothing_in_cluster_scope() {
    cycles_leave_nothing("cluster").await;
}

#[tokio::test]
async fn cycles_leave_nothing_in_namespace_scope() {
    cycles_leave_nothing("namespace").await;
}
