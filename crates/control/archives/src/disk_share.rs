//! How much of a disk one namespace's archives may take.

use std::{os::unix::fs::MetadataExt, path::Path};

use meitner_limits::headroom;
use rustix::io::Errno;

use crate::ArchiveError;

/// Even the smallest file takes a block.
const BLOCK: u64 = 4096;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    pub files: u64,
}

impl Usage {
    pub fn of(sizes: impl IntoIterator<Item = u64>) -> Self {
        sizes.into_iter().fold(Self::default(), |sum, size| Self {
            bytes: sum.bytes.saturating_add(size.div_ceil(BLOCK).saturating_mul(BLOCK)),
            files: sum.files + 1,
        })
    }
}

/// What is free on the disk of `folder`, which need not exist yet. A disk that tells no size is endless.
pub fn free(folder: &Path) -> Usage {
    let disk = folder.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
    let (blocks, inodes) =
        (disk.as_ref().filter(|it| it.f_blocks > 0), disk.as_ref().filter(|it| it.f_files > 0));
    Usage {
        bytes: blocks.map_or(u64::MAX, |it| it.f_bavail.saturating_mul(it.f_frsize)),
        files: inodes.map_or(u64::MAX, |it| it.f_favail),
    }
}

pub fn is_same_disk(left: &Path, right: &Path) -> bool {
    let device = |folder: &Path| folder.ancestors().find_map(|it| it.metadata().ok()).map(|it| it.dev());
    device(left) == device(right)
}

/// Whether a namespace that holds `held` may have another file of `bytes`.
pub fn check(held: Usage, free: Usage, bytes: u64) -> Result<(), ArchiveError> {
    if bytes > free.bytes {
        Err(std::io::Error::from(Errno::NOSPC).into())
    } else if bytes > headroom(held.bytes, free.bytes) || headroom(held.files, free.files) == 0 {
        Err(ArchiveError::OverShare)
    } else {
        Ok(())
    }
}
