//! Folders that tenants' code has written to, and whose content cannot be trusted. No link is followed.

use std::{
    collections::VecDeque,
    fs::{self, DirBuilder, Metadata, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt, lchown},
    path::{Path, PathBuf},
};

use parking_lot::Mutex;

/// Eight names of the greatest length still make a usable path.
const MAX_DEPTH: usize = 8;
/// More than one, so that one tenant's huge tree does not hold up all others.
const REMOVAL_THREADS: usize = 4;
const QUEUED_REMOVALS: usize = 100_000;

static REMOVALS: Mutex<Removals> = Mutex::new(Removals { queue: VecDeque::new(), trees: Vec::new() });

struct Removals {
    /// Each path with its tree.
    queue: VecDeque<(u64, PathBuf)>,
    /// The tree that each thread works on.
    trees: Vec<u64>,
}

/// A path with a new name. What is there is removed in the background when this is dropped.
pub struct Scratch {
    pub id: String,
    pub path: PathBuf,
    /// Shared by a folder and its children, whose removals must not overlap.
    tree: u64,
}

impl Scratch {
    pub fn within(parent: &Path) -> Self {
        let id = unique_id();
        Self { path: parent.join(&id), id, tree: fastrand::u64(..) }
    }

    pub fn child(&self) -> Self {
        let mut child = Self::within(&self.path);
        child.tree = self.tree;
        child
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What is left undone is cleared at the next start.
        let (tree, path, mut removals) = (self.tree, std::mem::take(&mut self.path), REMOVALS.lock());
        if removals.queue.len() >= QUEUED_REMOVALS {
            tracing::warn!(path = %path.display(), "too many folders wait for removal; this one stays until a restart");
            return;
        }
        removals.queue.push_back((tree, path));
        if removals.trees.len() < REMOVAL_THREADS && !removals.trees.contains(&tree) {
            // Not the runtime's pool, which may be what is dropping this.
            let thread = std::thread::Builder::new().name("remove-folder".to_owned());
            if thread.spawn(move || remove_queued(tree)).is_ok() {
                removals.trees.push(tree);
            }
        }
    }
}

/// Ends when all that is queued belongs to other threads' trees.
fn remove_queued(mut tree: u64) {
    loop {
        let path = {
            let Removals { queue, trees } = &mut *REMOVALS.lock();
            trees.retain(|busy| *busy != tree);
            let free = queue.iter().position(|(tree, _)| !trees.contains(tree));
            let Some((next, path)) = free.and_then(|index| queue.remove(index)) else { return };
            tree = next;
            trees.push(tree);
            path
        };
        remove_or_warn(&path);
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

pub fn chown_tree(root: &Path, user: Option<u32>) -> io::Result<()> {
    if user.is_none() {
        return Ok(());
    }
    walk(root, |path, _| lchown(path, user, user))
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
        if depth == MAX_DEPTH {
            fs::rename(path, root.join(unique_id()))?;
            moved = true;
        } else {
            moved |= empty(root, &path, depth + 1)?;
            fs::remove_dir(path)?;
        }
    }
    Ok(moved)
}

pub fn open_up(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, Permissions::from_mode(0o700))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_folders_are_removed_by_few_threads() {
        let temp = tempfile::tempdir().unwrap();
        let parent = Scratch::within(temp.path());
        let mut all: Vec<_> = (0..2000).map(|_| parent.child()).collect();
        all.insert(0, parent);
        all.extend((0..100).map(|_| Scratch::within(temp.path())));
        all.iter().for_each(|folder| create_private(&folder.path.join("inside")).unwrap());
        let threads = || fs::read_dir("/proc/self/task").map_or(0, Iterator::count);
        let before = threads();
        let most = all.into_iter().map(drop).step_by(20).map(|()| threads()).max().unwrap();
        // Other tests have threads too.
        assert!(most < before + 50, "from {before} to {most} threads");
        let start = std::time::Instant::now();
        while temp.path().read_dir().unwrap().next().is_some() {
            assert!(start.elapsed().as_secs() < 60, "folders are left");
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }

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
