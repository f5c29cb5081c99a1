//! Takes one request to an instance and brings its response back.

mod delivery;
mod hang_up;
mod path;
mod recorder;
mod request;
mod slow_body;
mod transfer;
mod tunnel;

use delivery::Delivery;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, request::Parts};
use hyper::upgrade::OnUpgrade;
use meitner_dispatch::Invocation;
pub(crate) use path::{Encoding, is_reserved};
use recorder::CallRecorder;
use request::{Additions, REQUEST_ID};
pub(crate) use request::{TRACEPARENT, write_field};
use slow_body::Pace;
pub(crate) use slow_body::{BUFFER_POOL_BYTES, SlowCalls};
pub(crate) use transfer::Transfer;

use crate::{
    Body, InvokeError, Reason, RequestBody, Template, TraceContext, metrics::Series, response,
    route::FunctionHandle, upstream::Decoder,
};

pub(crate) struct Call<'a> {
    pub function: &'a FunctionHandle,
    pub series: &'a Series,
    /// The path that the function sees. It starts with a slash and is a valid part of a URI.
    pub path: &'a str,
    pub source: CallSource<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum CallSource<'a> {
    Public { peer: &'a str, peer_is_proxy: bool, host: &'a str, template: &'a Template, matched: &'a [u8] },
    InProcess,
}

pub(crate) async fn forward(call: Call<'_>, parts: &mut Parts, body: Option<RequestBody>) -> Invocation {
    let (request_id, parent) = (request::request_id(&parts.headers), TraceContext::of(&parts.headers));
    let mut recorder = CallRecorder::start(&call, parts.method.clone(), parent);
    let result = tokio::select! {
        biased;
        result = exchange(&call, parts, body, &request_id, &mut recorder) => result,
        () = call.function.tracker.aborted() => Err(crate::tenant::removed()),
    };
    let (trace, sent) = (recorder.span().or(parent), recorder.sent);
    recorder.finish(result.as_ref().map(Response::status).map_err(|error| error.reason));
    respond(result.map_err(|error| InvokeError { sent, ..error }), request_id, trace)
}

/// The result of a call that never got as far as a function.
pub(crate) fn refuse(error: InvokeError, headers: &HeaderMap) -> Invocation {
    respond(
        Err(InvokeError { sent: false, ..error }),
        request::request_id(headers),
        TraceContext::of(headers),
    )
}

fn respond(
    result: Result<Response<Body>, InvokeError>,
    request_id: HeaderValue,
    trace: Option<TraceContext>,
) -> Invocation {
    let (mut response, error) = match result {
        Ok(response) => (response, None),
        Err(error) => (response::error(&error, &request_id, trace), Some(error)),
    };
    response.headers_mut().insert(REQUEST_ID, request_id);
    Invocation { response, error }
}

async fn exchange(
    call: &Call<'_>,
    parts: &mut Parts,
    body: Option<RequestBody>,
    request_id: &HeaderValue,
    recorder: &mut CallRecorder<'_>,
) -> Result<Response<Body>, InvokeError> {
    if is_reserved(call.path) {
        return Err(Reason::ReservedPath.because("the environment keeps this path for itself; use another"));
    }
    let tracker = &call.function.tracker;
    let permit = tracker.admit(matches!(call.source, CallSource::Public { .. }))?;
    let upgrade =
        request::wants_websocket(&parts.headers).then(|| parts.extensions.remove::<OnUpgrade>()).flatten();
    let (upload, timeouts, pace) = {
        let config = call.function.config.load();
        let (span, websocket) = (recorder.span(), upgrade.is_some());
        let additions = Additions { function_fields: &config.fields, request_id, span, websocket };
        let pace = Pace::new(&call.function.slow_calls, config.calls_per_instance);
        (request::upload(call, parts, body, &additions), config.timeouts, pace)
    };
    // The request's header map is no longer needed, so the response reuses its memory.
    let mut headers = std::mem::take(&mut parts.headers);
    headers.clear();
    let (is_safe, websocket) = (parts.method.is_safe(), upgrade.is_some());
    let delivery = Delivery { tracker, timeouts, pace, is_safe, websocket, headers: &mut headers, recorder };
    let mut answer = delivery.deliver(&*call.function.instances, upload).await?;

    let status = answer.head.status;
    let body = if status == StatusCode::SWITCHING_PROTOCOLS {
        tunnel::open(tracker, upgrade, answer, permit, &mut headers)?;
        Body::default()
    } else {
        if parts.method == Method::HEAD || matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED)
        {
            // A server that declared a body may send it all the same, when the next caller has the connection.
            answer.head.keep_alive &= matches!(answer.head.body, Decoder::DONE | Decoder::UntilClose);
            answer.head.body = Decoder::DONE;
        }
        transfer::body(tracker, answer, permit, &headers)
    };
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Ok(response)
}
