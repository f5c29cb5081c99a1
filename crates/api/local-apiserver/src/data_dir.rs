//! The folder that holds a server's state.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::{NamedTempFile, TempDir};

use crate::{Error, Reserve};

const FORMAT: u32 = 1;
const FORMAT_FILE: &str = "format";
const PRIVATE: u32 = 0o700;

/// A data folder, private to this user and locked against a second server until the last clone is dropped.
#[derive(Clone, Debug)]
pub struct DataDir(Arc<Held>);

#[derive(Debug)]
struct Held {
    path: PathBuf,
    lock: File,
    reserve: Reserve,
    temporary: Option<TempDir>,
}

impl Drop for Held {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec shares the descriptor.
        _ = self.lock.unlock();
    }
}

impl DataDir {
    /// Makes the folder if needed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::hold(path.as_ref(), None)
    }

    /// A folder that is deleted with the last clone, and whose writes do not wait for the disk.
    pub fn temporary() -> Result<Self, Error> {
        let folder = TempDir::new().map_err(|error| unusable(&std::env::temp_dir(), &error))?;
        let path = folder.path().to_owned();
        Self::hold(&path, Some(folder))
    }

    fn hold(path: &Path, temporary: Option<TempDir>) -> Result<Self, Error> {
        let failed = |error| unusable(path, &error);
        DirBuilder::new().recursive(true).mode(PRIVATE).create(path).map_err(failed)?;
        let path = fs::canonicalize(path).map_err(failed)?;
        let known = has_format(&path)?;
        make_private(&path, known)?;
        let mut options = File::options();
        let lock = options.create(true).write(true).mode(0o600).open(path.join("lock")).map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::InUse(path)),
            Err(TryLockError::Error(error)) => return Err(failed(error)),
        }
        let folder = Self(Arc::new(Held { reserve: Reserve::of(&path), path, lock, temporary }));
        if !known {
            folder.write(FORMAT_FILE, format!("{FORMAT}\n").as_bytes())?;
        }
        Ok(folder)
    }

    /// Absolute, without symbolic links.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Empty until it is topped up.
    pub fn reserve(&self) -> &Reserve {
        &self.0.reserve
    }

    /// A private folder inside, made if needed.
    pub fn subdir(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.path().join(name);
        DirBuilder::new().recursive(true).mode(PRIVATE).create(&path).map_err(|e| unusable(&path, &e))?;
        Ok(path)
    }

    /// Replaces a private file inside: a reader, or a crash, sees the old content or the new.
    pub fn write(&self, name: &str, content: &[u8]) -> Result<PathBuf, Error> {
        let path = self.path().join(name);
        let write = || {
            let mut file = NamedTempFile::new_in(self.path())?;
            file.write_all(content)?;
            if self.is_temporary() {
                file.persist(&path).map(drop).map_err(Into::into)
            } else {
                persist(file, &path)
            }
        };
        write().map_err(|error| unusable(&path, &error))?;
        Ok(path)
    }

    pub(crate) fn is_temporary(&self) -> bool {
        self.0.temporary.is_some()
    }
}

/// Gives a finished file its name, durably.
pub(crate) fn persist(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

fn has_format(folder: &Path) -> Result<bool, Error> {
    let path = folder.join(FORMAT_FILE);
    let content = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        content => content.map_err(|error| unusable(folder, &error))?,
    };
    let found = String::from_utf8_lossy(&content).trim_start_matches('\u{feff}').trim().parse();
    let found = found.map_err(|_| Error::damaged(&path, "it should hold one number"))?;
    Error::check_format(&path, found, FORMAT).map(|()| true)
}

fn make_private(path: &Path, known: bool) -> Result<(), Error> {
    const STICKY: u32 = 0o1000;
    let failed = |error| unusable(path, &error);
    let metadata = fs::metadata(path).map_err(failed)?;
    if metadata.uid() != rustix::process::geteuid().as_raw() {
        return Err(Error::unusable(path, "it belongs to another user; choose a --data-dir of your own"));
    }
    if metadata.mode() & 0o077 == 0 {
        return Ok(());
    }
    // Closing a folder such as /tmp or /var/lib to everyone else would break the machine.
    let mut entries = fs::read_dir(path).map_err(failed)?.flatten();
    let has_folders = entries.any(|entry| entry.path().is_dir() && entry.file_name() != "lost+found");
    if metadata.mode() & STICKY != 0 || (has_folders && !known) {
        let reason = "it is shared with other things and cannot be made private; choose a new --data-dir";
        return Err(Error::unusable(path, reason));
    }
    fs::set_permissions(path, Permissions::from_mode(PRIVATE)).map_err(failed)
}

fn unusable(path: &Path, error: &io::Error) -> Error {
    use io::ErrorKind::{AlreadyExists, NotADirectory, StorageFull};
    let reason = match error.kind() {
        AlreadyExists | NotADirectory => "it is not a folder; choose another --data-dir".to_owned(),
        StorageFull => "the disk is full; free some space".to_owned(),
        _ => format!("{error}; choose a --data-dir that you can write to"),
    };
    Error::unusable(path, reason)
}
