//! Measuring what tenants' code holds on disk, while it may be changing it. No link is followed.

use std::{
    collections::HashSet,
    fs,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
};

use meitner_limits::DiskUsage;
use rustix::{
    fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, openat, statat},
    io::Errno,
    path::Arg,
};

/// Each level holds a descriptor.
const MAX_DEPTH: usize = 64;

#[derive(Default)]
pub struct Measurement {
    pub usage: DiskUsage,
    /// A folder was locked, or lay too deep.
    pub is_partial: bool,
    /// Of the files that may be met again.
    inodes: HashSet<u64>,
}

impl Measurement {
    pub fn of_tree(root: &Path) -> Self {
        let mut measurement = Self::default();
        measurement.add_folder(CWD, root, 0);
        measurement
    }

    /// Adds the deleted files on `device` that a process, or one below it, has open or mapped.
    pub fn add_deleted_files(&mut self, process: u32, device: u64) {
        let (mut waiting, mut seen) = (vec![process], HashSet::from([process]));
        while let Some(process) = waiting.pop() {
            let list = |name| fs::read_dir(format!("/proc/{process}/{name}")).into_iter().flatten().flatten();
            // Only root may follow the latter.
            for file in list("fd").chain(list("map_files")).filter_map(|link| fs::metadata(link.path()).ok())
            {
                if file.nlink() == 0 && file.dev() == device && self.inodes.insert(file.ino()) {
                    self.add(file.blocks());
                }
            }
            for children in
                list("task").filter_map(|task| fs::read_to_string(task.path().join("children")).ok())
            {
                let children = children.split_whitespace().filter_map(|child| child.parse::<u32>().ok());
                waiting.extend(children.filter(|&child| seen.insert(child)));
            }
        }
    }

    fn add_folder(&mut self, parent: impl AsFd, name: impl Arg, depth: usize) {
        match self.add_entries(parent, name, depth) {
            // It was deleted or replaced meanwhile.
            Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => {}
            Err(_) => self.is_partial = true,
        }
    }

    fn add_entries(&mut self, parent: impl AsFd, name: impl Arg, depth: usize) -> Result<(), Errno> {
        if depth > MAX_DEPTH {
            return Err(Errno::NAMETOOLONG);
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut folder = Dir::new(openat(parent, name, flags, Mode::empty())?)?;
        while let Some(entry) = folder.read().transpose()? {
            let name = entry.file_name();
            if name == c"." || name == c".." {
                continue;
            }
            let file = match statat(folder.fd()?, name, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => continue,
                file => file?,
            };
            let is_folder = FileType::from_raw_mode(file.st_mode) == FileType::Directory;
            if is_folder || file.st_nlink < 2 || self.inodes.insert(file.st_ino) {
                self.add(file.st_blocks.try_into().unwrap_or_default());
            } else {
                // On tmpfs, a further link takes an inode.
                self.usage.files += 1;
            }
            if is_folder {
                self.add_folder(folder.fd()?, name, depth + 1);
            }
        }
        Ok(())
    }

    /// Blocks, since a file's length says nothing of its holes, or of space allocated past its end.
    fn add(&mut self, blocks: u64) {
        self.usage = self.usage.plus(DiskUsage::of_file(blocks.saturating_mul(512)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_and_links_take_no_space_and_deep_folders_are_noticed() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        fs::write(at("file"), vec![1; 1 << 20]).unwrap();
        fs::hard_link(at("file"), at("same")).unwrap();
        fs::File::create(at("hole")).unwrap().set_len(1 << 30).unwrap();
        std::os::unix::fs::symlink(".", at("link")).unwrap();
        let Measurement { usage, is_partial, .. } = Measurement::of_tree(root.path());
        assert!(usage.files == 4 && usage.bytes < 2 << 20 && !is_partial, "{usage:?}");
        fs::create_dir_all(at(&["d"; 100].join("/"))).unwrap();
        assert!(Measurement::of_tree(root.path()).is_partial);
    }
}
