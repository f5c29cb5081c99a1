//! What a function sees of a request.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use kube::api::Patch;
use meitner_dispatch::{Body, Invoker, Totals};
use meitner_router::{RequestSpan, Settings, SpanSink, TraceContext, TrustedProxy};
use parking_lot::Mutex;
use serde_json::json;

use crate::{wire::Message, world::World};

#[tokio::test]
async fn a_function_gets_fissions_headers_and_no_forged_ones() {
    let world = World::new().await;
    world.echo("shop", "user").await;
    world.route("shop", "user", json!({"relativeurl": "/u/{userId}"})).await;
    let sent = [
        "X-Fission-Function-Name: forged",
        "X_Fission_Params_Userid: forged",
        "X-Fission-Timer-Name: forged",
        "Connection: x-private",
        "X-Private: forged",
        "X-Forwarded-For: 192.0.2.1",
        "Authorization: Basic abc",
        "X-Fission-Request-Id: mine",
    ];
    let seen = world.echoed("GET /u/a%20b%0D%0Ac?q=%2F", &sent).await;
    assert_eq!(seen.line(), "GET /?q=%2F HTTP/1.1");
    assert!(!seen.head.contains("forged"), "{}", seen.head);
    for (name, value) in [
        ("x-fission-function-name", "user"),
        ("x-fission-function-namespace", "shop"),
        ("x-fission-params-userid", "a b%0D%0Ac"),
        ("x-fission-full-url", "/u/a%20b%0D%0Ac?q=%2F"),
        ("x-fission-request-id", "mine"),
        ("x-forwarded-for", "127.0.0.1"),
        ("forwarded", "host=localhost:8888;"),
        ("x-forwarded-host", "localhost:8888"),
        ("authorization", "Basic abc"),
    ] {
        assert_eq!(seen.field(name), value, "{name}");
    }
    let response = world.ask("GET /u/a", &["X-Fission-Request-Id: not fit"]).await;
    let id = response.field("x-fission-request-id");
    assert!(id.len() == 36 && response.body.contains(&id), "{response:?}");
    assert_eq!([response.field("x-content-type-options"), response.field("vary")], ["nosniff", "Origin"]);
    assert_eq!([world.who("PUT /u/a").await, world.who("GET /u/a/").await], ["405", "404"]);
}

#[tokio::test]
async fn prefixes_are_trimmed_and_never_expose_specialize() {
    let world = World::new().await;
    world.echo("shop", "f").await;
    let to_f = json!({"type": "name", "name": "f"});
    world.route("shop", "f", json!({"prefix": "/api"})).await;
    world.route("shop", "tree", json!({"prefix": "/tree/", "functionref": to_f})).await;
    world.route("shop", "keep", json!({"prefix": "/v2", "keepPrefix": true, "functionref": to_f})).await;
    for (sent, seen) in [
        ("/api", "/"),
        ("/api/", "/"),
        ("/%61pi/a%20b?x", "/a%20b?x"),
        ("/api%2Fa", "/a"),
        ("/tree/a/b", "/a/b"),
        ("/v2/a", "/v2/a"),
    ] {
        assert_eq!(world.echoed(&format!("GET {sent}"), &[]).await.line(), format!("GET {seen} HTTP/1.1"));
    }
    for path in
        ["/api/specialize", "/tree/v2/%73pecialize", "/api/x/../specialize", "/v2/specialize", "/apix"]
    {
        assert_eq!(world.who(&format!("POST {path}")).await, "404", "{path}");
    }
}

async fn behind(proxy: &str) -> World {
    let proxies = [proxy.parse::<TrustedProxy>().unwrap()];
    World::with(Settings::default(), Duration::ZERO, |public| public.trusted_proxies = proxies.into()).await
}

#[tokio::test]
async fn only_a_trusted_proxy_can_say_where_a_request_came_from() {
    let sent = [
        "Forwarded: for=192.0.2.1;proto=https",
        "X-Forwarded-For: 192.0.2.1",
        "X-Forwarded-Host: a.example",
        "X-Forwarded-Proto: https",
        "X-Forwarded-Port: 443",
        "X-Forwarded-User: admin",
        "X_Forwarded_For: forged",
    ];
    let own = ["host=localhost:8888;", "127.0.0.1", "localhost:8888", "http", "", ""];
    let relayed = ["for=192.0.2.1;proto=https", "192.0.2.1, 127.0.0.1", "a.example", "https", "443", "admin"];
    for (world, expected) in
        [(World::new().await, own), (behind("10.0.0.0/8").await, own), (behind("127.0.0.1").await, relayed)]
    {
        world.echo("shop", "f").await;
        world.route("shop", "f", json!({"relativeurl": "/f"})).await;
        let seen = world.echoed("GET /f", &sent).await;
        let names = sent.map(|field| field.split_once(':').unwrap().0.to_lowercase());
        assert_eq!(names[..6].iter().map(|name| seen.field(name)).collect::<Vec<_>>(), expected);
        assert_eq!(seen.head.contains("192.0.2.1"), expected == relayed, "{}", seen.head);
        assert!(!seen.head.contains("forged"), "{}", seen.head);
    }
}

#[tokio::test]
async fn a_function_can_rebuild_the_callers_url() {
    let world = behind("127.0.0.0/8").await;
    world.echo("shop", "f").await;
    let to_f = json!({"type": "name", "name": "f"});
    world.route("shop", "f", json!({"prefix": "/api"})).await;
    world.route("shop", "tree", json!({"prefix": "/tree/", "functionref": to_f})).await;
    world.route("shop", "keep", json!({"prefix": "/v2", "keepPrefix": true, "functionref": to_f})).await;
    world.route("shop", "page", json!({"relativeurl": "/{name:.*}.html", "functionref": to_f})).await;
    let forged = ["X-Forwarded-Prefix: /forged", "X_Forwarded_Prefix: /forged", "X_Forwarded-Proto: forged"];
    for (path, prefix) in [
        ("/api", "/api"),
        ("/api/", "/api"),
        ("/%61pi/a/b?x", "/%61pi"),
        ("/api%2Fa", "/api"),
        ("/tree/a", "/tree"),
        ("/v2/a", ""),
        ("/a%20b.html", "/a%20b.html"),
        ("//a.html", "/a.html"),
    ] {
        let seen = world.echoed(&format!("GET Shop.localhost:81{path}"), &forged).await;
        let fields = ["host", "x-forwarded-proto", "x-forwarded-prefix"].map(|name| seen.field(name));
        assert_eq!(fields, ["Shop.localhost:81", "http", prefix], "{path}");
        assert_eq!(seen.head.contains("X-Forwarded-Prefix"), !prefix.is_empty(), "{path}");
        assert!(!seen.head.contains("forged"), "{}", seen.head);
    }
    for (sent, scheme) in [
        ("X-Forwarded-Proto: HTTPS, http", "https"),
        ("X-Forwarded-Proto: wss", "https"),
        ("X-Forwarded-Proto: other", "http"),
        ("Forwarded: for=192.0.2.1;Proto=\"https\", proto=http", "https"),
    ] {
        let seen = world.echoed("GET /api", &[sent]).await;
        assert_eq!(seen.field("x-forwarded-proto"), scheme, "{sent}");
        assert_eq!(seen.head.to_lowercase().matches("x-forwarded-proto").count(), 1);
    }
}

#[tokio::test]
async fn encoded_paths_can_be_matched_as_sent() {
    let world =
        World::with(Settings { use_encoded_path: true, ..Settings::default() }, Duration::ZERO, |_| ()).await;
    world.echo("shop", "f").await;
    world.route("shop", "f", json!({"relativeurl": "/f/{key}"})).await;
    assert_eq!(world.echoed("GET /f/a%2Fb", &[]).await.field("x-fission-params-key"), "a%2Fb");
}

#[tokio::test]
async fn weight_zero_gets_nothing_and_counts_survive_an_edit() {
    let world = World::new().await;
    world.echo("shop", "old").await;
    world.echo("shop", "new").await;
    let weights = |old, new| json!({"type": "function-weights", "name": "", "functionweights": {"old": old, "new": new}});
    world.route("shop", "canary", json!({"relativeurl": "/c", "functionref": weights(1, 0)})).await;
    for _ in 0..40 {
        assert_eq!(world.who("GET /c").await, "old");
    }
    let patch = Patch::Merge(json!({"spec": {"functionref": weights(1, 1)}}));
    world.triggers("shop").patch("canary", &Default::default(), &patch).await.unwrap();
    let route = world.route_status("shop", "canary", 2).await;
    assert!(route.live && route.generation == 2);
    let mut new = 0;
    for _ in 0..60 {
        new += u64::from(world.who("GET /c").await == "new");
    }
    assert!((1..60).contains(&new));
    assert_eq!(world.totals("canary", "old"), Totals { calls: 100 - new, errors: 0 });
    assert_eq!(world.totals("canary", "new").calls, new);
}

#[tokio::test]
async fn in_process_callers_may_set_trigger_headers_and_learn_the_cause() {
    let world = World::new().await;
    world.echo("shop", "f").await;
    let request = || {
        let request = Request::post("/").header("x-fission-timer-name", "tick");
        request.header("x-fission-function-name", "forged").body(Body::from(Bytes::from("payload"))).unwrap()
    };
    let shop = world.tenancy.tenant("shop").unwrap();
    let response = world.router.invoke(&shop, "f", "sub?a=1", request()).await.response;
    let content = response.collect().await.unwrap().to_bytes();
    let seen = Message { head: String::from_utf8(content.into()).unwrap(), body: String::new() };
    assert_eq!(seen.line(), "POST /sub?a=1 HTTP/1.1");
    assert_eq!([seen.field("x-fission-timer-name"), seen.field("x-fission-function-name")], ["tick", "f"]);
    assert_eq!(seen.field("x-fission-full-url"), "/fission-function/shop/f/sub?a=1");
    assert!(seen.head.ends_with("\r\n\r\npayload"));
    for (function, path, cause, is_retryable) in [
        ("g", "/", "no function \"g\"", true),
        ("f", "/a b", "not a URL path", false),
        ("f", "/specialize", "keeps this path", false),
    ] {
        let error = world.router.invoke(&shop, function, path, request()).await.error.unwrap();
        assert!(error.cause.contains(cause), "{cause}");
        assert_eq!((error.sent, error.is_retryable()), (false, is_retryable), "{cause}");
    }
}

#[derive(Default)]
struct Spans(Mutex<Vec<RequestSpan>>);

impl SpanSink for Spans {
    fn sample(&self, parent: Option<&TraceContext>) -> bool {
        parent.is_some_and(|parent| parent.sampled)
    }

    fn record(&self, span: RequestSpan) {
        self.0.lock().push(span);
    }
}

#[tokio::test]
async fn trace_context_is_passed_on_and_a_sampled_request_gets_a_span() {
    let spans = Arc::new(Spans::default());
    let settings = Settings { spans: Some(spans.clone()), ..Settings::default() };
    let world = World::with(settings, Duration::ZERO, |_| ()).await;
    world.echo("shop", "f").await;
    world.route("shop", "f", json!({"relativeurl": "/f"})).await;
    let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-0";
    let unsampled = world.echoed("GET /f", &[&format!("traceparent: {parent}0")]).await;
    assert_eq!(unsampled.field("traceparent"), format!("{parent}0"));
    let sampled = world.echoed("GET /f", &[&format!("traceparent: {parent}1")]).await;
    let [span] = &spans.0.lock().clone()[..] else { panic!("one request was sampled") };
    assert_eq!(sampled.field("traceparent"), span.context.to_string());
    assert_eq!(hex::encode(span.context.trace_id), parent[3..35]);
    assert_eq!(hex::encode(span.parent_span_id.unwrap()), parent[36..52]);
    assert_eq!((&*span.path, span.cold_start), ("/f", Duration::ZERO));
}
