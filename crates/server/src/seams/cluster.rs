//! A cluster: its API server, and pods.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use axum::http::Method;
use base64::{Engine, prelude::BASE64_STANDARD};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use meitner_api_client::{ApiClient, tolerate};
use meitner_limits::{Limit, Limits};
use meitner_pods::Pods;
use meitner_tenancy::{Election, Leadership, LeaseSettings};
use parking_lot::Mutex;
use serde_json::json;

use super::{Mode, STORAGE_SECRET, Seams, new_secret, token_review::TokenReviewer};
use crate::{
    Locations, Options,
    options::Role,
    peers::{self, Leader},
    serve::API_TIMEOUT,
};

/// A stream outlives the check of its token by no more than this.
pub const MAX_STREAM_DURATION: Duration = Duration::from_secs(4 * 3600);

pub async fn open(options: &Options, locations: &Locations, api_address: SocketAddr) -> Result<Seams> {
    let default_limits = options.limits();
    if let Some(refusal) = refused_limits(&default_limits, "NAMESPACE").next() {
        bail!("--default-limit {refusal}");
    }
    let client = meitner_tenancy::client(config(locations).await?)?;
    let namespace = &locations.namespace;
    let api = ApiClient::new(client.clone(), API_TIMEOUT);
    let storage_secret = storage_secret(&api, namespace)
        .await
        .with_context(|| format!("cannot read Secret {STORAGE_SECRET}"))?;
    let own_address = SocketAddr::new(options.advertise, api_address.port());
    let identity = peers::identity(own_address);
    let lease = LeaseSettings { namespace: namespace.clone(), name: "meitner".to_owned(), identity };
    let election = Election::start(client.clone(), lease, options.roles.contains(&Role::Controller));
    let leadership: Leadership = election.leadership();
    let settings = meitner_pods::Settings {
        namespace: namespace.clone(),
        agent_image: options.agent_image.clone(),
        image_pull_policy: options.image_pull_policy.clone(),
        gateway_parent: options.gateway_parent.clone(),
        route_annotations: options.route_annotations.clone(),
        own_address: Some(options.advertise).filter(|ip| !ip.is_loopback()),
        allow_metadata: options.allow_metadata,
        memory_limit: options.container_memory_limit,
        default_limits,
    };
    let cluster = Pods::connect(client.clone(), settings, leadership.clone()).await?;
    let leader = Arc::new(Leader::new(leadership.clone(), cluster.authority(), own_address)?);
    Ok(Seams {
        runtime: Arc::new(cluster.clone()),
        builds: Arc::new(cluster.clone()),
        concurrent_starts: meitner_executor::Settings::default().concurrent_starts,
        leadership,
        leader: Some(leader),
        tls: peers::server_tls(cluster.authority())?,
        api_routes: axum::Router::new(),
        kubeconfig: None,
        own_namespace: Some(namespace.clone()),
        own_hosts: ["router", "meitner", "storagesvc"]
            .map(|service| format!("{service}.{namespace}.svc"))
            .into(),
        data_dir: locations.data_dir.clone(),
        reserve: None,
        storage_secret,
        mode: Mode::Cluster(Arc::new(InCluster {
            pods: cluster,
            reviewer: TokenReviewer::new(api, namespace),
            election: Mutex::new(Some(election)),
        })),
        client,
    })
}

/// Why each of the limits that are set, but which a cluster leaves to Kubernetes, has no effect.
pub fn refused_limits(limits: &Limits, tenant: &str) -> impl Iterator<Item = String> {
    Limit::ALL.into_iter().filter_map(|limit| limit.refusal_on_a_cluster(tenant, limits.get(limit)?))
}

/// The chart's pre-delete hook. Returns the number of tenants whose pods it has removed.
pub async fn uninstall(own_namespace: &str) -> Result<usize> {
    let config = Config::incluster().context("only `helm uninstall` runs this, in a pod")?;
    Ok(meitner_pods::uninstall(meitner_tenancy::client(config)?, own_namespace).await?)
}

async fn config(locations: &Locations) -> Result<Config> {
    let options =
        KubeConfigOptions { context: locations.kube_context.clone(), ..KubeConfigOptions::default() };
    let config = match &locations.kubeconfig {
        Some(path) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
        None if options.context.is_some() => Config::from_kubeconfig(&options).await?,
        None => Config::infer().await.context("no cluster found; run in a pod, or give --kubeconfig")?,
    };
    Ok(config)
}

async fn storage_secret(api: &ApiClient, namespace: &str) -> Result<Vec<u8>> {
    let secrets = format!("/api/v1/namespaces/{namespace}/secrets");
    let fresh = json!({"metadata": {"name": STORAGE_SECRET}, "stringData": {"secret": new_secret()?}});
    let secret = match tolerate(api.send(Method::POST, &secrets, Some(&fresh)).await, &[409])? {
        Some(made) => Some(made),
        None => tolerate(api.get(&format!("{secrets}/{STORAGE_SECRET}")).await, &[404])?,
    };
    let encoded =
        secret.as_ref().and_then(|secret| secret["data"]["secret"].as_str()).filter(|it| !it.is_empty());
    Ok(BASE64_STANDARD
        .decode(encoded.context("it has no key `secret`; delete it, and a new one is made")?)?)
}

pub struct InCluster {
    pub pods: Pods,
    pub reviewer: TokenReviewer,
    election: Mutex<Option<Election>>,
}

impl InCluster {
    pub async fn resign(&self) {
        let election = self.election.lock().take();
        if let Some(election) = election {
            election.release().await;
        }
    }
}
