//! All that the page may ask of the server. No path or query of the page's is passed on as it came.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{FromRequestParts, Path, State},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use http::{HeaderMap, Method, Request, StatusCode, header::CONTENT_TYPE, request::Parts};
use hyper::body::Incoming;
use meitner_control_api::{ANSWER_HEADER, CALL_HEADER, Version};
use meitner_resources::{
    Environment, FissionTenant, Function, HttpTrigger, Kind, Package, TimeTrigger, check_label, is_subdomain,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::{self, status_code},
    commands::tenant,
    control::{self, Control, Route},
};

const KINDS: [&Kind; 5] =
    [&Function::KIND, &HttpTrigger::KIND, &Environment::KIND, &Package::KIND, &TimeTrigger::KIND];

pub struct Upstream {
    pub control: Control,
    /// Whose credentials to try if the user is no operator.
    pub own_namespace: String,
}

type Shared = State<Arc<Upstream>>;
type Answer<T = Response> = Result<T, ConsoleError>;

pub fn routes(upstream: Upstream) -> Router {
    let tenants = async |State(upstream): Shared| {
        upstream.relay(Route::server("/tenants", &upstream.own_namespace)).await
    };
    // `NAME` stands for the function or package.
    let relayed = |rest: &'static str| {
        get(async move |State(upstream): Shared, names: Names| {
            upstream.relay(Route::tenant(&names.tenant, &rest.replace("NAME", &names.name))).await
        })
    };
    Router::new()
        .route("/api/session", get(session))
        .route("/api/tenants", get(tenants))
        .route("/api/tenants/{tenant}", relayed("").put(enable).delete(disable))
        .route("/api/tenants/{tenant}/activity", relayed("/activity"))
        .route("/api/tenants/{tenant}/objects/{plural}", get(list))
        .route("/api/tenants/{tenant}/objects/{plural}/{name}", get(object))
        .route("/api/tenants/{tenant}/functions/{name}/diagnosis", relayed("/functions/NAME/diagnosis"))
        .route(
            "/api/tenants/{tenant}/functions/{name}/logs",
            relayed("/functions/NAME/logs?tail=200&follow=true"),
        )
        .route("/api/tenants/{tenant}/functions/{name}/invoke", post(invoke))
        .route("/api/tenants/{tenant}/packages/{name}/log", relayed("/packages/NAME/log"))
        .with_state(Arc::new(upstream))
}

impl Upstream {
    pub async fn version(&self) -> anyhow::Result<Version> {
        self.control.get(&Route::server("/version", &self.own_namespace)).await
    }

    async fn relay(&self, route: Route) -> Answer {
        Ok(opaque(self.control.call(Method::GET, &route).await?))
    }
}

/// Streams the body under a type that no browser takes for a page.
fn opaque(response: http::Response<Incoming>) -> Response {
    let (head, body) = response.into_parts();
    let mut response = ([(CONTENT_TYPE, "application/octet-stream")], Body::new(body)).into_response();
    if let Some(answer) = head.headers.get(ANSWER_HEADER) {
        response.headers_mut().insert(ANSWER_HEADER, answer.clone());
    }
    response
}

async fn session(State(upstream): Shared) -> Answer<Json<Value>> {
    let version = upstream.version().await?;
    // Only decides which buttons show: the server judges each request by itself.
    let declarations = api::collection(&FissionTenant::KIND, "") + "?limit=1";
    let refusal = upstream.control.api.send(Method::GET, &declarations, None).await.err();
    Ok(Json(json!({
        "version": version.version,
        "routerUrl": version.router_url,
        "server": upstream.control.api.server,
        "managesTenants": refusal.as_ref().and_then(status_code) != Some(403),
    })))
}

async fn enable(State(upstream): Shared, names: Names) -> Answer<StatusCode> {
    tenant::label(&upstream.control.api, &names.tenant, &upstream.control.install_namespace).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn disable(State(upstream): Shared, names: Names) -> Answer<StatusCode> {
    tenant::unlabel(&upstream.control.api, &names.tenant).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn list(State(upstream): Shared, names: Names) -> Answer<Json<Vec<Value>>> {
    let list =
        upstream.control.api.send(Method::GET, &api::collection(names.kind()?, &names.tenant), None).await?;
    Ok(Json(list["items"].as_array().into_iter().flatten().map(without_code).collect()))
}

async fn object(State(upstream): Shared, names: Names) -> Answer<Json<Value>> {
    let path = api::object(names.kind()?, &names.tenant, &names.name);
    Ok(Json(without_code(&upstream.control.api.send(Method::GET, &path, None).await?)))
}

/// The page asks every few seconds, and shows neither a package's bytes nor kubectl's copy of them.
fn without_code(object: &Value) -> Value {
    let mut slim =
        json!({"name": object["metadata"]["name"], "spec": object["spec"], "status": object["status"]});
    for literal in ["/spec/source/literal", "/spec/deployment/literal"] {
        slim.pointer_mut(literal).map(Value::take);
    }
    slim
}

async fn invoke(State(upstream): Shared, names: Names, headers: HeaderMap, body: Bytes) -> Answer {
    let missing =
        || ConsoleError::new(StatusCode::BAD_REQUEST, format!("the header {CALL_HEADER} is missing"));
    let call = headers.get(CALL_HEADER).ok_or_else(missing)?;
    let request = || Ok(Request::post("/").header(CALL_HEADER, call).body(control::whole(body.clone()))?);
    Ok(opaque(upstream.control.send(&Route::function(&names.tenant, &names.name, "/invoke"), request).await?))
}

/// The names in a request's path, checked, so that none can lead to another path.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Names {
    tenant: String,
    plural: String,
    name: String,
}

impl<S: Send + Sync> FromRequestParts<S> for Names {
    type Rejection = ConsoleError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Answer<Self> {
        let bad = |message| ConsoleError::new(StatusCode::BAD_REQUEST, message);
        let Path(names) =
            Path::<Self>::from_request_parts(parts, state).await.map_err(|error| bad(error.to_string()))?;
        check_label(&names.tenant).map_err(bad)?;
        if !names.name.is_empty() && !is_subdomain(&names.name) {
            return Err(bad(format!("{:?} is not an object's name", names.name)));
        }
        Ok(names)
    }
}

impl Names {
    fn kind(&self) -> Answer<&'static Kind> {
        let unknown =
            || ConsoleError::new(StatusCode::NOT_FOUND, format!("the console shows no {}", self.plural));
        KINDS.into_iter().find(|kind| kind.plural == self.plural).ok_or_else(unknown)
    }
}

pub struct ConsoleError {
    status: StatusCode,
    message: String,
}

impl ConsoleError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }
}

impl From<anyhow::Error> for ConsoleError {
    fn from(error: anyhow::Error) -> Self {
        // To the page, 401 means that its own token is wrong.
        let status = status_code(&error).filter(|&code| code != 401).and_then(|code| code.try_into().ok());
        Self::new(status.unwrap_or(StatusCode::BAD_GATEWAY), format!("{error:#}"))
    }
}

impl IntoResponse for ConsoleError {
    fn into_response(self) -> Response {
        (self.status, Json(meitner_control_api::ErrorBody { error: self.message })).into_response()
    }
}
