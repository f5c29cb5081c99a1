//! Input past each limit is refused, costs little memory, and leaves the server serving.

use std::net::SocketAddr;

use meitner_testkit::{Platform, Tenant, check, default_timeout, eventually, setup};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{greeter, route, until_reason};

const MIB: usize = 1 << 20;
/// More than the server may ever hold.
const FLOOD: usize = 300 * MIB;

async fn assert_unharmed(platform: &Platform, tenant: &Tenant<'_>) {
    assert_eq!(tenant.call("/hello").await.ok(), tenant.name);
    let peak = platform.server().memory("VmHWM") as usize;
    assert!(peak < 200 * MIB, "the server took {} MiB", peak / MIB);
}

/// Sends `head`, then up to `filler` bytes more for as long as they are taken, and gives the answer's status.
async fn status_of(address: SocketAddr, head: &str, filler: usize) -> String {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let exchange = async {
        let (chunk, mut open) = (vec![b'x'; MIB], socket.write_all(head.as_bytes()).await.is_ok());
        for _ in 0..filler / MIB {
            open = open && socket.write_all(&chunk).await.is_ok();
        }
        let mut start = [0; 12];
        socket.read_exact(&mut start).await.unwrap();
        String::from_utf8_lossy(&start[9..]).into_owned()
    };
    tokio::time::timeout(default_timeout(), exchange).await.unwrap()
}

#[tokio::test]
async fn oversized_and_ambiguous_heads_are_refused() {
    let platform = setup!().start().await;
    let (shop, server) = (greeter(&platform, "shop").await, platform.server());
    for (address, path) in [(server.functions, "/hello"), (server.admin, "/healthz")] {
        let head =
            |headers: &str| format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n0\r\n\r\n");
        let cases = [
            (format!("Cookie: {}", "x".repeat(30_000)), "200"),
            (format!("Cookie: {}", "x".repeat(70_000)), "431"),
            (["A: b"; 101].join("\r\n"), "431"),
            ("Content-Length: 5\r\nTransfer-Encoding: chunked".into(), "400"),
            ("Content-Length: 5\r\nContent-Length: 4".into(), "400"),
            ("Transfer-Encoding: gzip, chunked".into(), "400"),
            ("Host: second".into(), "400"),
        ];
        for (headers, expected) in cases {
            assert_eq!(status_of(address, &head(&headers), 0).await, expected, "{path} {headers:.60}");
        }
        assert_eq!(status_of(address, "GET / HTTP/1.1\r\nCookie: ", FLOOD).await, "431");
    }
    assert_unharmed(&platform, &shop).await;
}

#[tokio::test]
async fn oversized_objects_regexes_and_archives_are_refused() {
    let platform = setup!().start().await;
    let (shop, api) = (greeter(&platform, "shop").await, &platform.api);
    let maps = shop.path("configmaps");
    let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "big"}, "data": {"a": "x".repeat(2 * MIB)}});
    assert_eq!(api.send("POST", &maps, &object).await.status, 413);
    let post = async |path: &str, body: Vec<u8>| {
        let request = http::Request::post(path).header("content-type", "application/json").body(body);
        api.open(request.unwrap()).await.map(|response| response.status().as_u16()).ok()
    };
    assert_eq!(post(&maps, vec![b'['; MIB]).await, Some(400));

    let archives = format!("/tenants/{}/archives", shop.name);
    assert_eq!(api.control("POST", &format!("{archives}?size={}", 1024 * MIB + 1), b"").await.status, 413);
    shop.cli("tenant set --max-archive-bytes 4Mi").await.ok();
    for (path, refusal) in [(maps.clone(), 413), (format!("/v1{archives}"), 429), ("/peer/v1/a".into(), 401)]
    {
        // The server hangs up on the rest, which the client may notice before the answer.
        let status = post(&path, vec![0; FLOOD]).await;
        assert!(status.is_none_or(|status| status == refusal), "{path}: {status:?}");
    }
    assert_eq!(
        (api.list(&maps).await.len(), api.control("GET", &archives, b"").await.ok()),
        (0, "[]".into())
    );

    let templates =
        [("wide", "/{a:((x{100}){100}){100}}".to_owned()), ("long", format!("/{{a}}/{}", "x".repeat(1024)))];
    for (name, template) in templates {
        route(&shop, name, "", &template).await;
        until_reason(&shop, &format!("httptriggers/{name}"), "InvalidRouteTemplate").await;
    }
    assert_unharmed(&platform, &shop).await;
}

#[tokio::test]
async fn a_flood_of_log_lines_is_cut() {
    let platform = setup!().start().await;
    let shop = greeter(&platform, "shop").await;
    shop.environment("python", 0).await;
    let kept = async |function: &str, text: &str| {
        let route = format!("/tenants/{}/functions/{function}/logs?tail=10000", shop.name);
        let lines = async || {
            let log = platform.api.control("GET", &route, b"").await.ok();
            let text_of =
                |line| serde_json::from_str::<Value>(line).unwrap()["text"].as_str().unwrap().to_owned();
            let lines: Vec<String> = log.lines().map(text_of).collect();
            check(lines.iter().any(|line| line.contains(text)), |found| *found).map(|_| lines)
        };
        eventually(&format!("{text:?} in the log"), lines).await
    };
    shop.function("many", "python", "def main():\n  print('x\\n' * 30000)\n  return 'done'", "").await;
    shop.call("/many").await.ok();
    kept("many", "dropped").await;

    shop.function("long", "python", "def main():\n  print('x' * (5 << 20) + '\\nend')\n  return 'done'", "")
        .await;
    shop.call("/long").await.ok();
    let lengths: Vec<usize> = kept("long", "end").await.iter().map(String::len).collect();
    assert!(lengths.iter().sum::<usize>() <= MIB && lengths.iter().max() == Some(&(16 << 10)), "{lengths:?}");
    assert_unharmed(&platform, &shop).await;
}
