//! A namespace's archives pass to a later one of that name only by the operator's command.

use meitner_testkit::{Platform, Tenant, check, eventually, setup};
use serde_json::{Value, json};

use crate::Credentials;

async fn delete(platform: &Platform, name: &str) {
    let path = format!("/api/v1/namespaces/{name}");
    platform.api.delete(&path).await;
    eventually("the namespace to go", async || check(platform.api.find(&path).await, Option::is_none)).await;
}

async fn declare(tenant: &Tenant<'_>, url: &Value) {
    let environment = json!({"name": "binary", "namespace": tenant.name});
    let spec = json!({"environment": environment, "deployment": {"type": "url", "url": url}});
    tenant.environment("binary", 0).await;
    tenant.create("Package", "hello", json!({"spec": spec})).await;
    let package = json!({"packageref": {"name": "hello", "namespace": tenant.name}});
    let strategy = json!({"StrategyType": "execution", "ExecutionStrategy": {"ExecutorType": "poolmgr"}});
    let spec = json!({"environment": environment, "package": package, "InvokeStrategy": strategy});
    tenant.create("Function", "hello", json!({"spec": spec})).await;
    tenant.cli("route create --name hello --function hello --url /hello").await.ok();
}

#[tokio::test]
async fn only_the_operator_attaches_and_purges_them() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    let archives = format!("/tenants/{}/archives", shop.name);
    let stored = platform.api.control("POST", &archives, b"#!/bin/sh\nprintf back\n").await.json();
    delete(&platform, &shop.name).await;
    platform.cli(&format!("tenant enable {}", shop.name)).await.ok();
    declare(&shop, &stored["url"]).await;
    assert_eq!(shop.first_answer("/hello").await.status, 500);

    let own = Credentials::issue(&shop).await;
    for method in ["GET", "POST", "DELETE"] {
        let answer = own.api.control(method, &format!("/orphans?namespace={}", shop.name), b"").await;
        assert_eq!(answer.status, 403, "{method}");
    }
    assert!(platform.cli("archive orphans").await.ok().contains(&shop.name));
    assert!(shop.cli("archive purge").await.ok().contains("kept 1 that Packages name"));
    assert!(platform.cli("archive attach -A").await.ok().contains("Attached 1 archives"));
    shop.until_answers_after("/hello", &[500], "back").await;

    delete(&platform, &shop.name).await;
    assert!(shop.cli("archive purge").await.ok().contains("Deleted 1 archives"));
    assert_eq!(platform.cli("archive orphans -o json").await.ok().trim(), "[]");
}
