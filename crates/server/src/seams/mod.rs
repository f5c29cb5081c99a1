//! All that differs between one machine and a cluster: what serves the resource API, and what runs instances.

pub mod cluster;
pub mod machine;
mod no_exposure;
mod token_review;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, anyhow};
use axum::http::{HeaderMap, StatusCode};
use futures::future::BoxFuture;
use meitner_backend::{Backend, BuildBackend};
use meitner_local_apiserver::{Identity, LocalApiServer, Reserve};
use meitner_pods::{Exposure, Rights};
use meitner_tenancy::Leadership;

use crate::{control::ControlError, peers::Leader};

/// The Secret whose key `secret` signs the storage requests of Fission's CLI.
const STORAGE_SECRET: &str = "fission-internal-auth";

pub struct Seams {
    pub client: kube::Client,
    pub runtime: Arc<dyn Backend>,
    pub builds: Arc<dyn BuildBackend>,
    /// How many instances may be starting at a time. One tenant gets half.
    pub concurrent_starts: usize,
    pub leadership: Leadership,
    /// `None` where there are no other replicas.
    pub leader: Option<Arc<Leader>>,
    /// For the API listener.
    pub tls: Arc<rustls::ServerConfig>,
    /// What the API listener serves beside the control API.
    pub api_routes: axum::Router,
    /// The admin's kubeconfig, if this server is what it points at.
    pub kubeconfig: Option<PathBuf>,
    pub own_namespace: Option<String>,
    /// Names that lead back to this server.
    pub own_hosts: Vec<String>,
    pub data_dir: PathBuf,
    /// Space in `data_dir` for a full disk, where the resources are stored there.
    pub reserve: Option<Reserve>,
    pub storage_secret: Vec<u8>,
    pub mode: Mode,
}

/// Who is calling.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Principal {
    Operator,
    /// Acts for the namespace of this name alone.
    Tenant(String),
    /// May read every tenant's metrics, and nothing else.
    Monitor,
}

/// What the server does differently on one machine and on a cluster.
#[derive(Clone)]
pub enum Mode {
    Machine(LocalApiServer),
    Cluster(Arc<cluster::InCluster>),
}

impl Mode {
    pub fn add_subscribers(&self, tenancy: meitner_tenancy::Builder) -> meitner_tenancy::Builder {
        match self {
            Self::Machine(_) => tenancy.subscriber(no_exposure::NoExposure),
            Self::Cluster(it) => {
                tenancy.subscriber(Rights(it.pods.clone())).subscriber(Exposure(it.pods.clone()))
            }
        }
    }

    pub async fn identify(&self, headers: &HeaderMap) -> Result<Option<Principal>> {
        match self {
            Self::Machine(api) => Ok(api.authenticate(headers).map(|identity| match identity {
                Identity::Admin => Principal::Operator,
                Identity::Tenant(name) => Principal::Tenant(name),
            })),
            Self::Cluster(cluster) => cluster.reviewer.identify(headers).await,
        }
    }

    /// Resolves when a stream opened with these credentials must end.
    pub fn revoked(&self, headers: &HeaderMap) -> BoxFuture<'static, ()> {
        match self {
            Self::Machine(api) => Box::pin(api.revoked(headers)),
            Self::Cluster(_) => Box::pin(tokio::time::sleep(cluster::MAX_STREAM_DURATION)),
        }
    }

    /// What issues and revokes kubeconfigs. The error says how to give access to `namespace` on a cluster.
    pub fn issuer(&self, namespace: &str) -> Result<&LocalApiServer, ControlError> {
        if let Self::Machine(api) = self {
            return Ok(api);
        }
        let cure =
            format!("kubectl create rolebinding NAME --namespace {namespace} --clusterrole edit --user USER");
        Err(ControlError::new(
            StatusCode::NOT_IMPLEMENTED,
            format!("on a cluster, RBAC gives access: {cure}"),
        ))
    }

    /// Gives up the lead or ends watches, once calls have drained.
    pub async fn resign(&self) {
        match self {
            Self::Machine(api) => api.end_network_watches(),
            Self::Cluster(cluster) => cluster.resign().await,
        }
    }

    /// The last step.
    pub async fn close(&self) {
        if let Self::Machine(api) = self {
            api.close().await;
        }
    }
}

fn new_secret() -> Result<String> {
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    Ok(hex::encode(random.map_err(|_| anyhow!("the system gives no random numbers"))?.expose()))
}
