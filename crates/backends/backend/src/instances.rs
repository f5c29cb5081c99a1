//! Instances: started warm from an Environment, then claimed once by a function.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{future::BoxFuture, stream::BoxStream};
use meitner_dispatch::Address;
use meitner_resources::{Environment, Function, Violation};
use meitner_tenancy::Scope;

use crate::{Cluster, Code, LogLine, LogQuery, Problem, Progress};

#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// Called by the executor as it onboards a tenant. Tasks belong to `scope`.
    async fn for_tenant(&self, scope: &Scope) -> Result<Arc<dyn TenantBackend>, Problem>;

    /// Removes all that runs for a namespace, whoever started it, and returns when it is gone.
    async fn remove_all(&self, namespace: &str) -> Result<(), Problem>;
}

#[async_trait]
pub trait TenantBackend: Send + Sync + 'static {
    /// Refuses an Environment that can never run here, without starting anything.
    fn check(&self, environment: &Environment) -> Result<(), Problem>;

    /// The fields that have no effect in this backend.
    fn ignored_in_environment(&self, _environment: &Environment) -> Vec<Violation> {
        Vec::new()
    }

    fn ignored_in_function(&self, _function: &Function) -> Vec<Violation> {
        Vec::new()
    }

    /// Returns once the instance listens. Failing or dropping the future leaves nothing behind.
    async fn start(&self, template: Template, progress: Progress) -> Result<Arc<dyn Instance>, Problem>;

    /// `None` on one machine: there is nothing to adopt, and `newdeploy` runs as pool instances.
    fn cluster(self: Arc<Self>) -> Option<Arc<dyn Cluster>>;

    fn logs(&self, query: LogQuery) -> BoxStream<'static, LogLine>;

    /// Adds a line of Meitner's own to a function's log.
    fn note(&self, function: &str, text: &str);

    /// Stops all that runs for the tenant's functions, and returns when it is gone.
    async fn stop_all(&self) -> Result<(), Problem>;
}

/// Dropping the last handle ends a process, but leaves a pod for the next server to adopt.
#[async_trait]
pub trait Instance: Send + Sync + 'static {
    fn name(&self) -> &str;

    /// Where requests go.
    fn address(&self) -> Address;

    /// Places the code and files and loads the function. Makes no call to the resource API before it returns.
    async fn load(&self, claim: &Claim, progress: Progress) -> Result<(), Problem>;

    /// Resolves, with the cause, once the instance must get no more requests. May be called many times.
    fn ended(&self) -> BoxFuture<'static, Problem>;

    /// How long after its death [`Self::ended`] may resolve.
    fn ending_lag(&self) -> Duration {
        Duration::ZERO
    }

    /// `None` where the backend does not count it. May block.
    fn usage(&self) -> Option<Usage> {
        None
    }

    /// Ends it at once, and returns when it is gone.
    fn stop(&self) -> BoxFuture<'_, ()>;
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Without page cache.
    pub memory_bytes: u64,
    /// Since its start.
    pub cpu_time: Duration,
}

/// What warm instances are made from.
#[derive(Clone)]
pub struct Template {
    pub environment: Arc<Environment>,
    /// Changes when running instances must be replaced. At most 32 hex digits.
    pub key: String,
}

/// File contents by object name, then by key.
pub type Files = BTreeMap<String, BTreeMap<String, Bytes>>;

/// All that turns a warm instance into a function's instance.
#[derive(Clone)]
pub struct Claim {
    pub function: Arc<Function>,
    /// A digest of the code, entry point, environment and files. At most 32 hex digits.
    pub key: String,
    pub code: Code,
    pub secrets: Files,
    pub config_maps: Files,
}
