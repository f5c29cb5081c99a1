//! `fn describe` names the first broken link, the cause and the cure.

use meitner_control_api::{Health, Link};
use meitner_testkit::{Tenant, check, eventually, setup, zip};
use serde_json::json;

use crate::HELLO;

/// Polls until the first link that is not fine is of this `kind` and `health`, and names the `cause`.
async fn expect(tenant: &Tenant<'_>, function: &str, health: Health, [kind, cause, cure]: [&str; 3]) {
    let what = format!("describe to blame the {kind} of {function} for {cause:?}");
    let (link, output) = eventually(&what, async || {
        let output = tenant.cli(&format!("fn describe --name {function} -o json")).await;
        let links: Vec<Link> = serde_json::from_str(&output.stdout).map_err(|_| format!("{output:?}"))?;
        let first = links.into_iter().find(|link| link.health != Health::Fine);
        let first = first.filter(|it| it.health == health && it.kind == kind && it.detail.contains(cause));
        Ok((first.ok_or_else(|| output.stdout.clone())?, output))
    })
    .await;
    assert!(link.cure.as_ref().is_some_and(|it| it.contains(cure)), "{link:?} should name {cure:?}");
    assert_eq!(output.is_ok(), health != Health::Broken, "{output:?}");
}

async fn is_broken(tenant: &Tenant<'_>, function: &str, kind_cause_cure: [&str; 3]) {
    expect(tenant, function, Health::Broken, kind_cause_cure).await;
}

async fn set_package(tenant: &Tenant<'_>, name: &str, spec: serde_json::Value) {
    tenant.patch(&format!("packages/{name}"), json!({"spec": spec})).await;
}

#[tokio::test]
async fn what_is_missing_or_wrong_in_the_resources() {
    let platform = setup!().start().await;
    let stranger = platform.namespace("stranger").await;
    is_broken(&stranger, "any", ["tenant", "not a tenant", "tenant enable"]).await;

    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    is_broken(&shop, "absent", ["function", "does not exist", "fn create"]).await;

    for (name, field, kind) in
        [("no-secret", "secrets", "secret generic"), ("no-config", "configmaps", "configmap")]
    {
        let spec = json!({field: [{"name": "keys", "namespace": shop.name}]});
        shop.declare_function(name, "python", HELLO, spec).await;
        is_broken(
            &shop,
            name,
            ["function", "\"keys\" does not exist", &format!("{kind} -n {} keys", shop.name)],
        )
        .await;
    }

    shop.declare_function("no-env", "cobol", HELLO, json!({})).await;
    is_broken(&shop, "no-env", ["environment", "does not exist", "env create"]).await;
    let text = shop.cli("fn describe --name no-env").await.failed();
    let marked: Vec<_> = text.lines().filter(|line| line.starts_with("BROKEN")).collect();
    assert_eq!(marked, ["BROKEN  environment cobol: does not exist"], "{text}");

    let runtime = json!({"image": "example.test/cobol"});
    shop.create("Environment", "cobol", json!({"spec": {"version": 3, "runtime": runtime}})).await;
    is_broken(&shop, "no-env", ["environment", "example.test/cobol", "--image"]).await;

    shop.declare_function("no-package", "python", HELLO, json!({})).await;
    platform.api.delete(&shop.path("packages/no-package")).await;
    is_broken(&shop, "no-package", ["package", "does not exist", "pkg create"]).await;

    shop.declare_function("empty", "python", HELLO, json!({})).await;
    set_package(&shop, "empty", json!({"deployment": null})).await;
    is_broken(&shop, "empty", ["package", "has no archive", "pkg update"]).await;

    // Both store their object, whatever they say about its state.
    shop.cli("fn run-container --name boxed --image example.test/box --port 80").await;
    shop.cli("route create --name boxed --function boxed --url /boxed").await;
    is_broken(&shop, "boxed", ["function", "needs a Kubernetes cluster", "Kubernetes"]).await;

    shop.declare_function("hidden", "python", HELLO, json!({})).await;
    shop.patch("httptriggers/hidden", json!({"spec": {"relativeurl": "/hidden/{id:[}"}})).await;
    is_broken(&shop, "hidden", ["route", "/hidden/{id:[}", "route update"]).await;
    platform.api.delete(&shop.path("httptriggers/hidden")).await;
    expect(&shop, "hidden", Health::Notice, ["route", "only triggers", "route create"]).await;

    let closed = json!({"metadata": {"annotations": {"meitner/max-instances": "0"}}});
    platform.api.patch(&format!("/api/v1/namespaces/{}", shop.name), closed).await;
    is_broken(&shop, "hidden", ["tenant", "meitner/max-instances is 0", "--max-instances NUMBER"]).await;
}

#[tokio::test]
async fn what_goes_wrong_in_building_loading_and_running() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;

    shop.declare_function("typo", "python", "def main(:\n", json!({})).await;
    shop.until_status("/typo", 500).await;
    is_broken(&shop, "typo", ["instance", "SyntaxError", "--code"]).await;
    let file = shop.code("python", HELLO);
    shop.cli(&format!("fn update --name typo --code {file}")).await.ok();
    assert_eq!(shop.call("/typo").await.ok(), "hello");
    expect(&shop, "typo", Health::Notice, ["instance", "with status 500", "fn logs"]).await;

    shop.function("fine", "python", HELLO, "").await;
    let text = eventually("a sound chain", async || {
        check(shop.cli("fn describe --name fine").await, |it| {
            it.stdout.lines().all(|it| it.starts_with("ok "))
        })
    });
    let text = text.await.ok();
    let kinds: Vec<_> = text.lines().map(|line| line.split_whitespace().nth(1).unwrap()).collect();
    assert_eq!(kinds, ["tenant", "route", "function", "package", "environment", "instance"]);

    shop.declare_function("no-entry", "python", "def other(): pass", json!({})).await;
    shop.until_status("/no-entry", 500).await;
    is_broken(&shop, "no-entry", ["instance", "no function 'main'", "--entrypoint"]).await;

    let sleeps = "import time\ndef main(): time.sleep(600)";
    shop.declare_function("slow", "python", sleeps, json!({"functionTimeout": 1})).await;
    shop.until_status("/slow", 504).await;
    is_broken(&shop, "slow", ["instance", "timed out", "--fntimeout"]).await;

    shop.declare_function("dies", "python", "import os\ndef main(): os._exit(3)", json!({})).await;
    eventually("the crashes to be noticed", async || {
        assert_eq!(shop.first_answer("/dies").await.status, 500);
        check(shop.cli("fn describe --name dies").await, |output| output.stdout.contains("keep ending"))
    })
    .await;
    is_broken(&shop, "dies", ["instance", "exited with code 3", "fn update"]).await;

    // Too large for a literal, so it is uploaded.
    platform.setup.write("big.zip", zip(&[("main.py", HELLO.as_bytes()), ("padding", &[0; 300_000])]));
    shop.cli("fn create --name swapped --env python --deploy big.zip --entrypoint main.main --url /swapped")
        .await
        .ok();
    let package = shop.get("functions/swapped").await["spec"]["package"]["packageref"]["name"].take();
    let checksum = json!({"type": "sha256", "sum": "0".repeat(64)});
    set_package(&shop, package.as_str().unwrap(), json!({"deployment": {"checksum": checksum}})).await;
    shop.until_status("/swapped", 500).await;
    is_broken(&shop, "swapped", ["package", "checksum should be 000", "pkg update"]).await;

    let build = b"#!/bin/sh\necho the cupboard is bare\nexit 1\n";
    platform.setup.write("src.zip", zip(&[("main.py", HELLO.as_bytes()), ("build.sh", build)]));
    let flags = "--src src.zip --buildcmd ./build.sh --entrypoint main.main --url /unbuilt";
    shop.cli(&format!("fn create --name unbuilt --env python {flags}")).await;
    is_broken(&shop, "unbuilt", ["package", "the cupboard is bare", "--src"]).await;
}
