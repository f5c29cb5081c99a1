//! Who may ask what. A handler gets a namespace's name only through [`Allowed`].

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{FromRequestParts, Path},
    http::{HeaderMap, StatusCode, request::Parts},
};
use bytes::Bytes;
use futures::{Stream, StreamExt};
use meitner_resources::Kind;
use meitner_tenancy::Tenant;
use serde::Deserialize;
use serde_json::Value;

use super::Failure;
use crate::{api, seams::Caller, serve::Platform};

impl FromRequestParts<Arc<Platform>> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, platform: &Arc<Platform>) -> Result<Self, Failure> {
        let caller = platform.host.identify(&parts.headers).await?;
        caller.filter(|caller| *caller != Self::Monitor).ok_or_else(Failure::unauthorized)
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
        Failure::not_found(meitner_protocol::not_a_tenant(&self.namespace))
    }

    pub fn tenant(&self) -> Result<Tenant, Failure> {
        self.platform.tenancy.tenant(&self.namespace).ok_or_else(|| self.no_tenant())
    }

    /// One of the namespace's objects, read afresh.
    pub async fn get(&self, kind: &Kind, name: &str) -> anyhow::Result<Option<Value>> {
        api::get_object(&self.platform.client, kind, &self.namespace, name).await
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
