//! A disk, and amounts of it.

use std::{os::unix::fs::MetadataExt, path::Path, sync::Arc};

/// Bytes and inodes. Either can run out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    pub bytes: u64,
    pub files: u64,
}

impl DiskUsage {
    /// Even the smallest file takes one.
    pub const BLOCK: u64 = 4096;

    pub fn of_file(size: u64) -> Self {
        Self { bytes: size.div_ceil(Self::BLOCK).max(1).saturating_mul(Self::BLOCK), files: 1 }
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    pub fn part(self, divisor: u64) -> Self {
        Self { bytes: self.bytes / divisor, files: self.files / divisor }
    }

    pub fn fits_in(self, room: Self) -> bool {
        self.bytes <= room.bytes && self.files <= room.files
    }

    pub fn combine(self, other: Self, each: fn(u64, u64) -> u64) -> Self {
        Self { bytes: each(self.bytes, other.bytes), files: each(self.files, other.files) }
    }
}

#[derive(Clone)]
pub struct Disk {
    pub(crate) device: u64,
    pub(crate) free: Arc<dyn Fn() -> DiskUsage + Send + Sync>,
}

impl Disk {
    /// The one that holds `folder`, which need not exist yet. A disk that tells no size is endless.
    pub fn of(folder: &Path) -> Self {
        let device = folder.ancestors().find_map(|it| it.metadata().ok()).map_or(0, |it| it.dev());
        let folder = folder.to_owned();
        let free = move || {
            let disk = folder.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
            let (blocks, inodes) =
                (disk.as_ref().filter(|it| it.f_blocks > 0), disk.as_ref().filter(|it| it.f_files > 0));
            DiskUsage {
                bytes: blocks.map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize)),
                files: inodes.map_or(u64::MAX, |it| it.f_favail),
            }
        };
        Self { device, free: Arc::new(free) }
    }

    pub fn device(&self) -> u64 {
        self.device
    }

    pub fn free(&self) -> DiskUsage {
        (self.free)()
    }
}
