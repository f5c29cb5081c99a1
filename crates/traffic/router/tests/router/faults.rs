//! Instances that are missing, slow or broken.

use std::time::Duration;

use meitner_dispatch::{Address, Outcome::*, Reason, Refusal};
use serde_json::json;
use tokio::net::UnixListener;

use crate::{
    wire::{OK, Wire, soon},
    world::World,
};

#[tokio::test]
async fn refusals_become_fissions_errors_without_their_cause() {
    let world = World::new().await;
    let pool = world.function("shop", "f", json!({})).await;
    world.route("shop", "f", json!({"relativeurl": "/f"})).await;
    let why = || "Traceback".into();
    for (refusal, failure, retry_after) in [
        (Refusal::Failed { why: why() }, "500 specialization_failed", ""),
        (
            Refusal::Busy { why: why(), retry_after: Duration::from_millis(2500) },
            "429 capacity_exceeded",
            "3",
        ),
        (Refusal::OverLimit { why: why() }, "429 tenant_instance_limit", "1"),
    ] {
        *pool.refusal.lock() = Some(refusal);
        let response = world.ask("GET /f", &[]).await;
        assert_eq!([response.failure(), response.field("retry-after")], [failure, retry_after]);
        assert_eq!(response.field("x-fission-component"), "executor");
        assert_eq!(response.json()["requestId"], response.field("x-fission-request-id"));
        assert!(!response.body.contains("Traceback"));
    }
    assert_eq!(world.totals("f", "f").errors, 3);
}

#[tokio::test]
async fn a_request_that_was_never_sent_goes_elsewhere_with_its_body() {
    let (world, folder) = (World::new().await, tempfile::tempdir().unwrap());
    let pool = world.function("shop", "f", json!({})).await;
    world.route("shop", "f", json!({"relativeurl": "/f"})).await;
    let listeners = ["first", "second"].map(|name| UnixListener::bind(folder.path().join(name)).unwrap());
    ["missing", "first", "second"].iter().for_each(|name| pool.add(Address::Unix(folder.path().join(name))));
    // The first dies between the requests, and leaves the router a stale connection.
    for listener in listeners {
        let mut caller = world.start("POST /f", &["Content-Length: 4"], "data").await;
        let mut function = Wire::new(soon(listener.accept()).await.unwrap().0);
        assert_eq!(function.message().await.body, "data");
        function.send(OK).await;
        assert_eq!(caller.message().await.body, "ok");
    }
    assert_eq!(pool.outcomes(4).await, [Broken, Fine, Broken, Fine]);
}

#[tokio::test]
async fn when_a_kept_connection_closes_only_a_safe_request_is_repeated() {
    let world = World::new().await;
    let instance = world.instance("f", json!({}), json!({"relativeurl": "/f"})).await;
    let mut caller = world.start("GET /f", &[], "").await;
    let mut function = instance.accept().await;
    function.message().await;
    function.send(OK).await;
    caller.message().await;

    let mut caller = world.start("GET /f", &[], "").await;
    function.message().await;
    drop(function);
    let mut function = instance.accept().await;
    function.message().await;
    function.send(OK).await;
    assert_eq!(caller.message().await.body, "ok");

    let mut caller = world.start("POST /f", &[], "").await;
    function.message().await;
    drop(function);
    assert_eq!(caller.message().await.failure(), "500 function_error");
    assert_eq!(instance.pool.outcomes(3).await, [Fine, Fine, Broken]);
}

#[tokio::test]
async fn bytes_after_a_response_never_answer_the_next_caller() {
    let world = World::new().await;
    let instance =
        world.instance("f", json!({}), json!({"relativeurl": "/f", "methods": ["GET", "HEAD"]})).await;
    let mut caller = world.start("HEAD /f", &[], "").await;
    let mut function = instance.accept().await;
    function.message().await;
    function.send(OK.strip_suffix("ok").unwrap()).await;
    assert_eq!(caller.head().await.unwrap().field("content-length"), "2");
    assert_eq!(function.rest().await, "");

    let mut caller = world.start("GET /f", &[], "").await;
    let mut function = instance.accept().await;
    function.message().await;
    function.send("HTTP/1.0 500 Oops\r\n\r\nuntil close").await;
    drop(function);
    let response = caller.message().await;
    assert_eq!((response.status(), &*response.body), (500, "until close"));
    assert_eq!(instance.pool.outcomes(2).await, [Fine, ServerError(500)]);
}

#[tokio::test]
async fn timeouts_blame_the_instance_unless_the_caller_is_slow() {
    let world = World::new().await;
    let slow = world.instance("slow", json!({"functionTimeout": 1}), json!({"relativeurl": "/slow"})).await;
    let fed = world.instance("fed", json!({"functionTimeout": 1}), json!({"relativeurl": "/fed"})).await;
    let idle = json!({"streaming": {"idleTimeoutSeconds": 1}});
    let _quiet = world.instance("quiet", idle, json!({"relativeurl": "/quiet"})).await;
    let callers = [
        (world.start("GET /slow", &[], "").await, "504 function_timeout"),
        (
            world.start("POST /fed", &["Content-Length: 90000"], &"x".repeat(9000)).await,
            "504 function_timeout",
        ),
        // A small body is awaited without a lease, so this one adds no outcome.
        (world.start("POST /fed", &["Content-Length: 9"], "half").await, "504 function_timeout"),
        (world.start("GET /quiet", &[], "").await, "504 stream_idle"),
    ];
    tokio::join!(async { drop(fed.accept().await.rest().await) }, async {
        for (mut caller, failure) in callers {
            assert_eq!(caller.message().await.failure(), failure);
        }
    });
    assert_eq!([slow.pool.outcomes(1).await, fed.pool.outcomes(1).await], [[TimedOut], [Interrupted]]);
}

#[tokio::test]
async fn a_caller_who_hangs_up_frees_the_lease_and_is_counted() {
    let world = World::new().await;
    let instance = world.instance("f", json!({}), json!({"relativeurl": "/f"})).await;
    let caller = world.start("GET /f", &[], "").await;
    let mut function = instance.accept().await;
    function.message().await;
    drop(caller);
    assert_eq!(function.rest().await, "");
    drop(function);
    assert_eq!(instance.pool.outcomes(1).await, [Abandoned]);
    assert_eq!(world.of("shop").metrics().series[0].calls[0].code, 499);
}

#[tokio::test]
async fn a_call_whose_caller_left_holds_its_lease_until_it_answers_or_overruns() {
    let world = World::new().await;
    for (name, timeout, answer, outcome) in
        [("done", 600, "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", Fine), ("stuck", 1, "", TimedOut)]
    {
        let route = json!({"relativeurl": format!("/{name}")});
        let instance = world.instance(name, json!({"functionTimeout": timeout}), route).await;
        let caller = world.start(&format!("GET /{name}"), &[], "").await;
        let mut function = instance.accept().await;
        function.message().await;
        drop(caller);
        assert_eq!(function.rest().await, "");
        function.send(answer).await;
        assert_eq!(instance.pool.outcomes(1).await, [outcome]);
    }
}

#[tokio::test]
async fn an_error_says_whether_the_request_was_sent() {
    let (world, folder) =
        (World::with(Default::default(), Duration::ZERO, |_| ()).await, tempfile::tempdir().unwrap());
    let shop = world.tenancy.tenant("shop").unwrap();
    let call = async |function| {
        let error = world.invoke(&shop, function).await.error.unwrap();
        assert_eq!(error.is_retryable(), !error.sent);
        (error.reason, error.sent)
    };
    let pool = world.function("shop", "absent", json!({})).await;
    *pool.refusal.lock() = Some(Refusal::Failed { why: "no room".into() });
    assert_eq!(call("absent").await, (Reason::SpecializationFailed, false));
    pool.add(Address::Unix(folder.path().join("missing")));
    assert_eq!(call("absent").await, (Reason::DialError, false));

    let instance = world.instance("f", json!({}), json!({"relativeurl": "/f"})).await;
    let read = async || {
        let mut function = instance.accept().await;
        function.message().await;
        function
    };
    assert_eq!(tokio::join!(call("f"), async { drop(read().await) }).0, (Reason::FunctionError, true));
    let remove = async { (read().await, world.set_managed("shop", false).await) };
    assert_eq!(tokio::join!(call("f"), remove).0, (Reason::TenantUnavailable, true));
    assert_eq!(call("f").await, (Reason::TenantUnavailable, false));
}
