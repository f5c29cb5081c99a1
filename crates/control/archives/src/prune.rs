//! Removing archives that no Package needs. When in doubt, an archive is kept.
//!
//! What a pass finds is kept as [marks](crate::layout) in the store, so any server can go on from there.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use meitner_tenancy::Leadership;

use crate::{
    ArchiveError, Archives,
    backend::Entry,
    layout::{ARCHIVES, Folder, MARKS},
};

const INTERVAL: Duration = Duration::from_secs(3600);
/// An upload comes before the Package that names it, and what is deleted by mistake may be put back.
const GRACE: Duration = Duration::from_secs(24 * 3600);

impl Archives {
    pub async fn keep_pruned(self, leadership: Leadership) {
        loop {
            leadership.acquired().await;
            match self.prune(GRACE).await {
                Ok(0) => {}
                Ok(count) => tracing::info!(count, "pruned archives that no package names"),
                Err(error) => tracing::warn!(%error, "cannot prune archives"),
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// The number of archives and their bytes.
    pub async fn totals(&self) -> Result<(usize, u64), ArchiveError> {
        let entries = self.0.backend.list(ARCHIVES).await?;
        Ok((entries.len(), entries.iter().map(|entry| entry.size).sum()))
    }

    /// Deletes what is older than `grace` and was found unneeded by every pass for as long. Returns how many went.
    pub async fn prune(&self, grace: Duration) -> Result<usize, ArchiveError> {
        if let Err(error) = self.claim_all().await {
            tracing::warn!(%error, "cannot give uploads without a namespace to the packages that name them");
        }
        // Marks first: an upload writes its mark after its archive, so none looks left over by mistake.
        let mut marks = self.folders(MARKS).await?;
        for folder in self.folders(ARCHIVES).await?.into_keys() {
            marks.entry(folder).or_default();
        }
        // Only the operator deletes these.
        marks.remove(&Folder::legacy());
        if marks.is_empty() {
            return Ok(0);
        }
        let (cluster, mut pruned) = (self.cluster().await?, 0);
        for (folder, marks) in marks {
            match self.prune_folder(&folder, marks, &cluster, grace).await {
                Ok(count) => pruned += count,
                Err(error) => tracing::debug!(%folder, %error, "keeping archives that cannot be checked"),
            }
        }
        Ok(pruned)
    }

    async fn prune_folder(
        &self,
        folder: &Folder,
        marks: Vec<Entry>,
        cluster: &str,
        grace: Duration,
    ) -> Result<usize, ArchiveError> {
        let backend = &self.0.backend;
        // Those that are still in here at the end are deleted.
        let mut marks: HashMap<_, _> = marks.into_iter().map(|mark| (mark.key, mark.modified)).collect();
        let cluster_mark = folder.cluster_mark(cluster);
        let (is_orphaned, was_seen_here) =
            (self.is_orphaned(folder).await?, marks.contains_key(&cluster_mark));
        // A namespace that this cluster never had was not deleted. It may be yet to be restored.
        let needed = if is_orphaned && !was_seen_here { None } else { Some(self.needed(folder).await?) };
        // Listed only now, since an upload of the same content meanwhile makes an archive new.
        let entries = backend.list(&folder.prefix()).await?;
        let is_old = |time: SystemTime| time.elapsed().is_ok_and(|age| age >= grace);
        let (mut pruned, mut new_marks) = (0, Vec::new());
        for entry in &entries {
            if needed.as_ref().is_none_or(|needed| folder.id(entry).is_some_and(|id| needed.contains(&id))) {
                continue;
            }
            let mark = folder.unused_mark(entry);
            if is_old(entry.modified) && marks.get(&mark).map_or(grace.is_zero(), |&since| is_old(since)) {
                backend.delete(&entry.key).await?;
                pruned += 1;
            } else if marks.remove(&mark).is_none() {
                new_marks.push(mark);
            }
        }
        // Deletions by this pass, or by another replica, make room in the namespace's share.
        let left = if pruned == 0 { None } else { Some(backend.list(&folder.prefix()).await?) };
        self.space_at(folder).count(left.as_ref().unwrap_or(&entries)).await?;
        let is_empty = pruned == entries.len();
        if !is_empty && marks.remove(&cluster_mark).is_none() {
            if is_orphaned {
                tracing::warn!(%folder, "keeping the archives of an unknown namespace; see `meitner archive orphans`");
            } else {
                new_marks.push(cluster_mark);
            }
        }
        for mark in marks.keys() {
            backend.delete(mark).await?;
        }
        // Last, since on a full disk this may fail.
        for mark in new_marks {
            backend.touch(&mark).await?;
        }
        if is_empty && is_orphaned {
            backend.remove_if_empty(&folder.prefix()).await;
            backend.remove_if_empty(&format!("{MARKS}/{folder}")).await;
        }
        Ok(pruned)
    }
}
