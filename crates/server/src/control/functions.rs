//! Loading a function, calling it and reading its log.

use std::time::Duration;

use axum::{
    Json,
    body::Body,
    extract::{Query, Request},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use meitner_backend::LogQuery;
use meitner_control_api::{
    ANSWER_HEADER, CALL_HEADER, Call, LogEntry, Prepared, ProblemView, decode_header, encode_header,
};
use meitner_dispatch::{Invocation, InvokeError, Invoker, Reason};
use meitner_executor::Workloads;
use meitner_resources::{Function, Package};
use meitner_router::TenantRouter;
use serde::Deserialize;
use tokio::time::Instant;

use super::{ControlError, JsonResult, access::Authorized};

const MAX_LOG_LINES: usize = 10_000;
/// A header must hold it, also on its way through an API server.
const MAX_CAUSE_BYTES: usize = 16_000;
/// How far a watch may lag behind a write before we stop waiting for it.
const WATCH_LAG_TIMEOUT: Duration = Duration::from_secs(10);
/// How long after a broken connection an instance's death may become known.
const EXIT_REPORT_TIMEOUT: Duration = Duration::from_secs(6);
/// So that no proxy or browser takes a tenant's bytes for a page.
pub const OPAQUE: [(header::HeaderName, &str); 1] = [(header::CONTENT_TYPE, "application/octet-stream")];

#[derive(Deserialize)]
pub struct Generation {
    #[serde(default)]
    generation: i64,
}

pub async fn prepare(access: Authorized, Query(wanted): Query<Generation>) -> JsonResult<Prepared> {
    let tenant = access.tenant()?;
    let workloads = access.platform.executor.workloads(&tenant);
    if let Some(version) = package_version(&access).await? {
        wait_until(WATCH_LAG_TIMEOUT, || has_package(&workloads, &access.name, wanted.generation, version))
            .await;
    }
    let problem = workloads.prepare(&access.name, wanted.generation).await.err();
    Ok(Json(Prepared {
        problem: problem.map(|problem| ProblemView {
            reason: problem.reason.as_str().to_owned(),
            message: problem.message,
        }),
    }))
}

/// The Function and its Package come by different watches, so one's generation says nothing of the other.
async fn package_version(access: &Authorized) -> Result<Option<u64>, ControlError> {
    let function = access.get(&Function::KIND, &access.name).await?.unwrap_or_default();
    let name = function["spec"]["package"]["packageref"]["name"].as_str().unwrap_or_default();
    Ok(access
        .get(&Package::KIND, name)
        .await?
        .and_then(|package| package["metadata"]["resourceVersion"].as_str()?.parse().ok()))
}

async fn has_package(workloads: &Workloads, function: &str, generation: i64, version: u64) -> bool {
    workloads.function(function).await.is_some_and(|seen| {
        let seen_version = seen.package_resource_version.and_then(|it| it.parse::<u64>().ok());
        seen.observed_generation >= generation
            && seen_version.map_or(seen.problem.is_some(), |seen| seen >= version)
    })
}

async fn wait_until<F: Future<Output = bool>>(limit: Duration, holds: impl Fn() -> F) {
    let started = Instant::now();
    while !holds().await && started.elapsed() < limit {
        tokio::time::sleep(Duration::from_millis(1) + started.elapsed() / 8).await;
    }
}

pub async fn invoke(access: Authorized, outer: Request) -> Result<Response, ControlError> {
    let tenant = access.tenant()?;
    let (router, workloads) = (TenantRouter::of(&tenant), access.platform.executor.workloads(&tenant));
    let call = outer.headers().get(CALL_HEADER).and_then(|call| decode_header::<Call>(call.as_bytes()));
    let call = call.ok_or_else(|| {
        ControlError::bad_request(format!("the header {CALL_HEADER} is missing or cannot be read"))
    })?;
    let mut request = Request::builder().method(call.method.as_str());
    for (name, value) in call.headers.iter().filter(|(name, _)| !is_framing(name)) {
        request = request.header(name, value);
    }
    if let Some(length) = outer.headers().get(header::CONTENT_LENGTH) {
        request = request.header(header::CONTENT_LENGTH, length);
    }
    let request = request
        .body(meitner_dispatch::Body::stream(outer.into_body()))
        .map_err(|error| ControlError::bad_request(format!("the call is not valid: {error}")))?;
    if !router.has_function(&access.name) {
        let name = &access.name;
        let stored = access.get(&Function::KIND, name).await?;
        stored.ok_or_else(|| ControlError::not_found(format!("function {name:?} not found")))?;
        wait_until(WATCH_LAG_TIMEOUT, || std::future::ready(router.has_function(name))).await;
    }
    let began = Instant::now();
    let Invocation { response, error } =
        access.platform.router.invoke(&tenant, &access.name, &call.path, request).await;
    let (head, body) = response.into_parts();
    let cause = match &error {
        Some(failure) => Some(explain(failure, &access, &workloads, began).await),
        None => None,
    };
    let answer =
        meitner_control_api::Answer { status: head.status.as_u16(), headers: as_text(&head.headers), cause };
    Ok((OPAQUE, [(ANSWER_HEADER, encode_header(&answer))], Body::new(body)).into_response())
}

/// The router knows what happened to the connection. The executor knows why.
async fn explain(
    failure: &InvokeError,
    access: &Authorized,
    workloads: &Workloads,
    began: Instant,
) -> String {
    let (namespace, name) = (&access.namespace, &access.name);
    let why = match failure.reason {
        Reason::FunctionError | Reason::ConnectionRefused | Reason::DialError => {
            let death =
                || async { workloads.function(name).await?.death.filter(|it| it.ago <= began.elapsed()) };
            wait_until(EXIT_REPORT_TIMEOUT, || async { death().await.is_some() }).await;
            death().await.map(|death| death.problem.message)
        }
        // A call gives up just before the load that it waits for does.
        Reason::SpecializationFailed => {
            let is_loading = || async {
                workloads
                    .function(name)
                    .await
                    .is_some_and(|it| it.problem.is_none() && it.slow_load.is_some())
            };
            wait_until(EXIT_REPORT_TIMEOUT, || async { !is_loading().await }).await;
            let problem = workloads.function(name).await.and_then(|it| it.problem.or(it.slow_load));
            problem.map(|problem| problem.message).filter(|message| *message != failure.cause)
        }
        Reason::FunctionTimeout => Some(format!(
            "To allow more time: `meitner fn update -n {namespace} --name {name} --fntimeout SECONDS`"
        )),
        _ => None,
    };
    let mut cause = why.map_or_else(|| failure.cause.clone(), |why| format!("{}\n{why}", failure.cause));
    cause.truncate(cause.floor_char_boundary(MAX_CAUSE_BYTES));
    cause
}

fn is_framing(name: &str) -> bool {
    ["content-length", "transfer-encoding", "upgrade"]
        .iter()
        .any(|framing| name.eq_ignore_ascii_case(framing))
}

fn as_text(headers: &HeaderMap) -> Vec<(String, String)> {
    headers
        .iter()
        .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned()))
        .collect()
}

#[derive(Deserialize)]
pub struct Lines {
    #[serde(default)]
    tail: usize,
    #[serde(default)]
    follow: bool,
}

pub async fn logs(access: Authorized, Query(lines): Query<Lines>) -> Result<Response, ControlError> {
    let tenant = access.tenant()?;
    meitner_resources::is_subdomain(&access.name)
        .then_some(())
        .ok_or_else(|| ControlError::bad_request("that is no function's name"))?;
    let query =
        LogQuery { function: access.name.clone(), tail: lines.tail.min(MAX_LOG_LINES), follow: lines.follow };
    let lines = access.platform.executor.workloads(&tenant).logs(query).await;
    let lines =
        lines.map_err(|problem| ControlError::new(StatusCode::SERVICE_UNAVAILABLE, problem))?.map(|line| {
            serde_json::to_string(&LogEntry { time: line.time, instance: line.instance, text: line.text })
                .unwrap_or_default()
        });
    Ok((OPAQUE, access.lines(tenant, lines)).into_response())
}
