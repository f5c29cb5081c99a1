//! The responses that the router gives itself.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use meitner_dispatch::{Body, InvokeError, Reason};
use serde_json::json;

use crate::TraceContext;

pub(crate) fn error(
    error: &InvokeError,
    request_id: &HeaderValue,
    trace: Option<TraceContext>,
) -> Response<Body> {
    let (component, request_id) = (error.reason.component(), request_id.to_str().unwrap_or_default());
    let mut content =
        json!({"component": component, "reason": error.reason.as_str(), "requestId": request_id});
    if let Some(trace) = trace {
        content["traceId"] = hex::encode(trace.trace_id).into();
    }
    let mut response = json(error.reason.status(), &content);
    let headers = response.headers_mut();
    headers.insert("x-fission-component", HeaderValue::from_static(component));
    if let Some(wait) = error.retry_after {
        headers.insert(header::RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).max(1).into());
    }
    if error.reason == Reason::TooManyConnections {
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

pub(crate) fn text(status: StatusCode, text: &'static str) -> Response<Body> {
    with_content(status, "text/plain; charset=utf-8", text.into())
}

pub(crate) fn json(status: StatusCode, value: &serde_json::Value) -> Response<Body> {
    with_content(status, "application/json", format!("{value}\n").into())
}

fn with_content(status: StatusCode, content_type: &'static str, content: Bytes) -> Response<Body> {
    let mut response = Response::new(content.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
