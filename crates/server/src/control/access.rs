//! Who may ask what. A handler gets a namespace's name only through [`Allowed`].

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{FromRequestParts, Path, Request, State},
    http::{HeaderMap, StatusCode, request::Parts},
    middleware::Next,
    response::Response,
};
use bytes::Bytes;
use futures::{Stream, StreamExt};
use meitner_api_client::{object_path, tolerate};
use meitner_resources::{API_VERSION, Kind, is_subdomain};
use meitner_tenancy::Tenant;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::{Failure, Shared};
use crate::{seams::Caller, serve::Platform};

/// Followed logs and slow calls hold connections, which all tenants and the operator share.
const REQUESTS_PER_TENANT: usize = 128;

struct Seats(Arc<Semaphore>);

/// Lets in known callers only. A tenant's requests are counted, and end with its credentials.
pub async fn admit(State(platform): Shared, mut request: Request, next: Next) -> Result<Response, Failure> {
    let caller = platform.host.identify(request.headers()).await?;
    let caller = caller.filter(|caller| *caller != Caller::Monitor).ok_or_else(Failure::unauthorized)?;
    request.extensions_mut().insert(caller.clone());
    let Caller::Tenant(name) = caller else { return Ok(next.run(request).await) };
    let seat = platform.tenancy.tenant(&name).map(|tenant| {
        tenant.shared(|| Seats(Arc::new(Semaphore::new(REQUESTS_PER_TENANT)))).0.clone().try_acquire_owned()
    });
    let seat = seat.transpose().map_err(|_| {
        let why =
            format!("namespace {name} has {REQUESTS_PER_TENANT} requests open, the most it may; end some");
        Failure::new(StatusCode::TOO_MANY_REQUESTS, why)
    })?;
    let mut revoked = platform.host.revoked(request.headers());
    let (head, body) = tokio::select! {
        response = next.run(request) => response.into_parts(),
        () = &mut revoked => return Err(Failure::unauthorized()),
    };
    let rest = Some((body.into_data_stream(), revoked, seat));
    let chunks = futures::stream::unfold(rest, async |rest| {
        let (mut chunks, mut revoked, seat) = rest?;
        tokio::select! {
            // An error, so that half a download is not taken for all of it.
            () = &mut revoked => Some((Err(axum::Error::new("the credentials have ended")), None)),
            chunk = chunks.next() => Some((chunk?, Some((chunks, revoked, seat)))),
        }
    });
    Ok(Response::from_parts(head, Body::from_stream(chunks)))
}

impl FromRequestParts<Arc<Platform>> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Platform>) -> Result<Self, Failure> {
        parts.extensions.get().cloned().ok_or_else(Failure::unauthorized)
    }
}

impl Caller {
    pub fn may_see(&self, namespace: &str) -> bool {
        matches!(self, Self::Operator) || matches!(self, Self::Tenant(own) if own == namespace)
    }
}

/// A request about a namespace, from a caller who has rights there.
pub struct Allowed {
    pub platform: Arc<Platform>,
    pub caller: Caller,
    pub namespace: String,
    /// Of the function, package or archive in the path.
    pub name: String,
    headers: HeaderMap,
}

#[derive(Deserialize)]
struct Names {
    tenant: String,
    #[serde(default)]
    name: String,
}

impl FromRequestParts<Arc<Platform>> for Allowed {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, platform: &Arc<Platform>) -> Result<Self, Failure> {
        let caller = Caller::from_request_parts(parts, platform).await?;
        let Path(names) =
            Path::<Names>::from_request_parts(parts, platform).await.map_err(Failure::bad_request)?;
        if !caller.may_see(&names.tenant) {
            return Err(Failure::new(
                StatusCode::FORBIDDEN,
                format!("your credentials are not for namespace {}", names.tenant),
            ));
        }
        let headers = parts.headers.clone();
        Ok(Self { platform: platform.clone(), caller, namespace: names.tenant, name: names.name, headers })
    }
}

impl Allowed {
    pub fn no_tenant(&self) -> Failure {
        Failure::not_found(meitner_control_api::not_a_tenant(&self.namespace))
    }

    pub fn tenant(&self) -> Result<Tenant, Failure> {
        self.platform.tenancy.tenant(&self.namespace).ok_or_else(|| self.no_tenant())
    }

    /// One of the namespace's objects, read afresh.
    pub async fn get(&self, kind: &Kind, name: &str) -> anyhow::Result<Option<Value>> {
        if !is_subdomain(name) {
            return Ok(None);
        }
        let path = object_path(API_VERSION, kind.plural, &self.namespace, name);
        Ok(tolerate(self.platform.client.get(&path).await, &[404])?)
    }

    pub fn require_operator(&self) -> Result<(), Failure> {
        let refusal = || Failure::new(StatusCode::FORBIDDEN, "only the server's operator may do this");
        (self.caller == Caller::Operator).then_some(()).ok_or_else(refusal)
    }

    /// A body of lines that ends with the tenant, or with the caller's rights.
    pub fn lines(&self, tenant: Tenant, lines: impl Stream<Item = String> + Send + 'static) -> Body {
        let revoked = self.platform.host.revoked(&self.headers);
        let end = async move {
            tokio::select! { () = revoked => (), () = tenant.removed() => () }
        };
        Body::from_stream(
            lines.take_until(end).map(|line| Ok::<_, std::convert::Infallible>(Bytes::from(line + "\n"))),
        )
    }
}
