//! Route tables and the proxy.
//!
//! ```text
//! let router = Router::new(settings, provider);
//! let tenancy = Tenancy::builder(client, tenancy_settings).subscriber(router.clone()).start();
//! tenancy.ready().await;
//! router.mark_started();
//! let public = Public::new(router);
//! listener.serve(|peer| public.service(peer), stop).await;
//! ```
//!
//! Everything about one tenant is reached through [`TenantRouter::of`].

mod claims;
mod cors;
mod explain;
mod matching;
mod metrics;
mod proxy;
mod public;
mod response;
mod route;
mod share;
mod tenant;
mod trace;
mod upstream;

use std::sync::Arc;

pub use claims::prune_claims;
use claims::{ClaimClock, Loading};
pub use explain::Explanation;
use matching::{Found, Tables};
pub use matching::{PathKind, Template, TemplateError};
use meitner_dispatch::{Body, InvokeError, Provider, Reason, RequestBody};
use meitner_limits::Limits;
use meitner_tenancy::BoxError;
pub use metrics::{CallCount, LATENCY_BOUNDS, Metrics, SeriesMetrics};
pub use public::{Authentication, Handler, Public, PublicService, TrustedProxy};
use share::Pool;
pub use tenant::{RouteStatus, Serving, TenantRouter};
use tokio::sync::Semaphore;
pub use trace::{RequestSpan, SpanSink, TraceContext};

/// Holds the claims where the server has no namespace of its own. It can never be a tenant.
pub const SYSTEM_NAMESPACE: &str = "kube-system";
const CLAIM_WRITES_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Settings {
    /// Each tenant answers at `<tenant>.<domain>`.
    pub domain: String,
    /// Whether hosts that no tenant owns are answered from the routes of all tenants.
    pub shared_table: bool,
    /// Where the claims on paths in the shared table are stored. No tenant may be able to write there.
    pub claims_namespace: String,
    /// Match paths as they were sent, so that `%2F` is no slash.
    pub use_encoded_path: bool,
    pub default_limits: Limits,
    pub spans: Option<Arc<dyn SpanSink>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            domain: "localhost".into(),
            shared_table: true,
            claims_namespace: SYSTEM_NAMESPACE.into(),
            use_encoded_path: false,
            default_limits: Limits::default(),
            spans: None,
        }
    }
}

/// The tenancy subscriber that keeps the route tables, and the server's `Invoker`. Clones share them.
#[derive(Clone)]
pub struct Router(Arc<Core>);

struct Core {
    settings: Settings,
    provider: Arc<dyn Provider>,
    tables: Tables<route::Action>,
    clock: Arc<ClaimClock>,
    loading: Loading,
    claim_writes: Arc<Semaphore>,
    /// Those of the public listener that calls hold.
    connections: Arc<Pool>,
    body_memory: Arc<Pool>,
}

impl Core {
    fn find(&self, host: &str, method: &http::Method, path: &[u8]) -> Found<route::Action> {
        // First, or a tenant that finishes loading in between would be missed by both.
        let awaited = self.loading.earliest_claim(host, path);
        match self.tables.find(host, method, path) {
            Found::Rule(_, Some(claim)) if awaited.is_some_and(|awaited| awaited <= claim) => {
                Found::Undecided
            }
            found => found,
        }
    }
}

impl Router {
    pub fn new(settings: Settings, provider: Arc<dyn Provider>) -> Self {
        let tables = Tables::new(&settings.domain, settings.shared_table);
        let (clock, claim_writes) =
            (Arc::new(ClaimClock::new()), Arc::new(Semaphore::new(CLAIM_WRITES_AT_ONCE)));
        let (connections, body_memory) = (Pool::new(u64::MAX), Pool::new(proxy::BUFFER_POOL_BYTES));
        let loading = Loading::default();
        Self(Arc::new(Core {
            settings,
            provider,
            tables,
            clock,
            loading,
            claim_writes,
            connections,
            body_memory,
        }))
    }

    /// How many connections the public listener can hold. Each tenant's calls get a share of them.
    pub fn set_max_connections(&self, connections: usize) {
        self.0.connections.set_capacity(connections as u64);
    }

    /// Call it once the first tenants are loaded. Until then, routes that have no claim yet go by their age.
    pub fn mark_started(&self) {
        self.0.clock.mark_started();
        self.0.loading.mark_started();
    }

    /// The host name at which only this tenant's routes answer.
    pub fn address_of(&self, tenant: &str) -> String {
        self.0.tables.hosts.address_of(tenant)
    }
}
