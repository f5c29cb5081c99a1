//! `/v1/archive` as Fission's CLI speaks it. Every request must be signed.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    extract::{Request, State},
    http::{Method, StatusCode, header::CONTENT_TYPE, request::Parts},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, TryStreamExt};

use crate::{
    ArchiveError, ArchiveId, Archives,
    layout::{ARCHIVES, Folder},
    signing::Signed,
    spool::{self, Chunks, Spooled},
    unverified::Unverified,
};

const LARGEST_UPLOAD: u64 = 256 << 20;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);

struct Storage {
    archives: Archives,
    secret: Vec<u8>,
    unverified: Unverified,
}

/// `secret` is the key `secret` of the Secret `fission-internal-auth`.
pub fn fission_storage(archives: Archives, secret: Vec<u8>) -> Router {
    Router::new().fallback(serve).with_state(Arc::new(Storage {
        archives,
        secret,
        unverified: Unverified::default(),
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
    async fn receive(&self, body: Body) -> Result<Spooled, ArchiveError> {
        let (upload, scratch) = (self.unverified.begin(), self.archives.scratch());
        let chunks = body.into_data_stream().map_err(std::io::Error::other);
        let admit = |chunk| upload.grow(chunk, self.archives.0.scratch_disk.free().bytes);
        let form = Spooled::write_admitted(scratch, chunks, LARGEST_UPLOAD, admit);
        let form = upload.evicted.run_until_cancelled(tokio::time::timeout(UPLOAD_TIMEOUT, form)).await;
        form.ok_or(ArchiveError::Evicted)?.map_err(|late| ArchiveError::Transfer(late.to_string()))?
    }

    async fn upload(&self, request: &Parts, body: Body, signed: &Signed) -> Result<Response, ArchiveError> {
        let form = self.receive(body).await?;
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
                break field.map_err(std::io::Error::other);
            }
        };
        let store = match &signed.namespace {
            Some(namespace) => self.archives.namespace_store(namespace).await?,
            None => self.archives.store_at(Folder::unclaimed(), None),
        };
        let stored = store.put(file, None).await?;
        Ok(Json(serde_json::json!({"id": stored.id.to_string()})).into_response())
    }

    async fn look_up(&self, request: &Parts, signed: &Signed) -> Result<Response, ArchiveError> {
        let mut query = url::form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
        let Some((_, id)) = query.find(|(key, _)| key == "id") else {
            return Ok(Json(self.ids(signed.namespace.as_deref()).await?).into_response());
        };
        let id = ArchiveId::parse(&id).ok_or_else(|| ArchiveError::NotFound(id.into_owned()))?;
        // The key without a namespace is the operator's, and reaches every namespace.
        let namespace = signed.namespace.as_deref().or(id.namespace.as_deref());
        Ok(match request.method {
            Method::GET => Body::from_stream(self.read(namespace, &id).await?).into_response(),
            // Also with S3: the CLI then writes a URL that leads here and not to the bucket.
            Method::HEAD => {
                self.read(namespace, &id).await.map(|_| [("x-fission-storagetype", "local")])?.into_response()
            }
            Method::DELETE => self.delete(namespace, &id).await?.into_response(),
            _ => StatusCode::METHOD_NOT_ALLOWED.into_response(),
        })
    }

    async fn read(&self, namespace: Option<&str>, id: &ArchiveId) -> Result<Chunks, ArchiveError> {
        if let Some(namespace) = namespace {
            return self.archives.namespace_store(namespace).await?.read(id).await;
        }
        let missing = || ArchiveError::NotFound(id.to_string());
        let key = match self.archives.find(&Folder::unclaimed(), id).await? {
            Some((key, _)) => key,
            None => self.archives.copies(id).await?.pop().ok_or_else(missing)?.1.key,
        };
        self.archives.0.backend.read(&key).await?.ok_or_else(missing)
    }

    async fn delete(&self, namespace: Option<&str>, id: &ArchiveId) -> Result<(), ArchiveError> {
        if let Some(namespace) = namespace {
            return self.archives.namespace_store(namespace).await?.delete(id).await;
        }
        let copies = self.archives.copies(id).await?;
        for (_, entry) in &copies {
            self.archives.0.backend.delete(&entry.key).await?;
        }
        if copies.is_empty() { Err(ArchiveError::NotFound(id.to_string())) } else { Ok(()) }
    }

    async fn ids(&self, namespace: Option<&str>) -> Result<BTreeSet<String>, ArchiveError> {
        if let Some(namespace) = namespace {
            let stored = self.archives.namespace_store(namespace).await?.list().await?;
            return Ok(stored.iter().map(|stored| stored.id.to_string()).collect());
        }
        let mut ids = BTreeSet::new();
        for (folder, entries) in self.archives.folders(ARCHIVES).await? {
            ids.extend(entries.iter().filter_map(|entry| folder.id(entry)).map(|id| id.to_string()));
        }
        Ok(ids)
    }
}
