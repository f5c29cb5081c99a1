//! Packing a build's result. The same content always gives the same bytes, and no link is followed.

use std::{
    fs::{self, File, Metadata},
    io::{self, BufWriter, Read, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::Path,
};

use zip::{CompressionMethod, DateTime, ZipWriter, result::ZipError, write::SimpleFileOptions};

use crate::{
    meter::Metered,
    unpack::{Limits, inside_target},
};

#[derive(Debug, thiserror::Error)]
pub enum PackError {
    #[error("the build wrote nothing to $DEPLOY_PKG; its command must put a file or a folder there")]
    Missing,
    #[error(
        "the Environment has keeparchive set, so the build must write one file to $DEPLOY_PKG, not a folder"
    )]
    NotAFile,
    #[error(
        "the build's result has a link {name:?} to {target:?}, outside the result; copy the file instead"
    )]
    EscapingLink { name: String, target: String },
    #[error("{0:?} in the build's result is not a file, folder or link with a UTF-8 name; remove it")]
    Unsupported(String),
    #[error("the build's result is over the limit of {0} {1}; leave out what the function does not need")]
    TooLarge(u64, &'static str),
    #[error("cannot pack the build's result: {0}")]
    Io(#[from] io::Error),
    #[error("cannot pack the build's result: {0}")]
    Zip(#[from] ZipError),
}

/// Writes to `output` a zip of a folder's children or of a single file; with `keep_archive`, the file itself.
/// A folder's children go into `enclosing`, which may be empty.
///
/// Nothing may be changing `result` meanwhile. A failure leaves no `output`.
pub fn pack(
    result: &Path,
    enclosing: &Path,
    output: &Path,
    keep_archive: bool,
    limits: Limits,
) -> Result<(), PackError> {
    let packed = write(result, enclosing, output, keep_archive, limits);
    if packed.is_err() {
        let _ = fs::remove_file(output);
    }
    packed
}

fn write(
    result: &Path,
    enclosing: &Path,
    output: &Path,
    keep_archive: bool,
    limits: Limits,
) -> Result<(), PackError> {
    let metadata = fs::symlink_metadata(result).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => PackError::Missing,
        _ => error.into(),
    })?;
    let name = result.file_name().unwrap_or_default().to_string_lossy().into_owned();
    if metadata.is_symlink() {
        return Err(PackError::EscapingLink { name, target: fs::read_link(result)?.display().to_string() });
    }
    (limits.meter)(0, 1)?;
    let file = File::create(output)?;
    if keep_archive {
        if !metadata.is_file() {
            return Err(PackError::NotAFile);
        }
        io::copy(
            &mut open(result)?.take(limits.archive_bytes.saturating_add(1)),
            &mut Metered(&file, limits.meter),
        )?;
    } else {
        let zip = ZipWriter::new(BufWriter::new(Metered(&file, limits.meter)));
        let enclosing = if metadata.is_dir() { enclosing } else { Path::new("") };
        let mut packer = Packer { zip, root: result, enclosing, limits, bytes: 0, entries: 0 };
        // A stack in place of recursion: the build chooses the depth.
        let mut waiting = Vec::new();
        if metadata.is_dir() {
            packer.list(result, "", &mut waiting)?;
        } else {
            packer.add(result, &name, &metadata)?;
        }
        while let Some(name) = waiting.pop() {
            let path = result.join(&name);
            let metadata = fs::symlink_metadata(&path)?;
            packer.add(&path, &name, &metadata)?;
            if metadata.is_dir() {
                packer.list(&path, &format!("{name}/"), &mut waiting)?;
            }
        }
        packer.zip.finish()?.flush()?;
    }
    if file.metadata()?.len() > limits.archive_bytes {
        return Err(PackError::TooLarge(limits.archive_bytes, "bytes"));
    }
    Ok(())
}

struct Packer<'a> {
    zip: ZipWriter<BufWriter<Metered<'a, &'a File>>>,
    root: &'a Path,
    enclosing: &'a Path,
    limits: Limits<'a>,
    bytes: u64,
    entries: u64,
}

impl Packer<'_> {
    /// Pushes a folder's children so that they pop in the order of their names.
    fn list(&mut self, folder: &Path, prefix: &str, waiting: &mut Vec<String>) -> Result<(), PackError> {
        let mut names = Vec::new();
        for child in fs::read_dir(folder)? {
            self.entries += 1;
            if self.entries > self.limits.entries {
                return Err(PackError::TooLarge(self.limits.entries, "entries"));
            }
            let name = child?.file_name().into_string();
            let name = name.map_err(|name| PackError::Unsupported(format!("{prefix}{}", name.display())))?;
            names.push(format!("{prefix}{name}"));
        }
        names.sort_unstable();
        waiting.extend(names.into_iter().rev());
        Ok(())
    }

    fn add(&mut self, path: &Path, name: &str, metadata: &Metadata) -> Result<(), PackError> {
        let executable = metadata.permissions().mode() & 0o100 != 0;
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Deflated)
            .last_modified_time(DateTime::default())
            .unix_permissions(if executable { 0o755 } else { 0o644 });
        let entry = self.enclosing.join(name).display().to_string();
        if metadata.is_dir() {
            self.zip.add_directory(entry, options)?;
        } else if metadata.is_symlink() {
            let target = fs::read_link(path)?.display().to_string();
            let Some(plain) = inside_target(name, &target, |other| self.root.join(other).is_symlink()) else {
                return Err(PackError::EscapingLink { name: name.to_owned(), target });
            };
            self.zip.add_symlink(entry, plain, options)?;
        } else if metadata.is_file() {
            self.bytes = self.bytes.saturating_add(metadata.len());
            if self.bytes > self.limits.unpacked_bytes {
                return Err(PackError::TooLarge(self.limits.unpacked_bytes, "unpacked bytes"));
            }
            self.zip.start_file(entry, options.large_file(metadata.len() >= 1 << 31))?;
            io::copy(&mut open(path)?.take(metadata.len()), &mut self.zip)?;
        } else {
            return Err(PackError::Unsupported(name.to_owned()));
        }
        Ok(())
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}
