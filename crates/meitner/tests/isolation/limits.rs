//! Each limit of `tenant set`: it applies at once, to that tenant alone, and its use is shown.

use meitner_testkit::{Answer, Latch, Tenant, check, eventually, setup};
use serde_json::{Value, json};

use crate::{greeter, status, until_problem};

async fn set(tenant: &Tenant<'_>, flags: &str) {
    tenant.cli(&format!("tenant set {flags}")).await.ok();
}

fn use_and_max(status: &Value, name: &str) -> Value {
    let limit = status["limits"].as_array().unwrap().iter().find(|limit| limit["name"] == name).unwrap();
    json!([limit["used"], limit["max"]])
}

async fn until_shown(tenant: &Tenant<'_>, name: &str, expected: Value) {
    let shown = async || check(use_and_max(&status(tenant).await, name), |shown| *shown == expected);
    eventually(&format!("{name} to show {expected}"), shown).await;
}

#[track_caller]
fn assert_refused(answer: &Answer, reason: &str) {
    assert_eq!(answer.status, 429, "{answer:?}");
    assert_eq!(answer.json()["reason"], reason);
    assert!(answer.header("retry-after").parse::<u32>().unwrap() >= 1);
}

#[tokio::test]
async fn the_rate_is_limited_and_an_unreadable_value_changes_nothing() {
    let platform = setup!().args(["--default-limit", "max-requests-per-second=5000"]).start().await;
    let (shop, other) = (greeter(&platform, "shop").await, greeter(&platform, "other").await);
    let neighbour = other.load("/hello").await;
    set(&shop, "--max-requests-per-second 0").await;
    assert_refused(&shop.call("/hello").await, "tenant_rate_limit");
    assert!(shop.cli("fn test --name hello").await.failed().contains("max-requests-per-second"));

    assert!(shop.cli("tenant set --max-requests-per-second lots").await.failed().contains("whole number"));
    let unreadable = json!({"metadata": {"annotations": {"meitner/max-requests-per-second": "lots"}}});
    platform.api.patch(&format!("/api/v1/namespaces/{}", shop.name), unreadable).await;
    assert_eq!(use_and_max(&until_problem(&shop, "lots").await, "max-requests-per-second"), json!([0, 0]));
    assert_refused(&shop.call("/hello").await, "tenant_rate_limit");

    set(&shop, "--max-requests-per-second 1").await;
    let flood = shop.load("/hello").await;
    eventually("calls to be let in and refused", async || {
        check(flood.stats(), |it| it.answered > 0 && it.failed > 0)
    })
    .await;
    until_shown(&shop, "max-requests-per-second", json!([1, 1])).await;
    assert_eq!(flood.stop().await.statuses, [429].into());
    set(&shop, "--max-requests-per-second default").await;
    until_shown(&shop, "max-requests-per-second", json!([0, 5000])).await;
    shop.call("/hello").await.ok();
    neighbour.stop_without_failure().await;
}

#[tokio::test]
async fn calls_in_flight_and_instances_are_limited() {
    let platform = setup!().start().await;
    let (shop, other) = (greeter(&platform, "shop").await, greeter(&platform, "other").await);
    let latch = Latch::new().await;
    shop.function("held", "binary", &latch.script(), "--fntimeout 600").await;
    let call = tokio::spawn(Answer::of(shop.request("GET", "/held")));
    let held = latch.reached().await;

    set(&shop, "--max-in-flight 1").await;
    assert_refused(&shop.call("/hello").await, "tenant_in_flight_limit");
    until_shown(&shop, "max-in-flight", json!([1, 1])).await;
    other.call("/hello").await.ok();

    set(&shop, "--max-in-flight unlimited --max-instances 1").await;
    until_shown(&shop, "max-instances", json!([1, 1])).await;
    assert_refused(&shop.call("/hello").await, "tenant_instance_limit");
    other.call("/hello").await.ok();

    drop(held);
    assert_eq!(call.await.unwrap().ok(), "released");
    shop.until_answers_after("/hello", &[429], &shop.name).await;
    until_shown(&shop, "max-in-flight", json!([0, null])).await;
    eventually("one instance", async || check(shop.instances().await, |all| all.len() == 1)).await;
}

#[tokio::test]
async fn builds_wait_at_their_limit() {
    let platform = setup!().start().await;
    let (shop, other) = (platform.tenant("shop").await, platform.tenant("other").await);
    shop.environment("binary", 0).await;
    other.environment("binary", 0).await;
    let (waiting, free) = (Latch::new().await, Latch::new().await);
    set(&shop, "--max-builds 0").await;
    waiting.package(&shop, "waits").await;
    free.package(&other, "runs").await;
    drop(free.reached().await);
    assert_eq!(use_and_max(&status(&shop).await, "max-builds"), json!([0, 0]));
    assert!(shop.instances().await.is_empty());

    set(&shop, "--max-builds 1").await;
    let building = waiting.reached().await;
    until_shown(&shop, "max-builds", json!([1, 1])).await;
    drop(building);
    until_shown(&shop, "max-builds", json!([0, 1])).await;
}

#[tokio::test]
async fn archives_are_limited_and_counted_after_a_restart() {
    let mut platform = setup!().start().await;
    let (shop, other) = (platform.tenant("shop").await, platform.tenant("other").await);
    let upload = async |tenant: &Tenant<'_>, content: &[u8]| {
        platform.api.control("POST", &format!("/tenants/{}/archives", tenant.name), content).await
    };
    set(&shop, "--max-archive-bytes 1k").await;
    upload(&shop, &[1; 600]).await.ok();
    let refused = upload(&shop, &[2; 600]).await;
    assert_eq!((refused.status, refused.header("retry-after")), (429, "1"));
    assert!(refused.body.contains("max-archive-bytes"), "{refused:?}");
    upload(&other, &[2; 2000]).await.ok();

    let name = shop.name.clone();
    drop((shop, other));
    platform.restart().await;
    until_shown(&platform.existing(&name), "max-archive-bytes", json!([600, 1000])).await;
}
