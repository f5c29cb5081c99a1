//! Tenants' tokens. Only their hashes are kept: in the store, and in memory for lookup.

use std::collections::HashMap;
use std::sync::Arc;

use http::StatusCode;
use parking_lot::RwLock;
use rusqlite::params;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::{hash, new_token};
use crate::error::{ApiResult, StatusError};
use crate::store::{Key, Rows, Store, Transaction};

const MAX_TOKENS_PER_NAMESPACE: i64 = 100;
const MAX_WATCHES: usize = 128;
/// Keeps one tenant from filling the queues of the readers and the writer.
const STORE_OPERATIONS_AT_ONCE: usize = 2;
const MAX_REQUESTS: usize = 32;

/// The rights that all tokens of one namespace share.
pub(crate) struct Grant {
    pub namespace: String,
    uid: String,
    pub revoked: CancellationToken,
    pub store_permits: Semaphore,
    requests: Arc<Semaphore>,
    watches: Arc<Semaphore>,
}

impl Grant {
    pub fn admit(&self, is_watch: bool) -> ApiResult<OwnedSemaphorePermit> {
        let (slots, limit, what) = if is_watch {
            (&self.watches, MAX_WATCHES, "watches")
        } else {
            (&self.requests, MAX_REQUESTS, "requests")
        };
        slots.clone().try_acquire_owned().map_err(|_| {
            let message =
                format!("namespace {} has {limit} {what} open, the most it may; try again", self.namespace);
            StatusError::new(StatusCode::TOO_MANY_REQUESTS, "TooManyRequests", message)
        })
    }

    /// Fails if the name has passed to a new namespace while the request was waiting.
    pub fn verify(&self, rows: Rows) -> ApiResult<()> {
        match rows.object(&Key::of_namespace(&self.namespace))? {
            Some(namespace) if namespace["metadata"]["uid"] == self.uid && !self.revoked.is_cancelled() => {
                Ok(())
            }
            _ => Err(StatusError::unauthorized()),
        }
    }
}

#[derive(Default)]
struct Index {
    by_hash: HashMap<Vec<u8>, Arc<Grant>>,
    by_namespace: HashMap<String, Arc<Grant>>,
}

#[derive(Clone, Default)]
pub(crate) struct Grants(Arc<RwLock<Index>>);

impl Grants {
    pub fn load(rows: Rows) -> ApiResult<Self> {
        let grants = Self::default();
        let mut statement = rows.0.prepare("SELECT hash, namespace, uid FROM credentials")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            grants.insert(row.get(0)?, row.get(1)?, row.get(2)?);
        }
        Ok(grants)
    }

    fn insert(&self, hash: Vec<u8>, namespace: String, uid: String) {
        let mut index = self.0.write();
        let grant = index.by_namespace.entry(namespace.clone()).or_insert_with(|| {
            Arc::new(Grant {
                namespace,
                uid,
                revoked: CancellationToken::new(),
                store_permits: Semaphore::new(STORE_OPERATIONS_AT_ONCE),
                requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
                watches: Arc::new(Semaphore::new(MAX_WATCHES)),
            })
        });
        let grant = grant.clone();
        index.by_hash.insert(hash, grant);
    }

    pub fn find(&self, token: &str) -> Option<Arc<Grant>> {
        self.0.read().by_hash.get(&hash(token)).cloned()
    }

    pub async fn issue(&self, store: &Store, namespace: &str) -> ApiResult<String> {
        let token = new_token()?;
        let (grants, key, hash) = (self.clone(), Key::of_namespace(namespace), hash(&token));
        let record = move |tx: &mut Transaction| {
            let object = tx.rows().object(&key)?.ok_or_else(|| key.not_found())?;
            let uid = object["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
            let (db, namespace) = (tx.rows().0, key.name);
            let sql = "SELECT count(*) FROM credentials WHERE namespace = ?";
            if db.query_row(sql, [&namespace], |row| row.get::<_, i64>(0))? >= MAX_TOKENS_PER_NAMESPACE {
                let message =
                    format!("namespace {namespace} has {MAX_TOKENS_PER_NAMESPACE} tokens; revoke them first");
                return Err(StatusError::forbidden(message));
            }
            db.execute("INSERT INTO credentials VALUES (?, ?, ?)", params![hash, namespace, uid])?;
            tx.after_commit(move || grants.insert(hash, namespace, uid));
            Ok(())
        };
        store.write(record).await?;
        Ok(token)
    }

    pub fn revoke(&self, tx: &mut Transaction, namespace: &str) -> ApiResult<usize> {
        let mut statement =
            tx.rows().0.prepare_cached("DELETE FROM credentials WHERE namespace = ? RETURNING hash")?;
        let hashes: Vec<Vec<u8>> =
            statement.query_map([namespace], |row| row.get(0))?.collect::<Result<_, _>>()?;
        let (count, grants, namespace) = (hashes.len(), self.clone(), namespace.to_owned());
        tx.after_commit(move || {
            let mut index = grants.0.write();
            for hash in hashes {
                index.by_hash.remove(&hash);
            }
            if let Some(grant) = index.by_namespace.remove(&namespace) {
                grant.revoked.cancel();
            }
        });
        Ok(count)
    }
}
