//! A tenant's code on local disk. It goes with the tenant.

use std::{collections::HashMap, sync::Arc, time::Instant};

use async_trait::async_trait;
use meitner_backend::{Code, CodeStore, Problem, TenantCode};
use meitner_limits::DiskCache;
use meitner_resources::Archive;
use meitner_tenancy::Tenant;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, Semaphore};

use crate::{ArchiveError, ArchiveId, Archives, download::Downloader, oci, space::Space, spool::Spooled};

/// Bounds on cached files that no instance uses.
const MAX_UNUSED_FILES: usize = 32;
const MAX_UNUSED_BYTES: u64 = 1 << 30;
const FETCHES_AT_ONCE: usize = 4;
const FETCH_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(600);

type Slot = Arc<OnceCell<Arc<Spooled>>>;

struct TenantCache {
    archives: Archives,
    tenant: Tenant,
    space: Arc<Space>,
    slots: Mutex<HashMap<String, (Slot, Instant)>>,
    fetches: Semaphore,
}

impl CodeStore for Archives {
    fn for_tenant(&self, tenant: &Tenant) -> Arc<dyn TenantCode> {
        self.cache(tenant)
    }
}

impl Archives {
    /// Fetches past the cache: a rebuild must see what a URL without a checksum holds now.
    pub async fn fetch_afresh(&self, tenant: &Tenant, archive: &Archive) -> Result<Code, ArchiveError> {
        self.cache(tenant).fill(archive).await.map(|file| code(&file))
    }

    fn cache(&self, tenant: &Tenant) -> Arc<TenantCache> {
        let cache = tenant.shared(|| TenantCache {
            archives: self.clone(),
            tenant: tenant.clone(),
            space: self.space_of(tenant),
            slots: Mutex::default(),
            fetches: Semaphore::new(FETCHES_AT_ONCE),
        });
        cache.space.account.add_cache(&cache);
        cache
    }
}

fn code(file: &Arc<Spooled>) -> Code {
    Code { sha256: file.sha256.clone(), size: file.size, path: file.path.to_path_buf(), pin: file.clone() }
}

#[async_trait]
impl TenantCode for TenantCache {
    async fn fetch(&self, archive: &Archive) -> Result<Code, Problem> {
        let slot = self.slot(identity(archive));
        Ok(code(slot.get_or_try_init(|| self.fill(archive)).await?))
    }
}

impl DiskCache for TenantCache {
    fn clear_unused(&self) {
        evict(&mut self.slots.lock(), 0);
    }
}

/// Equal for archives with the same content, as far as that shows without fetching them.
pub fn identity(archive: &Archive) -> String {
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    match &archive.oci {
        Some(oci) => {
            digest.update(format!("oci\n{}\n{}\n{}", oci.image, oci.digest, oci.sub_path).as_bytes())
        }
        None if archive.literal.is_empty() => {
            digest.update(format!("url\n{}\n{}", archive.url, archive.checksum.sum).as_bytes())
        }
        None => {
            digest.update(b"literal\n");
            digest.update(&archive.literal);
        }
    }
    hex::encode(digest.finish())
}

impl TenantCache {
    fn slot(&self, identity: String) -> Slot {
        let mut slots = self.slots.lock();
        if let Some((slot, used)) = slots.get_mut(&identity) {
            *used = Instant::now();
            return slot.clone();
        }
        evict(&mut slots, MAX_UNUSED_FILES);
        slots.entry(identity).or_insert((Slot::default(), Instant::now())).0.clone()
    }

    async fn fill(&self, archive: &Archive) -> Result<Arc<Spooled>, ArchiveError> {
        if archive.oci.is_none() && !archive.literal.is_empty() {
            let chunks = futures::stream::iter([Ok(archive.literal.clone().into())]);
            return Spooled::write(&self.space, chunks).await.map(Arc::new);
        }
        let spooled = match ArchiveId::in_url(&archive.url).filter(|_| archive.oci.is_none()) {
            Some(id) => self.archives.store(&self.tenant).copy_out(&id).await?,
            None => {
                let _permit = self.fetches.acquire().await;
                let late =
                    |_| ArchiveError::Transfer(format!("it took more than {} s", FETCH_TIMEOUT.as_secs()));
                tokio::time::timeout(FETCH_TIMEOUT, self.download(archive)).await.map_err(late)??
            }
        };
        if archive.oci.is_none() {
            spooled.verify(&archive.checksum.sum)?;
        }
        Ok(Arc::new(spooled))
    }

    async fn download(&self, archive: &Archive) -> Result<Spooled, ArchiveError> {
        let downloader = Downloader::new(&self.archives, &self.tenant);
        match &archive.oci {
            Some(image) => oci::pull(&downloader, image, &self.space).await,
            None => downloader.download(&archive.url, &self.space).await,
        }
    }
}

/// Drops failed fetches, and the least recently used of the files that nothing holds.
fn evict(slots: &mut HashMap<String, (Slot, Instant)>, max_files: usize) {
    slots.retain(|_, (slot, _)| slot.initialized() || Arc::strong_count(slot) > 1);
    let spare = |(identity, (slot, used)): (&String, &(Slot, Instant))| {
        let file = slot.get().filter(|file| Arc::strong_count(file) == 1)?;
        Some((std::cmp::Reverse(*used), file.size, identity.clone()))
    };
    let mut spares: Vec<_> = slots.iter().filter_map(spare).collect();
    spares.sort();
    let mut bytes = 0;
    for (rank, (_, size, identity)) in spares.into_iter().enumerate() {
        bytes += size;
        if rank >= max_files || bytes > MAX_UNUSED_BYTES {
            slots.remove(&identity);
        }
    }
}
