//! The archive store, and each tenant's cache of code from literals, URLs and OCI images.

mod backend;
mod cache;
mod claim;
mod download;
mod error;
mod fission_protocol;
mod id;
mod layout;
mod oci;
mod orphans;
mod prune;
mod references;
mod signing;
mod space;
mod spool;
mod store;
mod unverified;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use cache::identity;
pub use download::Guard;
pub use error::ArchiveError;
pub use fission_protocol::fission_storage;
pub use id::ArchiveId;
use meitner_api_client::ApiClient;
use meitner_limits::{Disk, FairShare, Limits};
pub use orphans::OrphanAction;
pub use spool::Chunks;
pub use store::{NamespaceStore, Stored};

use crate::backend::Backend;

pub struct Settings {
    /// Holds the archives, unless `s3` is set.
    pub folder: PathBuf,
    /// For uploads under way and cached code; emptied at start. Best on the same file system as `folder`.
    pub scratch: PathBuf,
    /// `s3://BUCKET/PREFIX`, with the rest taken from the `AWS_*` variables.
    pub s3: Option<String>,
    pub default_limits: Limits,
    pub guard: Guard,
    /// The resource API, to tell which namespace a name stands for now.
    pub client: kube::Client,
}

#[derive(Clone)]
pub struct Archives(Arc<Shared>);

struct Shared {
    backend: Backend,
    scratch: PathBuf,
    scratch_disk: Disk,
    /// `None` with a bucket.
    store_disk: Option<Disk>,
    default_limits: Limits,
    guard: Guard,
    api: ApiClient,
    spaces: space::Spaces,
    /// One at a time, so that two namespaces cannot both be first.
    claims: FairShare,
}

impl Archives {
    pub fn open(settings: Settings) -> Result<Self, ArchiveError> {
        let text =
            |(name, value): (OsString, OsString)| name.into_string().ok().zip(value.into_string().ok());
        Self::open_with_variables(settings, std::env::vars_os().filter_map(text))
    }

    /// Takes the `AWS_*` variables from `variables`, in place of the process's.
    pub fn open_with_variables(
        settings: Settings,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, ArchiveError> {
        // Without a provider every HTTP client panics as it is made. An error means that there is one.
        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let Settings { folder, scratch, s3, default_limits, guard, client } = settings;
        let store_disk = s3.is_none().then(|| Disk::of(&folder));
        let backend = match s3 {
            Some(url) => Backend::s3(&url, variables)?,
            None => Backend::Disk(folder),
        };
        empty(&scratch)?;
        Ok(Self(Arc::new(Shared {
            backend,
            scratch_disk: Disk::of(&scratch),
            store_disk,
            scratch,
            default_limits,
            guard,
            api: ApiClient::new(client, spool::READ_TIMEOUT),
            spaces: Default::default(),
            claims: FairShare::new(1),
        })))
    }

    /// Where a build may leave its result for [`NamespaceStore::put_file`].
    pub fn scratch(&self) -> &Path {
        &self.0.scratch
    }
}

/// The folder itself stays, since it may be a mount point.
fn empty(folder: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    for child in folder.read_dir()? {
        let child = child?;
        if child.file_type()?.is_dir() {
            std::fs::remove_dir_all(child.path())?;
        } else {
            std::fs::remove_file(child.path())?;
        }
    }
    Ok(())
}
