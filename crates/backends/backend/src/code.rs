//! A package's bytes, ready on local disk.

use std::{any::Any, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use meitner_resources::Archive;
use meitner_tenancy::Tenant;

use crate::Problem;

/// A verified file: a zip, or a single source file.
#[derive(Clone)]
pub struct Code {
    /// Lower-case hex SHA-256 of the file.
    pub sha256: String,
    pub size: u64,
    pub path: PathBuf,
    /// The file stays in place for as long as this is held.
    pub pin: Arc<dyn Any + Send + Sync>,
}

pub trait CodeStore: Send + Sync + 'static {
    fn for_tenant(&self, tenant: &Tenant) -> Arc<dyn TenantCode>;
}

#[async_trait]
pub trait TenantCode: Send + Sync + 'static {
    /// Fetches a literal, URL or OCI archive once; later calls answer from the cache.
    async fn fetch(&self, archive: &Archive) -> Result<Code, Problem>;
}
