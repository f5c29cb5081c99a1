//! Route tables and the proxy.
//!
//! ```text
//! let router = Router::new(settings, provider);
//! let tenancy = Tenancy::builder(client, tenancy_settings).subscriber(router.clone()).start();
//! let public = Public::new(router);
//! listener.serve(|peer| public.service(peer), stop).await;
//! ```
//!
//! Everything about one tenant is reached through [`TenantRouter::of`].

mod cors;
mod explain;
mod matching;
mod metrics;
mod proxy;
mod public;
mod response;
mod route;
mod tenant;
mod trace;
mod upstream;

use std::sync::Arc;

pub use explain::Explanation;
use matching::Tables;
pub use matching::{PathKind, Template, TemplateError};
use meitner_dispatch::{Body, InvokeError, Provider, Reason, RequestBody};
use meitner_limits::Limits;
use meitner_tenancy::BoxError;
pub use metrics::{CallCount, LATENCY_BOUNDS, Metrics, SeriesMetrics};
pub use public::{Authentication, Handler, Public, PublicService};
pub use tenant::{RouteStatus, Serving, TenantRouter};
pub use trace::{RequestSpan, SpanSink, TraceContext};

#[derive(Clone)]
pub struct Settings {
    /// Each tenant answers at `<tenant>.<domain>`.
    pub domain: String,
    /// Whether hosts that no tenant owns are answered from the routes of all tenants.
    pub shared_table: bool,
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
}

impl Router {
    pub fn new(settings: Settings, provider: Arc<dyn Provider>) -> Self {
        let tables = Tables::new(&settings.domain, settings.shared_table);
        Self(Arc::new(Core { settings, provider, tables }))
    }

    /// The host name at which only this tenant's routes answer.
    pub fn address_of(&self, tenant: &str) -> String {
        self.0.tables.hosts.address_of(tenant)
    }
}
