//! `/v1/archive` as Fission's CLI speaks it. Every request must be signed.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    extract::{Request, State},
    http::{Method, StatusCode, header::CONTENT_TYPE, request::Parts},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, TryStreamExt};
use ring::hmac;
use tokio::sync::Semaphore;

use crate::{
    ArchiveError, ArchiveId, Archives, NamespaceStore,
    backend::Entry,
    signing::{self, Signed},
    spool::{self, Spooled},
    store::{FORMAT, UNSCOPED},
};

/// A body must be taken in before its signature can be checked, so unauthenticated uploads need bounds.
const UPLOADS_AT_ONCE: usize = 4;
const LARGEST_UPLOAD: u64 = 256 << 20;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);

struct Storage {
    archives: Archives,
    secret: Vec<u8>,
    uploads: Semaphore,
}

/// `secret` is the key `secret` of the Secret `fission-internal-auth`.
pub fn fission_storage(archives: Archives, secret: Vec<u8>) -> Router {
    Router::new().fallback(serve).with_state(Arc::new(Storage {
        archives,
        secret,
        uploads: Semaphore::new(UPLOADS_AT_ONCE),
    }))
}

fn unsigned() -> Response {
    let why = "storage requests must be signed with the Secret fission-internal-auth; \
        set FISSION_NAMESPACE to the namespace that Meitner is installed in\n";
    (StatusCode::UNAUTHORIZED, why).into_response()
}

async fn serve(State(storage): State<Arc<Storage>>, request: Request) -> Response {
    let (request, body) = request.into_parts();
    let Some(signed) = Signed::read(&storage.secret, &request) else { return unsigned() };
    let outcome = if request.method == Method::POST {
        storage.upload(&request, body, &signed).await
    } else if signed.covers(&hex::encode(ring::digest::digest(&ring::digest::SHA256, b""))) {
        storage.look_up(&request, &signed).await
    } else {
        Ok(unsigned())
    };
    outcome.unwrap_or_else(|error| (error.status(), format!("{error}\n")).into_response())
}

impl Storage {
    async fn store(&self, namespace: Option<&str>) -> Result<NamespaceStore, ArchiveError> {
        match namespace {
            Some(namespace) => self.archives.namespace_store(namespace).await,
            None => Ok(self.archives.unscoped_store()),
        }
    }

    async fn upload(&self, request: &Parts, body: Body, signed: &Signed) -> Result<Response, ArchiveError> {
        let _permit = self.uploads.try_acquire().map_err(|_| ArchiveError::Busy)?;
        let scratch = self.archives.scratch();
        let form =
            Spooled::write(scratch, body.into_data_stream().map_err(std::io::Error::other), LARGEST_UPLOAD);
        let form = tokio::time::timeout(UPLOAD_TIMEOUT, form)
            .await
            .map_err(|late| ArchiveError::Transfer(late.to_string()))??;
        if !signed.covers(&form.sha256) {
            return Ok(unsigned());
        }
        let no_file =
            || ArchiveError::Source("send the archive as the multipart field `uploadfile`".to_owned());
        let content_type = request.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let boundary =
            content_type.and_then(|value| multer::parse_boundary(value).ok()).ok_or_else(no_file)?;
        // The parser takes all that is ready; a pause between chunks keeps the file out of memory.
        let chunks = spool::read(&form.path).await?.and_then(|chunk| async {
            tokio::task::yield_now().await;
            Ok(chunk)
        });
        // It also takes the form for cut off if the first chunk and the end come without a pause between.
        let last_pause = futures::stream::once(tokio::task::yield_now()).map(|()| Ok(bytes::Bytes::new()));
        let mut fields = multer::Multipart::new(chunks.chain(last_pause), boundary);
        let unreadable = |error| ArchiveError::Source(format!("the form cannot be read: {error}"));
        let file = loop {
            let field = fields.next_field().await.map_err(unreadable)?.ok_or_else(no_file)?;
            if field.name() == Some("uploadfile") {
                break Spooled::write(scratch, field.map_err(std::io::Error::other), LARGEST_UPLOAD).await?;
            }
        };
        let digest = match (&signed.namespace, signing::key(&self.secret, "meitner-unscoped-archives-v1")) {
            (None, Some(key)) => hex::encode(hmac::sign(&key, file.sha256.as_bytes())),
            _ => file.sha256.clone(),
        };
        let stored = self.store(signed.namespace.as_deref()).await?.keep(digest, file).await?;
        Ok(Json(serde_json::json!({"id": stored.id.to_string()})).into_response())
    }

    async fn look_up(&self, request: &Parts, signed: &Signed) -> Result<Response, ArchiveError> {
        let mut query = url::form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
        let Some((_, id)) = query.find(|(key, _)| key == "id") else {
            return Ok(Json(self.ids(signed.namespace.as_deref()).await?).into_response());
        };
        let id = ArchiveId::parse(&id).ok_or_else(|| ArchiveError::NotFound(id.into_owned()))?;
        // The key without a namespace is the operator's, and reaches every namespace.
        let store = self.store(signed.namespace.as_deref().or(id.namespace.as_deref())).await?;
        Ok(match request.method {
            Method::GET => Body::from_stream(store.read(&id).await?).into_response(),
            // Also with S3: the CLI then writes a URL that leads here and not to the bucket.
            Method::HEAD => {
                store.read(&id).await.map(|_| [("x-fission-storagetype", "local")])?.into_response()
            }
            Method::DELETE => store.delete(&id).await?.into_response(),
            _ => StatusCode::METHOD_NOT_ALLOWED.into_response(),
        })
    }

    async fn ids(&self, namespace: Option<&str>) -> Result<Vec<String>, ArchiveError> {
        if namespace.is_some() {
            let stored = self.store(namespace).await?.list().await?;
            return Ok(stored.iter().map(|stored| stored.id.to_string()).collect());
        }
        let id = |entry: &Entry| match entry.split_key()? {
            (UNSCOPED, digest) => Some(digest.to_owned()),
            (folder, digest) => Some(format!("{}.{digest}", folder.split('/').next()?)),
        };
        Ok(self.archives.0.backend.list(FORMAT).await?.iter().filter_map(id).collect())
    }
}
