//! The admin listener: probes and metrics.

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};

use crate::{control::Failure, metrics, seams::Caller, serve::Platform};

pub fn routes(platform: Arc<Platform>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(scrape))
        .with_state(platform)
}

async fn readiness(State(platform): State<Arc<Platform>>) -> Response {
    let why_not = match platform.tenancy.error() {
        _ if platform.stopping.is_cancelled() => "stopping".to_owned(),
        _ if platform.tenancy.is_ready() => return "ok\n".into_response(),
        Some(error) => format!("cannot list namespaces: {error}"),
        None => "waiting for the tenants' routes".to_owned(),
    };
    (StatusCode::SERVICE_UNAVAILABLE, why_not + "\n").into_response()
}

/// Without credentials, only figures that name no tenant.
async fn scrape(State(platform): State<Arc<Platform>>, headers: HeaderMap) -> Result<Response, Failure> {
    let caller = platform.host.identify(&headers).await?;
    if caller.is_none() && headers.contains_key(header::AUTHORIZATION) {
        return Err(Failure::unauthorized());
    }
    let is_shown = |tenant: &str| match &caller {
        Some(Caller::Operator | Caller::Monitor) => true,
        Some(Caller::Tenant(own)) => own == tenant,
        None => false,
    };
    let text = metrics::render(&platform, is_shown).await;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}
