//! Requests as the spans of an OTLP `ExportTraceServiceRequest`.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use meitner_resources::HTTP_METHODS;
use meitner_router::{RequestSpan, TraceContext};

use super::wire::{Message, Value};

const INTERNAL: u8 = 1;
const SERVER: u8 = 2;
const CLIENT: u8 = 3;
const ERROR: u8 = 2;

pub fn export(resource: &BTreeMap<String, String>, requests: &[RequestSpan]) -> Message {
    let attributes = resource.iter().map(|(key, value)| text(key, value)).collect();
    let scope_spans = vec![
        (1, "scope", Value::One(vec![(1, "name", Value::Text("meitner".to_owned()))])),
        (2, "spans", Value::Many(requests.iter().flat_map(spans).collect())),
    ];
    let resource_spans = vec![
        (1, "resource", Value::One(vec![(1, "attributes", Value::Many(attributes))])),
        (2, "scopeSpans", Value::Many(vec![scope_spans])),
    ];
    vec![(1, "resourceSpans", Value::Many(vec![resource_spans]))]
}

/// The request's span, then one for each stage that it went through.
fn spans(request: &RequestSpan) -> Vec<Message> {
    let new_id = || TraceContext::child_of(Some(&request.context)).span_id;
    let span = |id: [u8; 8], parent: Option<[u8; 8]>, name: &str, kind, from: Duration, took: Duration| {
        let mut span = vec![(1, "traceId", Value::Id(request.context.trace_id.into()))];
        span.push((2, "spanId", Value::Id(id.into())));
        span.extend(parent.map(|parent| (4, "parentSpanId", Value::Id(parent.into()))));
        span.extend([
            (5, "name", Value::Text(name.to_owned())),
            (6, "kind", Value::Enum(kind)),
            (7, "startTimeUnixNano", time(request.start, from)),
            (8, "endTimeUnixNano", time(request.start, from + took)),
        ]);
        span
    };
    // The function was told this ID, so its own spans end up below its stage.
    let function = ("function", request.context.span_id, CLIENT, request.function_time);
    let wait = if request.cold_start.is_zero() { "queue" } else { "cold start" };
    let wait = (wait, new_id(), INTERNAL, request.queue + request.cold_start);
    let (id, mut passed, mut spans) = (new_id(), Duration::ZERO, Vec::new());
    for (name, stage, kind, took) in
        [wait].into_iter().chain((!request.function_time.is_zero()).then_some(function))
    {
        spans.push(span(stage, Some(id), name, kind, passed, took));
        passed += took;
    }
    let method = Some(request.method.as_str()).filter(|it| HTTP_METHODS.contains(it)).unwrap_or("_OTHER");
    let name = match request.path.as_str() {
        "" => format!("invoke {}", request.function),
        path => format!("{method} {path}"),
    };
    let mut whole = span(id, request.parent_span_id, &name, SERVER, Duration::ZERO, passed);
    whole.push((9, "attributes", Value::Many(attributes(request, method))));
    if request.status.is_server_error() {
        whole.push((15, "status", Value::One(vec![(3, "code", Value::Enum(ERROR))])));
    }
    spans.insert(0, whole);
    spans
}

fn attributes(request: &RequestSpan, method: &str) -> Vec<Message> {
    let status = Value::Int64(request.status.as_u16().into());
    let mut attributes = vec![
        text("faas.name", &request.function),
        text("meitner.tenant", &request.tenant),
        text("http.request.method", method),
        attribute("http.response.status_code", vec![(3, "intValue", status)]),
    ];
    attributes.extend((!request.path.is_empty()).then(|| text("http.route", &request.path)));
    attributes.extend(request.failure.map(|reason| text("error.type", reason.as_str())));
    attributes
}

fn time(start: SystemTime, later: Duration) -> Value {
    let since_epoch = start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().saturating_add(later);
    Value::Fixed64(since_epoch.as_nanos().try_into().unwrap_or(u64::MAX))
}

fn text(key: &str, value: &str) -> Message {
    attribute(key, vec![(1, "stringValue", Value::Text(value.to_owned()))])
}

fn attribute(key: &str, value: Message) -> Message {
    vec![(1, "key", Value::Text(key.to_owned())), (2, "value", Value::One(value))]
}
