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

use crate::{control::Failure, metrics, seams::Caller, serve::Platform};

const LONGEST_TURN_WAIT: Duration = Duration::from_secs(5);

/// One scrape at a time for each kind of caller, so that neither strangers nor tenants hold up the monitor.
#[derive(Default)]
struct Turns {
    strangers: Mutex<()>,
    tenants: Mutex<()>,
    operators: Mutex<()>,
}

pub fn routes(platform: Arc<Platform>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(scrape).layer(Extension(Arc::new(Turns::default()))))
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

/// Without credentials, only figures that name no tenant.
async fn scrape(
    State(platform): State<Arc<Platform>>,
    Extension(turns): Extension<Arc<Turns>>,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let caller = platform.host.identify(&headers).await?;
    if caller.is_none() && headers.contains_key(header::AUTHORIZATION) {
        return Err(Failure::unauthorized());
    }
    let turn = match caller {
        Some(Caller::Operator | Caller::Monitor) => &turns.operators,
        Some(Caller::Tenant(_)) => &turns.tenants,
        None => &turns.strangers,
    };
    let _turn = timeout(LONGEST_TURN_WAIT, turn.lock())
        .await
        .map_err(|_| Failure::new(StatusCode::TOO_MANY_REQUESTS, "too many scrapes at once; try again"))?;
    let is_shown = |tenant: &str| match &caller {
        Some(Caller::Operator | Caller::Monitor) => true,
        Some(Caller::Tenant(own)) => own == tenant,
        None => false,
    };
    let text = metrics::render(&platform, is_shown).await;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}
