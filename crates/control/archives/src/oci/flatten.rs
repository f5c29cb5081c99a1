//! An image's layers as one zip. Nothing is unpacked here: paths and links are judged when the zip is.

use std::{
    cell::Cell,
    collections::HashSet,
    fs::File,
    io::{BufRead, BufReader, BufWriter, Read, Seek, Write},
};

use meitner_packaging::unpack::Limits;
use tar::EntryType;
use zip::{CompressionMethod, DateTime, ZipWriter, write::SimpleFileOptions};

use crate::{ArchiveError, spool::Spooled};

const WHITEOUT: &str = ".wh.";
const OPAQUE: &str = ".wh..wh..opq";
/// For one entry's header, long name and extensions, which the tar reader holds in memory.
const LARGEST_HEADER: u64 = 1 << 20;
const LONGEST_PATH: usize = 4096;
/// All paths together, which stay in memory until the end.
const MAX_NAME_BYTES: usize = 64 << 20;

/// A reader whose allowance can be changed while another holds it.
struct LimitedReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| std::io::Error::other("an entry's name or header is too long"))?);
        Ok(count)
    }
}

/// What the layers above the current one have decided.
#[derive(Default)]
struct Above {
    taken: HashSet<String>,
    /// Folders and files below which lower layers show nothing.
    closed: HashSet<String>,
}

impl Above {
    fn hides(&self, path: &str) -> bool {
        let folders = path.match_indices('/').map(|(end, _)| &path[..end]);
        self.taken.contains(path) || folders.chain([""]).any(|folder| self.closed.contains(folder))
    }
}

pub fn to_zip(layers: &[Spooled], sub_path: &str, file: impl Write + Seek) -> Result<(), ArchiveError> {
    let unreadable = |error: &dyn std::fmt::Display| {
        ArchiveError::Source(format!("the image's layers cannot be read: {error}"))
    };
    let mut zip = ZipWriter::new(BufWriter::new(file));
    let mut flattening = Flattening {
        prefix: clean(sub_path.as_bytes()),
        left: Limits::default(),
        above: Above::default(),
        files: 0,
        name_bytes: 0,
    };
    for layer in layers.iter().rev() {
        flattening.add(&mut zip, layer).map_err(|error| unreadable(&error))?;
    }
    if flattening.files == 0 {
        return Err(ArchiveError::Source(format!("the image has no files under /{sub_path}; check subPath")));
    }
    Ok(zip.finish().map_err(|error| unreadable(&error))?.flush()?)
}

struct Flattening {
    prefix: String,
    left: Limits<'static>,
    above: Above,
    files: u64,
    name_bytes: usize,
}

impl Flattening {
    fn add(&mut self, zip: &mut ZipWriter<impl Write + Seek>, layer: &Spooled) -> std::io::Result<()> {
        let mut file = BufReader::new(File::open(&layer.path)?);
        let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
        let bytes: Box<dyn Read> =
            if is_gzip { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) };
        let allowance = Cell::new(LARGEST_HEADER);
        // The bound on unpacked bytes also covers the entries that are skipped.
        let mut tar = tar::Archive::new(LimitedReader(bytes.take(self.left.unpacked_bytes), &allowance));
        let mut closed_here = Vec::new();
        for entry in tar.entries()? {
            let mut entry = entry?;
            allowance.set(u64::MAX);
            self.left.entries =
                self.left.entries.checked_sub(1).ok_or_else(|| std::io::Error::other("too many entries"))?;
            let path = clean(&entry.path_bytes());
            self.name_bytes += path.len();
            if self.name_bytes > MAX_NAME_BYTES || path.len() > LONGEST_PATH {
                return Err(std::io::Error::other("their paths are too long"));
            }
            if entry.header().entry_type().is_gnu_sparse() {
                return Err(std::io::Error::other(format!("{path} is a sparse file; store it whole")));
            }
            let (folder, name) = path.rsplit_once('/').unwrap_or(("", &path));
            let kind = entry.header().entry_type();
            if name == OPAQUE {
                closed_here.push(folder.to_owned());
            } else if let Some(removed) = name.strip_prefix(WHITEOUT) {
                closed_here.push(clean(format!("{folder}/{removed}").as_bytes()));
            } else if !self.above.hides(&path) && !self.above.closed.contains(&path) {
                self.write(zip, &path, &mut entry)?;
                closed_here.extend((!kind.is_dir()).then(|| path.clone()));
                self.above.taken.insert(path);
            }
            std::io::copy(&mut entry, &mut std::io::sink())?;
            allowance.set(LARGEST_HEADER);
        }
        self.left.unpacked_bytes = tar.into_inner().0.limit();
        if self.left.unpacked_bytes == 0 {
            return Err(std::io::Error::other(format!(
                "they unpack to over {} bytes",
                Limits::default().unpacked_bytes
            )));
        }
        self.above.closed.extend(closed_here);
        Ok(())
    }

    fn inside<'a>(&self, path: &'a str) -> Option<&'a str> {
        let rest =
            if self.prefix.is_empty() { path } else { path.strip_prefix(&self.prefix)?.strip_prefix('/')? };
        (!rest.is_empty()).then_some(rest)
    }

    fn write(
        &mut self,
        zip: &mut ZipWriter<impl Write + Seek>,
        path: &str,
        entry: &mut tar::Entry<impl Read>,
    ) -> std::io::Result<()> {
        let Some(name) = self.inside(path) else { return Ok(()) };
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .last_modified_time(DateTime::default())
            .unix_permissions(entry.header().mode()? & 0o777);
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Directory => return Ok(zip.add_directory(name, options)?),
            EntryType::Symlink => zip.add_symlink(name, String::from_utf8_lossy(&target), options)?,
            EntryType::Link => {
                let target = clean(&target);
                let outside =
                    || std::io::Error::other(format!("{name} is a hard link to a file outside subPath"));
                let target = self.inside(&target).ok_or_else(outside)?;
                zip.add_symlink(
                    name,
                    format!("{}{target}", "../".repeat(name.matches('/').count())),
                    options,
                )?;
            }
            EntryType::Regular => {
                zip.start_file(name, options)?;
                std::io::copy(entry, zip)?;
            }
            _ => return Ok(()),
        }
        self.files += 1;
        Ok(())
    }
}

fn clean(path: &[u8]) -> String {
    String::from_utf8_lossy(path)
        .split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect::<Vec<_>>()
        .join("/")
}
