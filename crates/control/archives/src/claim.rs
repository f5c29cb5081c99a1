//! Uploads that Fission's CLI signs without a namespace. Each has an id that cannot be guessed, and moves
//! to the first namespace in which a Package names it.

use std::collections::HashSet;

use crate::{
    ArchiveError, ArchiveId, Archives, NamespaceStore,
    backend::Entry,
    layout::{ARCHIVES, Folder, NO_NAMESPACE, claimed_mark},
};

impl NamespaceStore {
    /// For an archive that one of the namespace's Packages names. Does nothing if it cannot be had.
    pub async fn claim(&self, id: &ArchiveId) -> Result<(), ArchiveError> {
        let (archives, backend) = (&self.archives, &self.archives.0.backend);
        if id.namespace.is_some() || self.holds(id).await? {
            return Ok(());
        }
        let _turn = archives.0.claims.acquire(&self.folder.namespace).await;
        if self.holds(id).await? {
            // Claimed during the wait.
            Ok(())
        } else if let Some((key, size)) = archives.find(&Folder::unclaimed(), id).await? {
            self.copy_in(&key, id, Some(size)).await?;
            backend.delete(&key).await
        } else if let Some((key, _)) = archives.find(&Folder::legacy(), id).await?
            && backend.size(&claimed_mark(id)).await?.is_none()
        {
            // It worked before the upgrade, so no limit refuses it.
            self.copy_in(&key, id, None).await
        } else if let Some((key, size)) = self.applied_elsewhere(id).await? {
            self.copy_in(&key, id, Some(size)).await
        } else {
            Ok(())
        }
    }

    /// `fission spec apply` uploads the same content once for all namespaces. So one that holds the archive
    /// shares it with Packages from the same spec folder, whose UID a stranger does not know.
    async fn applied_elsewhere(&self, id: &ArchiveId) -> Result<Option<(String, u64)>, ArchiveError> {
        let own = self.archives.spec_uids(&self.folder.namespace, id).await?;
        if own.is_empty() {
            return Ok(None);
        }
        for (folder, entry) in self.archives.copies(id).await? {
            if self.archives.current_folder(&folder.namespace).await?.as_ref() == Some(&folder)
                && !self.archives.spec_uids(&folder.namespace, id).await?.is_disjoint(&own)
            {
                return Ok(Some((entry.key, entry.size)));
            }
        }
        Ok(None)
    }
}

impl Archives {
    /// The archive's key and size.
    pub(crate) async fn find(
        &self,
        folder: &Folder,
        id: &ArchiveId,
    ) -> Result<Option<(String, u64)>, ArchiveError> {
        let Some(key) = folder.key(id) else { return Ok(None) };
        Ok(self.0.backend.size(&key).await?.map(|size| (key, size)))
    }

    pub(crate) async fn copies(&self, id: &ArchiveId) -> Result<Vec<(Folder, Entry)>, ArchiveError> {
        let copy = |(folder, entries): (Folder, Vec<Entry>)| {
            let entry = entries.into_iter().find(|entry| folder.id(entry).as_ref() == Some(id))?;
            Some((folder, entry))
        };
        Ok(self.folders(ARCHIVES).await?.into_iter().filter_map(copy).collect())
    }

    async fn spec_uids(&self, namespace: &str, id: &ArchiveId) -> Result<HashSet<String>, ArchiveError> {
        let references = self.references(Some(namespace)).await?;
        Ok(references.into_iter().filter(|it| it.id == *id).filter_map(|it| it.spec_uid).collect())
    }

    /// Claims for the Packages that no builder has just seen: those outside tenants, and those from before an
    /// upgrade. The latter's archives go to every namespace that names them, and are then closed to others.
    /// The originals stay until the operator purges them.
    pub(crate) async fn claim_all(&self) -> Result<(), ArchiveError> {
        let waiting = self.0.backend.list(&format!("{ARCHIVES}/{NO_NAMESPACE}")).await?;
        if waiting.is_empty() {
            return Ok(());
        }
        let references = self.references(None).await?;
        for entry in waiting {
            let Some(id) = Folder::legacy().id(&entry) else { continue };
            let (mut is_named, mut has_failed) = (false, false);
            for reference in references.iter().filter(|it| it.id == id) {
                let claim = async { self.namespace_store(&reference.namespace).await?.claim(&id).await };
                is_named = true;
                has_failed |= claim.await.is_err();
            }
            if is_named && !has_failed && self.0.backend.size(&claimed_mark(&id)).await?.is_none() {
                self.0.backend.touch(&claimed_mark(&id)).await?;
            }
        }
        Ok(())
    }
}
