//! One tenant's code, unpacked once for each content.

use std::{
    collections::VecDeque,
    path::Path,
    sync::{Arc, OnceLock},
};

use meitner_backend::{Code, Problem, Reason};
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
}

/// Stays on disk while this is held.
pub struct CachedCode {
    sha256: String,
    keep_archive: bool,
    pub place: Scratch,
    /// Set once it is complete.
    bytes: OnceLock<u64>,
    unpacking: Arc<tokio::sync::Mutex<()>>,
}

impl CodeCache {
    pub fn within(parent: &Path) -> Self {
        Self { entries: Mutex::default(), folder: Scratch::within(parent) }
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
        if entry.bytes.get().is_none() {
            let (entry, code) = (entry.clone(), code.clone());
            let user = machine.user();
            // The work holds the lock, so a caller that gives up leaves its result to the next.
            let unpack = move || {
                let (_guard, code, path) = (guard, code, &entry.place.path);
                folders::remove_or_warn(path);
                let size = place_code(&code.path, path, keep_archive, Limits::default())?;
                folders::chown_tree(path, user)?;
                entry.bytes.get_or_init(|| size.bytes.saturating_add(size.entries.saturating_mul(4096)));
                Ok(())
            };
            blocking(unpack).await.map_err(machine_problem)?.map_err(|error| match error {
                UnpackError::Io(error) => machine_problem(error),
                refused => Problem::new(Reason::LoadFailed, refused.to_string()),
            })?;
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
        entries.retain(|entry| entry.bytes.get().is_some() || Arc::strong_count(entry) > 1);
        let known = entries
            .iter()
            .position(|entry| entry.sha256 == code.sha256 && entry.keep_archive == keep_archive);
        let entry = known.and_then(|index| entries.remove(index)).unwrap_or_else(|| {
            Arc::new(CachedCode {
                sha256: code.sha256.clone(),
                keep_archive,
                place: self.folder.child(),
                bytes: OnceLock::new(),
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
            bytes = bytes.saturating_add(entry.bytes.get().copied().unwrap_or(0));
            count <= MAX_IDLE_ENTRIES && bytes <= idle_limit
        });
    }
}
