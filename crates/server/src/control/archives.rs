//! Archives and build logs.

use axum::{
    Json,
    body::Body,
    extract::Query,
    response::{IntoResponse, Response},
};
use futures::TryStreamExt;
use meitner_archives::{ArchiveError, ArchiveId, Shelf, Stored};
use meitner_control_api::StoredArchive;
use serde::Deserialize;

use super::{Answer, Failure, access::Allowed, functions::OPAQUE};

/// Code may be uploaded before its namespace is a tenant.
async fn shelf(allowed: &Allowed) -> Result<Shelf, ArchiveError> {
    match allowed.tenant() {
        Ok(tenant) => Ok(allowed.platform.archives.shelf(&tenant)),
        Err(_) => allowed.platform.archives.shelf_of_namespace(&allowed.namespace).await,
    }
}

fn id(allowed: &Allowed) -> Result<ArchiveId, ArchiveError> {
    ArchiveId::parse(&allowed.name).ok_or_else(|| ArchiveError::NotFound(allowed.name.clone()))
}

fn view(stored: Stored) -> StoredArchive {
    StoredArchive {
        id: stored.id.to_string(),
        url: stored.id.url(),
        sha256: stored.sha256,
        size: stored.size,
    }
}

pub async fn list(allowed: Allowed) -> Answer<Vec<StoredArchive>> {
    Ok(Json(shelf(&allowed).await?.list().await?.into_iter().map(view).collect()))
}

#[derive(Deserialize)]
pub struct Upload {
    size: Option<u64>,
}

pub async fn upload(allowed: Allowed, Query(upload): Query<Upload>, body: Body) -> Answer<StoredArchive> {
    let chunks = body.into_data_stream().map_err(std::io::Error::other);
    Ok(Json(view(shelf(&allowed).await?.put(chunks, upload.size).await?)))
}

pub async fn download(allowed: Allowed) -> Result<Response, Failure> {
    Ok((OPAQUE, Body::from_stream(shelf(&allowed).await?.read(&id(&allowed)?).await?)).into_response())
}

pub async fn delete(allowed: Allowed) -> Result<(), Failure> {
    Ok(shelf(&allowed).await?.delete(&id(&allowed)?).await?)
}

pub async fn build_log(allowed: Allowed) -> Result<Response, Failure> {
    let tenant = allowed.tenant()?;
    let lines = meitner_builder::live_log(&tenant, &allowed.name)
        .ok_or_else(|| Failure::not_found("no build is running"))?;
    Ok((OPAQUE, allowed.lines(tenant, lines)).into_response())
}
