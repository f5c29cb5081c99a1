//! With no limit set, one tenant's callers cannot take the public listener from another's.

use futures::future::join_all;
use meitner_testkit::{Answer, Tenant, check, eventually, setup};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::greeter;

const ECHO: &str = "def main(ws, clients):\n  while text := ws.receive(): ws.send(text)";

async fn websocket(tenant: &Tenant<'_>) -> Result<reqwest::Upgraded, reqwest::Response> {
    let request =
        (tenant.request("GET", "/echo").header("connection", "upgrade").header("upgrade", "websocket"))
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", "dGhlIHNhbXBsZSBub25jZQ==");
    match request.send().await.unwrap() {
        response if response.status() == 101 => Ok(response.upgrade().await.unwrap()),
        response => Err(response),
    }
}

/// Sends one byte of a body, once the server asks for it or has refused the call.
async fn slow_call(tenant: &Tenant<'_>, path: &str) -> (TcpStream, String) {
    let mut socket = TcpStream::connect(tenant.platform.server().functions).await.unwrap();
    let fields = format!("Host: {}\r\nContent-Length: 100000\r\nExpect: 100-continue", tenant.host());
    socket.write_all(format!("POST {path} HTTP/1.1\r\n{fields}\r\n\r\n").as_bytes()).await.unwrap();
    let mut start = [0; "HTTP/1.1 100 Continue\r\n\r\n".len()];
    socket.read_exact(&mut start).await.unwrap();
    socket.write_all(b"x").await.ok();
    (socket, String::from_utf8_lossy(&start[9..12]).into())
}

#[tokio::test]
async fn a_tenant_holds_half_of_the_connections_that_others_leave() {
    let platform = setup!().start().await;
    let tenants = join_all(["first", "second", "third"].map(|name| greeter(&platform, name))).await;
    for tenant in &tenants[..2] {
        tenant.environment("python", 0).await;
        tenant.function("echo", "python", ECHO, "").await;
    }
    // The listener gets a third: 80.
    let low = Rlimit { current: Some(240), maximum: Some(240) };
    prlimit(Pid::from_raw(platform.server().pid as i32), Resource::Nofile, low).unwrap();

    let mut sockets = Vec::new();
    for (tenant, half) in tenants.iter().zip([40, 20]) {
        for _ in 0..half {
            sockets.push(websocket(tenant).await.unwrap());
        }
        let refusal = websocket(tenant).await.expect_err("more than half");
        assert_eq!(refusal.status(), 429);
        assert_eq!([&refusal.headers()["retry-after"], &refusal.headers()["connection"]], ["1", "close"]);
        assert!(refusal.text().await.unwrap().contains("tenant_connection_share"));
    }
    let mut waiting = Vec::new();
    for status in ["100"; 10].into_iter().chain(["429"]) {
        waiting.push(slow_call(&tenants[2], "/hello").await);
        assert_eq!(waiting.last().unwrap().1, status);
    }
    let newcomer = greeter(&platform, "newcomer").await;
    assert_eq!(newcomer.call("/hello").await.ok(), newcomer.name);

    drop((sockets, waiting));
    eventually("the share to be free again", async || {
        check(tenants[0].call("/hello").await, |answer| answer.status == 200)
    })
    .await;
}

#[tokio::test]
async fn twenty_callers_that_send_one_byte_leave_a_function_its_only_instance() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    let code = "from flask import request\ndef main():\n  return str(len(request.data))";
    shop.function("size", "python", code, "--concurrency 1 --fntimeout 600").await;
    let mut callers = join_all((0..20).map(|_| slow_call(&shop, "/size"))).await;
    assert!(callers.iter().all(|(_, status)| status == "100"));
    assert_eq!(Answer::of(shop.request("POST", "/size").body(vec![0; 3 << 20])).await.ok(), "3145728");

    let (socket, _) = &mut callers[0];
    socket.write_all(&[b'x'; 99_999]).await.unwrap();
    let mut start = [0; 12];
    socket.read_exact(&mut start).await.unwrap();
    assert_eq!(&start, b"HTTP/1.1 200");
}
