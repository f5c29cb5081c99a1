#![allow(clippy::unwrap_used)]

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use meitner_listener::{Limits, RequestBody, bind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

const TIMEOUT: Duration = Duration::from_secs(60);
const SHORT: Duration = Duration::from_millis(50);
const NEVER: Duration = Duration::from_secs(3600);

/// No timeout fires unless a test shortens it.
const NO_TIMEOUTS: Limits = Limits {
    max_connections: 100,
    descriptor_share: 1,
    header_timeout: NEVER,
    idle_timeout: NEVER,
    stall_timeout: NEVER,
    drain_linger: NEVER,
    drain_timeout: NEVER,
};

#[derive(Default)]
struct Handler {
    entered: Notify,
    release: Notify,
    tunnels: Mutex<JoinSet<()>>,
}

impl Handler {
    async fn answer(
        &self,
        peer: SocketAddr,
        request: Request<RequestBody>,
    ) -> Response<UnsyncBoxBody<Bytes, Infallible>> {
        let text = |text: String| Response::new(Full::from(text).boxed_unsync());
        self.entered.notify_one();
        match request.uri().path() {
            "/peer" => text(format!("{peer}.")),
            "/held" => {
                self.release.notified().await;
                text("released.".into())
            }
            "/endless" => {
                let frames =
                    futures::stream::repeat_with(|| Ok(Frame::data(Bytes::from_static(&[0; 65536]))));
                Response::new(StreamBody::new(frames).boxed_unsync())
            }
            "/tunnel" => {
                self.tunnels.lock().unwrap().spawn(async {
                    let socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
                    let (mut from, mut to) = tokio::io::split(socket);
                    _ = tokio::io::copy(&mut from, &mut to).await;
                });
                Response::builder()
                    .status(101)
                    .header("upgrade", "echo")
                    .body(UnsyncBoxBody::default())
                    .unwrap()
            }
            _ => text(format!("{} bytes.", request.collect().await.unwrap_or_default().to_bytes().len())),
        }
    }
}

struct Server {
    address: SocketAddr,
    handler: Arc<Handler>,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Server {
    fn start(limits: Limits) -> Self {
        let listener = bind(([127, 0, 0, 1], 0).into(), "a test").unwrap().with_limits(limits);
        let (address, handler, stop) =
            (listener.local_addr(), Arc::<Handler>::default(), CancellationToken::new());
        let shared = handler.clone();
        let service_for = move |peer| {
            let handler = shared.clone();
            service_fn(move |request| {
                let handler = handler.clone();
                async move { Ok::<_, Infallible>(handler.answer(peer, request).await) }
            })
        };
        let task = tokio::spawn(listener.serve(service_for, stop.clone().cancelled_owned()));
        Self { address, handler, stop, task: AbortOnDropHandle::new(task) }
    }

    async fn send(&self, text: &str) -> Caller {
        let mut caller = Caller(TcpStream::connect(self.address).await.unwrap());
        caller.send(text).await;
        caller
    }

    async fn stopped(self) {
        self.stop.cancel();
        timeout(TIMEOUT, self.task).await.unwrap().unwrap();
    }
}

struct Caller(TcpStream);

impl Caller {
    async fn send(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    async fn until(&mut self, end: &str) -> String {
        let mut text = String::new();
        while !text.ends_with(end) {
            text.push(timeout(TIMEOUT, self.0.read_u8()).await.unwrap().expect(&text).into());
        }
        text
    }

    /// What arrives until the server closes or resets the connection.
    async fn rest(mut self) -> String {
        let mut bytes = Vec::new();
        _ = timeout(TIMEOUT, self.0.read_to_end(&mut bytes)).await.expect("the connection stayed open");
        String::from_utf8(bytes).unwrap()
    }
}

fn get(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n")
}

#[tokio::test]
async fn a_port_in_use_is_one_line() {
    let address = bind(([127, 0, 0, 1], 0).into(), "the first").unwrap();
    let message = bind(address.local_addr(), "the API").unwrap_err().to_string();
    assert!(
        message.starts_with(&format!(
            "cannot listen on {} for the API: the port is in use",
            address.local_addr()
        ))
    );
}

#[tokio::test]
async fn one_connection_carries_requests_of_any_framing_and_knows_its_peer() {
    let server = Server::start(NO_TIMEOUTS);
    let mut caller = server.send(&get("/peer")).await;
    caller.until(&format!("{}.", caller.0.local_addr().unwrap())).await;
    caller.send("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi").await;
    caller.until("2 bytes.").await;
    caller
        .send("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n0\r\n\r\n")
        .await;
    caller.until("3 bytes.").await;
}

#[tokio::test]
async fn ambiguous_or_oversized_heads_are_refused() {
    let server = Server::start(NO_TIMEOUTS);
    let cases = [
        ("Content-Length: 5\r\nTransfer-Encoding: chunked", "400"),
        ("Transfer-Encoding: chunked\r\nContent-Length: 5", "400"),
        ("Content-Length: 5\r\nContent-Length: 4", "400"),
        ("Transfer-Encoding: gzip, chunked", "400"),
        ("Transfer-Encoding : chunked", "400"),
        (&format!("Cookie: {}", "x".repeat(64 * 1024)), "431"),
    ];
    for (headers, code) in cases {
        let answer = server
            .send(&format!("POST / HTTP/1.1\r\nHost: a\r\n{headers}\r\n\r\n0\r\n\r\n"))
            .await
            .rest()
            .await;
        assert!(answer.starts_with(&format!("HTTP/1.1 {code}")), "{headers}: {answer}");
    }
}

#[tokio::test]
async fn a_request_needs_one_valid_host() {
    let server = Server::start(NO_TIMEOUTS);
    let status = async |head: &str| server.send(&format!("GET {head}\r\n\r\n")).await.until("\r\n").await;
    for head in
        ["/ HTTP/1.1", "http://a/ HTTP/1.1", "/ HTTP/1.1\r\nHost: a\r\nHost: a", "http://me@a/ HTTP/1.0"]
    {
        assert!(status(head).await.contains(" 400 "), "{head}");
    }
    for host in
        ["", ":80", "a b", "a,b", "a/b", "me@a", "a:b", "a:1:2", "a:+1", "a:65536", "[::1", "[a]", "::1", "é"]
    {
        assert!(status(&format!("/ HTTP/1.1\r\nHost: {host}")).await.contains(" 400 "), "{host}");
    }
    for host in ["a", "A-b_c.example.:8888", "a:", "127.0.0.1:1", "[::1]", "[::1]:80"] {
        assert!(status(&format!("/ HTTP/1.1\r\nHost: {host}")).await.contains(" 200 "), "{host}");
    }
    assert!(status("/ HTTP/1.0").await.contains(" 200 "));
}

#[tokio::test]
async fn a_caller_that_keeps_the_server_waiting_is_closed() {
    let cases = [
        (Limits { idle_timeout: SHORT, ..NO_TIMEOUTS }, ""),
        (Limits { header_timeout: SHORT, ..NO_TIMEOUTS }, "GET / HTTP/1.1\r\nHost"),
        (
            Limits { stall_timeout: SHORT, ..NO_TIMEOUTS },
            "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nhalf",
        ),
    ];
    for (limits, sent) in cases {
        let server = Server::start(limits);
        assert_eq!(server.send(sent).await.rest().await, "");
    }
}

#[tokio::test]
async fn an_unread_response_is_cut_off_but_a_slow_handler_is_not() {
    let server = Server::start(Limits { stall_timeout: SHORT, ..NO_TIMEOUTS });
    let mut waiting = server.send(&get("/held")).await;
    let mut deaf = server.send(&get("/endless")).await;
    let until_reset = async {
        while deaf.0.write_all(b"\r\n").await.is_ok() {
            tokio::time::sleep(SHORT).await;
        }
    };
    timeout(TIMEOUT, until_reset).await.unwrap();
    server.handler.release.notify_one();
    waiting.until("released.").await;
}

#[tokio::test]
async fn when_full_an_idle_connection_makes_room_and_a_busy_one_stays() {
    let server = Server::start(Limits { max_connections: 2, ..NO_TIMEOUTS });
    let mut busy = server.send(&get("/held")).await;
    server.handler.entered.notified().await;
    let mut idle = server.send(&get("/")).await;
    idle.until("0 bytes.").await;
    server.send(&get("/")).await.until("0 bytes.").await;
    assert_eq!(idle.rest().await, "");
    server.handler.release.notify_one();
    busy.until("released.").await;
}

#[tokio::test]
async fn when_full_a_caller_that_trickles_its_body_makes_room() {
    let server = Server::start(Limits { max_connections: 1, ..NO_TIMEOUTS });
    let mut trickler = server.send("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n").await;
    server.handler.entered.notified().await;
    let until_closed = async {
        while trickler.0.write_all(b"x").await.is_ok() {
            tokio::time::sleep(SHORT).await;
        }
    };
    let pending = async { server.send(&get("/")).await.until("0 bytes.").await };
    timeout(TIMEOUT, futures::future::join(until_closed, pending)).await.unwrap();
}

#[tokio::test]
async fn when_full_a_connection_that_is_never_idle_for_long_is_told_to_close() {
    let server = Server::start(Limits { max_connections: 1, ..NO_TIMEOUTS });
    let mut eager = server.send(&get("/")).await;
    eager.until("0 bytes.").await;
    let mut pending = server.send(&get("/")).await;
    let until_closed = async {
        while eager.0.write_all(get("/").as_bytes()).await.is_ok()
            && eager.0.read(&mut [0; 4096]).await.is_ok_and(|count| count > 0)
        {}
    };
    timeout(TIMEOUT, until_closed).await.unwrap();
    pending.until("0 bytes.").await;
}

#[tokio::test]
async fn a_drain_answers_requests_in_flight_and_the_next_on_a_kept_connection() {
    let server = Server::start(NO_TIMEOUTS);
    let busy = server.send(&get("/held")).await;
    server.handler.entered.notified().await;
    let mut kept = server.send(&get("/")).await;
    kept.until("0 bytes.").await;
    server.stop.cancel();
    let until_told_to_close = async {
        loop {
            kept.send(&get("/")).await;
            if kept.until("0 bytes.").await.contains("connection: close") {
                break;
            }
        }
    };
    timeout(TIMEOUT, until_told_to_close).await.unwrap();
    server.handler.release.notify_one();
    assert!(busy.rest().await.ends_with("released."));
    server.stopped().await;
}

#[tokio::test]
async fn a_drain_does_not_wait_for_quiet_connections() {
    let server = Server::start(Limits { drain_linger: SHORT, ..NO_TIMEOUTS });
    let mut quiet = server.send(&get("/")).await;
    quiet.until("0 bytes.").await;
    server.stopped().await;
    assert_eq!(quiet.rest().await, "");
}

#[tokio::test]
async fn the_drain_deadline_ends_requests_and_upgraded_connections() {
    let server = Server::start(Limits { drain_timeout: SHORT, ..NO_TIMEOUTS });
    let stuck = server.send(&get("/held")).await;
    server.handler.entered.notified().await;
    let mut tunnel =
        server.send("GET /tunnel HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n").await;
    assert!(tunnel.until("\r\n\r\n").await.starts_with("HTTP/1.1 101"));
    tunnel.send("ping").await;
    tunnel.until("ping").await;
    let _keeps_the_tunnel_task = server.handler.clone();
    server.stopped().await;
    assert_eq!([stuck.rest().await, tunnel.rest().await], ["", ""]);
}
