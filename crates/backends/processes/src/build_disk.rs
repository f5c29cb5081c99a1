//! Holds a running build to its tenant's share of the disk.
//!
//! Reading the free space is cheap and a walk is not. So the build's files are measured seldom, unless the
//! disk has lost enough for the build to be past the share.

use std::{sync::Arc, time::Duration};

use meitner_backend::{Problem, Reason};
use meitner_limits::{Charge, Disk, DiskUsage, NoRoom};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    blocking, build_cache::BuildCache, disk_usage::Measurement, folders::Scratch, machine_problem,
    process::Process,
};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Needed since others may free space as fast as the build takes it.
const WALK_INTERVAL: Duration = Duration::from_secs(5);
/// A build can hold files that no walk finds, such as one that is in transit on a socket. So it is also stopped
/// if no more than one part in this many is left of the space that was free at its start.
const LAST_PART: u64 = 16;
/// For a build that is the visible cause of that to be stopped first.
const LAST_PART_GRACE: Duration = Duration::from_secs(5);

pub struct BuildDisk {
    pub folder: Arc<Scratch>,
    /// For the folder, deleted files, and the packed result.
    pub charge: Charge,
    cache: Arc<BuildCache>,
    disk: Disk,
    free_at_start: DiskUsage,
    /// What it held at the last walk, with the room that it had then. Others' growth stops no build within this.
    allowed: Mutex<DiskUsage>,
}

impl BuildDisk {
    pub fn new(folder: Scratch, charge: Charge, cache: Arc<BuildCache>, disk: Disk) -> Arc<Self> {
        let allowed = Mutex::new(cache.charge.usage().plus(charge.room()));
        Arc::new(Self { folder: Arc::new(folder), charge, cache, free_at_start: disk.free(), disk, allowed })
    }

    /// Returns when the build must be stopped.
    pub async fn watch(self: &Arc<Self>, process: &Process) -> Problem {
        tokio::select! {
            problem = self.until_over_share(process) => problem,
            problem = self.until_nearly_full() => problem,
        }
    }

    /// Measures it, and fails if it has taken the tenant past its share.
    pub async fn check(self: &Arc<Self>, supervisor: Option<u32>) -> Result<(), Problem> {
        let this = self.clone();
        let used = blocking(move || this.measure(supervisor)).await.map_err(machine_problem)?;
        let was_allowed = used.fits_in(*self.allowed.lock());
        if !was_allowed && !self.charge.is_within_share() {
            return Err(stopped(used, NoRoom::OverShare));
        }
        *self.allowed.lock() = used.plus(self.charge.room());
        Ok(())
    }

    /// The problem to report if the server's own writing for the build was refused.
    pub fn refusal(&self) -> Option<Problem> {
        Some(stopped(self.charge.usage().plus(self.cache.charge.usage()), self.charge.refusal()?))
    }

    fn measure(&self, supervisor: Option<u32>) -> DiskUsage {
        let mut own = Measurement::of_tree(&self.folder.path);
        if let Some(supervisor) = supervisor {
            own.add_deleted_files(supervisor, self.disk.device());
        }
        let (is_cache_measured, cached) = (self.cache.measure(), self.cache.charge.usage());
        if own.is_partial || !is_cache_measured {
            // What it hides may be all that the disk has lost.
            own.usage = own.usage.combine(self.free_at_start.minus(self.disk.free()).minus(cached), u64::max);
        }
        self.charge.set(own.usage);
        own.usage.plus(cached)
    }

    async fn until_over_share(self: &Arc<Self>, process: &Process) -> Problem {
        let (mut free, mut lost) = (self.disk.free(), DiskUsage::default());
        let mut due = Instant::now() + WALK_INTERVAL;
        loop {
            sleep(POLL_INTERVAL).await;
            let before = std::mem::replace(&mut free, self.disk.free());
            lost = lost.plus(before.minus(free));
            let started = Instant::now();
            if started < due && lost.fits_in(self.charge.room()) {
                continue;
            }
            let used = self.charge.usage().plus(self.cache.charge.usage());
            if let Err(problem) = self.check(process.status().supervisor).await {
                return problem;
            }
            let took = started.elapsed();
            (lost, due) = (DiskUsage::default(), Instant::now() + WALK_INTERVAL.max(20 * took));
            // Else a build that writes and deletes in turn would keep the server walking.
            if self.charge.usage().plus(self.cache.charge.usage()).fits_in(used) {
                sleep(4 * took).await;
            }
        }
    }

    async fn until_nearly_full(&self) -> Problem {
        let mut had_room = Instant::now();
        while had_room.elapsed() < LAST_PART_GRACE {
            sleep(LAST_PART_GRACE / 20).await;
            if self.free_at_start.part(LAST_PART).fits_in(self.disk.free()) {
                had_room = Instant::now();
            }
        }
        let message = "the build was stopped, since the server's disk became nearly full while it ran; make it \
                       write less, or have space freed, and rebuild";
        Problem::new(Reason::BuildFailed, message)
    }
}

fn stopped(used: DiskUsage, cause: NoRoom) -> Problem {
    let (mebibytes, files) = (used.bytes >> 20, used.files);
    let message = format!(
        "the build was stopped at {mebibytes} MiB in {files} files, and must write less or get more room: {cause}"
    );
    Problem::new(Reason::BuildFailed, message)
}
