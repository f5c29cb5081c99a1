//! What one namespace's archives, uploads and fetched code take on the server's disks.

use std::{
    collections::{BTreeMap, HashSet},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Weak},
};

use meitner_limits::{Charge, Disk, DiskAccount, DiskUsage};
use meitner_tenancy::Tenant;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{ArchiveError, Archives, backend::Entry, layout::Folder, spool::blocking};

const UPLOADS_PER_NAMESPACE: usize = 16;

/// A tenant owns its space. Another namespace's lasts while it is in use.
#[derive(Default)]
pub struct Spaces(Mutex<BTreeMap<Folder, Weak<Space>>>);

pub struct Space {
    pub account: Arc<DiskAccount>,
    pub scratch: PathBuf,
    pub scratch_disk: Disk,
    /// For the archives. A bucket has no size, so with one this is `None`.
    pub stored: Option<Charge>,
    /// Held while one archive is counted and stored.
    pub storing: tokio::sync::Mutex<()>,
    pub uploads: Semaphore,
    links: Mutex<Vec<Link>>,
}

/// A hard link to an archive. It costs nothing until the archive is deleted or replaced.
#[derive(Clone)]
struct Link {
    archive: PathBuf,
    path: PathBuf,
    charge: Weak<Charge>,
}

impl Archives {
    pub(crate) fn space_of(&self, tenant: &Tenant) -> Arc<Space> {
        let space = tenant.shared(|| self.new_space(tenant.shared(DiskAccount::default)));
        // The entry of one that was removed may be its successor's by now.
        if !tenant.is_removed() {
            self.0.spaces.insert(Folder::new(tenant.name(), tenant.uid()), &space);
        }
        space
    }

    pub(crate) fn space_at(&self, folder: &Folder) -> Arc<Space> {
        let mut spaces = self.0.spaces.0.lock();
        spaces.get(folder).and_then(Weak::upgrade).unwrap_or_else(|| {
            let space = Arc::new(self.new_space(Arc::default()));
            spaces.retain(|_, space| space.strong_count() > 0);
            spaces.insert(folder.clone(), Arc::downgrade(&space));
            space
        })
    }

    fn new_space(&self, account: Arc<DiskAccount>) -> Space {
        Space {
            scratch: self.0.scratch.clone(),
            scratch_disk: self.0.scratch_disk.clone(),
            stored: self.0.store_disk.as_ref().map(|disk| account.charge(disk)),
            account,
            storing: Default::default(),
            uploads: Semaphore::new(UPLOADS_PER_NAMESPACE),
            links: Mutex::default(),
        }
    }
}

impl Spaces {
    fn insert(&self, folder: Folder, space: &Arc<Space>) {
        let mut spaces = self.0.lock();
        if spaces.insert(folder, Arc::downgrade(space)).is_none() {
            spaces.retain(|_, space| space.strong_count() > 0);
        }
    }
}

impl Space {
    pub fn charge_for_code(&self) -> Arc<Charge> {
        Arc::new(self.account.charge_for_code(&self.scratch_disk))
    }

    pub fn charge_for_link(&self, archive: PathBuf, path: PathBuf) -> Arc<Charge> {
        let (charge, mut links) = (self.charge_for_code(), self.links.lock());
        links.retain(|link| link.charge.strong_count() > 0);
        links.push(Link { archive, path, charge: Arc::downgrade(&charge) });
        charge
    }

    /// Brings the account up to date with a list of all the namespace's archives.
    pub async fn count(&self, entries: &[Entry]) -> Result<(), ArchiveError> {
        let Some(stored) = &self.stored else { return Ok(()) };
        stored.set(
            entries.iter().map(|it| DiskUsage::of_file(it.size)).fold(DiskUsage::default(), DiskUsage::plus),
        );
        let links = self.links.lock().clone();
        blocking(move || {
            let mut counted = HashSet::new();
            for link in links {
                let (Some(charge), Ok(file)) = (link.charge.upgrade(), link.path.metadata()) else {
                    continue;
                };
                let is_stored = link.archive.metadata().is_ok_and(|archive| archive.ino() == file.ino());
                let counts = !is_stored && counted.insert(file.ino());
                charge.set(if counts { DiskUsage::of_file(file.len()) } else { DiskUsage::default() });
            }
            Ok(())
        })
        .await
    }
}
