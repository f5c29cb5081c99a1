//! Calls that the shared scenarios leave out.

use futures::future::join_all;
use meitner_testkit::{Answer, check, default_timeout, eventually, is_ready, setup};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::HELLO;

#[tokio::test]
async fn a_hundred_first_calls_at_once_are_all_answered() {
    let platform = setup!().start().await;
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
async fn a_websocket_carries_messages_both_ways_and_reaches_the_other_clients() {
    let platform = setup!().start().await;
    let tenant = platform.tenant("chat").await;
    tenant.environment("python", 1).await;
    let code = "
def main(ws, clients):
    ws.send('!')
    while text := ws.receive():
        for client in list(clients): client.send(text.upper())";
    tenant.function("shout", "python", code, "").await;

    let connect = async || {
        let request =
            (tenant.request("GET", "/shout").header("connection", "upgrade").header("upgrade", "websocket"))
                .header("sec-websocket-version", "13")
                .header("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ==");
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 101);
        assert_eq!(response.headers()["sec-websocket-accept"], "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
        let mut socket = response.upgrade().await.unwrap();
        receive(&mut socket, b'!').await;
        socket
    };
    let mut sockets = join_all((0..5).map(|_| connect())).await;
    for (sender, letter) in [(0, b'a'), (4, b'b')] {
        // A text frame of one byte, with a mask of zeros.
        sockets[sender].write_all(&[0x81, 0x81, 0, 0, 0, 0, letter]).await.unwrap();
        for socket in &mut sockets {
            receive(socket, letter.to_ascii_uppercase()).await;
        }
    }
}

async fn receive(socket: &mut reqwest::Upgraded, letter: u8) {
    let mut frame = [0; 3];
    tokio::time::timeout(default_timeout(), socket.read_exact(&mut frame)).await.unwrap().unwrap();
    assert_eq!(frame, [0x81, 1, letter]);
}
