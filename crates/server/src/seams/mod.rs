//! All that differs between one machine and a cluster: what serves the resource API, and what runs instances.

mod cluster;
mod machine;
mod no_exposure;
mod token_review;

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Result, anyhow};
use axum::http::HeaderMap;
use futures::future::BoxFuture;
use meitner_backend::{Backend, BuildBackend};
use meitner_tenancy::Leadership;

use crate::{Locations, Options, control::ControlError, peers::Leader};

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
    pub reserve: Option<meitner_local_apiserver::Reserve>,
    pub storage_secret: Vec<u8>,
    pub mode: Arc<dyn Mode>,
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
pub trait Mode: Send + Sync + 'static {
    fn add_subscribers(&self, tenancy: meitner_tenancy::Builder) -> meitner_tenancy::Builder;

    fn identify<'a>(&'a self, headers: &'a HeaderMap) -> BoxFuture<'a, Result<Option<Principal>>>;

    /// Resolves when a stream opened with these credentials must end.
    fn revoked(&self, headers: &HeaderMap) -> BoxFuture<'static, ()>;

    /// What issues and revokes kubeconfigs. The error says how to give access to `namespace` on a cluster.
    fn issuer(&self, namespace: &str) -> Result<&meitner_local_apiserver::LocalApiServer, ControlError>;

    /// Gives up the lead or ends watches, once calls have drained.
    fn resign(&self) -> BoxFuture<'_, ()>;

    /// The last step.
    fn close(&self) -> BoxFuture<'_, ()>;
}

/// The data folder, locked before any port is bound, so that a second server is told of the folder.
pub enum DataDirLock {
    Machine(meitner_local_apiserver::DataDir),
    Cluster,
}

impl DataDirLock {
    pub fn new(options: &Options, locations: &Locations) -> Result<Self> {
        Ok(if options.kubernetes {
            Self::Cluster
        } else {
            Self::Machine(meitner_local_apiserver::DataDir::open(&locations.data_dir)?)
        })
    }

    pub async fn open(self, options: &Options, locations: &Locations, api: SocketAddr) -> Result<Seams> {
        match self {
            Self::Machine(folder) => machine::open(options, folder, api).await,
            Self::Cluster => cluster::open(options, locations, api).await,
        }
    }
}

fn new_secret() -> Result<String> {
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
    Ok(hex::encode(random.map_err(|_| anyhow!("the system gives no random numbers"))?.expose()))
}
