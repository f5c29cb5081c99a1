//! The control API. Its routes are listed in `meitner_control_api`.

mod access;
mod archives;
mod credentials;
mod diagnosis;
mod functions;
mod tenants;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{FromRequest, Path, Request, State},
    http::{StatusCode, header::RETRY_AFTER},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{delete, get, post},
};
use meitner_executor::{PeerRequest, PeerResponse};
use meitner_triggers::FollowerCalls;
use serde::de::DeserializeOwned;

use crate::serve::Platform;

type Shared = State<Arc<Platform>>;
type JsonResult<T> = Result<Json<T>, ControlError>;

pub fn routes(platform: Arc<Platform>) -> Router {
    let leader_only = Router::new()
        .route("/tenants", get(tenants::list))
        .route("/tenants/{tenant}", get(tenants::status))
        .route("/tenants/{tenant}/activity", get(tenants::activity))
        .route("/tenants/{tenant}/functions/{name}/logs", get(functions::logs))
        .route("/tenants/{tenant}/functions/{name}/diagnosis", get(diagnosis::diagnose))
        .route("/tenants/{tenant}/packages/{name}/log", get(archives::build_log))
        .route_layer(from_fn_with_state(platform.clone(), forward_to_leader));
    let control = leader_only
        .route(
            "/problems",
            get(async |State(platform): Shared| Json(Vec::from_iter(platform.disk.problem()))),
        )
        .route("/explain", get(tenants::explain))
        .route(
            "/tenants/{tenant}/credentials",
            get(credentials::list).post(credentials::issue).delete(credentials::revoke),
        )
        .route("/tenants/{tenant}/credentials/{name}", delete(credentials::revoke))
        .route("/tenants/{tenant}/functions/{name}/prepare", post(functions::prepare))
        .route("/tenants/{tenant}/functions/{name}/invoke", post(functions::invoke))
        .route("/tenants/{tenant}/archives", get(archives::list).post(archives::upload))
        .route("/tenants/{tenant}/archives/{name}", get(archives::download).delete(archives::delete))
        .route("/orphans", get(archives::orphans).post(archives::orphans).delete(archives::orphans))
        .route_layer(from_fn_with_state(platform.clone(), access::admit))
        .route("/version", get(async |State(platform): Shared| Json(platform.version.clone())));
    Router::new()
        // A cluster's API server takes the prefix off; on one machine the request comes whole.
        .nest(&meitner_control_api::base_path("{installed_in}"), control.clone())
        .nest("/v1", control)
        .route("/peer/v1/{tenant}", post(answer_peer))
        .route("/peer/v1/{tenant}/rollouts/{rollout}", post(count_calls))
        .route(crate::call_reports::PATH, post(hear_of_calls))
        .with_state(platform)
}

async fn forward_to_leader(State(platform): Shared, request: Request, next: Next) -> Response {
    if let Some(leader) = &platform.leader
        && let Some(answer) = leader.forward(request.uri(), request.headers()).await
    {
        return answer;
    }
    next.run(request).await
}

async fn read_from_peer<T: DeserializeOwned>(
    platform: &Platform,
    request: Request,
) -> Result<T, ControlError> {
    if !platform.leader.as_ref().is_some_and(|leader| leader.is_from_peer(request.headers())) {
        return Err(ControlError::unauthorized());
    }
    // Only now, so that an unauthenticated body takes no memory.
    let body = bytes::Bytes::from_request(request, &()).await.map_err(ControlError::bad_request)?;
    serde_json::from_slice(&body).map_err(ControlError::bad_request)
}

async fn count_calls(
    State(platform): Shared,
    Path((tenant, rollout)): Path<(String, String)>,
    request: Request,
) -> Result<(), ControlError> {
    let calls = read_from_peer(&platform, request).await?;
    if let Some(tenant) = platform.tenancy.tenant(&tenant) {
        FollowerCalls::of(&tenant).add(&rollout, calls);
    }
    Ok(())
}

async fn hear_of_calls(State(platform): Shared, request: Request) -> Result<impl IntoResponse, ControlError> {
    let message = read_from_peer(&platform, request).await?;
    let reports = platform.leader.as_ref().map(|leader| &leader.call_reports);
    Ok(Json(reports.map(|it| it.receive(message, &platform.tenancy, &platform.default_limits))))
}

async fn answer_peer(
    State(platform): Shared,
    Path(tenant): Path<String>,
    request: Request,
) -> JsonResult<PeerResponse> {
    let request: PeerRequest = read_from_peer(&platform, request).await?;
    Ok(Json(match platform.tenancy.tenant_even_if_leaving(&tenant) {
        Some(tenant) => platform.executor.handle_peer(&tenant, request).await,
        None => PeerResponse::AskAgain,
    }))
}

#[derive(Debug)]
pub struct ControlError {
    status: StatusCode,
    message: String,
}

impl ControlError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn unauthorized() -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "the credentials are missing, wrong, expired or revoked")
    }

    fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }
}

impl From<anyhow::Error> for ControlError {
    fn from(error: anyhow::Error) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}"))
    }
}

impl From<meitner_archives::ArchiveError> for ControlError {
    fn from(error: meitner_archives::ArchiveError) -> Self {
        Self::new(error.status(), error)
    }
}

impl IntoResponse for ControlError {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(RETRY_AFTER, "1")]);
        (self.status, retry, Json(meitner_control_api::ErrorBody { error: self.message })).into_response()
    }
}
