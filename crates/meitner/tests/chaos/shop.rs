//! Tenants to call, and their callers.

use std::collections::BTreeSet;

use futures::future::join_all;
use meitner_testkit::{Load, Platform, Router, Tenant, check, eventually, is_ready};
use serde_json::json;

use crate::replicas::Replica;

pub const POD_NAME: &str = "import socket\ndef main():\n    return socket.gethostname()\n";

/// A namespace with an Environment and the Function `hello`, which answers with its pod's name.
pub async fn prepare<'a>(platform: &'a Platform, prefix: &str, pool_size: u32) -> Tenant<'a> {
    let tenant = platform.namespace(prefix).await;
    let runtime = json!({"image": "ghcr.io/fission/python-env"});
    let spec = json!({"version": 3, "poolsize": pool_size, "terminationGracePeriod": 7, "runtime": runtime});
    tenant.create("Environment", "python", json!({"spec": spec})).await;
    declare(&tenant, "hello", POD_NAME).await;
    tenant
}

/// The same as a tenant whose pool is full, and whose route both replicas have.
pub async fn open<'a>(
    platform: &'a Platform,
    replicas: &[Replica; 2],
    prefix: &str,
    pool_size: u32,
) -> Tenant<'a> {
    let tenant = prepare(platform, prefix, pool_size).await;
    tenant.label(true).await;
    until_routed(&tenant, replicas, "/hello", true).await;
    // A pod is ready before its runtime listens, and a call that came too early would make the pool grow.
    eventually("the Environment to be ready", async || {
        check(tenant.get("environments/python").await, is_ready)
    })
    .await;
    until_pool_is_full(&tenant, pool_size).await;
    tenant
}

/// One pod takes all calls, so that another one is a sign of a loss.
pub async fn declare(tenant: &Tenant<'_>, name: &str, source: &str) {
    let spec = json!({"idletimeout": 3600, "concurrency": 1, "requestsPerPod": 10});
    tenant.declare_function(name, "python", source, spec).await;
}

pub async fn until_pool_is_full(tenant: &Tenant<'_>, size: u32) {
    let unclaimed = tenant.path("pods?labelSelector=managed%3Dtrue");
    eventually("the pool to fill", async || {
        let pods = tenant.platform.api.list(&unclaimed).await;
        let ready = pods.into_iter().filter(is_ready).count();
        check(ready, |ready| *ready >= size as usize)
    })
    .await;
}

/// Asks with a method that the route lacks, so that nothing is loaded.
pub async fn until_routed(tenant: &Tenant<'_>, replicas: &[Replica; 2], path: &str, is_routed: bool) {
    for replica in replicas {
        replica.router.until_routed(&tenant.host(), path, is_routed).await;
    }
}

pub async fn pods(tenant: &Tenant<'_>) -> BTreeSet<String> {
    tenant.instances().await.into_iter().collect()
}

/// A caller of `/hello` at each router.
pub struct Callers(pub Vec<Load>);

impl Callers {
    pub async fn start(tenant: &Tenant<'_>, routers: &[&Router]) -> Self {
        let host = tenant.host();
        Self(join_all(routers.iter().map(|router| Load::start(&router.url, &host, "/hello"))).await)
    }

    /// Asserts that no call failed. Returns their number, and the pods that answered.
    pub async fn stop_without_failure(self) -> (usize, BTreeSet<String>) {
        let tallies = join_all(self.0.into_iter().map(Load::stop_without_failure)).await;
        let calls = tallies.iter().map(|stats| stats.answered).sum();
        (calls, tallies.into_iter().flat_map(|stats| stats.bodies.into_keys()).collect())
    }
}
