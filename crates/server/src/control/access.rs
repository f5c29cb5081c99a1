//! Who may ask what. A handler gets a namespace's name only through [`Authorized`].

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

use super::{ControlError, Shared};
use crate::{seams::Principal, serve::Platform};

/// Followed logs and slow calls hold connections, which all tenants and the operator share.
const REQUESTS_PER_TENANT: usize = 128;

struct RequestSlots(Arc<Semaphore>);

/// Lets in known callers only. A tenant's requests are counted, and end with its credentials.
pub async fn admit(
    State(platform): Shared,
    mut request: Request,
    next: Next,
) -> Result<Response, ControlError> {
    let principal = platform.mode.identify(request.headers()).await?;
    let principal = principal
        .filter(|principal| *principal != Principal::Monitor)
        .ok_or_else(ControlError::unauthorized)?;
    request.extensions_mut().insert(principal.clone());
    let Principal::Tenant(name) = principal else { return Ok(next.run(request).await) };
    let permit = platform.tenancy.tenant(&name).map(|tenant| {
        tenant
            .shared(|| RequestSlots(Arc::new(Semaphore::new(REQUESTS_PER_TENANT))))
            .0
            .clone()
            .try_acquire_owned()
    });
    let permit = permit.transpose().map_err(|_| {
        let why =
            format!("namespace {name} has {REQUESTS_PER_TENANT} requests open, the most it may; end some");
        ControlError::new(StatusCode::TOO_MANY_REQUESTS, why)
    })?;
    let mut revoked = platform.mode.revoked(request.headers());
    let (head, body) = tokio::select! {
        response = next.run(request) => response.into_parts(),
        () = &mut revoked => return Err(ControlError::unauthorized()),
    };
    let rest = Some((body.into_data_stream(), revoked, permit));
    let chunks = futures::stream::unfold(rest, async |rest| {
        let (mut chunks, mut revoked, permit) = rest?;
        tokio::select! {
            // An error, so that half a download is not taken for all of it.
            () = &mut revoked => Some((Err(axum::Error::new("the credentials have ended")), None)),
            chunk = chunks.next() => Some((chunk?, Some((chunks, revoked, permit)))),
        }
    });
    Ok(Response::from_parts(head, Body::from_stream(chunks)))
}

impl Principal {
    pub fn may_see(&self, namespace: &str) -> bool {
        matches!(self, Self::Operator) || matches!(self, Self::Tenant(own) if own == namespace)
    }
}

/// A request about a namespace, from a caller who has rights there.
pub struct Authorized {
    pub platform: Arc<Platform>,
    pub principal: Principal,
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

impl FromRequestParts<Arc<Platform>> for Authorized {
    type Rejection = ControlError;

    async fn from_request_parts(parts: &mut Parts, platform: &Arc<Platform>) -> Result<Self, ControlError> {
        let principal =
            parts.extensions.get::<Principal>().cloned().ok_or_else(ControlError::unauthorized)?;
        let Path(names) =
            Path::<Names>::from_request_parts(parts, platform).await.map_err(ControlError::bad_request)?;
        if !principal.may_see(&names.tenant) {
            return Err(ControlError::new(
                StatusCode::FORBIDDEN,
                format!("your credentials are not for namespace {}", names.tenant),
            ));
        }
        let headers = parts.headers.clone();
        Ok(Self { platform: platform.clone(), principal, namespace: names.tenant, name: names.name, headers })
    }
}

impl Authorized {
    pub fn no_tenant(&self) -> ControlError {
        ControlError::not_found(meitner_control_api::not_a_tenant(&self.namespace))
    }

    pub fn tenant(&self) -> Result<Tenant, ControlError> {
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

    pub fn require_operator(&self) -> Result<(), ControlError> {
        let refusal = || ControlError::new(StatusCode::FORBIDDEN, "only the server's operator may do this");
        (self.principal == Principal::Operator).then_some(()).ok_or_else(refusal)
    }

    /// A body of lines that ends with the tenant, or with the caller's rights.
    pub fn lines(&self, tenant: Tenant, lines: impl Stream<Item = String> + Send + 'static) -> Body {
        let revoked = self.platform.mode.revoked(&self.headers);
        let end = async move {
            tokio::select! { () = revoked => (), () = tenant.removed() => () }
        };
        Body::from_stream(
            lines.take_until(end).map(|line| Ok::<_, std::convert::Infallible>(Bytes::from(line + "\n"))),
        )
    }
}
