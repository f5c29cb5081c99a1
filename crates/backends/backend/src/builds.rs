//! Running one build.

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use meitner_resources::Environment;
use meitner_tenancy::Scope;

use crate::{Code, Problem, Progress};

pub trait BuildBackend: Send + Sync + 'static {
    /// Called by the builder as it onboards a tenant. Tasks belong to `scope`.
    fn builders(&self, scope: &Scope) -> Arc<dyn TenantBuilders>;
}

#[async_trait]
pub trait TenantBuilders: Send + Sync + 'static {
    /// Starts the Environment's builder if need be, which stops again when idle.
    /// Dropping the future ends the build.
    async fn build(&self, job: BuildJob) -> Result<(), Problem>;

    /// Stops the tenant's builders, and returns when they are gone.
    async fn stop_all(&self) -> Result<(), Problem>;
}

pub struct BuildJob {
    pub environment: Arc<Environment>,
    pub package: String,
    pub source: Code,
    /// The Package's `buildcmd`, else the Environment's `builder.command`, else `build`.
    pub command: String,
    /// Where the result goes: a zip, or with `keeparchive` the built file itself.
    pub output: PathBuf,
    /// Takes the build's output, a line at a time, as it comes.
    pub log: Progress,
}
