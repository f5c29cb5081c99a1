//! Where archives are stored: a folder or an S3 bucket. A key is a relative path.

use std::{
    fs::File,
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use futures::{StreamExt, TryStreamExt};
use object_store::{
    ClientOptions, ObjectStore, ObjectStoreExt, PutPayload, WriteMultipart, aws::AmazonS3Builder,
    prefix::PrefixStore,
};

use crate::{
    ArchiveError,
    space::Space,
    spool::{self, Chunks, Spooled, blocking},
};

pub enum Backend {
    Disk(PathBuf),
    S3(Arc<dyn ObjectStore>),
}

pub struct Entry {
    pub key: String,
    pub size: u64,
    pub modified: SystemTime,
}

impl Entry {
    pub fn name(&self) -> &str {
        self.key.rsplit('/').next().unwrap_or_default()
    }
}

fn failed(error: object_store::Error) -> ArchiveError {
    ArchiveError::Backend(error.to_string())
}

fn if_present<T>(result: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl Backend {
    pub fn s3(
        url: &str,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, ArchiveError> {
        let place = url.strip_prefix("s3://").filter(|place| !place.is_empty());
        let place =
            place.ok_or_else(|| ArchiveError::Backend(format!("{url:?} is not s3://BUCKET/PREFIX")))?;
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        // The default timeout of 30 s covers a whole body, which a slow reader of a large archive outlasts.
        let options = ClientOptions::new().with_timeout_disabled().with_read_timeout(spool::READ_TIMEOUT);
        let mut builder = AmazonS3Builder::new().with_client_options(options);
        for (name, value) in variables.into_iter().filter(|(name, _)| name.starts_with("AWS_")) {
            if let Ok(key) = name.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value);
            }
        }
        let store = builder.with_bucket_name(bucket).build().map_err(failed)?;
        Ok(Self::S3(Arc::new(PrefixStore::new(store, prefix))))
    }

    /// The archive is whole and durable when this returns, and absent or as before if it fails.
    pub async fn put(&self, key: &str, spooled: Spooled) -> Result<(), ArchiveError> {
        match self {
            Self::Disk(root) => {
                let (root, target) = (root.clone(), root.join(key));
                blocking(move || Ok(move_durably(spooled, &target, &root)?)).await
            }
            Self::S3(store) => {
                let mut chunks = spool::read(&spooled.path).await?;
                let mut upload = WriteMultipart::new(store.put_multipart(&key.into()).await.map_err(failed)?);
                let sending = async {
                    while let Some(chunk) = chunks.try_next().await? {
                        upload.wait_for_capacity(2).await.map_err(failed)?;
                        upload.put(chunk);
                    }
                    Ok(())
                };
                match sending.await {
                    Ok(()) => upload.finish().await.map(drop).map_err(failed),
                    Err(error) => {
                        // The parts would stay in the bucket, unseen and paid for.
                        let _ = upload.abort().await;
                        Err(error)
                    }
                }
            }
        }
    }

    /// The copy is whole and durable when this returns. On disk it is a link, which costs no space.
    pub async fn copy(&self, from: &str, to: &str) -> Result<(), ArchiveError> {
        match self {
            Self::Disk(root) => {
                let (root, source, target) = (root.clone(), root.join(from), root.join(to));
                blocking(move || Ok(link_durably(&source, &target, &root)?)).await
            }
            Self::S3(store) => {
                store.copy(&from.into(), &to.into()).await.map_err(failed)?;
                // S3 may answer 200 to a copy that then fails.
                store.head(&to.into()).await.map(drop).map_err(failed)
            }
        }
    }

    /// Writes an empty file, which a crash may lose.
    pub async fn touch(&self, key: &str) -> Result<(), ArchiveError> {
        match self {
            Self::Disk(root) => {
                let path = root.join(key);
                tokio::fs::create_dir_all(path.parent().unwrap_or(root)).await?;
                Ok(tokio::fs::write(path, b"").await?)
            }
            Self::S3(store) => store.put(&key.into(), PutPayload::new()).await.map(drop).map_err(failed),
        }
    }

    pub async fn size(&self, key: &str) -> Result<Option<u64>, ArchiveError> {
        match self {
            Self::Disk(root) => Ok(if_present(tokio::fs::metadata(root.join(key)).await)?.map(|it| it.len())),
            Self::S3(store) => match store.head(&key.into()).await {
                Ok(object) => Ok(Some(object.size)),
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Err(error) => Err(failed(error)),
            },
        }
    }

    pub async fn read(&self, key: &str) -> Result<Option<Chunks>, ArchiveError> {
        match self {
            Self::Disk(root) => Ok(if_present(spool::read(&root.join(key)).await)?),
            Self::S3(store) => match store.get(&key.into()).await {
                Ok(object) => Ok(Some(object.into_stream().map_err(std::io::Error::other).boxed())),
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Err(error) => Err(failed(error)),
            },
        }
    }

    /// A private copy in the scratch folder; on disk a link, which costs no space.
    pub async fn copy_out(&self, key: &str, space: &Space) -> Result<Option<Spooled>, ArchiveError> {
        if let Self::Disk(root) = self
            && let Ok(link) = tempfile::Builder::new()
                .make_in(&space.scratch, |link| std::fs::hard_link(root.join(key), link))
        {
            let charge = Some(space.charge_for_link(root.join(key), link.path().to_owned()));
            return Ok(Some(Spooled { charge, ..Spooled::adopt(link.into_temp_path()).await? }));
        }
        match self.read(key).await? {
            Some(chunks) => Spooled::write(space, chunks).await.map(Some),
            None => Ok(None),
        }
    }

    /// All that is under the folder `prefix`.
    pub async fn list(&self, prefix: &str) -> Result<Vec<Entry>, ArchiveError> {
        match self {
            Self::Disk(root) => {
                let (root, prefix) = (root.clone(), prefix.to_owned());
                blocking(move || {
                    let mut entries = Vec::new();
                    walk(&root, &prefix, &mut entries)?;
                    Ok(entries)
                })
                .await
            }
            Self::S3(store) => {
                let entry = |object: object_store::ObjectMeta| Entry {
                    key: object.location.to_string(),
                    size: object.size,
                    modified: object.last_modified.into(),
                };
                store.list(Some(&prefix.into())).map_ok(entry).try_collect().await.map_err(failed)
            }
        }
    }

    pub async fn delete(&self, key: &str) -> Result<(), ArchiveError> {
        match self {
            Self::Disk(root) => Ok(if_present(tokio::fs::remove_file(root.join(key)).await).map(drop)?),
            Self::S3(store) => store.delete(&key.into()).await.map_err(failed),
        }
    }

    /// Only for a folder that nothing writes to.
    pub async fn remove_if_empty(&self, prefix: &str) {
        if let Self::Disk(root) = self {
            let _ = tokio::fs::remove_dir(root.join(prefix)).await;
        }
    }
}

fn move_durably(spooled: Spooled, target: &Path, root: &Path) -> std::io::Result<()> {
    let folder = target.parent().unwrap_or(root);
    std::fs::create_dir_all(folder)?;
    File::open(&spooled.path)?.sync_all()?;
    match spooled.path.persist(target) {
        Err(failure) if failure.error.kind() == ErrorKind::CrossesDevices => {
            copy_whole(&failure.path, target, folder)?
        }
        moved => moved?,
    }
    sync_folders(folder, root)
}

fn link_durably(source: &Path, target: &Path, root: &Path) -> std::io::Result<()> {
    let folder = target.parent().unwrap_or(root);
    std::fs::create_dir_all(folder)?;
    match std::fs::hard_link(source, target) {
        // Some file systems have no links.
        Err(error) if error.kind() != ErrorKind::AlreadyExists => copy_whole(source, target, folder)?,
        _ => {}
    }
    sync_folders(folder, root)
}

fn copy_whole(source: &Path, target: &Path, folder: &Path) -> std::io::Result<()> {
    let mut copy = tempfile::NamedTempFile::new_in(folder)?;
    std::io::copy(&mut File::open(source)?, &mut copy)?;
    copy.as_file().sync_all()?;
    Ok(copy.persist(target).map(drop)?)
}

fn sync_folders(folder: &Path, root: &Path) -> std::io::Result<()> {
    folder.ancestors().take_while(|it| it.starts_with(root)).try_for_each(|it| File::open(it)?.sync_all())
}

fn walk(root: &Path, prefix: &str, entries: &mut Vec<Entry>) -> std::io::Result<()> {
    for child in if_present(root.join(prefix).read_dir())?.into_iter().flatten() {
        let child = child?;
        let key = format!("{prefix}/{}", child.file_name().to_string_lossy());
        match if_present(child.metadata())? {
            Some(metadata) if metadata.is_dir() => walk(root, &key, entries)?,
            Some(metadata) => {
                entries.push(Entry { key, size: metadata.len(), modified: metadata.modified()? })
            }
            None => {}
        }
    }
    Ok(())
}
