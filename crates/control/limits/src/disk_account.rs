//! All that one tenant holds on the server's disks, and how much more it may take.
//!
//! What the others leave is read from the disk, so no sum over tenants is kept, and other programs count too.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::{Disk, DiskUsage, headroom};

/// Others can shrink a tenant's share below what it holds. So that its functions still start then, their code
/// may always take one part in this many of what is free.
const CODE_PARTS: u64 = 16;

/// A tenant's is [shared](meitner_tenancy::Tenant::shared) by all that writes for it.
#[derive(Default)]
pub struct DiskAccount {
    /// By device.
    held: Mutex<HashMap<u64, Held>>,
    caches: Mutex<Vec<Weak<dyn DiskCache>>>,
}

#[derive(Clone, Copy, Default)]
struct Held {
    all: DiskUsage,
    code: DiskUsage,
}

/// Gives way before its tenant is refused anything.
pub trait DiskCache: Send + Sync {
    /// Drops the charges at once. The files may go a little later.
    fn clear_unused(&self);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoRoom {
    #[error(
        "the namespace would pass its share of the server's disk, which is half of what others leave; delete \
         functions, or archives with `meitner archive delete`, or have the disk enlarged"
    )]
    OverShare,
    #[error("the server's disk is full")]
    DiskFull,
}

impl From<NoRoom> for io::Error {
    fn from(refusal: NoRoom) -> Self {
        Self::new(io::ErrorKind::StorageFull, refusal)
    }
}

impl DiskAccount {
    pub fn charge(self: &Arc<Self>, disk: &Disk) -> Charge {
        self.open(disk, false)
    }

    /// For code that is fetched or unpacked to be run.
    pub fn charge_for_code(self: &Arc<Self>, disk: &Disk) -> Charge {
        self.open(disk, true)
    }

    pub fn add_cache(&self, cache: &Arc<impl DiskCache + 'static>) {
        let cache = Arc::downgrade(cache) as Weak<dyn DiskCache>;
        let mut caches = self.caches.lock();
        caches.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&cache));
        caches.push(cache);
    }

    fn open(self: &Arc<Self>, disk: &Disk, is_code: bool) -> Charge {
        let (usage, refusal) = Default::default();
        Charge { account: self.clone(), disk: disk.clone(), is_code, usage, refusal }
    }
}

/// What some files count for, until this is dropped. It starts at nothing.
pub struct Charge {
    account: Arc<DiskAccount>,
    disk: Disk,
    is_code: bool,
    /// Locked after the account's `held`.
    usage: Mutex<DiskUsage>,
    refusal: Mutex<Option<NoRoom>>,
}

impl Charge {
    pub fn usage(&self) -> DiskUsage {
        *self.usage.lock()
    }

    /// How much more the tenant's share holds.
    pub fn room(&self) -> DiskUsage {
        self.held().all.combine(self.disk.free(), headroom)
    }

    /// Asks for `more` before it is written.
    pub fn grow(&self, more: DiskUsage) -> Result<(), NoRoom> {
        self.take(more, self.disk.free())
    }

    /// Asks for `more` that is on the disk already, and not counted.
    pub fn adopt(&self, more: DiskUsage) -> Result<(), NoRoom> {
        self.take(more, self.disk.free().plus(more))
    }

    /// [`Self::grow`] for a writer of many files, whose errors may not keep the [`Self::refusal`].
    pub fn meter(&self, bytes: u64, files: u64) -> io::Result<()> {
        Ok(self
            .grow(DiskUsage { bytes: bytes.saturating_add(files.saturating_mul(DiskUsage::BLOCK)), files })?)
    }

    /// The last one.
    pub fn refusal(&self) -> Option<NoRoom> {
        *self.refusal.lock()
    }

    /// Records what was measured, whatever the share.
    pub fn set(&self, usage: DiskUsage) {
        let mut held = self.account.held.lock();
        self.replace(held.entry(self.disk.device).or_default(), usage);
    }

    /// Whether the tenant holds no more than its share, if need be without its caches.
    pub fn is_within_share(&self) -> bool {
        let free = self.disk.free();
        self.held().all.fits_in(free) || {
            let released = self.clear_caches();
            self.held().all.fits_in(free.plus(released))
        }
    }

    fn take(&self, more: DiskUsage, free: DiskUsage) -> Result<(), NoRoom> {
        if self.take_from(more, free, false) {
            return Ok(());
        }
        let free = free.plus(self.clear_caches());
        if self.take_from(more, free, self.is_code) {
            return Ok(());
        }
        let refusal = if more.fits_in(free) { NoRoom::OverShare } else { NoRoom::DiskFull };
        *self.refusal.lock() = Some(refusal);
        Err(refusal)
    }

    fn take_from(&self, more: DiskUsage, free: DiskUsage, may_pass_share: bool) -> bool {
        let mut held = self.account.held.lock();
        let held = held.entry(self.disk.device).or_default();
        let fits = more.fits_in(held.all.combine(free, headroom))
            || may_pass_share && held.code.plus(more).fits_in(free.part(CODE_PARTS));
        if fits {
            self.replace(held, self.usage().plus(more));
        }
        fits
    }

    fn replace(&self, held: &mut Held, new: DiskUsage) {
        let old = std::mem::replace(&mut *self.usage.lock(), new);
        held.all = held.all.minus(old).plus(new);
        if self.is_code {
            held.code = held.code.minus(old).plus(new);
        }
    }

    /// Returns what they held on this disk.
    fn clear_caches(&self) -> DiskUsage {
        let (before, caches) = (self.held().all, self.account.caches.lock().clone());
        caches.iter().filter_map(Weak::upgrade).for_each(|cache| cache.clear_unused());
        before.minus(self.held().all)
    }

    fn held(&self) -> Held {
        self.account.held.lock().get(&self.disk.device).copied().unwrap_or_default()
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(DiskUsage::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes its space on a simulated disk.
    struct File {
        charge: Charge,
        free: Arc<Mutex<DiskUsage>>,
    }

    impl Drop for File {
        fn drop(&mut self) {
            let mut free = self.free.lock();
            *free = free.plus(self.charge.usage());
        }
    }

    #[derive(Default)]
    struct Files(Mutex<Vec<File>>);

    impl DiskCache for Files {
        fn clear_unused(&self) {
            self.0.lock().clear();
        }
    }

    impl Files {
        fn sum(&self, counts: impl Fn(&Charge) -> bool) -> DiskUsage {
            let files = self.0.lock();
            let counted = files.iter().filter(|file| counts(&file.charge));
            counted.fold(DiskUsage::default(), |sum, file| sum.plus(file.charge.usage()))
        }
    }

    #[test]
    fn no_tenant_takes_more_than_half_of_what_the_others_leave_and_none_is_refused_less() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = DiskUsage { bytes: random.u64(1..1 << 40), files: random.u64(1..500) };
            let frees = [(); 2].map(|()| Arc::new(Mutex::new(size)));
            let disks = [0, 1].map(|device| {
                let free = frees[device].clone();
                Disk { device: device as u64, free: Arc::new(move || *free.lock()) }
            });
            let tenants = [(); 4].map(|()| {
                let (account, cached) = (Arc::<DiskAccount>::default(), Arc::<Files>::default());
                account.add_cache(&cached);
                (account, Files::default(), cached)
            });
            for _ in 0..300 {
                let ((account, kept, cached), device) = (&tenants[random.usize(..4)], random.usize(..2));
                if random.u8(..4) == 0 {
                    let mut kept = kept.0.lock();
                    let index = random.usize(..=kept.len());
                    drop((index < kept.len()).then(|| kept.remove(index)));
                    continue;
                }
                let here = |charge: &Charge| charge.disk.device == device as u64;
                let own = || kept.sum(here).plus(cached.sum(here));
                let left = disks[device].free().plus(own());
                let half = DiskUsage { bytes: left.bytes.div_ceil(2), files: left.files.div_ceil(2) };
                let more = DiskUsage {
                    bytes: (random.u64(..size.bytes) >> random.u8(..8)) + 1,
                    files: random.u64(1..9),
                };
                let charge = account.open(&disks[device], random.bool());
                let (is_code, outcome) = (charge.is_code, charge.grow(more));
                if outcome.is_err() {
                    assert!(
                        !kept.sum(here).plus(more).fits_in(half),
                        "seed {seed}: refused within its share"
                    );
                    continue;
                }
                let free = disks[device].free();
                assert!(more.fits_in(free), "seed {seed}");
                *frees[device].lock() = free.minus(more);
                let files = if random.bool() { kept } else { &**cached };
                files.0.lock().push(File { charge, free: frees[device].clone() });
                let code = kept.sum(|it| here(it) && it.is_code).plus(cached.sum(here));
                assert!(
                    own().fits_in(half) || is_code && code.fits_in(free.part(CODE_PARTS)),
                    "seed {seed}: {:?} of {left:?}",
                    own()
                );
            }
            for (account, kept, cached) in tenants {
                drop((kept, cached));
                assert!(
                    account.held.lock().values().all(|held| held.all.plus(held.code) == DiskUsage::default())
                );
            }
        }
    }
}
