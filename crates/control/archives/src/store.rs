//! One namespace's part of the store. Keys are `v1/NAMESPACE/UID/SHA256`, so that a namespace made again
//! under the same name inherits nothing.

use std::{
    collections::HashMap,
    path::Path,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use futures::Stream;
use kube::core::ObjectMeta;
use meitner_api_client::tolerate;
use meitner_limits::{Limit, TenantLimits};
use meitner_tenancy::Tenant;
use parking_lot::Mutex;
use tempfile::TempPath;

use crate::{
    ArchiveError, ArchiveId, Archives,
    spool::{Chunks, Spooled, largest_archive},
};

pub(crate) const FORMAT: &str = "v1";
/// Stands where a namespace and its UID would; no namespace can be named so.
pub(crate) const UNSCOPED: &str = "_/_";
const UPLOADS_PER_NAMESPACE: usize = 16;

#[derive(Clone, Debug)]
pub struct Stored {
    pub id: ArchiveId,
    pub sha256: String,
    pub size: u64,
}

pub struct NamespaceStore {
    archives: Archives,
    namespace: Option<String>,
    prefix: String,
    quota: Option<u64>,
    /// Told how much is used, if the namespace is a tenant.
    limits: Option<Arc<TenantLimits>>,
}

/// For each namespace with uploads under way, the lock under which one is counted and stored.
#[derive(Default)]
pub(crate) struct Uploads(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Uploads {
    fn join(&self, prefix: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut stores = self.0.lock();
        stores.retain(|_, lock| lock.strong_count() > 0);
        let lock = stores.get(prefix).and_then(Weak::upgrade).unwrap_or_default();
        stores.insert(prefix.to_owned(), Arc::downgrade(&lock));
        lock
    }
}

impl Archives {
    pub fn store(&self, tenant: &Tenant) -> NamespaceStore {
        let limits = TenantLimits::of(tenant, &self.0.default_limits);
        let quota = limits.get(Limit::ArchiveBytes);
        NamespaceStore { limits: Some(limits), ..self.store_at(tenant.name(), tenant.uid(), quota) }
    }

    /// For any namespace that exists, tenant or not.
    pub async fn namespace_store(&self, name: &str) -> Result<NamespaceStore, ArchiveError> {
        let metadata =
            self.namespace(name).await?.ok_or_else(|| ArchiveError::NoNamespace(name.to_owned()))?;
        let defaults = &self.0.default_limits;
        let (limits, _) = defaults.updated(&metadata.annotations.unwrap_or_default(), defaults);
        Ok(self.store_at(name, &metadata.uid.unwrap_or_default(), limits.get(Limit::ArchiveBytes)))
    }

    pub(crate) fn unscoped_store(&self) -> NamespaceStore {
        let prefix = format!("{FORMAT}/{UNSCOPED}");
        NamespaceStore { archives: self.clone(), namespace: None, prefix, quota: None, limits: None }
    }

    fn store_at(&self, namespace: &str, uid: &str, quota: Option<u64>) -> NamespaceStore {
        let prefix = format!("{FORMAT}/{namespace}/{uid}");
        NamespaceStore {
            archives: self.clone(),
            namespace: Some(namespace.to_owned()),
            prefix,
            quota,
            limits: None,
        }
    }

    pub(crate) async fn namespace(&self, name: &str) -> Result<Option<ObjectMeta>, ArchiveError> {
        if !meitner_resources::is_label(name) {
            return Ok(None);
        }
        let namespace = self.get(&format!("/api/v1/namespaces/{name}")).await?;
        Ok(namespace.and_then(|mut namespace| serde_json::from_value(namespace["metadata"].take()).ok()))
    }

    /// Reads from the resource API. `None` is "not found".
    pub(crate) async fn get(&self, path: &str) -> Result<Option<serde_json::Value>, ArchiveError> {
        tolerate(self.0.api.get(path).await, &[404])
            .map_err(|error| ArchiveError::Backend(format!("cannot read {path}: {}", error.message)))
    }
}

impl NamespaceStore {
    /// An `expected_size` lets an archive that is too large be refused before it is sent.
    pub async fn put(
        &self,
        chunks: impl Stream<Item = std::io::Result<Bytes>>,
        expected_size: Option<u64>,
    ) -> Result<Stored, ArchiveError> {
        let in_progress = self.archives.0.uploads.join(&self.prefix);
        if Arc::strong_count(&in_progress) > UPLOADS_PER_NAMESPACE {
            return Err(ArchiveError::Busy);
        }
        let most = self.quota.unwrap_or(u64::MAX).min(largest_archive());
        let too_large = || {
            if self.quota == Some(most) {
                ArchiveError::OverQuota(most)
            } else {
                ArchiveError::TooLarge(most)
            }
        };
        if expected_size.is_some_and(|size| size > most) {
            return Err(too_large());
        }
        let spooled = match Spooled::write(self.archives.scratch(), chunks, most).await {
            Err(ArchiveError::TooLarge(_)) => return Err(too_large()),
            spooled => spooled?,
        };
        if let Some(expected) = expected_size.filter(|&size| size != spooled.size) {
            return Err(ArchiveError::Transfer(format!("{} of {expected} bytes came", spooled.size)));
        }
        // `keep` joins too, and one upload must not count as two.
        drop(in_progress);
        self.keep(spooled.sha256.clone(), spooled).await
    }

    /// Takes over a file in [`Archives::scratch`].
    pub async fn put_file(&self, file: TempPath) -> Result<Stored, ArchiveError> {
        let spooled = Spooled::adopt(file).await?;
        if spooled.size > largest_archive() {
            return Err(ArchiveError::TooLarge(largest_archive()));
        }
        self.keep(spooled.sha256.clone(), spooled).await
    }

    /// Stores it also if it is there, which makes it new for the pruner.
    pub(crate) async fn keep(&self, digest: String, spooled: Spooled) -> Result<Stored, ArchiveError> {
        let id = ArchiveId { namespace: self.namespace.clone(), digest };
        let stored = Stored { id, sha256: spooled.sha256.clone(), size: spooled.size };
        let lock = self.archives.0.uploads.join(&self.prefix);
        let _guard = lock.lock().await;
        let others: u64 = self.list().await?.iter().filter(|it| it.id != stored.id).map(|it| it.size).sum();
        if let Some(quota) = self.quota.filter(|&quota| others + stored.size > quota) {
            return Err(ArchiveError::OverQuota(quota));
        }
        self.archives.0.backend.put(&self.key(&stored.id)?, spooled).await?;
        self.note_use(others + stored.size);
        Ok(stored)
    }

    /// Also brings the tenant's figure for `max-archive-bytes` up to date.
    pub async fn list(&self) -> Result<Vec<Stored>, ArchiveError> {
        let stored = |entry: crate::backend::Entry| {
            let digest = ArchiveId::parse(entry.split_key()?.1)?.digest;
            let id = ArchiveId { namespace: self.namespace.clone(), digest: digest.clone() };
            Some(Stored { id, sha256: digest, size: entry.size })
        };
        let mut all: Vec<_> =
            self.archives.0.backend.list(&self.prefix).await?.into_iter().filter_map(stored).collect();
        all.sort_by(|left, right| left.sha256.cmp(&right.sha256));
        self.note_use(all.iter().map(|it| it.size).sum());
        Ok(all)
    }

    pub async fn read(&self, id: &ArchiveId) -> Result<Chunks, ArchiveError> {
        let chunks = self.archives.0.backend.read(&self.readable_key(id)?).await?;
        chunks.ok_or_else(|| ArchiveError::NotFound(id.to_string()))
    }

    pub(crate) async fn copy_out(&self, id: &ArchiveId, folder: &Path) -> Result<Spooled, ArchiveError> {
        let copy = self.archives.0.backend.copy_out(&self.readable_key(id)?, folder).await?;
        let copy = copy.ok_or_else(|| ArchiveError::NotFound(id.to_string()))?;
        if id.namespace.is_some() {
            copy.verify(&id.digest)?;
        }
        Ok(copy)
    }

    pub async fn delete(&self, id: &ArchiveId) -> Result<(), ArchiveError> {
        let key = self.key(id)?;
        drop(self.read(id).await?);
        self.archives.0.backend.delete(&key).await?;
        self.list().await.map(drop)
    }

    fn key(&self, id: &ArchiveId) -> Result<String, ArchiveError> {
        if id.namespace != self.namespace {
            return Err(ArchiveError::NotFound(id.to_string()));
        }
        Ok(format!("{}/{}", self.prefix, id.digest))
    }

    /// An unscoped archive's id cannot be guessed, so to know it is to be allowed to read it.
    fn readable_key(&self, id: &ArchiveId) -> Result<String, ArchiveError> {
        if id.namespace.is_none() { self.archives.unscoped_store().key(id) } else { self.key(id) }
    }

    fn note_use(&self, bytes: u64) {
        if let Some(limits) = &self.limits {
            limits.set_used(Limit::ArchiveBytes, bytes);
        }
    }
}
