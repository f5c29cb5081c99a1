//! Requests as the spans of an OTLP `ExportTraceServiceRequest`.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use meitner_resources::HTTP_METHODS;
use meitner_router::{RequestSpan, TraceContext};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value::Value},
    resource::v1::Resource,
    trace::v1::{ResourceSpans, ScopeSpans, Span, Status, span::SpanKind, status::StatusCode},
};

pub fn export(resource: &BTreeMap<String, String>, requests: &[RequestSpan]) -> ExportTraceServiceRequest {
    let attributes = resource.iter().map(|(key, value)| text(key, value)).collect();
    let resource = Some(Resource { attributes, ..Default::default() });
    let scope = Some(InstrumentationScope { name: "meitner".to_owned(), ..Default::default() });
    let spans = requests.iter().flat_map(spans).collect();
    let scope_spans = vec![ScopeSpans { scope, spans, ..Default::default() }];
    ExportTraceServiceRequest {
        resource_spans: vec![ResourceSpans { resource, scope_spans, ..Default::default() }],
    }
}

/// The request's span, then one for each stage that it went through.
fn spans(request: &RequestSpan) -> Vec<Span> {
    let new_id = || TraceContext::child_of(Some(&request.context)).span_id;
    let span =
        |id: [u8; 8], parent: Option<[u8; 8]>, name: &str, kind: SpanKind, from: Duration, took| Span {
            trace_id: request.context.trace_id.into(),
            span_id: id.into(),
            parent_span_id: parent.map(Vec::from).unwrap_or_default(),
            name: name.to_owned(),
            kind: kind.into(),
            start_time_unix_nano: time(request.start, from),
            end_time_unix_nano: time(request.start, from + took),
            ..Default::default()
        };
    // The function was told this ID, so its own spans end up below its stage.
    let function = ("function", request.context.span_id, SpanKind::Client, request.function_time);
    let wait = if request.cold_start.is_zero() { "queue" } else { "cold start" };
    let wait = (wait, new_id(), SpanKind::Internal, request.queue + request.cold_start);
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
    let mut whole = span(id, request.parent_span_id, &name, SpanKind::Server, Duration::ZERO, passed);
    whole.attributes = attributes(request, method);
    if request.status.is_server_error() {
        whole.status = Some(Status { code: StatusCode::Error.into(), ..Default::default() });
    }
    spans.insert(0, whole);
    spans
}

fn attributes(request: &RequestSpan, method: &str) -> Vec<KeyValue> {
    let mut attributes = vec![
        text("faas.name", &request.function),
        text("meitner.tenant", &request.tenant),
        text("http.request.method", method),
        attribute("http.response.status_code", Value::IntValue(request.status.as_u16().into())),
    ];
    attributes.extend((!request.path.is_empty()).then(|| text("http.route", &request.path)));
    attributes.extend(request.failure.map(|reason| text("error.type", reason.as_str())));
    attributes
}

fn time(start: SystemTime, later: Duration) -> u64 {
    let since_epoch = start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().saturating_add(later);
    since_epoch.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn text(key: &str, value: &str) -> KeyValue {
    attribute(key, Value::StringValue(value.to_owned()))
}

fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue { key: key.to_owned(), value: Some(AnyValue { value: Some(value) }), ..Default::default() }
}
