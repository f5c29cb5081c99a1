//! Removing archives that no Package refers to. When in doubt, an archive is kept.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use meitner_resources::API_VERSION;
use meitner_tenancy::Leadership;

use crate::{
    ArchiveError, ArchiveId, Archives,
    backend::Entry,
    store::{FORMAT, UNSCOPED},
};

const INTERVAL: Duration = Duration::from_secs(3600);
/// An upload comes before the Package that names it, and a restore may bring Packages back hours late.
const GRACE: Duration = Duration::from_secs(24 * 3600);
/// Further archives are left for a later pass.
const MAX_TRACKED: usize = 100_000;

/// By key, since when every pass has found an archive unreferenced.
pub(crate) type UnreferencedSince = HashMap<String, Instant>;

impl Archives {
    pub async fn keep_pruned(self, leadership: Leadership) {
        loop {
            tokio::time::sleep(INTERVAL).await;
            if !leadership.is_leader() {
                // A follower does not see references come and go.
                self.0.unreferenced.lock().clear();
                leadership.acquired().await;
            }
            match self.prune(GRACE).await {
                Ok(0) => {}
                Ok(count) => tracing::info!(count, "pruned archives that no package names"),
                Err(error) => tracing::warn!(%error, "cannot prune archives"),
            }
        }
    }

    /// The number of archives and their bytes.
    pub async fn totals(&self) -> Result<(usize, u64), ArchiveError> {
        let entries = self.0.backend.list(FORMAT).await?;
        Ok((entries.len(), entries.iter().map(|entry| entry.size).sum()))
    }

    /// Deletes what is older than `grace` and was found unreferenced by every pass for as long. Returns how many went.
    pub async fn prune(&self, grace: Duration) -> Result<usize, ArchiveError> {
        let mut before = std::mem::take(&mut *self.0.unreferenced.lock());
        let mut unreferenced = UnreferencedSince::new();
        let is_old = |entry: &Entry| entry.modified.elapsed().is_ok_and(|age| age >= grace);
        let entries = self.0.backend.list(FORMAT).await?;
        let folders: HashSet<String> =
            entries.iter().filter_map(|entry| Some(entry.split_key()?.0.to_owned())).collect();
        let mut pruned = 0;
        for folder in folders {
            let referenced = match self.referenced_digests(&folder).await {
                Ok(referenced) => referenced,
                Err(error) => {
                    tracing::debug!(folder, %error, "keeping archives whose packages cannot be listed");
                    continue;
                }
            };
            // Listed again, since an upload of the same content meanwhile makes an archive new.
            for entry in self.0.backend.list(&format!("{FORMAT}/{folder}")).await? {
                if entry.split_key().is_some_and(|(_, digest)| referenced.contains(digest)) {
                    continue;
                }
                let since = before.remove(&entry.key).unwrap_or_else(Instant::now);
                if is_old(&entry) && since.elapsed() >= grace {
                    self.0.backend.delete(&entry.key).await?;
                    pruned += 1;
                } else if before.len() + unreferenced.len() < MAX_TRACKED {
                    unreferenced.insert(entry.key, since);
                }
            }
        }
        *self.0.unreferenced.lock() = unreferenced;
        Ok(pruned)
    }

    /// The digests that Packages refer to in the folder `NAMESPACE/UID`. An error means that the list may be incomplete.
    async fn referenced_digests(&self, folder: &str) -> Result<HashSet<String>, ArchiveError> {
        let path = match folder.split_once('/') {
            _ if folder == UNSCOPED => format!("/apis/{API_VERSION}/packages"),
            Some((namespace, _)) if self.namespace(namespace).await?.is_none() => return Ok(HashSet::new()),
            // Also in the folder of an earlier namespace of this name, what is named stays: after a cluster
            // is restored with new UIDs, an operator can move it over.
            Some((namespace, _)) => format!("/apis/{API_VERSION}/namespaces/{namespace}/packages"),
            None => return Err(ArchiveError::Backend(format!("{folder} is not a namespace's folder"))),
        };
        let (mut referenced, mut next) = (HashSet::new(), String::new());
        loop {
            let query =
                url::form_urlencoded::Serializer::new(String::new()).append_pair("continue", &next).finish();
            let page = self.get(&format!("{path}?limit=50&{query}")).await?.unwrap_or_default();
            let packages = page["items"]
                .as_array()
                .ok_or_else(|| ArchiveError::Backend("packages are not served".to_owned()))?;
            let urls = packages.iter().flat_map(|package| {
                ["source", "deployment"].map(|field| package["spec"][field]["url"].as_str())
            });
            referenced.extend(urls.flatten().filter_map(ArchiveId::in_url).map(|id| id.digest));
            match page["metadata"]["continue"].as_str() {
                Some(token) if !token.is_empty() => next = token.to_owned(),
                _ => return Ok(referenced),
            }
        }
    }
}
