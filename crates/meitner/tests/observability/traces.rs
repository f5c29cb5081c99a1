//! Spans, as a collector gets them.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use http_body_util::{BodyExt, Empty};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use meitner_testkit::{Answer, Output, Platform, Tenant, check, eventually, is_ready, setup};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";
const SHOWS_CONTEXT: &str = "from flask import request\n\
    def main(): return request.headers.get('traceparent', '') + ' ' + request.headers.get('tracestate', '')";

struct Collector {
    url: String,
    received: Arc<Mutex<Vec<(Parts, Bytes)>>>,
    _server: JoinSet<()>,
}

impl Collector {
    async fn start(status: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, received) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<_>>>::default());
        let (kept, mut server) = (received.clone(), JoinSet::new());
        server.spawn(async move {
            let keep = |request: Request<Incoming>| async {
                let (head, body) = request.into_parts();
                let body = body.collect().await.unwrap().to_bytes();
                kept.lock().unwrap().push((head, body));
                Ok::<_, Infallible>(Response::builder().status(status).body(Empty::<Bytes>::new()).unwrap())
            };
            while let Ok((stream, _)) = listener.accept().await {
                let mut http = http1::Builder::new();
                let _ = http.keep_alive(false).serve_connection(TokioIo::new(stream), service_fn(keep)).await;
            }
        });
        Self { url, received, _server: server }
    }

    /// The `ResourceSpans` so far, in OTLP's JSON form.
    fn exports(&self) -> Vec<Value> {
        let decode = |(head, body): &(Parts, Bytes)| match head.headers["content-type"].to_str().unwrap() {
            "application/json" => serde_json::from_slice(body).unwrap(),
            "application/x-protobuf" => decode("", body),
            other => panic!("{other}"),
        };
        self.received.lock().unwrap().iter().map(|it| decode(it)["resourceSpans"][0].take()).collect()
    }

    fn spans(&self) -> Vec<Value> {
        self.exports()
            .iter()
            .flat_map(|it| it["scopeSpans"][0]["spans"].as_array().unwrap().clone())
            .collect()
    }
}

fn varint(bytes: &mut &[u8]) -> usize {
    let (digits, rest) = bytes.split_at(bytes.iter().position(|byte| *byte < 0x80).unwrap() + 1);
    *bytes = rest;
    digits.iter().rev().fold(0, |number, digit| number << 7 | usize::from(digit & 0x7f))
}

/// From binary to JSON, by opentelemetry-proto's field numbers. `within` names the field that holds the message.
fn decode(within: &str, mut bytes: &[u8]) -> Value {
    let mut message = json!({});
    while !bytes.is_empty() {
        let tag = varint(&mut bytes);
        let name = match (within, tag >> 3) {
            ("", 1) => "resourceSpans",
            ("resourceSpans", field) => ["resource", "scopeSpans"][field - 1],
            ("scopeSpans", field) => ["scope", "spans"][field - 1],
            ("resource", 1) | ("spans", 9) => "attributes",
            ("scope", 1) | ("spans", 5) => "name",
            ("spans", 1) => "traceId",
            ("spans", 2) => "spanId",
            ("spans", 4) => "parentSpanId",
            ("spans", 6) => "kind",
            ("spans", 7) => "startTimeUnixNano",
            ("spans", 8) => "endTimeUnixNano",
            ("spans", 15) => "status",
            ("status", 3) => "code",
            ("attributes", field) => ["key", "value"][field - 1],
            ("value", 1) => "stringValue",
            ("value", 3) => "intValue",
            other => panic!("unknown field {other:?}"),
        };
        let number = if tag & 7 == 1 { 8 } else { varint(&mut bytes) };
        let content = bytes.split_off(..if tag & 7 == 0 { 0 } else { number }).unwrap();
        let value = match name {
            "kind" | "code" => json!(number),
            "intValue" => json!(number.to_string()),
            "name" | "key" | "stringValue" => json!(str::from_utf8(content).unwrap()),
            _ if name.ends_with("Id") => json!(hex::encode(content)),
            _ if name.ends_with("Nano") => json!(u64::from_le_bytes(content.try_into().unwrap()).to_string()),
            _ => decode(name, content),
        };
        match &mut message[name] {
            Value::Array(earlier) => earlier.push(value),
            field if name.ends_with("pans") || name == "attributes" => *field = json!([value]),
            field => *field = value,
        }
    }
    message
}

fn attribute<'a>(holder: &'a Value, key: &str) -> &'a Value {
    let found = holder["attributes"].as_array().unwrap().iter().find(|it| it["key"] == key);
    found.unwrap_or_else(|| panic!("no {key} in {holder}"))["value"]
        .as_object()
        .unwrap()
        .values()
        .next()
        .unwrap()
}

fn times(span: &Value) -> [u64; 2] {
    ["startTimeUnixNano", "endTimeUnixNano"].map(|field| span[field].as_str().unwrap().parse().unwrap())
}

/// A tenant whose function `/context` has no instance yet.
async fn shop(platform: &Platform) -> Tenant<'_> {
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    shop.declare_function("context", "python", SHOWS_CONTEXT, json!({"concurrency": 1})).await;
    eventually("the executor to know the function", async || {
        check(shop.get("functions/context").await, is_ready)
    })
    .await;
    eventually("the function's chain to be whole", async || {
        let is_whole = |output: &Output| output.is_ok() && output.stdout.contains("/context\n");
        check(shop.cli("fn describe --name context").await, is_whole)
    })
    .await;
    shop
}

/// The `traceparent` and `tracestate` that the function got.
async fn call(shop: &Tenant<'_>, flags: &str) -> String {
    let request = shop.request("GET", "/context").header("tracestate", "vendor=1");
    Answer::of(request.header("traceparent", format!("00-{TRACE}-{CALLER}-{flags}"))).await.ok()
}

#[tokio::test]
async fn a_request_has_a_span_for_each_stage_and_the_function_joins_the_trace() {
    let collector = Collector::start(200).await;
    let setup = setup!()
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .env("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20sesame")
        .env("OTEL_SERVICE_NAME", "front")
        .env("OTEL_RESOURCE_ATTRIBUTES", "zone=north");
    let platform = setup.start().await;
    let shop = shop(&platform).await;
    let began = jiff::Timestamp::now().as_nanosecond() as u64;
    let seen = call(&shop, "01").await;
    assert_eq!(call(&shop, "00").await, format!("00-{TRACE}-{CALLER}-00 vendor=1"));
    shop.declare_function("typo", "python", "def main(:", json!({})).await;
    let failed = shop.until_status("/typo", 500).await.json()["traceId"].take();
    let has_failed = |spans: &Vec<Value>| spans.iter().any(|span| span["traceId"] == failed);
    let spans = eventually("the spans", async || check(collector.spans(), has_failed)).await;

    let ours: Vec<_> = spans.iter().filter(|span| span["traceId"] == TRACE).collect();
    let [request, cold_start, function] = ours[..] else { panic!("{spans:#?}") };
    assert_eq!(
        ours.iter().map(|span| &span["name"]).collect::<Vec<_>>(),
        ["GET /context", "cold start", "function"]
    );
    assert_eq!(request["parentSpanId"], CALLER);
    assert_eq!([&cold_start["parentSpanId"], &function["parentSpanId"]], [&request["spanId"]; 2]);
    assert_eq!(seen, format!("00-{TRACE}-{}-01 vendor=1", function["spanId"].as_str().unwrap()));
    let ([start, end], [_, loaded]) = (times(request), times(cold_start));
    assert_eq!([times(cold_start), times(function)], [[start, loaded], [loaded, end]]);
    assert!(start.abs_diff(began) < 600_000_000_000 && start < loaded && loaded < end);
    assert_eq!(attribute(request, "meitner.tenant"), &json!(shop.name));
    assert_eq!(attribute(request, "http.response.status_code"), "200");
    assert!(request["status"].is_null());

    let failure = spans.iter().find(|span| span["traceId"] == failed).unwrap();
    assert_eq!(failure["status"]["code"], 2);
    assert_eq!(attribute(failure, "error.type"), "specialization_failed");
    let resource = &collector.exports()[0]["resource"];
    assert_eq!([attribute(resource, "service.name"), attribute(resource, "zone")], ["front", "north"]);
    let (head, _) = &collector.received.lock().unwrap()[0];
    assert_eq!(
        (head.uri.path(), head.headers["authorization"].to_str().unwrap()),
        ("/v1/traces", "Bearer sesame")
    );
}

#[tokio::test]
async fn spans_in_json_are_sent_at_the_latest_when_the_server_stops() {
    let collector = Collector::start(200).await;
    let setup = setup!()
        .env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", format!("{}/spans", collector.url))
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
        .env("OTEL_BSP_SCHEDULE_DELAY", "3600000");
    let platform = setup.start().await;
    let shop = shop(&platform).await;
    call(&shop, "01").await;
    call(&shop, "01").await;
    assert!(collector.spans().is_empty());
    platform.server().terminate();
    assert!(platform.server().ended().await.success());
    let spans = eventually("the spans", async || check(collector.spans(), |spans| !spans.is_empty())).await;
    let names: Vec<_> = spans.iter().map(|span| &span["name"]).collect();
    assert_eq!(names, ["GET /context", "cold start", "function", "GET /context", "queue", "function"]);
    assert_eq!(collector.received.lock().unwrap()[0].0.uri.path(), "/spans");
}

#[tokio::test]
async fn a_refusing_collector_costs_traces_and_one_line_in_the_log() {
    let collector = Collector::start(403).await;
    let setup = setup!()
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url.replace("//", "//user:sesame@"))
        .env("OTEL_BSP_SCHEDULE_DELAY", "1");
    let platform = setup.start().await;
    let shop = shop(&platform).await;
    for count in [1.0, 2.0] {
        call(&shop, "01").await;
        let dropped = async || platform.metrics().await.value("meitner_traces_dropped_total");
        eventually("the trace to be dropped", async || check(dropped().await, |it| *it == count)).await;
    }
    let log = platform.log();
    assert!(log.matches("cannot export traces").count() == 1 && !log.contains("sesame"), "{log}");
}

#[tokio::test]
async fn unknown_values_give_a_warning_and_the_default() {
    let collector = Collector::start(200).await;
    let unknown = [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_TRACES_SAMPLER", "xray"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "5s"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Bearer sesame"),
    ];
    let setup = setup!().env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url);
    let platform = unknown.iter().fold(setup, |setup, (name, value)| setup.env(name, value)).start().await;
    call(&shop(&platform).await, "01").await;
    eventually("the spans", async || check(collector.spans(), |spans| !spans.is_empty())).await;
    let log = platform.log();
    for (name, _) in unknown {
        assert!(log.lines().any(|line| line.contains("WARN") && line.contains(name)), "{name}: {log}");
    }
    assert!(!log.contains("sesame"), "{log}");
}
