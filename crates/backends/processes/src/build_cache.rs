//! A tenant's builds' `HOME`, which holds the package managers' caches.

use std::{fs, path::PathBuf, sync::Arc};

use meitner_limits::{Charge, DiskAccount, DiskCache, DiskUsage};
use tokio::sync::RwLock;

use crate::{
    disk_usage::Measurement,
    folders::{self, Scratch},
    machine::Machine,
};

pub struct BuildCache {
    machine: Arc<Machine>,
    pub path: PathBuf,
    /// Shared by running builds. Whoever empties the folder takes it whole.
    pub in_use: Arc<RwLock<()>>,
    pub charge: Charge,
}

impl BuildCache {
    pub fn new(machine: Arc<Machine>, name: &str, account: &Arc<DiskAccount>) -> Arc<Self> {
        let (path, charge) = (machine.build_caches.join(name), account.charge(&machine.disk));
        let cache = Arc::new(Self { machine, path, in_use: Arc::default(), charge });
        account.add_cache(&cache);
        cache
    }

    /// Says whether all of it could be measured. It blocks.
    pub fn measure(&self) -> bool {
        let measurement = Measurement::of_tree(&self.path);
        self.charge.set(measurement.usage);
        !measurement.is_partial
    }

    /// Measures it. If no build is running, empties it where it is too large to leave room for one. It blocks.
    pub fn trim(&self) {
        let alone = self.in_use.try_write();
        let (is_measured, usage) = (self.measure(), self.charge.usage());
        let fits =
            usage.bytes <= self.machine.settings.build_cache_bytes && usage.fits_in(self.charge.room());
        if alone.is_ok() && !(is_measured && fits) {
            folders::remove_or_warn(&self.path);
            self.measure();
        }
    }
}

impl DiskCache for BuildCache {
    fn clear_unused(&self) {
        // Moving it away is quick, and the removal goes on in the background.
        if let Ok(_alone) = self.in_use.try_write()
            && folders::open_up(&self.path).is_ok()
        {
            let discarded = Scratch::within(&self.machine.run);
            if fs::rename(&self.path, &discarded.path).is_ok() {
                self.charge.set(DiskUsage::default());
            }
        }
    }
}
