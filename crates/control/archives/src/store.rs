//! One namespace's part of the store.

use std::sync::Arc;

use bytes::Bytes;
use futures::Stream;
use kube::core::ObjectMeta;
use meitner_api_client::tolerate;
use meitner_limits::{Disk, DiskUsage, Limit, TenantLimits};
use meitner_tenancy::Tenant;
use tempfile::TempPath;

use crate::{
    ArchiveError, ArchiveId, Archives,
    backend::Entry,
    layout::{Folder, NO_NAMESPACE},
    space::Space,
    spool::{Chunks, Spooled, largest_archive},
};

#[derive(Clone, Debug)]
pub struct Stored {
    pub id: ArchiveId,
    /// Empty in a list, if the archive was uploaded without a namespace.
    pub sha256: String,
    pub size: u64,
}

pub struct NamespaceStore {
    pub(crate) archives: Archives,
    pub(crate) folder: Folder,
    space: Arc<Space>,
    quota: Option<u64>,
    /// Told how much is used, if the namespace is a tenant.
    limits: Option<Arc<TenantLimits>>,
}

impl Archives {
    pub fn store(&self, tenant: &Tenant) -> NamespaceStore {
        let limits = TenantLimits::of(tenant, &self.0.default_limits);
        let quota = limits.get(Limit::ArchiveBytes);
        let (folder, space) = (Folder::new(tenant.name(), tenant.uid()), self.space_of(tenant));
        NamespaceStore { archives: self.clone(), folder, space, quota, limits: Some(limits) }
    }

    /// For any namespace that exists, tenant or not.
    pub async fn namespace_store(&self, name: &str) -> Result<NamespaceStore, ArchiveError> {
        let metadata =
            self.namespace(name).await?.ok_or_else(|| ArchiveError::NoNamespace(name.to_owned()))?;
        let defaults = &self.0.default_limits;
        let (limits, _) = defaults.updated(&metadata.annotations.unwrap_or_default(), defaults);
        let folder = Folder::new(name, &metadata.uid.unwrap_or_default());
        Ok(self.store_at(folder, limits.get(Limit::ArchiveBytes)))
    }

    pub(crate) fn store_at(&self, folder: Folder, quota: Option<u64>) -> NamespaceStore {
        NamespaceStore { archives: self.clone(), space: self.space_at(&folder), folder, quota, limits: None }
    }

    /// That of the namespace which has this name now.
    pub(crate) async fn current_folder(&self, name: &str) -> Result<Option<Folder>, ArchiveError> {
        Ok(self.namespace(name).await?.map(|metadata| Folder::new(name, &metadata.uid.unwrap_or_default())))
    }

    async fn namespace(&self, name: &str) -> Result<Option<ObjectMeta>, ArchiveError> {
        if !meitner_resources::is_label(name) {
            return Ok(None);
        }
        let namespace = self.get(&format!("/api/v1/namespaces/{name}")).await?;
        let metadata = namespace.map(|mut namespace| serde_json::from_value(namespace["metadata"].take()));
        metadata
            .transpose()
            .map_err(|error| ArchiveError::Backend(format!("cannot read namespace {name}: {error}")))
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
        let _permit = self.space.uploads.try_acquire().map_err(|_| ArchiveError::Busy)?;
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
        // Counts the archives that it has.
        if self.space.stored.is_some() {
            self.list().await?;
        }
        let charge = || self.space.account.charge(&self.space.scratch_disk);
        charge().grow(DiskUsage::of_file(expected_size.unwrap_or(0)))?;
        let spooled = match Spooled::write_charged(&self.space.scratch, charge().into(), chunks, most).await {
            Err(ArchiveError::TooLarge(_)) => return Err(too_large()),
            spooled => spooled?,
        };
        if let Some(expected) = expected_size.filter(|&size| size != spooled.size) {
            return Err(ArchiveError::Transfer(format!("{} of {expected} bytes came", spooled.size)));
        }
        self.keep(spooled).await
    }

    /// Takes over a file in [`Archives::scratch`].
    pub async fn put_file(&self, file: TempPath) -> Result<Stored, ArchiveError> {
        let spooled = Spooled::adopt(file).await?;
        if spooled.size > largest_archive() {
            return Err(ArchiveError::TooLarge(largest_archive()));
        }
        self.keep(spooled).await
    }

    /// Stores it also if it is there, which makes it new for the pruner.
    async fn keep(&self, spooled: Spooled) -> Result<Stored, ArchiveError> {
        let id = match self.folder.namespace.as_str() {
            NO_NAMESPACE => ArchiveId::random()?,
            namespace => ArchiveId { namespace: Some(namespace.to_owned()), digest: spooled.sha256.clone() },
        };
        let stored = Stored { id, sha256: spooled.sha256.clone(), size: spooled.size };
        let _storing = self.space.storing.lock().await;
        let others = self.admit(&stored.id, stored.size, Some(&spooled)).await?;
        self.archives.0.backend.put(&self.key(&stored.id)?, spooled).await?;
        self.note_use(others + stored.size);
        if others == 0 {
            self.mark_cluster().await;
        }
        Ok(stored)
    }

    /// Copies the archive at `key`, within the namespace's limit and share if its `size` is given.
    pub(crate) async fn copy_in(
        &self,
        key: &str,
        id: &ArchiveId,
        size: Option<u64>,
    ) -> Result<(), ArchiveError> {
        let _storing = self.space.storing.lock().await;
        if let Some(size) = size {
            self.admit(id, size, None).await?;
        }
        self.archives.0.backend.copy(key, &self.key(id)?).await?;
        self.mark_cluster().await;
        if self.limits.is_some() {
            self.list().await?;
        }
        Ok(())
    }

    /// Checks the limit and the share of the disk, and returns the bytes of the other archives.
    /// Without a `spooled` file, the archive is in the store already.
    async fn admit(&self, id: &ArchiveId, size: u64, spooled: Option<&Spooled>) -> Result<u64, ArchiveError> {
        let all = self.list().await?;
        let bytes: u64 = all.iter().filter(|it| it.id != *id).map(|it| it.size).sum();
        if let Some(quota) = self.quota.filter(|&quota| bytes + size > quota) {
            return Err(ArchiveError::OverQuota(quota));
        }
        let Some(stored) = self.space.stored.as_ref().filter(|_| all.iter().all(|it| it.id != *id)) else {
            return Ok(bytes);
        };
        let store_device = self.archives.0.store_disk.as_ref().map(Disk::device);
        if spooled.is_some() && store_device != Some(self.space.scratch_disk.device()) {
            stored.grow(DiskUsage::of_file(size))?;
        } else {
            if let Some(charge) = spooled.and_then(|it| it.charge.as_ref()) {
                charge.set(DiskUsage::default());
            }
            stored.adopt(DiskUsage::of_file(size))?;
        }
        Ok(bytes)
    }

    /// So that the archives are freed even if the namespace is deleted before the pruner has seen it.
    async fn mark_cluster(&self) {
        let archives = &self.archives;
        let mark =
            async { archives.0.backend.touch(&self.folder.cluster_mark(&archives.cluster().await?)).await };
        if let Err(error) = mark.await {
            tracing::debug!(folder = %self.folder, %error, "leaving the cluster's mark to the pruner");
        }
    }

    /// Also brings the tenant's figure for `max-archive-bytes` up to date.
    pub async fn list(&self) -> Result<Vec<Stored>, ArchiveError> {
        let stored = |entry: Entry| {
            let id = self.folder.id(&entry)?;
            let sha256 = if id.namespace.is_some() { id.digest.clone() } else { String::new() };
            Some(Stored { id, sha256, size: entry.size })
        };
        let entries = self.archives.0.backend.list(&self.folder.prefix()).await?;
        self.space.count(&entries).await?;
        let mut all: Vec<_> = entries.into_iter().filter_map(stored).collect();
        all.sort_by(|left, right| left.id.digest.cmp(&right.id.digest));
        self.note_use(all.iter().map(|it| it.size).sum());
        Ok(all)
    }

    pub(crate) async fn holds(&self, id: &ArchiveId) -> Result<bool, ArchiveError> {
        Ok(self.archives.find(&self.folder, id).await?.is_some())
    }

    pub async fn read(&self, id: &ArchiveId) -> Result<Chunks, ArchiveError> {
        if id.namespace.is_none()
            && !self.holds(id).await?
            && self.archives.references(Some(&self.folder.namespace)).await?.iter().any(|it| it.id == *id)
        {
            self.claim(id).await?;
        }
        self.archives
            .0
            .backend
            .read(&self.key(id)?)
            .await?
            .ok_or_else(|| ArchiveError::NotFound(id.to_string()))
    }

    /// For an archive that one of the namespace's Packages names.
    pub(crate) async fn copy_out(&self, id: &ArchiveId) -> Result<Spooled, ArchiveError> {
        self.claim(id).await?;
        let copy = self.archives.0.backend.copy_out(&self.key(id)?, &self.space).await?;
        let copy = copy.ok_or_else(|| ArchiveError::NotFound(id.to_string()))?;
        if id.namespace.is_some() {
            copy.verify(&id.digest)?;
        }
        Ok(copy)
    }

    pub async fn delete(&self, id: &ArchiveId) -> Result<(), ArchiveError> {
        if !self.holds(id).await? {
            return Err(ArchiveError::NotFound(id.to_string()));
        }
        self.archives.0.backend.delete(&self.key(id)?).await?;
        self.list().await.map(drop)
    }

    fn key(&self, id: &ArchiveId) -> Result<String, ArchiveError> {
        self.folder.key(id).ok_or_else(|| ArchiveError::NotFound(id.to_string()))
    }

    fn note_use(&self, bytes: u64) {
        if let Some(limits) = &self.limits {
            limits.set_used(Limit::ArchiveBytes, bytes);
        }
    }
}
