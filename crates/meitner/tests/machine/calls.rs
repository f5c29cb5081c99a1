//! Calls that the shared scenarios leave out.

use futures::future::join_all;
use meitner_testkit::{Answer, Platform, check, eventually, is_ready, patience, setup};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::HELLO;

#[tokio::test]
async fn a_hundred_first_calls_at_once_share_a_few_instances() {
    // When the machine stalls, calls look slow and each rightly gets an instance, so there are several tries.
    let mut tries = Vec::new();
    for _ in 0..5 {
        let (loaded, running) = burst(&setup!().start().await).await;
        if loaded <= 60.0 && running <= 75 {
            return;
        }
        tries.push(format!("{loaded} loaded, {running} running"));
    }
    panic!("{tries:?}");
}

/// Makes a function's first hundred calls, and gives how many instances loaded it and how many run.
async fn burst(platform: &Platform) -> (f64, usize) {
    let tenant = platform.tenant("burst").await;
    tenant.cli("env create --name python --image ghcr.io/fission/python-env").await.ok();
    tenant.declare_function("hello", "python", HELLO, json!({})).await;
    // The route's 405 shows that it is there, and loads nothing.
    eventually("the route", async || {
        check(Answer::of(tenant.request("PUT", "/hello")).await, |it| it.status == 405)
    })
    .await;
    eventually("the function to be ready", async || check(tenant.get("functions/hello").await, is_ready))
        .await;
    let cold_starts = async || platform.metrics().await.sum("fission_function_cold_starts_total", &[]);
    assert_eq!(cold_starts().await, 0.0);

    for answer in join_all((0..100).map(|_| tenant.call("/hello"))).await {
        assert_eq!(answer.ok(), "hello");
    }
    // A scrape leaves out an executor that answers late.
    let loaded = eventually("a cold start", async || check(cold_starts().await, |count| *count >= 1.0)).await;
    (loaded, tenant.instances().await.len())
}

#[tokio::test]
async fn a_library_of_fissions_image_is_installed_when_a_function_needs_it() {
    let platform = setup!().start().await;
    let tenant = platform.tenant("library").await;
    tenant.environment("node", 0).await;
    let code =
        "const parse = require('minimist'); module.exports = () => ({ status: 200, body: parse(['a'])._ })";
    tenant.function("parse", "node", code, "").await;
    assert_eq!(tenant.call("/parse").await.ok(), r#"["a"]"#);
}

#[tokio::test]
async fn a_websocket_carries_messages_both_ways() {
    let platform = setup!().start().await;
    let tenant = platform.tenant("chat").await;
    tenant.environment("python", 0).await;
    let code = "def main(ws, clients):\n    while text := ws.receive(): ws.send(text.upper())";
    tenant.function("shout", "python", code, "").await;

    let request =
        (tenant.request("GET", "/shout").header("connection", "upgrade").header("upgrade", "websocket"))
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ==");
    let response = request.send().await.unwrap();
    assert_eq!(response.status(), 101);
    assert_eq!(response.headers()["sec-websocket-accept"], "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
    let mut socket = response.upgrade().await.unwrap();
    for letter in [b'a', b'b'] {
        // A text frame of one byte, with a mask of zeros.
        socket.write_all(&[0x81, 0x81, 0, 0, 0, 0, letter]).await.unwrap();
        let mut frame = [0; 3];
        tokio::time::timeout(patience(), socket.read_exact(&mut frame)).await.unwrap().unwrap();
        assert_eq!(frame, [0x81, 1, letter.to_ascii_uppercase()]);
    }
}
