//! The admin listener: probes and metrics.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio::{sync::Mutex, time::timeout};

use crate::{control::ControlError, metrics, seams::Principal, serve::Platform};

const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// One scrape at a time for each kind of caller, so that neither anonymous callers nor tenants hold up the monitor.
#[derive(Default)]
struct ScrapeLocks {
    anonymous: Mutex<()>,
    tenants: Mutex<()>,
    operators: Mutex<()>,
}

pub fn routes(platform: Arc<Platform>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(scrape).layer(Extension(Arc::new(ScrapeLocks::default()))))
        .with_state(platform)
}

async fn readiness(State(platform): State<Arc<Platform>>) -> Response {
    let why_not = match platform.tenancy.error() {
        _ if platform.stopping.is_cancelled() => "stopping".to_owned(),
        // Still 200 on a full disk: loaded functions answer, and replicas that share the disk would all
        // leave the load balancer at once.
        _ if platform.tenancy.is_ready() => {
            return platform
                .disk
                .problem()
                .map_or("ok\n".to_owned(), |it| format!("degraded: {it}\n"))
                .into_response();
        }
        Some(error) => format!("cannot list namespaces: {error}"),
        None => "waiting for the tenants' routes".to_owned(),
    };
    (StatusCode::SERVICE_UNAVAILABLE, why_not + "\n").into_response()
}

/// Without credentials, only metrics that name no tenant.
async fn scrape(
    State(platform): State<Arc<Platform>>,
    Extension(locks): Extension<Arc<ScrapeLocks>>,
    headers: HeaderMap,
) -> Result<Response, ControlError> {
    let principal = platform.mode.identify(&headers).await?;
    if principal.is_none() && headers.contains_key(header::AUTHORIZATION) {
        return Err(ControlError::unauthorized());
    }
    let lock = match principal {
        Some(Principal::Operator | Principal::Monitor) => &locks.operators,
        Some(Principal::Tenant(_)) => &locks.tenants,
        None => &locks.anonymous,
    };
    let _guard = timeout(LOCK_TIMEOUT, lock.lock()).await.map_err(|_| {
        ControlError::new(StatusCode::TOO_MANY_REQUESTS, "too many scrapes at once; try again")
    })?;
    let is_shown = |tenant: &str| match &principal {
        Some(Principal::Operator | Principal::Monitor) => true,
        Some(Principal::Tenant(own)) => own == tenant,
        None => false,
    };
    let text = metrics::render(&platform, is_shown).await;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}
