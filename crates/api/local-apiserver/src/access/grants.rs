//! Tenants' tokens. Only their hashes are kept: in the store, and in memory for lookup.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use meitner_control_api::CredentialView;
use parking_lot::RwLock;
use rusqlite::{Row, params};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

use super::{NewCredential, hash, new_token};
use crate::error::{ApiResult, StatusError};
use crate::store::{Key, Rows, Store, Transaction};

const MAX_TOKENS_PER_NAMESPACE: usize = 100;
const MAX_WATCHES: usize = 128;
/// Keeps one tenant from filling the queues of the readers and the writer.
const STORE_OPERATIONS_AT_ONCE: usize = 2;
const MAX_REQUESTS: usize = 32;
/// Expiry goes by the wall clock, which can jump, as after a suspend.
const CLOCK_CHECK_PERIOD: Duration = Duration::from_secs(5);

/// Shared by all tokens of one namespace.
struct Slots {
    store: Semaphore,
    requests: Arc<Semaphore>,
    watches: Arc<Semaphore>,
}

/// The rights of one token.
pub(crate) struct Grant {
    pub namespace: String,
    uid: String,
    expires: Option<Timestamp>,
    revoked: CancellationToken,
    slots: Arc<Slots>,
}

impl Grant {
    /// Whether it is revoked or has expired.
    pub fn has_ended(&self) -> bool {
        self.revoked.is_cancelled() || self.expires.is_some_and(|expires| expires <= Timestamp::now())
    }

    pub async fn ended(&self) {
        let Some(expires) = self.expires else { return self.revoked.cancelled().await };
        while !self.has_ended() {
            let left = Duration::try_from(expires.duration_since(Timestamp::now())).unwrap_or_default();
            _ = tokio::time::timeout(left.min(CLOCK_CHECK_PERIOD), self.revoked.cancelled()).await;
        }
    }

    pub async fn store_permit(&self) -> Option<SemaphorePermit<'_>> {
        self.slots.store.acquire().await.ok()
    }

    pub fn admit(&self, is_watch: bool) -> ApiResult<OwnedSemaphorePermit> {
        let (slots, limit, what) = if is_watch {
            (&self.slots.watches, MAX_WATCHES, "watches")
        } else {
            (&self.slots.requests, MAX_REQUESTS, "requests")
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
            Some(namespace) if namespace["metadata"]["uid"] == self.uid && !self.has_ended() => Ok(()),
            _ => Err(StatusError::unauthorized()),
        }
    }
}

#[derive(Default)]
struct Index {
    by_hash: HashMap<Vec<u8>, Arc<Grant>>,
    by_namespace: HashMap<String, Arc<Slots>>,
}

#[derive(Clone, Default)]
pub(crate) struct Grants(Arc<RwLock<Index>>);

impl Grants {
    pub fn load(rows: Rows) -> ApiResult<Self> {
        let grants = Self::default();
        let mut statement = rows.0.prepare("SELECT hash, namespace, uid, expires FROM credentials")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            grants.insert(row.get(0)?, row.get(1)?, row.get(2)?, time(row, 3)?);
        }
        Ok(grants)
    }

    fn insert(&self, hash: Vec<u8>, namespace: String, uid: String, expires: Option<Timestamp>) {
        let mut index = self.0.write();
        let slots = index.by_namespace.entry(namespace.clone()).or_insert_with(|| {
            Arc::new(Slots {
                store: Semaphore::new(STORE_OPERATIONS_AT_ONCE),
                requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
                watches: Arc::new(Semaphore::new(MAX_WATCHES)),
            })
        });
        let grant =
            Grant { namespace, uid, expires, revoked: CancellationToken::new(), slots: slots.clone() };
        index.by_hash.insert(hash, Arc::new(grant));
    }

    pub fn find(&self, token: &str) -> Option<Arc<Grant>> {
        self.0.read().by_hash.get(&hash(token)).filter(|grant| !grant.has_ended()).cloned()
    }

    /// Gives the token. The namespace's expired credentials make way.
    pub async fn issue(
        &self,
        store: &Store,
        namespace: &str,
        new: &NewCredential,
    ) -> ApiResult<(String, CredentialView)> {
        let (token, now) = (new_token()?, Timestamp::now());
        let (grants, key, hash) = (self.clone(), Key::of_namespace(namespace), hash(&token));
        let (name, expires) = (new.name(&hash)?, new.expiry(now)?);
        let view = CredentialView { name: name.clone(), created: Some(now), expires, expired: false };
        let record = move |tx: &mut Transaction| {
            let object = tx.rows().object(&key)?.ok_or_else(|| key.not_found())?;
            let uid = object["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
            let namespace = key.name;
            let (expired, valid): (Vec<_>, Vec<_>) =
                Self::list(tx.rows(), &namespace)?.into_iter().partition(|other| other.expired);
            if valid.iter().any(|other| other.name == name) {
                let message = format!(
                    "namespace {namespace} has a credential named {name}; choose another name, or revoke it: \
                     meitner tenant kubeconfig {namespace} --revoke --name {name}"
                );
                return Err(StatusError::new(StatusCode::CONFLICT, "AlreadyExists", message));
            }
            if valid.len() >= MAX_TOKENS_PER_NAMESPACE {
                return Err(StatusError::forbidden(format!(
                    "namespace {namespace} has {MAX_TOKENS_PER_NAMESPACE} credentials; revoke some: \
                     meitner tenant kubeconfig {namespace} --list"
                )));
            }
            for other in expired {
                grants.revoke(tx, &namespace, Some(&other.name))?;
            }
            let sql = "INSERT INTO credentials (hash, namespace, uid, name, created, expires) \
                       VALUES (?, ?, ?, ?, ?, ?)";
            let end = expires.map(Timestamp::as_millisecond);
            tx.rows().0.execute(sql, params![hash, namespace, uid, name, now.as_millisecond(), end])?;
            tx.after_commit(move || grants.insert(hash, namespace, uid, expires));
            Ok(())
        };
        store.write(record).await?;
        Ok((token, view))
    }

    pub fn list(rows: Rows, namespace: &str) -> ApiResult<Vec<CredentialView>> {
        let sql = "SELECT name, created, expires FROM credentials WHERE namespace = ? ORDER BY name";
        let now = Timestamp::now();
        let view = |row: &Row| {
            let expires = time(row, 2)?;
            let expired = expires.is_some_and(|expires| expires <= now);
            Ok(CredentialView { name: row.get(0)?, created: time(row, 1)?, expires, expired })
        };
        let mut statement = rows.0.prepare_cached(sql)?;
        Ok(statement.query_map([namespace], view)?.collect::<Result<_, _>>()?)
    }

    /// Revokes the credential of that name, or all, and says how many there were.
    pub fn revoke(&self, tx: &mut Transaction, namespace: &str, name: Option<&str>) -> ApiResult<usize> {
        let sql = "DELETE FROM credentials WHERE namespace = ?1 AND (?2 IS NULL OR name = ?2) RETURNING hash";
        let mut statement = tx.rows().0.prepare_cached(sql)?;
        let hashes: Vec<Vec<u8>> =
            statement.query_map(params![namespace, name], |row| row.get(0))?.collect::<Result<_, _>>()?;
        let (count, grants, emptied) =
            (hashes.len(), self.clone(), name.is_none().then(|| namespace.to_owned()));
        tx.after_commit(move || {
            let mut index = grants.0.write();
            for grant in hashes.iter().filter_map(|hash| index.by_hash.remove(hash)) {
                grant.revoked.cancel();
            }
            if let Some(namespace) = emptied {
                index.by_namespace.remove(&namespace);
            }
        });
        Ok(count)
    }
}

/// A time out of range reads as long past, so that damage does not prolong a token.
fn time(row: &Row, column: usize) -> rusqlite::Result<Option<Timestamp>> {
    let milliseconds: Option<i64> = row.get(column)?;
    Ok(milliseconds.map(|it| Timestamp::from_millisecond(it).unwrap_or(Timestamp::UNIX_EPOCH)))
}
