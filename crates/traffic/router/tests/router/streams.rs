//! Bodies that arrive over time, in both directions.

use std::time::Duration;

use http_body_util::BodyExt;
use meitner_dispatch::{InvokeError, Outcome::*, Reason};
use serde_json::json;

use crate::{wire::CHUNKED, world::World};

#[tokio::test]
async fn both_bodies_flow_at_once_and_the_lease_lasts_to_the_last_byte() {
    let world = World::new().await;
    let instance = world.instance("f", json!({}), json!({"relativeurl": "/f"})).await;
    let mut caller = world.start("POST /f", &["Transfer-Encoding: chunked"], "").await;
    let mut function = instance.accept().await;
    function.head().await.unwrap();
    function.send(CHUNKED).await;
    caller.head().await.unwrap();
    for word in ["one", "two"] {
        caller.send(&format!("3\r\n{word}\r\n")).await;
        assert_eq!(function.chunk().await, word);
        function.send(&format!("3\r\n{word}\r\n")).await;
        assert_eq!(caller.chunk().await, word);
    }
    caller.send("0\r\n\r\n").await;
    assert_eq!((&*function.chunk().await, instance.pool.released()), ("", 0));
    function.send("0\r\n\r\n").await;
    assert_eq!((&*caller.chunk().await, instance.pool.outcomes(1).await), ("", vec![Fine]));

    let mut caller = world.start("GET /f", &[], "").await;
    function.message().await;
    function.send(CHUNKED).await;
    caller.head().await.unwrap();
    drop(function);
    assert_eq!(caller.rest().await, "", "a broken stream must not end like a whole one");
    assert_eq!(instance.pool.outcomes(2).await, [Fine, Broken]);
}

#[tokio::test]
async fn large_bodies_arrive_whole() {
    let world = World::new().await;
    world.echo("shop", "f").await;
    world.route("shop", "f", json!({"relativeurl": "/f"})).await;
    let content: String = (0..400_000).map(|number| format!("{number},")).collect();
    let length = format!("Content-Length: {}", content.len());
    let chunks = format!("{:x}\r\n{content}\r\n0\r\n\r\n", content.len());
    for (framing, wire) in [(&*length, &content), ("Transfer-Encoding: chunked", &chunks)] {
        let response = world.start("POST /f", &[framing], wire).await.message().await;
        assert!(response.body.split_once("\r\n\r\n").unwrap().1 == content);
    }
}

#[tokio::test]
async fn a_stream_may_outlive_the_timeout_but_not_fall_silent_for_as_long() {
    let world = World::new().await;
    let instance = world.instance("f", json!({"functionTimeout": 1000}), json!({"relativeurl": "/f"})).await;
    let (mut response, mut function) = world.open_stream(&instance).await;
    for _ in 0..3 {
        tokio::time::pause();
        tokio::time::advance(Duration::from_secs(600)).await;
        tokio::time::resume();
        function.send("1\r\nx\r\n").await;
        assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), "x");
    }
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(1001)).await;
    tokio::time::resume();
    let error = response.frame().await.unwrap().unwrap_err();
    assert_eq!(error.downcast_ref::<InvokeError>().unwrap().reason, Reason::StreamIdle);
    assert_eq!(instance.pool.outcomes(1).await, [TimedOut]);
}

#[tokio::test]
async fn a_websocket_is_tunnelled_and_no_other_upgrade() {
    let world = World::new().await;
    let instance = world.instance("f", json!({}), json!({"relativeurl": "/f"})).await;
    let switch = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nearly";
    let mut caller =
        world.start("GET /f", &["Connection: keep-alive, Upgrade", "Upgrade: WebSocket"], "").await;
    let mut function = instance.accept().await;
    assert_eq!(function.message().await.field("upgrade"), "websocket");
    function.send(switch).await;
    assert_eq!(caller.head().await.unwrap().status(), 101);
    assert_eq!(caller.bytes(5).await, "early");
    caller.send("ping").await;
    assert_eq!((&*function.bytes(4).await, instance.pool.released()), ("ping", 0));
    drop(caller);
    assert_eq!(function.rest().await, "");
    drop(function);
    assert_eq!(instance.pool.outcomes(1).await, [SocketClosed]);

    let mut caller = world.start("GET /f", &["Connection: Upgrade", "Upgrade: h2c"], "").await;
    let mut function = instance.accept().await;
    assert_eq!(function.message().await.field("upgrade"), "");
    function.send(switch).await;
    assert_eq!(caller.message().await.failure(), "500 function_error");
}
