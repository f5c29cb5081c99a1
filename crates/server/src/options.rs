//! The flags of `meitner serve`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use meitner_limits::{Limit, Limits};
use meitner_tenancy::{RemovalStrategy, WatchScope};

#[derive(Args, Debug)]
pub struct Options {
    /// Where functions are called
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8888")]
    pub listen: SocketAddr,
    /// Where the CLI and kubectl connect, with TLS
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8443")]
    pub api_listen: SocketAddr,
    /// Where /healthz, /readyz and /metrics are served
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080")]
    pub admin_listen: SocketAddr,
    #[arg(long, value_enum, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,
    /// error, warn, info or debug
    #[arg(long, value_name = "LEVEL", env = "MEITNER_LOG", default_value = "info")]
    pub log_level: tracing::Level,

    /// A namespace that is a tenant without a label; repeat it, or give an empty value for none
    #[arg(
        long = "tenant",
        value_name = "NAME",
        default_value = "default",
        value_delimiter = ',',
        help_heading = "Tenants"
    )]
    pub tenants: Vec<String>,
    /// cluster: one watch per kind; namespace: one per tenant and kind
    #[arg(long, value_name = "SCOPE", default_value_t, help_heading = "Tenants")]
    pub watch_scope: WatchScope,
    /// dispatch-remove: stop all of a removed tenant; track-only: leave it running
    #[arg(long, value_name = "STRATEGY", default_value_t, help_heading = "Tenants")]
    pub removal_strategy: RemovalStrategy,
    /// How long requests in flight get when a tenant is removed or the server stops
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = meitner_resources::parse_go_duration, help_heading = "Tenants")]
    pub drain_timeout: Duration,
    /// A limit for tenants that set none, such as max-instances=20; repeat it for more
    #[arg(long = "default-limit", value_name = "NAME=VALUE", value_parser = parse_limit, help_heading = "Tenants")]
    pub default_limits: Vec<(Limit, Option<u64>)>,
    /// The most pool instances of all tenants together
    #[arg(long, value_name = "N", default_value_t = 2000, help_heading = "Tenants")]
    pub max_instances: usize,

    /// Each tenant also answers at TENANT.DOMAIN
    #[arg(long, default_value = "localhost", value_parser = parse_domain, help_heading = "Routes")]
    pub domain: String,
    /// Answer only at tenants' own hosts
    #[arg(long, help_heading = "Routes")]
    pub no_shared_routes: bool,
    /// Match paths as they were sent, so that %2F is no slash
    #[arg(long, help_heading = "Routes")]
    pub use_encoded_path: bool,
    /// The proxies, as addresses or CIDRs, whose Forwarded and X-Forwarded-* headers count
    #[arg(long, value_name = "CIDR", value_delimiter = ',', help_heading = "Routes")]
    pub trusted_proxies: Vec<meitner_router::TrustedProxy>,

    /// Keep archives in s3://BUCKET/PREFIX, reached with the AWS_* variables, not in the data folder
    #[arg(long, value_name = "URL", help_heading = "Builds")]
    pub archive_store: Option<String>,
    /// How long a build may take
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = meitner_resources::parse_go_duration, help_heading = "Builds")]
    pub build_timeout: Duration,

    /// Refuse to start if this system lacks any part of the sandbox
    #[arg(long, conflicts_with_all = ["no_sandbox", "kubernetes"], help_heading = "One machine")]
    pub require_sandbox: bool,
    /// Run every tenant's code even if this system cannot keep tenants apart
    #[arg(long, conflicts_with_all = ["require_sandbox", "no_sandbox", "kubernetes"], help_heading = "One machine")]
    pub trust_tenants: bool,
    /// Run functions with all the rights of this user
    #[arg(long, conflicts_with = "kubernetes", help_heading = "One machine")]
    pub no_sandbox: bool,

    /// Use the cluster's API and pods
    #[arg(long, help_heading = "Kubernetes")]
    pub kubernetes: bool,
    /// What this replica may do; with router alone it never takes the lead
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "router,controller",
        requires = "kubernetes",
        help_heading = "Kubernetes"
    )]
    pub roles: Vec<Role>,
    /// The image of the sidecar in function pods
    #[arg(long, value_name = "IMAGE", default_value = concat!("meitner/agent:", env!("CARGO_PKG_VERSION")), help_heading = "Kubernetes")]
    pub agent_image: String,
    #[arg(long, value_name = "POLICY", default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"], help_heading = "Kubernetes")]
    pub image_pull_policy: String,
    /// The Gateway, as [NAMESPACE/]NAME, of HTTPRoutes whose trigger names none
    #[arg(long, value_name = "GATEWAY", help_heading = "Kubernetes")]
    pub gateway_parent: Option<String>,
    /// One more annotation that triggers may put on an Ingress or HTTPRoute; repeat it for more
    #[arg(long = "allow-route-annotation", value_name = "KEY", help_heading = "Kubernetes")]
    pub route_annotations: Vec<String>,
    /// Let tenants' pods reach link-local and metadata addresses, where some clouds give out roles
    #[arg(long, requires = "kubernetes", help_heading = "Kubernetes")]
    pub allow_metadata: bool,
    /// The memory limit of tenants' containers that set none, or `unlimited`
    #[arg(long, value_name = "SIZE", default_value = "1Gi", value_parser = parse_memory, help_heading = "Kubernetes")]
    // Spelt out, so that clap does not take it for an optional flag.
    pub container_memory_limit: std::option::Option<u64>,
    /// Where other replicas reach this one
    #[arg(long, env = "POD_IP", default_value = "127.0.0.1", hide = true)]
    pub advertise: std::net::IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Role {
    /// Answer calls at --listen
    Router,
    /// Compete for the Lease, whose holder provisions, builds and fires triggers
    Controller,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl Options {
    pub(crate) fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        self.default_limits.iter().for_each(|&(limit, value)| limits.set(limit, value));
        limits
    }
}

/// Where a server keeps what it stores, and where its cluster is.
#[derive(Clone, Debug)]
pub struct Locations {
    pub data_dir: PathBuf,
    pub kubeconfig: Option<PathBuf>,
    pub kube_context: Option<String>,
    /// Meitner's own namespace in a cluster.
    pub namespace: String,
}

fn parse_limit(text: &str) -> Result<(Limit, Option<u64>), String> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE, such as max-instances=20")?;
    let limit = Limit::ALL.into_iter().find(|limit| name == limit.name() || name == limit.annotation());
    let limit = limit.ok_or_else(|| format!("the limits are {}", Limit::ALL.map(Limit::name).join(", ")))?;
    Ok((limit, limit.parse(value).map_err(|invalid| invalid.to_string())?))
}

fn parse_memory(text: &str) -> Result<Option<u64>, &'static str> {
    Limit::Memory.parse(text).map_err(|invalid| invalid.cure)
}

fn parse_domain(text: &str) -> Result<String, String> {
    let domain = text.trim_matches('.').to_ascii_lowercase();
    meitner_resources::is_subdomain(&domain)
        .then_some(domain)
        .ok_or_else(|| "use a DNS name, without a port".to_owned())
}
