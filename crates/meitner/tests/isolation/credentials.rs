//! What `tenant kubeconfig` gives, and when it ends.

use http::{Request, Response};
use http_body_util::BodyExt;
use kube::client::Body;
use meitner_testkit::{Tenant, check, default_timeout, eventually, path, setup};
use serde_json::{Value, json};

use crate::{Credentials, greeter};

#[tokio::test]
async fn a_kubeconfig_works_inside_its_namespace_alone() {
    let platform = setup!().start().await;
    let (shop, other) = (greeter(&platform, "shop").await, platform.tenant("other").await);
    other.create("Secret", "db", json!({"stringData": {"password": "sesame"}})).await;
    let own = Credentials::issue(&shop).await;
    let cli = async |line: &str| platform.cli_as(&own.file, &line.split(' ').collect::<Vec<_>>()).await;

    let code = shop.code("binary", "#!/bin/sh\nprintf mine\n");
    cli(&format!("fn create --name mine --env binary --code {code}")).await.ok();
    assert!(cli("fn test --name mine").await.ok().contains("mine"));
    let namespace = format!("/api/v1/namespaces/{}", shop.name);
    let before = own.api.get(&namespace).await;

    for line in [
        "tenant set --max-instances 999",
        "tenant set --hosts a.example",
        "tenant disable",
        "tenant kubeconfig",
    ] {
        cli(&format!("{line} -n {}", shop.name)).await.failed();
    }
    let claim = json!({
        "apiVersion": "fission.io/v1", "kind": "FissionTenant",
        "metadata": {"name": "mine"}, "spec": {"namespace": other.name},
    });
    let labels = json!({"metadata": {"labels": {"a": "b"}}});
    let new_namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "new"}});
    let refused = [
        ("PATCH", namespace.clone(), labels.clone()),
        ("PUT", namespace.clone(), before.clone()),
        ("DELETE", namespace.clone(), Value::Null),
        ("POST", "/api/v1/namespaces".into(), new_namespace),
        ("GET", "/api/v1/namespaces".into(), Value::Null),
        ("GET", format!("/api/v1/namespaces/{}", other.name), Value::Null),
        ("GET", "/api/v1/secrets".into(), Value::Null),
        ("GET", "/api/v1/events".into(), Value::Null),
        ("GET", "/apis/fission.io/v1/functions?watch=true".into(), Value::Null),
        ("POST", "/apis/fission.io/v1/fissiontenants".into(), claim),
        ("GET", other.path("secrets/db"), Value::Null),
        ("PATCH", other.path("secrets/db"), labels),
        ("DELETE", other.path("secrets"), Value::Null),
    ];
    for (method, path, body) in refused {
        let answer = own.api.send(method, &path, &body).await;
        assert_eq!(answer.status, 403, "{method} {path}: {answer:?}");
    }
    let smuggled =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "x", "namespace": other.name}});
    assert_eq!(own.api.send("POST", &shop.path("secrets"), &smuggled).await.status, 400);
    assert_eq!(platform.api.get(&namespace).await, before);
    assert_eq!(platform.api.list(&other.path("secrets")).await.len(), 1);
}

/// A followed log and a watch.
async fn open_streams(tenant: &Tenant<'_>, credentials: &Credentials) -> Vec<Response<Body>> {
    let log = format!("/v1/tenants/{}/functions/hello/logs?follow=true", tenant.name);
    let mut streams = Vec::new();
    for path in [log, tenant.path("configmaps?watch=true")] {
        let stream = credentials.api.open(Request::get(path).body(Vec::new()).unwrap()).await.unwrap();
        assert_eq!(stream.status(), 200);
        streams.push(stream);
    }
    streams
}

async fn assert_ended(namespace: &str, credentials: &Credentials, streams: Vec<Response<Body>>) {
    for stream in streams {
        drop(
            tokio::time::timeout(default_timeout(), stream.into_body().collect())
                .await
                .expect("a stream goes on"),
        );
    }
    assert_eq!(credentials.api.send("GET", &path(namespace, "functions"), &Value::Null).await.status, 401);
    assert_eq!(credentials.api.control("GET", &format!("/tenants/{namespace}"), b"").await.status, 401);
}

#[tokio::test]
async fn a_kubeconfig_ends_when_revoked_and_with_its_namespace() {
    let platform = setup!().start().await;
    let (shop, other) = (greeter(&platform, "shop").await, platform.tenant("other").await);
    let (first, foreign) = (Credentials::issue(&shop).await, Credentials::issue(&other).await);
    let streams = open_streams(&shop, &first).await;
    shop.cli("tenant kubeconfig --revoke").await.ok();
    assert_ended(&shop.name, &first, streams).await;
    let refusal = platform.cli_as(&first.file, &["fn", "log", "--name", "hello"]).await.failed();
    assert!(refusal.contains("revoked"), "{refusal}");
    foreign.api.list(&other.path("functions")).await;

    let second = Credentials::issue(&shop).await;
    let archives = format!("/tenants/{}/archives", shop.name);
    second.api.control("POST", &archives, b"code").await.ok();
    let streams = open_streams(&shop, &second).await;
    let namespace = format!("/api/v1/namespaces/{}", shop.name);
    platform.api.delete(&namespace).await;
    eventually("the namespace to go", async || check(platform.api.find(&namespace).await, Option::is_none))
        .await;
    shop.cli("tenant enable").await.ok();
    assert_ended(&shop.name, &second, streams).await;
    assert_eq!(Credentials::issue(&shop).await.api.control("GET", &archives, b"").await.ok(), "[]");
}

async fn listed(tenant: &Tenant<'_>) -> Value {
    serde_json::from_str(&tenant.cli("tenant kubeconfig --list -o json").await.ok()).unwrap()
}

#[tokio::test]
async fn one_credential_is_revoked_alone_with_its_streams_and_transfers() {
    // More than the sockets' buffers hold.
    const SIZE: usize = 48 << 20;
    let platform = setup!().start().await;
    let (shop, other) = (greeter(&platform, "shop").await, platform.tenant("other").await);
    let ada = Credentials::issue_with(&shop, "--name ada").await;
    let bob = Credentials::issue_with(&shop, "--name bob --expires never").await;
    let namesake = Credentials::issue_with(&other, "--name ada").await;
    let all = listed(&shop).await;
    let time = |field: &str| all[0][field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert_eq!(time("expires").duration_since(time("created")).as_hours(), 90 * 24);
    assert_eq!([&all[1]["name"], &all[1]["expires"]], [&json!("bob"), &Value::Null]);
    assert!(!all.to_string().contains(&ada.token));

    let archives = format!("/tenants/{}/archives", shop.name);
    let stored = ada.api.control("POST", &archives, &vec![0; SIZE]).await.json();
    let download = Request::get(format!("/v1{archives}/{}", stored["id"].as_str().unwrap()));
    let download = ada.api.open(download.body(Vec::new()).unwrap()).await.unwrap();
    let (ended, mut kept) = (open_streams(&shop, &ada).await, open_streams(&shop, &bob).await);

    for flags in ["--revoke --name=", "--revoke --name eve", "--revoke --list", "--name bob", "--expires 0s"]
    {
        shop.cli(&format!("tenant kubeconfig {flags}")).await.failed();
    }
    assert_eq!(listed(&shop).await, all);
    shop.cli("tenant kubeconfig --revoke --name ada").await.ok();

    assert_ended(&shop.name, &ada, ended).await;
    assert!(download.into_body().collect().await.is_err());
    assert_eq!(listed(&shop).await, json!([all[1]]));
    namesake.api.list(&other.path("functions")).await;
    bob.api.create(&shop.path("configmaps"), json!({"metadata": {"name": "later"}})).await;
    let event = kept[1].body_mut().frame().await.unwrap().unwrap().into_data().unwrap();
    assert!(event.starts_with(br#"{"type":"ADDED""#), "{event:?}");
}

#[tokio::test]
async fn a_credential_expires_with_its_streams() {
    let platform = setup!().start().await;
    let shop = greeter(&platform, "shop").await;
    let lasting = Credentials::issue(&shop).await;
    let brief = Credentials::issue_with(&shop, "--name brief --expires 10s").await;
    let streams = open_streams(&shop, &brief).await;

    assert_ended(&shop.name, &brief, streams).await;
    assert!(platform.cli_as(&brief.file, &["fn", "list"]).await.failed().contains("expired"));
    let table = shop.cli("tenant kubeconfig --list").await.ok();
    assert!(table.lines().any(|line| line.starts_with("brief") && line.contains("expired")), "{table}");
    lasting.api.list(&shop.path("functions")).await;
}
