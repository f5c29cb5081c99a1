//! Disk space that is set aside, so that a server on a full disk can still start and delete things.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

/// What is wrong and the cure. It names no path, since probes show it to anyone.
pub const DISK_FULL: &str = "the server's disk is full, so nothing new can be saved or started. Free some space \
    on it, or delete what is not needed: `meitner archive delete`, `pkg delete`, `fn delete` and `tenant disable` \
    still work";

/// The reserve is many files, so that it holds inodes too.
const RESERVE_FILES: u64 = 128;
const FILE_BYTES: u64 = 256 << 10;
/// With less than either, a disk counts as full.
const MIN_FREE_BYTES: u64 = 4 << 20;
const MIN_FREE_INODES: u64 = 16;

/// Whether the disk that holds `folder` is full. One that tells no size is not.
pub fn is_disk_full(folder: &Path) -> bool {
    !has_space(folder, 0)
}

/// Whether the disk would not be full with this many more pieces on it.
fn has_space(folder: &Path, pieces: u64) -> bool {
    has_bytes(folder, pieces * FILE_BYTES)
        && rustix::fs::statvfs(folder)
            .ok()
            .is_none_or(|it| it.f_files == 0 || it.f_favail >= MIN_FREE_INODES + pieces)
}

pub(crate) fn has_bytes(folder: &Path, bytes: u64) -> bool {
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0);
    disk.is_none_or(|disk| {
        disk.f_bavail.saturating_mul(disk.f_frsize) >= MIN_FREE_BYTES.saturating_add(bytes)
    })
}

/// Its methods block.
#[derive(Clone, Debug)]
pub struct Reserve(Arc<Mutex<Pieces>>);

#[derive(Debug)]
struct Pieces {
    data_dir: PathBuf,
    held: u64,
    lent: u64,
}

/// Space that goes back to the reserve when this is dropped, as far as it is still free.
#[must_use]
pub struct Loan {
    reserve: Reserve,
    pieces: u64,
}

impl Reserve {
    /// Takes over what an earlier server set aside.
    pub(crate) fn of(data_dir: &Path) -> Self {
        let mut pieces = Pieces { data_dir: data_dir.to_owned(), held: 0, lent: 0 };
        while pieces.next().metadata().is_ok_and(|file| file.len() == FILE_BYTES) {
            pieces.held += 1;
        }
        Self(Arc::new(Mutex::new(pieces)))
    }

    /// Space that is only lent does not count as free.
    pub fn is_disk_full(&self) -> bool {
        let pieces = self.0.lock();
        !has_space(&pieces.data_dir, pieces.lent)
    }

    /// Sets aside what is missing, but never more than it leaves free.
    pub fn top_up(&self) {
        let mut pieces = self.0.lock();
        while pieces.lent == 0 && pieces.held < RESERVE_FILES && has_space(&pieces.data_dir, pieces.held + 1)
        {
            if pieces.add().is_err() {
                return;
            }
        }
    }

    /// Frees half of the reserve, if the disk is full. Only half, since whatever filled the disk may take it.
    pub fn lend(&self) -> Option<Loan> {
        if !self.is_disk_full() {
            return None;
        }
        let mut pieces = self.0.lock();
        let count = pieces.held.div_ceil(2);
        for _ in 0..count {
            pieces.held -= 1;
            _ = fs::remove_file(pieces.next());
        }
        pieces.lent += count;
        Some(Loan { reserve: self.clone(), pieces: count })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut pieces = self.reserve.0.lock();
        pieces.lent -= self.pieces;
        _ = (0..self.pieces).try_for_each(|_| pieces.add());
    }
}

impl Pieces {
    fn folder(&self) -> PathBuf {
        self.data_dir.join("reserve")
    }

    fn next(&self) -> PathBuf {
        self.folder().join(self.held.to_string())
    }

    fn add(&mut self) -> io::Result<()> {
        if self.held == 0 {
            fs::create_dir_all(self.folder())?;
        }
        let path = self.next();
        allocate(&path).inspect_err(|_| _ = fs::remove_file(&path))?;
        self.held += 1;
        Ok(())
    }
}

fn allocate(path: &Path) -> io::Result<()> {
    let mut file = File::create(path)?;
    fallocate(&file, FallocateFlags::empty(), 0, FILE_BYTES).or_else(|_| {
        // Random, so that the file system cannot compress it.
        let mut content = vec![0; FILE_BYTES as usize];
        fastrand::fill(&mut content);
        file.write_all(&content)
    })
}
