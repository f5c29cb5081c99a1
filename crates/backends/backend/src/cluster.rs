//! What only a cluster offers: instances that outlive a server, and Deployments.

use std::sync::Arc;

use async_trait::async_trait;
use meitner_resources::Function;
use serde::{Deserialize, Serialize};

use crate::{Deployment, Instance, Problem};

#[async_trait]
pub trait Cluster: Send + Sync + 'static {
    /// The pool instances that an earlier process or another replica started, as their agents report them.
    async fn discover(&self) -> Result<Discovered, Problem>;

    /// While it is on, [`attach`](Self::attach) must work without the API server.
    fn stand_by(&self, on: bool);

    /// A handle on one instance that another replica started.
    async fn attach(&self, name: &str) -> Result<Arc<dyn Instance>, Problem>;

    /// A handle on a function's Deployment, whether or not it exists yet. Every replica holds one;
    /// only the leader calls the methods that write.
    fn deployment(&self, function: &Function) -> Arc<dyn Deployment>;

    /// Removes the objects of all functions but those with these UIDs.
    async fn retain_deployments(&self, uids: &[String]) -> Result<(), Problem>;
}

pub struct Discovered {
    pub found: Vec<Found>,
    /// False if some instances are still starting or loading, or do not answer, so that a retry is due.
    pub is_complete: bool,
}

pub struct Found {
    pub instance: Arc<dyn Instance>,
    pub environment: String,
    pub template_key: String,
    /// `None` while it is warm.
    pub holds: Option<RevisionId>,
}

/// One version of one function: what a loaded instance runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RevisionId {
    pub function: String,
    pub function_uid: String,
    pub claim_key: String,
}
