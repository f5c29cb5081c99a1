//! Turns files into an archive. The same names, contents and execute bits always give the same bytes.

mod select;

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use meitner_resources::{Archive, LITERAL_LIMIT};
use ring::digest::{Context, SHA256};
use std::os::unix::fs::MetadataExt;
use tempfile::NamedTempFile;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, ZipWriter};

use self::select::{Entries, Selection};

#[derive(Debug, thiserror::Error)]
pub enum PackError {
    #[error("no file matches {patterns} in {}; check the path and the excludes", root.display())]
    NoMatch { patterns: String, root: PathBuf },
    #[error("{pattern:?} is not a valid pattern: {reason}")]
    BadPattern { pattern: String, reason: String },
    #[error("{} and {} would both be {name:?} in the archive; include their folders instead", first.display(), second.display())]
    SameName { name: String, first: PathBuf, second: PathBuf },
    #[error("{} {problem}; remove or exclude it", path.display())]
    Unpackable { path: PathBuf, problem: &'static str },
    #[error("{} is empty; put the function's code in it", .0.display())]
    EmptyFile(PathBuf),
    #[error("cannot pack {}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
}

/// What becomes of a selection that is exactly one file. A zip is always kept as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoneFile {
    /// Its bytes are the archive: `--code` and spec folders.
    Raw,
    /// It is zipped: `--src` and `--deploy`.
    Zipped,
}

/// An archive in a temporary file, which goes when this is dropped.
#[derive(Debug)]
pub struct Packed {
    file: NamedTempFile,
    literal: Option<Vec<u8>>,
    pub size: u64,
    /// In hexadecimal.
    pub sha256: String,
    /// The include patterns that matched nothing while others did. Tell the user.
    pub unmatched: Vec<String>,
}

impl Packed {
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// The archive to put in a Package if it is under 256 KiB; a larger one must be uploaded.
    pub fn literal(&self) -> Option<Archive> {
        self.literal.clone().map(Archive::from_literal)
    }

    /// The archive to put in a Package once it has been uploaded to `url`.
    pub fn at_url(&self, url: impl Into<String>) -> Archive {
        Archive::from_url(url, &self.sha256)
    }
}

/// Packs what the `include` globs match under `root`, less what `exclude` matches.
///
/// Each match goes into the zip under its base name, and a folder keeps its tree: `app/*` gives
/// `main.py`, and `app` gives `app/main.py`.
pub fn pack(
    root: &Path,
    include: &[String],
    exclude: &[String],
    lone: LoneFile,
) -> Result<Packed, PackError> {
    let Selection { entries, unmatched } = select::select(root, include, exclude)?;
    let mut file = NamedTempFile::new().map_err(at(&std::env::temp_dir()))?;
    match entries.values().next().filter(|path| entries.len() == 1 && path.is_file()) {
        Some(path) if lone == LoneFile::Raw || is_zip(path).map_err(at(path))? => {
            if File::open(path).and_then(|mut source| io::copy(&mut source, &mut file)).map_err(at(path))?
                == 0
            {
                return Err(PackError::EmptyFile(path.clone()));
            }
        }
        _ => write_zip(&entries, &file)?,
    }
    let (size, sha256) = digest(file.path()).map_err(at(file.path()))?;
    let small = size < LITERAL_LIMIT as u64;
    let literal = small.then(|| std::fs::read(file.path())).transpose().map_err(at(file.path()))?;
    Ok(Packed { file, literal, size, sha256, unmatched })
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> PackError {
    move |error| PackError::Io { path: path.to_owned(), error }
}

fn is_zip(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(4).read_to_end(&mut start)?;
    Ok(start == b"PK\x03\x04")
}

fn write_zip(entries: &Entries, target: &NamedTempFile) -> Result<(), PackError> {
    let mut zip = ZipWriter::new(BufWriter::new(target.as_file()));
    for (name, path) in entries {
        add_entry(&mut zip, name, path).map_err(at(path))?;
    }
    zip.finish().map_err(io::Error::other).and_then(|mut buffer| buffer.flush()).map_err(at(target.path()))
}

fn add_entry(zip: &mut ZipWriter<BufWriter<&File>>, name: &str, path: &Path) -> io::Result<()> {
    let metadata = path.metadata()?;
    // Uncompressed, because a compressor's output changes with its version and the processor.
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Stored)
        .last_modified_time(DateTime::default())
        .large_file(metadata.len() >= u32::MAX.into())
        .unix_permissions(if metadata.is_dir() || metadata.mode() & 0o111 != 0 { 0o755 } else { 0o644 });
    if metadata.is_dir() {
        return zip.add_directory(name, options).map_err(io::Error::other);
    }
    zip.start_file(name, options).map_err(io::Error::other)?;
    io::copy(&mut File::open(path)?, zip).map(drop)
}

fn digest(path: &Path) -> io::Result<(u64, String)> {
    let (mut file, mut context, mut size) = (File::open(path)?, Context::new(&SHA256), 0);
    let mut buffer = vec![0; 64 * 1024];
    while let count @ 1.. = file.read(&mut buffer)? {
        context.update(&buffer[..count]);
        size += count as u64;
    }
    Ok((size, hex::encode(context.finish())))
}
