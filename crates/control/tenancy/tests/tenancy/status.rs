//! Conditions, Events and the status of FissionTenants.

use std::sync::Arc;

use meitner_tenancy::{Condition, Leadership, Phase, WatchScope};
use serde_json::json;

use crate::{faults::Fault, probe::Misbehavior, world::*};

async fn timer(world: &World, namespace: &str) -> Arc<Timer> {
    world.add_timer(namespace, "a", "@daily").await;
    let key = format!("routes {namespace}");
    eventually(async || world.lab.sees(&key, &["a"])).await;
    world.lab.scope(&key).feed::<Timer>().next().await.get("a").unwrap().clone()
}

fn ready(reason: &str) -> [Condition; 1] {
    [Condition::new("Ready", true, reason, "")]
}

#[tokio::test]
async fn conditions_are_merged_and_put_back() {
    let world = World::on_apiserver();
    let _tenancy = world.start(settings(WatchScope::Cluster), &["shop"]).await;
    let (timer, path) = (timer(&world, "shop").await, timer_path("shop", "a"));
    let routes = world.lab.scope("routes shop");
    routes.report(&*timer, ready("Fine"));
    world
        .lab
        .scope("pools shop")
        .report(&*timer, [Condition::new("Scheduled", false, "Long", "é".repeat(50_000))]);
    for _ in 0..2 {
        eventually(async || world.condition(&path, "Scheduled").await["status"] == "False").await;
        eventually(async || !world.condition(&path, "Ready").await.is_null()).await;
        let stored = world.condition(&path, "Ready").await;
        assert_eq!((&stored["reason"], &stored["observedGeneration"]), (&json!("Fine"), &json!(1)));
        world.patch(&format!("{path}/status"), json!({"status": {"conditions": []}})).await;
    }

    world.add_timer("shop", "bad", "@weekly").await;
    let mut feed = routes.feed::<Timer>();
    eventually(async || {
        feed.next().await.undecodable().iter().map(|bad| routes.report_undecodable(bad, ready("Odd"))).count()
            == 1
    })
    .await;
    eventually(async || world.condition(&timer_path("shop", "bad"), "Ready").await["reason"] == "Odd").await;
}

#[tokio::test(start_paused = true)]
async fn only_the_leader_writes_and_only_the_latest_conditions() {
    let world = World::in_memory();
    let (leadership, switch) = Leadership::manual(false);
    let tenancy = world.builder(settings(WatchScope::Cluster)).leadership(leadership).start();
    world.add_tenant("shop").await;
    phase(&tenancy, "shop", Phase::Active).await;
    let (timer, scope) = (timer(&world, "shop").await, world.lab.scope("routes shop"));
    scope.report(&*timer, ready("First"));
    scope.report(&*timer, ready("Second"));
    pass(60).await;
    assert_eq!(world.faults.requests("PATCH") + world.faults.requests("POST"), 0);
    switch.set(true);
    pass(1).await;
    assert_eq!(world.condition(&timer_path("shop", "a"), "Ready").await["reason"], "Second");
    scope.report(&*timer, ready("Second"));
    pass(60).await;
    assert_eq!(world.faults.requests("PATCH"), 1);
}

#[tokio::test(start_paused = true)]
async fn writes_are_retried_and_a_stuck_tenant_holds_up_no_other() {
    for fault in [Fault::Status(409), Fault::Status(403), Fault::Throttle(2), Fault::Unreachable, Fault::Hang]
    {
        let world = World::in_memory();
        let _tenancy = world.start(settings(WatchScope::Cluster), &["stuck", "shop"]).await;
        world.faults.inject("PATCH /stuck/", fault);
        for name in ["stuck", "shop"] {
            world.lab.scope(&format!("routes {name}")).report(&*timer(&world, name).await, ready("Fine"));
        }
        pass(1).await;
        assert_eq!(world.condition(&timer_path("shop", "a"), "Ready").await["reason"], "Fine");
        pass(60).await;
        assert!(world.faults.requests("PATCH /stuck/") < 30, "{fault:?}");
        world.faults.heal();
        eventually(async || world.condition(&timer_path("stuck", "a"), "Ready").await["reason"] == "Fine")
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_stale_view_overwrites_nothing() {
    let world = World::in_memory();
    let _tenancy = world.start(settings(WatchScope::Cluster), &["shop"]).await;
    let (timer, path, scope) =
        (timer(&world, "shop").await, timer_path("shop", "a"), world.lab.scope("routes shop"));
    world.faults.mute_watches();
    world.patch(&path, json!({"status": {"conditions": [{"type": "Theirs", "status": "True"}]}})).await;
    scope.report(&*timer, ready("Fine"));
    pass(1).await;
    assert_eq!(world.get(&path).await.unwrap()["status"]["conditions"].as_array().unwrap().len(), 2);

    world.delete(&path).await;
    world.add_timer("shop", "a", "@daily").await;
    scope.report(&*timer, ready("Late"));
    pass(200).await;
    assert!(world.condition(&path, "Ready").await.is_null());
}

#[tokio::test]
async fn a_fission_tenant_tells_its_phase_and_can_be_deleted() {
    let world = World::on_apiserver();
    let _tenancy = world.start(settings(WatchScope::Cluster), &[]).await;
    let path = format!("{FISSION_TENANTS}/shop");
    let reason = async |reason: &str| {
        eventually(async || world.condition(&path, "Ready").await["reason"] == reason).await
    };
    world
        .add_fission_tenant(
            json!({"name": "shop", "finalizers": ["fission.io/tenant-cleanup", "example.com/theirs"]}),
            "shop",
        )
        .await;
    reason("NamespaceNotFound").await;
    world.lab.play("onboard pools shop", Misbehavior::Fail);
    world.add_namespace("shop", json!({})).await;
    reason("ProvisioningFailed").await;
    world.lab.behave();
    reason("Onboarded").await;
    eventually(async || {
        let events = world.get("/api/v1/namespaces/shop/events").await.unwrap().to_string();
        events.contains("TenantFailed") && events.contains("TenantActive")
    })
    .await;

    world.delete(&path).await;
    eventually(async || {
        world.get(&path).await.unwrap()["metadata"]["finalizers"] == json!(["example.com/theirs"])
    })
    .await;
    eventually(async || world.lab.calls("offboard") == 4).await;
}
