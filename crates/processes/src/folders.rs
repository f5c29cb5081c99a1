//! Folders that tenants' code has written to, and that may hold any trap. No link is followed.

use std::{
    fs::{self, DirBuilder, Metadata, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt, lchown},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;

/// Eight names of the greatest length still make a usable path.
const DEEPEST: usize = 8;

/// A path with a new name. What is there is removed in the background when this is dropped.
pub struct Scratch {
    pub id: String,
    pub path: PathBuf,
    /// Keeps the removals of a folder and of its children from tripping each other up.
    removing: Arc<Mutex<()>>,
}

impl Scratch {
    pub fn within(parent: &Path) -> Self {
        let id = unique_id();
        Self { path: parent.join(&id), id, removing: Arc::default() }
    }

    pub fn child(&self) -> Self {
        let mut child = Self::within(&self.path);
        child.removing = self.removing.clone();
        child
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let (path, removing) = (std::mem::take(&mut self.path), self.removing.clone());
        // Not the runtime's pool, which may be what is dropping this. The thread ends by itself,
        // and what it leaves undone is cleared at the next start.
        let _ = std::thread::Builder::new().name("remove-folder".to_owned()).spawn(move || {
            let _turn = removing.lock();
            remove_or_warn(&path);
        });
    }
}

fn unique_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

pub fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Makes a folder that belongs to the sandbox's user, if that is not the server's.
pub fn create_for(path: &Path, user: Option<u32>) -> io::Result<()> {
    create_private(path)?;
    lchown(path, user, user)
}

pub fn hand_over(root: &Path, user: Option<u32>) -> io::Result<()> {
    if user.is_none() {
        return Ok(());
    }
    walk(root, |path, _| lchown(path, user, user))
}

/// The room that a tree takes, counting a block for each entry.
pub fn size(root: &Path) -> io::Result<u64> {
    let mut bytes = 0u64;
    walk(root, |_, metadata| {
        bytes = bytes.saturating_add(metadata.len().max(4096));
        Ok(())
    })?;
    Ok(bytes)
}

fn walk(root: &Path, mut visit: impl FnMut(&Path, &Metadata) -> io::Result<()>) -> io::Result<()> {
    let mut waiting = vec![root.to_owned()];
    while let Some(path) = waiting.pop() {
        let metadata = fs::symlink_metadata(&path)?;
        visit(&path, &metadata)?;
        if metadata.is_dir() {
            for entry in fs::read_dir(&path)? {
                waiting.push(entry?.path());
            }
        }
    }
    Ok(())
}

pub fn remove_or_warn(path: &Path) {
    if let Err(error) = remove(path)
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!(path = %path.display(), %error, "cannot remove a folder");
    }
}

/// Unlike `remove_dir_all`, copes with read-only folders, as in Go's cache, and with any depth.
fn remove(root: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(root)?.is_dir() {
        return fs::remove_file(root);
    }
    open_up(root)?;
    while empty(root, root, 0)? {}
    fs::remove_dir(root)
}

/// Folders that lie too deep are moved up into `root`. True if there were any.
fn empty(root: &Path, folder: &Path, depth: usize) -> io::Result<bool> {
    let mut moved = false;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        if !entry.file_type()?.is_dir() {
            fs::remove_file(path)?;
            continue;
        }
        open_up(&path)?;
        if depth == DEEPEST {
            fs::rename(path, root.join(unique_id()))?;
            moved = true;
        } else {
            moved |= empty(root, &path, depth + 1)?;
            fs::remove_dir(path)?;
        }
    }
    Ok(moved)
}

fn open_up(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, Permissions::from_mode(0o700))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deep_and_locked_trees_go_and_link_targets_stay() {
        let temp = tempfile::tempdir().unwrap();
        let (root, outside) = (temp.path().join("root"), temp.path().join("outside"));
        let deep = root.join(["d"; 100].join("/"));
        fs::create_dir_all(&deep).unwrap();
        fs::create_dir_all(outside.join("kept")).unwrap();
        std::os::unix::fs::symlink(&outside, deep.join("link")).unwrap();
        fs::set_permissions(&deep, Permissions::from_mode(0o000)).unwrap();
        remove(&root).unwrap();
        assert!(!root.exists() && outside.join("kept").exists());
    }
}
