//! Archives and build logs.

use axum::{
    Extension, Json,
    body::Body,
    extract::{Query, State},
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use futures::TryStreamExt;
use meitner_archives::{ArchiveError, ArchiveId, NamespaceStore, OrphanAction, Stored};
use meitner_control_api::{Orphans, StoredArchive};
use serde::Deserialize;

use super::{ControlError, JsonResult, Shared, access::Authorized, functions::OPAQUE};
use crate::seams::Principal;

/// Code may be uploaded before its namespace is a tenant.
async fn store(access: &Authorized) -> Result<NamespaceStore, ArchiveError> {
    match access.tenant() {
        Ok(tenant) => Ok(access.platform.archives.store(&tenant)),
        Err(_) => access.platform.archives.namespace_store(&access.namespace).await,
    }
}

fn id(access: &Authorized) -> Result<ArchiveId, ArchiveError> {
    ArchiveId::parse(&access.name).ok_or_else(|| ArchiveError::NotFound(access.name.clone()))
}

fn view(stored: Stored) -> StoredArchive {
    StoredArchive {
        id: stored.id.to_string(),
        url: stored.id.url(),
        sha256: stored.sha256,
        size: stored.size,
    }
}

pub async fn list(access: Authorized) -> JsonResult<Vec<StoredArchive>> {
    Ok(Json(store(&access).await?.list().await?.into_iter().map(view).collect()))
}

#[derive(Deserialize)]
pub struct Upload {
    size: Option<u64>,
}

pub async fn upload(
    access: Authorized,
    Query(upload): Query<Upload>,
    body: Body,
) -> JsonResult<StoredArchive> {
    let chunks = body.into_data_stream().map_err(std::io::Error::other);
    Ok(Json(view(store(&access).await?.put(chunks, upload.size).await?)))
}

pub async fn download(access: Authorized) -> Result<Response, ControlError> {
    Ok((OPAQUE, Body::from_stream(store(&access).await?.read(&id(&access)?).await?)).into_response())
}

pub async fn delete(access: Authorized) -> Result<(), ControlError> {
    Ok(store(&access).await?.delete(&id(&access)?).await?)
}

#[derive(Deserialize)]
pub struct OrphanQuery {
    namespace: Option<String>,
    #[serde(default)]
    force: bool,
}

pub async fn orphans(
    State(platform): Shared,
    Extension(principal): Extension<Principal>,
    method: Method,
    Query(query): Query<OrphanQuery>,
) -> JsonResult<Vec<Orphans>> {
    if principal != Principal::Operator {
        return Err(ControlError::new(StatusCode::FORBIDDEN, "only the server's operator may do this"));
    }
    let action = match method {
        Method::POST => OrphanAction::Attach,
        Method::DELETE => OrphanAction::Purge { force: query.force },
        _ => OrphanAction::List,
    };
    Ok(Json(platform.archives.orphans(query.namespace.as_deref(), action).await?))
}

pub async fn build_log(access: Authorized) -> Result<Response, ControlError> {
    let tenant = access.tenant()?;
    let lines = meitner_builder::live_log(&tenant, &access.name)
        .ok_or_else(|| ControlError::not_found("no build is running"))?;
    Ok((OPAQUE, access.lines(tenant, lines)).into_response())
}
