//! Every route beside the resource API, with the right credentials and with each kind of wrong ones.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::Request;
use meitner_control_api::{CALL_HEADER, Call, base_path, encode_header};
use meitner_testkit::{Answer, Api, Latch, Router, check, eventually, setup};
use ring::{digest, hkdf, hmac};
use serde_json::Value;

use crate::{Credentials, greeter};

async fn status_of(api: &Api, method: &str, path: &str) -> u16 {
    let call = encode_header(&Call { method: "GET".into(), path: "/".into(), headers: Vec::new() });
    let request = Request::builder().method(method).uri(path).header(CALL_HEADER, call);
    api.open(request.body(Vec::new()).unwrap()).await.unwrap().status().as_u16()
}

#[tokio::test]
async fn each_route_admits_its_own_tenant_alone() {
    let platform = setup!().start().await;
    let (shop, other) = (greeter(&platform, "shop").await, platform.tenant("other").await);
    let revoked = Credentials::issue(&shop).await;
    shop.cli("tenant kubeconfig --revoke").await.ok();
    let (own, foreign) = (Credentials::issue(&shop).await, Credentials::issue(&other).await);
    let nobody = Credentials::none(&platform).await;
    let latch = Latch::new().await;
    latch.package(&shop, "slow").await;
    let _building = latch.reached().await;

    for base in [base_path("meitner"), "/v1".to_owned()] {
        let stored = own.api.control("POST", &format!("/tenants/{}/archives", shop.name), b"code").await;
        let archive = format!("/archives/{}", stored.json()["id"].as_str().unwrap());
        let in_own_namespace = format!("{base}/tenants/{}{archive}", other.name);
        for method in ["GET", "DELETE"] {
            assert_eq!(status_of(&foreign.api, method, &in_own_namespace).await, 404, "{method}");
        }
        let routes = [
            ("GET", ""),
            ("GET", "/activity"),
            ("POST", "/functions/hello/prepare"),
            ("POST", "/functions/hello/invoke"),
            ("GET", "/functions/hello/logs"),
            ("GET", "/functions/hello/diagnosis"),
            ("GET", "/packages/slow/log"),
            ("GET", "/archives"),
            ("POST", "/archives"),
            ("GET", &archive),
            ("DELETE", &archive),
        ];
        for (method, rest) in routes {
            let path = format!("{base}/tenants/{}{rest}", shop.name);
            for (caller, expected) in [(&nobody, 401), (&revoked, 401), (&foreign, 403), (&own, 200)] {
                assert_eq!(status_of(&caller.api, method, &path).await, expected, "{method} {path}");
            }
            // A refusal does not tell whether a namespace exists.
            assert_eq!(status_of(&foreign.api, method, &format!("{base}/tenants/absent{rest}")).await, 403);
        }
        for rest in ["/tenants", "/explain?method=GET&url=/hello"] {
            for (caller, expected) in [(&nobody, 401), (&revoked, 401), (&own, 200)] {
                assert_eq!(status_of(&caller.api, "GET", &format!("{base}{rest}")).await, expected, "{rest}");
            }
        }
        for (method, rest) in [("POST", "?name=ada"), ("GET", ""), ("DELETE", "/ada"), ("DELETE", "")] {
            let path = |tenant: &str| format!("{base}/tenants/{tenant}/credentials{rest}");
            for (caller, expected) in [(&nobody, 401), (&revoked, 401), (&foreign, 403), (&own, 403)] {
                assert_eq!(status_of(&caller.api, method, &path(&shop.name)).await, expected, "{method}");
            }
            assert_eq!(status_of(&platform.api, method, &path("default")).await, 200, "{method}");
        }
    }

    let names = async |api: &Api| {
        let tenants = api.control("GET", "/tenants", b"").await.json();
        tenants
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["name"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(names(&foreign.api).await, [&*other.name]);
    assert_eq!(names(&platform.api).await, ["default", &other.name, &shop.name]);
    let version = nobody.api.control("GET", "/version", b"").await.ok();
    assert!(version.contains(env!("CARGO_PKG_VERSION")) && !version.contains(&shop.name), "{version}");
    // One machine has no other replica, so no credentials are right here.
    for api in [&nobody.api, &revoked.api, &foreign.api, &own.api, &platform.api] {
        assert_eq!(status_of(api, "POST", &format!("/peer/v1/{}", shop.name)).await, 401);
    }
    let internal = platform.router.get("localhost", &format!("/fission-function/{}/hello", shop.name)).await;
    assert_eq!(internal.status, 404);
}

#[tokio::test]
async fn the_admin_listener_names_a_tenant_only_to_its_owner() {
    let platform = setup!().start().await;
    let (shop, other) = (greeter(&platform, "shop").await, greeter(&platform, "other").await);
    let revoked = Credentials::issue(&shop).await;
    shop.cli("tenant kubeconfig --revoke").await.ok();
    let own = Credentials::issue(&shop).await;
    shop.call("/hello").await.ok();
    other.call("/hello").await.ok();

    let admin = Router::new(&format!("http://{}", platform.server().admin));
    let scrape = async |token: &str| {
        Answer::of(admin.request("GET", "localhost", "/metrics").bearer_auth(token)).await
    };
    let named = |text: String| [&shop.name, &other.name].map(|name| text.contains(name));
    for path in ["/metrics", "/healthz", "/readyz"] {
        assert_eq!(named(admin.get("localhost", path).await.ok()), [false, false], "{path}");
    }
    assert_eq!(scrape(&revoked.token).await.status, 401);
    assert_eq!(named(scrape(&own.token).await.ok()), [true, false]);
    assert_eq!(named(scrape(&platform.token()).await.ok()), [true, true]);
}

#[tokio::test]
async fn storage_on_the_public_port_needs_the_namespaces_signature() {
    const SECRET: &str = "/api/v1/secrets/fission-internal-auth";
    let platform = setup!().start().await;
    let (shop, other) = (platform.tenant("shop").await, platform.tenant("other").await);
    let own = Credentials::issue(&shop).await;
    assert!(!own.api.send("GET", SECRET, &Value::Null).await.is_ok());
    let secret = platform.api.get(SECRET).await["data"]["secret"].take();
    let secret = BASE64_STANDARD.decode(secret.as_str().unwrap()).unwrap();
    let stored = own.api.control("POST", &format!("/tenants/{}/archives", shop.name), b"code").await.json();
    let path = format!("/v1/archive?id={}", stored["id"].as_str().unwrap());

    let signed = async |method: &str, path: &str, key_of: &str, namespace: &str| {
        let purpose = format!("fission-internal-v1:storagesvc:{key_of}");
        let master = hkdf::Salt::new(hkdf::HKDF_SHA256, &[]).extract(&secret);
        let key = hmac::Key::from(master.expand(&[purpose.as_bytes()], hmac::HMAC_SHA256).unwrap());
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
        let body = hex::encode(digest::digest(&digest::SHA256, b""));
        let signature = hmac::sign(&key, format!("{method}\n{path}\n{body}\n{}", now - now % 60).as_bytes());
        let request = platform.router.request(method, "localhost", path);
        let request =
            request.header("x-fission-auth-timestamp", now).header("x-fission-auth-namespace", namespace);
        Answer::of(request.header("x-fission-auth-signature", hex::encode(signature))).await
    };
    for method in ["GET", "HEAD", "POST", "DELETE"] {
        let request = || platform.router.request(method, "localhost", &path);
        assert_eq!(Answer::of(request()).await.status, 401, "{method}");
        assert_eq!(Answer::of(request().bearer_auth(&own.token)).await.status, 401, "{method}");
        assert_eq!(signed(method, &path, &other.name, &shop.name).await.status, 401, "{method}");
    }
    for method in ["GET", "HEAD", "DELETE"] {
        assert_eq!(signed(method, &path, &other.name, &other.name).await.status, 404, "{method}");
    }
    assert_eq!(signed("GET", "/v1/archive", &other.name, &other.name).await.ok(), "[]");
    assert_eq!(signed("GET", &path, &shop.name, &shop.name).await.ok(), "code");
    signed("DELETE", &path, &shop.name, &shop.name).await.ok();
}

#[tokio::test]
async fn a_tenant_cannot_take_all_connections_of_the_control_api() {
    let platform = setup!().start().await;
    let (shop, other) = (greeter(&platform, "shop").await, platform.tenant("other").await);
    let (own, foreign) = (Credentials::issue(&shop).await, Credentials::issue(&other).await);
    let log = format!("/v1/tenants/{}/functions/hello/logs?follow=true", shop.name);
    let mut followed = Vec::new();
    for _ in 0..128 {
        let response = own.api.open(Request::get(&log).body(Vec::new()).unwrap()).await.unwrap();
        assert_eq!(response.status(), 200);
        followed.push(response);
    }
    let refused = own.api.control("GET", "/tenants", b"").await;
    assert_eq!((refused.status, refused.header("retry-after")), (429, "1"), "{refused:?}");
    foreign.api.control("GET", "/tenants", b"").await.ok();
    shop.cli("tenant status").await.ok();
    drop(followed);
    let ask = async || own.api.control("GET", "/tenants", b"").await.ok_or_status(&[429]);
    eventually("room again", async || check(ask().await, Answer::is_ok)).await;
}
