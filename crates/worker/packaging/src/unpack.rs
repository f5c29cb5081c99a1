//! Unpacking an untrusted zip.
//!
//! Links are made last, so nothing is ever written through one.

use std::{
    cell::Cell,
    collections::BTreeMap,
    fs::{self, File, Permissions},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use zip::ZipArchive;

use crate::meter::Meter;

const MAX_PATH_BYTES: usize = 2048;
/// The list of entries, which is held in memory.
const MAX_DIRECTORY_BYTES: u64 = 256 << 20;
const MAX_DEPTH: usize = 128;
/// All link names and targets together, which wait in memory until the end.
const MAX_LINK_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub struct Limits<'a> {
    pub archive_bytes: u64,
    pub unpacked_bytes: u64,
    /// Files, links and folders, also those that a path only implies.
    pub entries: u64,
    pub meter: Meter<'a>,
}

impl Default for Limits<'_> {
    /// Well above a large `node_modules`.
    fn default() -> Self {
        Self { archive_bytes: 1 << 30, unpacked_bytes: 4 << 30, entries: 500_000, meter: &|_, _| Ok(()) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Unpacked {
    pub bytes: u64,
    pub entries: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum UnpackError {
    #[error(
        "the archive is {size} bytes, over the limit of {limit}; leave out what the function does not need"
    )]
    TooLarge { size: u64, limit: u64 },
    #[error(
        "the archive unpacks to more than the limit of {0} bytes; leave out what the function does not need"
    )]
    UnpacksTooLarge(u64),
    #[error("the archive has more than the limit of {0} entries; leave out what the function does not need")]
    TooManyEntries(u64),
    #[error("the zip is cut off or damaged ({0}); make it again and upload it")]
    Damaged(String),
    #[error("the zip's entry {0:?} has a path that leaves the archive's root; zip the folder from inside it")]
    EscapingPath(String),
    #[error(
        "the zip's link {name:?} points to {target:?}, outside the archive; put the file itself in the zip"
    )]
    EscapingLink { name: String, target: String },
    #[error("the zip's entry {name:?} cannot be unpacked: {why}; make the zip again without it")]
    BadEntry { name: String, why: String },
    #[error("cannot unpack the archive: {0}")]
    Io(#[from] io::Error),
}

/// Judges by the first bytes, so a cut-off zip is still a zip. Leaves the reader at its start.
pub fn is_zip(reader: &mut (impl Read + Seek)) -> io::Result<bool> {
    let mut start = Vec::with_capacity(4);
    reader.rewind()?;
    reader.by_ref().take(4).read_to_end(&mut start)?;
    reader.rewind()?;
    Ok(matches!(start.as_slice(), b"PK\x03\x04" | b"PK\x05\x06" | b"PK\x07\x08"))
}

/// Unpacks into `target`, which must not exist. A failure leaves nothing there.
pub fn unpack(mut reader: impl Read + Seek, target: &Path, limits: Limits) -> Result<Unpacked, UnpackError> {
    let size = reader.seek(SeekFrom::End(0))?;
    if size > limits.archive_bytes {
        return Err(UnpackError::TooLarge { size, limit: limits.archive_bytes });
    }
    reader.rewind()?;
    // Some slack, since the library may read an entry twice. The exact check follows.
    let entries = limits.entries.saturating_add(16);
    let budget = Cell::new(Some(ReadBudget { entries, bytes: MAX_DIRECTORY_BYTES }));
    let opened = ZipArchive::new(LimitedReader { reader, budget: &budget });
    if budget.replace(Some(ReadBudget { entries: u64::MAX, bytes: u64::MAX })).is_none() {
        return Err(UnpackError::TooManyEntries(limits.entries));
    }
    let mut archive = opened.map_err(|error| UnpackError::Damaged(error.to_string()))?;
    if archive.len() as u64 > limits.entries {
        return Err(UnpackError::TooManyEntries(limits.entries));
    }
    make_folder(target)?;
    let mut tree = Tree { root: target, limits, total: Unpacked::default(), buffer: vec![0; 64 << 10] };
    let result = tree.fill(&mut archive);
    if result.is_err() {
        let _ = fs::remove_dir_all(target);
    }
    result.map(|()| tree.total)
}

#[derive(Clone, Copy)]
struct ReadBudget {
    entries: u64,
    bytes: u64,
}

/// The zip library loads the whole list of entries before it tells their number. This stops it early.
struct LimitedReader<'a, R> {
    reader: R,
    /// `None` once there were too many entries.
    budget: &'a Cell<Option<ReadBudget>>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        let entries = u64::from(buffer[..count].starts_with(b"PK\x01\x02"));
        let left = self.budget.take().and_then(|left| {
            let entries = left.entries.checked_sub(entries)?;
            Some(ReadBudget { entries, bytes: left.bytes.saturating_sub(count as u64) })
        });
        self.budget.set(left);
        match left {
            Some(ReadBudget { bytes: 1.., .. }) => Ok(count),
            _ => Err(io::Error::other("its list of entries is missing or too long")),
        }
    }
}

impl<R: Seek> Seek for LimitedReader<'_, R> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.reader.seek(position)
    }
}

struct Tree<'a> {
    root: &'a Path,
    limits: Limits<'a>,
    total: Unpacked,
    buffer: Vec<u8>,
}

impl Tree<'_> {
    fn fill(&mut self, archive: &mut ZipArchive<impl Read + Seek>) -> Result<(), UnpackError> {
        let mut links = BTreeMap::new();
        let mut link_bytes = 0;
        for index in 0..archive.len() {
            let name = entry_name(archive, index)?;
            let path = inside_path(&name)?;
            // Finder adds its view settings and resource forks, whose `._x.py` files trip up loaders.
            let is_finders = path.split('/').any(|part| matches!(part, "__MACOSX" | ".DS_Store"));
            if path.is_empty() || is_finders {
                continue;
            }
            let mut entry = archive.by_index(index).map_err(|error| bad_entry(&name, error))?;
            if name.ends_with(['/', '\\']) {
                self.folder(&path)?;
                continue;
            }
            self.folder(parent(&path))?;
            self.count_entry()?;
            if entry.is_symlink() {
                let mut target = String::new();
                let mut text = entry.by_ref().take(MAX_PATH_BYTES as u64 + 1);
                text.read_to_string(&mut target).map_err(|error| bad_entry(&name, error))?;
                link_bytes += path.len() + target.len();
                if target.len() > MAX_PATH_BYTES || link_bytes > MAX_LINK_BYTES {
                    return Err(bad_entry(&name, "the archive's links are too long"));
                }
                links.insert(path, target);
            } else {
                let (size, mode) = (entry.size(), entry.unix_mode());
                self.file(&path, &mut entry, size, mode)?;
            }
        }
        for (path, target) in &links {
            let plain = inside_target(path, target, |other| links.contains_key(other))
                .ok_or_else(|| UnpackError::EscapingLink { name: path.clone(), target: target.clone() })?;
            symlink(plain, self.root.join(path)).map_err(|error| creation_error(path, error))?;
        }
        Ok(())
    }

    fn count_entry(&mut self) -> Result<(), UnpackError> {
        self.total.entries += 1;
        if self.total.entries > self.limits.entries {
            return Err(UnpackError::TooManyEntries(self.limits.entries));
        }
        Ok((self.limits.meter)(0, 1)?)
    }

    fn folder(&mut self, path: &str) -> Result<(), UnpackError> {
        let full = self.root.join(path);
        if path.is_empty() || full.is_dir() {
            return Ok(());
        }
        self.folder(parent(path))?;
        self.count_entry()?;
        make_folder(&full).map_err(|error| creation_error(path, error))
    }

    fn file(
        &mut self,
        path: &str,
        content: &mut dyn Read,
        size: u64,
        mode: Option<u32>,
    ) -> Result<(), UnpackError> {
        let limit = self.limits.unpacked_bytes;
        if self.total.bytes.saturating_add(size) > limit {
            return Err(UnpackError::UnpacksTooLarge(limit));
        }
        let mut file = File::create(self.root.join(path)).map_err(|error| creation_error(path, error))?;
        loop {
            let read = content.read(&mut self.buffer);
            let count = read.map_err(|error| UnpackError::Damaged(format!("{path:?}: {error}")))?;
            if count == 0 {
                break;
            }
            // The stated size may be a lie.
            self.total.bytes += count as u64;
            if self.total.bytes > limit {
                return Err(UnpackError::UnpacksTooLarge(limit));
            }
            (self.limits.meter)(count as u64, 0)?;
            file.write_all(&self.buffer[..count])?;
        }
        // Some tools record no mode. Set-id bits are dropped, and the owner can always read and write.
        let mode = mode.map(|mode| mode & 0o777).filter(|mode| *mode != 0).unwrap_or(0o644);
        Ok(file.set_permissions(Permissions::from_mode(mode | 0o600))?)
    }
}

fn entry_name(archive: &mut ZipArchive<impl Read + Seek>, index: usize) -> Result<String, UnpackError> {
    let entry = archive.by_index_raw(index).map_err(|error| UnpackError::Damaged(error.to_string()))?;
    // macOS writes UTF-8 names without setting the flag that says so.
    match str::from_utf8(entry.name_raw()) {
        Ok(name) => Ok(name.to_owned()),
        Err(_) => Ok(entry.name().map_err(|error| UnpackError::Damaged(error.to_string()))?.into_owned()),
    }
}

/// The entry's path below the root, with `/` between its parts. Windows tools write `\`.
fn inside_path(name: &str) -> Result<String, UnpackError> {
    let parts: Vec<_> = name.split(['/', '\\']).filter(|part| !matches!(*part, "" | ".")).collect();
    if name.len() > MAX_PATH_BYTES || parts.len() > MAX_DEPTH {
        return Err(bad_entry(&name.chars().take(100).collect::<String>(), "its path is too long"));
    }
    let has_drive =
        matches!(name.as_bytes(), [letter, b':', b'/' | b'\\', ..] if letter.is_ascii_alphabetic());
    let is_absolute = has_drive || (name.starts_with(['/', '\\']) && !parts.is_empty());
    if is_absolute || parts.contains(&"..") {
        return Err(UnpackError::EscapingPath(name.to_owned()));
    }
    Ok(parts.join("/"))
}

/// The link's target with `..` only at its start, or `None` if it may leave the root.
///
/// A link sits in a real folder, so in that form no chain of links can climb further than each says.
pub(crate) fn inside_target(link: &str, target: &str, is_link: impl Fn(&str) -> bool) -> Option<String> {
    if target.starts_with('/') {
        return None;
    }
    let mut place: Vec<_> = parent(link).split('/').filter(|part| !part.is_empty()).collect();
    let mut plain = Vec::new();
    for part in target.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part != ".." {
            place.push(part);
            plain.push(part);
            continue;
        }
        if is_link(&place.join("/")) {
            return None;
        }
        place.pop()?;
        if plain.pop_if(|last| *last != "..").is_none() {
            plain.push(part);
        }
    }
    Some(if plain.is_empty() { ".".to_owned() } else { plain.join("/") })
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

fn make_folder(path: &Path) -> io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o755))
}

fn bad_entry(name: &str, why: impl ToString) -> UnpackError {
    UnpackError::BadEntry { name: name.to_owned(), why: why.to_string() }
}

/// Tells the archive's faults from the disk's.
fn creation_error(path: &str, error: io::Error) -> UnpackError {
    use io::ErrorKind::{AlreadyExists, InvalidFilename, InvalidInput, IsADirectory, NotADirectory};
    match error.kind() {
        AlreadyExists | IsADirectory | NotADirectory => bad_entry(path, "another entry uses the same path"),
        InvalidFilename | InvalidInput => bad_entry(path, "it is not a usable file name"),
        _ => error.into(),
    }
}

#[cfg(test)]
mod tests;
