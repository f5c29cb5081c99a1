//! Bytes on their way to a file, measured and hashed as they pass.

use std::{io::Read, ops::Range, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use meitner_limits::{Charge, DiskUsage};
use ring::digest::{Context, SHA256};
use tempfile::{NamedTempFile, TempPath};
use tokio::io::AsyncWriteExt;

use crate::{ArchiveError, space::Space};

pub type Chunks = BoxStream<'static, std::io::Result<Bytes>>;

pub const READ_TIMEOUT: Duration = Duration::from_secs(60);
const CHUNK: usize = 256 << 10;
/// Small, since anyone can start many uploads.
const WRITE_BUFFER: usize = 64 << 10;

pub fn largest_archive() -> u64 {
    meitner_packaging::unpack::Limits::default().archive_bytes
}

/// A file that is deleted when this is dropped.
pub struct Spooled {
    pub path: TempPath,
    pub sha256: String,
    pub size: u64,
    /// `None` while it counts for no namespace.
    pub charge: Option<Arc<Charge>>,
}

impl Spooled {
    /// For code that is fetched.
    pub async fn write(
        space: &Space,
        chunks: impl Stream<Item = std::io::Result<Bytes>>,
    ) -> Result<Self, ArchiveError> {
        Self::write_charged(&space.scratch, space.charge_for_code(), chunks, largest_archive()).await
    }

    pub async fn write_charged(
        folder: &Path,
        charge: Arc<Charge>,
        chunks: impl Stream<Item = std::io::Result<Bytes>>,
        max_bytes: u64,
    ) -> Result<Self, ArchiveError> {
        charge.grow(DiskUsage::of_file(0))?;
        let admit = |chunk: Range<u64>| Ok(charge.grow(DiskUsage::of_file(chunk.end).minus(charge.usage()))?);
        let spooled = Self::write_admitted(folder, chunks, max_bytes, admit).await?;
        Ok(Self { charge: Some(charge), ..spooled })
    }

    /// `admit` is given each chunk's place in the file, before it is written.
    pub async fn write_admitted(
        folder: &Path,
        chunks: impl Stream<Item = std::io::Result<Bytes>>,
        max_bytes: u64,
        mut admit: impl FnMut(Range<u64>) -> Result<(), ArchiveError>,
    ) -> Result<Self, ArchiveError> {
        let (file, path) = NamedTempFile::new_in(folder)?.into_parts();
        let mut file = tokio::io::BufWriter::with_capacity(WRITE_BUFFER, tokio::fs::File::from_std(file));
        let (mut digest, mut size) = (Context::new(&SHA256), 0);
        let mut chunks = std::pin::pin!(chunks);
        let silent = |_| ArchiveError::Transfer(format!("nothing came for {} s", READ_TIMEOUT.as_secs()));
        while let Some(chunk) = tokio::time::timeout(READ_TIMEOUT, chunks.next()).await.map_err(silent)? {
            let chunk = chunk.map_err(|error| ArchiveError::Transfer(error.to_string()))?;
            size += chunk.len() as u64;
            if size > max_bytes {
                return Err(ArchiveError::TooLarge(max_bytes));
            }
            admit(size - chunk.len() as u64..size)?;
            digest.update(&chunk);
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        Ok(Self { path, sha256: hex::encode(digest.finish()), size, charge: None })
    }

    /// Takes over a file that is already there.
    pub async fn adopt(path: TempPath) -> Result<Self, ArchiveError> {
        blocking(move || {
            let mut file = std::fs::File::open(&path)?;
            let (mut digest, mut size, mut buffer) = (Context::new(&SHA256), 0, vec![0; CHUNK]);
            while let count @ 1.. = file.read(&mut buffer)? {
                digest.update(&buffer[..count]);
                size += count as u64;
            }
            Ok(Self { path, sha256: hex::encode(digest.finish()), size, charge: None })
        })
        .await
    }

    /// An empty checksum asks for nothing.
    pub fn verify(&self, checksum: &str) -> Result<(), ArchiveError> {
        if checksum.is_empty() || checksum.trim().eq_ignore_ascii_case(&self.sha256) {
            return Ok(());
        }
        Err(ArchiveError::Checksum { expected: checksum.to_owned(), actual: self.sha256.clone() })
    }
}

pub async fn read(path: &Path) -> std::io::Result<Chunks> {
    let file = tokio::fs::File::open(path).await?;
    Ok(tokio_util::io::ReaderStream::with_capacity(file, CHUNK).into_stream().boxed())
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ArchiveError> + Send + 'static,
) -> Result<T, ArchiveError> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?
}
