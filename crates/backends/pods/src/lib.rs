//! Functions and builds as pods, and Meitner's rights in each tenant's namespace.
//!
//! Make one [`Pods`]. It is the executor's `Backend` and the builder's `BuildBackend`, and both wait
//! for its [`Rights`] subscriber. [`Exposure`] is the subscriber that makes Ingresses and HTTPRoutes.

mod agent_client;
mod announcements;
mod api;
mod authority;
mod builds;
mod deployments;
mod egress;
mod exposure;
mod launch;
mod logs;
mod manifests;
mod observed;
mod pool;
mod replicas;
mod rights;
#[cfg(test)]
mod sidecar_tests;
mod tenant;
mod uninstall;
mod usage;

use std::{net::IpAddr, sync::Arc};

pub use authority::{Authority, Identity};
pub use exposure::Exposure;
use meitner_backend::Problem;
use meitner_limits::{Limits, TenantLimits};
use meitner_tenancy::{Leadership, Tenant};
pub use rights::Rights;
pub use uninstall::uninstall;
pub use usage::PodUsage;

use crate::{announcements::AnnouncementListener, api::Api};

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Meitner's own namespace.
    pub namespace: String,
    pub agent_image: String,
    /// For the agent, and for images whose Environment or Function names no policy.
    pub image_pull_policy: String,
    /// The Gateway, as `NAME` or `NAMESPACE/NAME`, of HTTPRoutes whose trigger names none.
    pub gateway_parent: Option<String>,
    /// Annotations that triggers may put on an Ingress or HTTPRoute, besides the harmless ones built in.
    pub route_annotations: Vec<String>,
    /// Where new pods can reach this replica, to be used sooner.
    pub own_address: Option<IpAddr>,
    /// Whether pods may reach link-local and metadata addresses.
    pub allow_metadata: bool,
    /// In bytes, for containers that set none.
    pub memory_limit: Option<u64>,
    pub default_limits: Limits,
}

/// Clones are cheap.
#[derive(Clone)]
pub struct Pods {
    client: kube::Client,
    settings: Arc<Settings>,
    leadership: Leadership,
    authority: Arc<Authority>,
    agent_tls: Arc<rustls::ClientConfig>,
    announcements: Option<Arc<AnnouncementListener>>,
}

impl Pods {
    /// Reads or makes the certificate authority. `leadership` is the one that the tenancy is given.
    pub async fn connect(
        client: kube::Client,
        settings: Settings,
        leadership: Leadership,
    ) -> Result<Self, Problem> {
        let authority = Arc::new(Authority::load_or_create(client.clone(), &settings.namespace).await?);
        let agent_tls = authority.client_config()?;
        let mut announcements = None;
        if let Some(ip) = settings.own_address {
            match AnnouncementListener::listen(ip).await {
                Ok(listening) => announcements = Some(Arc::new(listening)),
                Err(error) => tracing::warn!(%ip, %error, "cannot listen for new pods, so they serve later"),
            }
        }
        Ok(Self { client, settings: Arc::new(settings), leadership, authority, agent_tls, announcements })
    }

    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    fn limits(&self, tenant: &Tenant) -> Arc<TenantLimits> {
        TenantLimits::of(tenant, &self.settings.default_limits)
    }

    fn api(&self, namespace: &str) -> Api {
        Api::new(self.client.clone(), namespace)
    }
}
