//! Archives whose namespace is gone, or has a new UID. Only the operator passes them on.

use std::collections::{HashMap, HashSet};

use meitner_control_api::Orphans;

use crate::{
    ArchiveError, ArchiveId, Archives,
    backend::Entry,
    layout::{ARCHIVES, Folder, NO_NAMESPACE, claimed_mark},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OrphanAction {
    List,
    /// Moves those that Packages need to the namespace that has the name now.
    Attach,
    /// Deletes those that no Package needs; with `force`, all.
    Purge {
        force: bool,
    },
}

impl Archives {
    /// For one namespace's name, or all. The counts are of the archives that the action applied to.
    pub async fn orphans(
        &self,
        namespace: Option<&str>,
        action: OrphanAction,
    ) -> Result<Vec<Orphans>, ArchiveError> {
        let (cluster, mut all) = (self.cluster().await?, Vec::new());
        for (folder, entries) in self.folders(ARCHIVES).await? {
            if namespace.is_some_and(|name| name != folder.namespace) || !self.is_orphaned(&folder).await? {
                continue;
            }
            let mut report = Orphans {
                namespace: folder.namespace.clone(),
                uid: folder.uid.clone(),
                expires: self.0.backend.size(&folder.cluster_mark(&cluster)).await?.is_some(),
                ..Orphans::default()
            };
            let outcome = self.apply(action, &folder, &entries, &mut report).await;
            report.problem = outcome.err().map(|error| error.to_string());
            all.push(report);
        }
        Ok(all)
    }

    async fn apply(
        &self,
        action: OrphanAction,
        folder: &Folder,
        entries: &[Entry],
        report: &mut Orphans,
    ) -> Result<(), ArchiveError> {
        if action == OrphanAction::List {
            (report.archives, report.bytes) = (entries.len(), entries.iter().map(|it| it.size).sum());
        }
        if action == OrphanAction::Attach && folder.namespace == NO_NAMESPACE {
            return self.attach_legacy(entries, report).await;
        }
        let needed = match action {
            OrphanAction::Purge { force: true } => HashSet::new(),
            _ => self.needed(folder).await?,
        };
        for entry in entries {
            match (action, folder.id(entry).filter(|id| needed.contains(id))) {
                (OrphanAction::Attach, Some(id)) => {
                    // No limit refuses it, since it takes no more space than before.
                    self.namespace_store(&folder.namespace).await?.copy_in(&entry.key, &id, None).await?;
                }
                (OrphanAction::Purge { .. }, None) => {}
                (_, id) => {
                    report.needed += usize::from(id.is_some());
                    continue;
                }
            }
            self.0.backend.delete(&entry.key).await?;
            if let Some(id) = folder.id(entry).filter(|_| folder.namespace == NO_NAMESPACE) {
                self.0.backend.delete(&claimed_mark(&id)).await?;
            }
            report.archives += 1;
            report.bytes += entry.size;
        }
        self.0.backend.remove_if_empty(&folder.prefix()).await;
        Ok(())
    }

    /// Copies them, since they belong to no one namespace.
    async fn attach_legacy(&self, entries: &[Entry], report: &mut Orphans) -> Result<(), ArchiveError> {
        let lacking = self.lacking_unscoped().await?;
        for entry in entries {
            let Some(id) = Folder::legacy().id(entry) else { continue };
            let Some(namespaces) = lacking.get(&id) else { continue };
            for namespace in namespaces {
                self.namespace_store(namespace).await?.copy_in(&entry.key, &id, None).await?;
            }
            report.archives += 1;
            report.bytes += entry.size;
        }
        Ok(())
    }

    /// For each upload without a namespace, those that name it and hold no copy.
    async fn lacking_unscoped(&self) -> Result<HashMap<ArchiveId, HashSet<String>>, ArchiveError> {
        let mut lacking = HashMap::<_, HashSet<_>>::new();
        for reference in self.references(None).await?.into_iter().filter(|it| it.id.namespace.is_none()) {
            if let Some(folder) = self.current_folder(&reference.namespace).await?
                && self.find(&folder, &reference.id).await?.is_none()
            {
                lacking.entry(reference.id).or_default().insert(reference.namespace);
            }
        }
        Ok(lacking)
    }

    pub(crate) async fn is_orphaned(&self, folder: &Folder) -> Result<bool, ArchiveError> {
        Ok(*folder != Folder::unclaimed()
            && self.current_folder(&folder.namespace).await?.as_ref() != Some(folder))
    }

    /// What Packages name, and may have to get from this folder.
    pub(crate) async fn needed(&self, folder: &Folder) -> Result<HashSet<ArchiveId>, ArchiveError> {
        if folder.namespace == NO_NAMESPACE {
            return Ok(self.lacking_unscoped().await?.into_keys().collect());
        }
        let Some(current) = self.current_folder(&folder.namespace).await? else { return Ok(HashSet::new()) };
        let mut needed: HashSet<_> =
            self.references(Some(&folder.namespace)).await?.into_iter().map(|it| it.id).collect();
        if current != *folder {
            for id in self.0.backend.list(&current.prefix()).await?.iter().filter_map(|it| current.id(it)) {
                needed.remove(&id);
            }
        }
        Ok(needed)
    }

    /// Tells a restored cluster from the one that was backed up: the UID of `default`, which cannot be deleted.
    pub(crate) async fn cluster(&self) -> Result<String, ArchiveError> {
        let default = self.current_folder("default").await?;
        Ok(default.ok_or_else(|| ArchiveError::Backend("namespace default is missing".to_owned()))?.uid)
    }
}
