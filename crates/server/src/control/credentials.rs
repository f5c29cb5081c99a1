//! Tenants' credentials, which only the operator issues, lists and revokes.

use axum::{
    Json,
    extract::Query,
    response::{IntoResponse, Response},
};
use meitner_control_api::CredentialView;
use meitner_local_apiserver::{LocalApiServer, NewCredential};
use serde::Deserialize;

use super::{ControlError, JsonResult, access::Authorized};

fn issuer(access: &Authorized) -> Result<&LocalApiServer, ControlError> {
    access.require_operator()?;
    access.platform.mode.issuer(&access.namespace)
}

pub async fn list(access: Authorized) -> JsonResult<Vec<CredentialView>> {
    Ok(Json(issuer(&access)?.credentials(&access.namespace).await?))
}

#[derive(Deserialize)]
pub struct Output {
    format: Option<String>,
}

pub async fn issue(
    access: Authorized,
    Query(new): Query<NewCredential>,
    Query(output): Query<Output>,
) -> Result<Response, ControlError> {
    let issued = issuer(&access)?.issue(&access.namespace, &new).await?;
    Ok(match output.format.as_deref() {
        Some("json") => Json(issued).into_response(),
        _ => issued.kubeconfig.into_response(),
    })
}

/// The one that the path names, or else all.
pub async fn revoke(access: Authorized) -> Result<(), ControlError> {
    let name = Some(access.name.as_str()).filter(|name| !name.is_empty());
    Ok(issuer(&access)?.revoke(&access.namespace, name).await.map(drop)?)
}
