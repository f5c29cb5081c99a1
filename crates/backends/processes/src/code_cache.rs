//! One tenant's code, unpacked once for each content.

use std::{
    collections::VecDeque,
    path::Path,
    sync::{Arc, OnceLock},
};

use meitner_backend::{Code, Problem, Reason};
use meitner_limits::{Charge, DiskAccount, DiskCache, NoRoom};
use meitner_packaging::{
    place::place_code,
    unpack::{Limits, UnpackError},
};
use parking_lot::Mutex;

use crate::{
    blocking,
    folders::{self, Scratch},
    machine::Machine,
    machine_problem,
};

const MAX_IDLE_ENTRIES: usize = 256;

pub struct CodeCache {
    /// The most recently used come first.
    entries: Mutex<VecDeque<Arc<CachedCode>>>,
    folder: Scratch,
    account: Arc<DiskAccount>,
}

/// Stays on disk while this is held.
pub struct CachedCode {
    sha256: String,
    keep_archive: bool,
    pub place: Scratch,
    /// Set once it is complete.
    charge: OnceLock<Charge>,
    unpacking: Arc<tokio::sync::Mutex<()>>,
}

impl CodeCache {
    pub fn within(parent: &Path, account: Arc<DiskAccount>) -> Arc<Self> {
        let cache = Arc::new(Self { entries: Mutex::default(), folder: Scratch::within(parent), account });
        cache.account.add_cache(&cache);
        cache
    }

    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    pub async fn get(
        &self,
        machine: &Machine,
        code: &Code,
        keep_archive: bool,
    ) -> Result<Arc<CachedCode>, Problem> {
        let entry = self.entry(code, keep_archive);
        let guard = entry.unpacking.clone().lock_owned().await;
        if entry.charge.get().is_none() {
            let (entry, code) = (entry.clone(), code.clone());
            let (user, charge) = (machine.user(), self.account.charge_for_code(&machine.disk));
            // The work holds the lock, so a caller that gives up leaves its result to the next.
            let unpack = move || {
                let (_guard, code, path) = (guard, code, &entry.place.path);
                folders::remove_or_warn(path);
                let meter = |bytes, files| charge.meter(bytes, files);
                let placed =
                    place_code(&code.path, path, keep_archive, Limits { meter: &meter, ..Limits::default() });
                placed.map_err(|error| match error {
                    UnpackError::Io(error) if charge.refusal() != Some(NoRoom::OverShare) => {
                        machine_problem(error)
                    }
                    refused => Problem::new(Reason::LoadFailed, refused.to_string()),
                })?;
                folders::chown_tree(path, user).map_err(machine_problem)?;
                entry.charge.get_or_init(|| charge);
                Ok::<_, Problem>(())
            };
            blocking(unpack).await.map_err(machine_problem)??;
        }
        self.trim(machine.settings.idle_code_bytes);
        Ok(entry)
    }

    pub fn clear(&self) {
        self.entries.lock().clear();
    }

    fn entry(&self, code: &Code, keep_archive: bool) -> Arc<CachedCode> {
        let mut entries = self.entries.lock();
        // Those that failed to unpack.
        entries.retain(|entry| entry.charge.get().is_some() || Arc::strong_count(entry) > 1);
        let known = entries
            .iter()
            .position(|entry| entry.sha256 == code.sha256 && entry.keep_archive == keep_archive);
        let entry = known.and_then(|index| entries.remove(index)).unwrap_or_else(|| {
            Arc::new(CachedCode {
                sha256: code.sha256.clone(),
                keep_archive,
                place: self.folder.child(),
                charge: OnceLock::new(),
                unpacking: Arc::default(),
            })
        });
        entries.push_front(entry.clone());
        entry
    }

    fn trim(&self, idle_limit: u64) {
        let (mut count, mut bytes) = (0, 0u64);
        self.entries.lock().retain(|entry| {
            if Arc::strong_count(entry) > 1 {
                return true;
            }
            count += 1;
            bytes = bytes.saturating_add(entry.charge.get().map_or(0, |charge| charge.usage().bytes));
            count <= MAX_IDLE_ENTRIES && bytes <= idle_limit
        });
    }
}

impl DiskCache for CodeCache {
    fn clear_unused(&self) {
        self.trim(0);
    }
}
