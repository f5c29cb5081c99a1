//! The router as one tenant's other subscribers, and the control API, see it.

mod compile;
mod condition;
mod subscriber;
mod table;
mod tracker;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use http::{Request, uri::PathAndQuery};
use meitner_dispatch::{Invocation, Invoker, Totals, boxed_body};
use meitner_tenancy::Tenant;
use parking_lot::Mutex;
pub use subscriber::Serving;
pub use table::RouteStatus;
use table::Table;
use tokio::sync::Notify;
pub(crate) use tracker::{RequestPermit, RequestTracker, removed};

use crate::{
    Body, InvokeError, Metrics, Reason, Router,
    metrics::Counters,
    proxy::{self, Call, CallSource},
    route::FunctionHandle,
};

const ONBOARDING_WAIT: Duration = Duration::from_secs(30);

/// Lasts for as long as the [`Tenant`], through the router's retries of onboarding.
pub struct TenantRouter {
    tenant: Tenant,
    /// `None` before the router has onboarded the tenant, and after.
    table: Mutex<Option<Table>>,
    /// Notified when the table is set.
    onboarded: Notify,
    counters: Arc<Counters>,
}

impl TenantRouter {
    /// Works before the router has onboarded the tenant.
    pub fn of(tenant: &Tenant) -> Arc<Self> {
        let (table, onboarded, counters) = Default::default();
        tenant.shared(|| Self { tenant: tenant.clone(), table, onboarded, counters })
    }

    async fn invoke(&self, function: &str, path: &str, request: Request<Body>) -> Invocation {
        let (mut parts, body) = request.into_parts();
        let prepared = async { Ok((target(path)?, self.function(function).await?)) };
        let (target, handle) = match prepared.await {
            Ok(prepared) => prepared,
            Err(error) => return proxy::refuse(error, &parts.headers),
        };
        // What Fission's functions see in X-Fission-Full-Url when a trigger calls them.
        let namespace = Some(self.tenant.name()).filter(|name| *name != "default");
        let namespace = namespace.map(|name| format!("/{name}")).unwrap_or_default();
        let rest =
            if path.is_empty() || path.starts_with('?') { &target.as_str()[1..] } else { target.as_str() };
        let full_url = format!("/fission-function{namespace}/{function}{rest}");
        parts.uri = full_url.parse().unwrap_or_else(|_| target.clone().into());
        let series = self.counters.series("", function, "");
        let call =
            Call { function: &handle, series: &series, path: target.path(), source: CallSource::InProcess };
        proxy::forward(call, &mut parts, boxed_body(body)).await
    }

    async fn function(&self, function: &str) -> Result<Arc<FunctionHandle>, InvokeError> {
        let lookup = async {
            loop {
                let onboarded = self.onboarded.notified();
                if let Some(table) = &*self.table.lock() {
                    return table.handles.get(function).cloned().ok_or_else(|| {
                        let namespace = self.tenant.name();
                        Reason::FunctionNotFound.because(format_args!(
                            "there is no function {function:?} in namespace {namespace:?}"
                        ))
                    });
                }
                tokio::select! {
                    () = onboarded => {}
                    () = self.tenant.removed() => return Err(removed()),
                }
            }
        };
        tokio::time::timeout(ONBOARDING_WAIT, lookup).await.unwrap_or_else(|_| {
            let cause = "the router has not onboarded the tenant; see its status";
            Err(Reason::TenantUnavailable.because(cause).with_retry_after())
        })
    }

    /// Whether this router knows the function, so that [`Invoker::invoke`] finds it.
    pub fn has_function(&self, function: &str) -> bool {
        self.table.lock().as_ref().is_some_and(|table| table.handles.contains_key(function))
    }

    /// By name.
    pub fn routes(&self) -> Vec<RouteStatus> {
        self.table.lock().as_ref().map(Table::statuses).unwrap_or_default()
    }

    /// The hosts that the tenant was granted, and those that it was refused.
    pub fn hosts(&self) -> (Vec<String>, Vec<String>) {
        self.table.lock().as_ref().map(Table::hosts).unwrap_or_default()
    }

    /// Waits, for a bounded time, until its claims on paths would survive a stop.
    pub async fn flush_claims(&self) {
        let writer = self.table.lock().as_ref().and_then(|table| table.claim_writer.clone());
        if let Some(writer) = writer {
            writer.flush().await;
        }
    }

    /// The routes whose path fits, served or not.
    pub(crate) fn routes_for(&self, path: &[u8]) -> Vec<RouteStatus> {
        let fitting =
            |table: &Table| table.statuses().into_iter().filter(|it| table.fits(&it.name, path)).collect();
        self.table.lock().as_ref().map(fitting).unwrap_or_default()
    }

    pub fn metrics(&self) -> Metrics {
        self.counters.snapshot()
    }
}

#[async_trait]
impl Invoker for Router {
    async fn invoke(
        &self,
        tenant: &Tenant,
        function: &str,
        path: &str,
        request: Request<Body>,
    ) -> Invocation {
        TenantRouter::of(tenant).invoke(function, path, request).await
    }

    fn totals(&self, tenant: &Tenant, trigger: &str, function: &str) -> Totals {
        TenantRouter::of(tenant).counters.totals(trigger, function)
    }
}

fn target(path: &str) -> Result<PathAndQuery, InvokeError> {
    format!("/{}", path.strip_prefix('/').unwrap_or(path)).parse().map_err(|_| {
        Reason::BadRequest
            .because(format_args!("{path:?} is not a URL path; percent-encode spaces and the like"))
    })
}
