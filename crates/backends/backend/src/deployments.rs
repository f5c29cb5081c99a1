//! `newdeploy` and `container` functions, whose instances a cluster starts and scales.

use std::{net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use meitner_resources::Function;
use tokio::sync::watch;

use crate::{Claim, Problem, Template};

#[async_trait]
pub trait Deployment: Send + Sync + 'static {
    /// Makes or updates the objects, with at most `max_replicas`. A change rolls the pods; none writes nothing.
    async fn apply(&self, workload: Workload, max_replicas: u32) -> Result<(), Problem>;

    async fn scale(&self, replicas: u32) -> Result<(), Problem>;

    fn state(&self) -> watch::Receiver<DeploymentState>;

    async fn remove(&self) -> Result<(), Problem>;
}

#[derive(Clone)]
pub enum Workload {
    NewDeploy {
        template: Template,
        claim: Claim,
    },
    /// `key` changes with the Secrets and ConfigMaps that the function names.
    Container {
        function: Arc<Function>,
        key: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeploymentState {
    /// How many pods the Deployment asks for.
    pub replicas: u32,
    /// The pods that can take requests now, by name.
    pub ready: Vec<(String, SocketAddr)>,
    /// Why the newest pods do not become ready.
    pub problem: Option<Problem>,
    /// The latest end of a container in the newest pods, which the kubelet may have restarted since.
    pub death: Option<Restart>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restart {
    /// As the kubelet writes it, which sorts by time.
    pub time: String,
    pub pod: String,
    pub cause: Problem,
}
