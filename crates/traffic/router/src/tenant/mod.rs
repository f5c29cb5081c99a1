//! The router as one tenant's other subscribers, and the control API, see it.

mod compile;
mod gate;
mod subscriber;
mod table;
mod verdict;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
pub(crate) use gate::{Gate, Ticket, removed};
use http::{Request, Response, Uri, request::Parts, uri::PathAndQuery};
use meitner_tenancy::Tenant;
use parking_lot::Mutex;
pub use subscriber::Serving;
pub use table::RouteStatus;
use table::Table;
use tokio::sync::Notify;

use crate::{
    Body, BoxError, Failure, Metrics, Reason, RequestBody, Totals, body,
    metrics::Counters,
    proxy::{self, Call, Caller},
    route::Callee,
};

const ONBOARDING_WAIT: Duration = Duration::from_secs(30);

/// Lasts for one life of a tenant, through the router's retries.
pub struct TenantRouter {
    tenant: Tenant,
    /// `None` before the router has onboarded the tenant, and after.
    table: Mutex<Option<Table>>,
    changed: Notify,
    counters: Arc<Counters>,
}

impl TenantRouter {
    /// Works before the router has onboarded the tenant.
    pub fn of(tenant: &Tenant) -> Arc<Self> {
        let (table, changed, counters) = Default::default();
        tenant.shared(|| Self { tenant: tenant.clone(), table, changed, counters })
    }

    /// Calls a function with the limits and the proxy of a public request.
    ///
    /// The function sees `path`, which may carry a query; without one, the request's own query is kept.
    /// `X-Fission-*` headers pass, except those that the router sets. A response that the platform gave
    /// in the function's place has a [`Failure`] among its extensions.
    pub async fn invoke<B>(&self, function: &str, path: &str, request: Request<B>) -> Response<Body>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let (parts, content) = request.into_parts();
        Box::pin(self.invoke_erased(function, path, parts, body::erase(content))).await
    }

    async fn invoke_erased(
        &self,
        function: &str,
        path: &str,
        mut parts: Parts,
        body: Option<RequestBody>,
    ) -> Response<Body> {
        let prepared = async { Ok((target(path, &parts.uri)?, self.callee(function).await?)) };
        let (target, callee) = match prepared.await {
            Ok(prepared) => prepared,
            Err(failure) => return proxy::refuse(failure, &parts),
        };
        // What Fission's functions see in X-Fission-Full-Url when a trigger calls them.
        let namespace = Some(self.tenant.name()).filter(|name| *name != "default");
        let namespace = namespace.map(|name| format!("/{name}")).unwrap_or_default();
        let rest =
            if path.is_empty() || path.starts_with('?') { &target.as_str()[1..] } else { target.as_str() };
        let full_url = format!("/fission-function{namespace}/{function}{rest}");
        parts.uri = full_url.parse().unwrap_or_else(|_| target.clone().into());
        let series = self.counters.series("", function, "");
        let call = Call { callee: &callee, series: &series, path: target.path(), caller: Caller::InProcess };
        proxy::forward(call, &mut parts, body).await
    }

    async fn callee(&self, function: &str) -> Result<Arc<Callee>, Failure> {
        let loaded = self.wait(|table| Some(table.callees.get(function).cloned()));
        match tokio::time::timeout(ONBOARDING_WAIT, loaded).await {
            Ok(Some(Some(callee))) => Ok(callee),
            Ok(Some(None)) => Err(Reason::FunctionNotFound.because(format_args!(
                "there is no function {function:?} in namespace {:?}",
                self.tenant.name()
            ))),
            Ok(None) => Err(removed()),
            Err(_) => Err(Reason::TenantUnavailable
                .because("the router has not onboarded the tenant; see its status")
                .turned_away()),
        }
    }

    /// `None` if the tenant is removed first.
    async fn wait<T>(&self, found: impl Fn(&Table) -> Option<T>) -> Option<T> {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = self.table.lock().as_ref().and_then(&found) {
                return Some(found);
            }
            tokio::select! {
                () = changed => {}
                () = self.tenant.removed() => return None,
            }
        }
    }

    /// Whether this router knows the function, so that [`Self::invoke`] finds it.
    pub fn has_function(&self, function: &str) -> bool {
        self.table.lock().as_ref().is_some_and(|table| table.callees.contains_key(function))
    }

    /// Whether this generation of the trigger, or a later one, answers requests.
    pub fn is_live(&self, trigger: &str, generation: i64) -> bool {
        self.route(trigger).is_some_and(|route| route.live && route.generation >= generation)
    }

    /// Waits, without a limit of its own, until this generation or a later one is served or refused.
    /// `None` if the tenant is removed first.
    pub async fn judged(&self, trigger: &str, generation: i64) -> Option<RouteStatus> {
        self.wait(|table| table.status(trigger).filter(|route| route.generation >= generation)).await
    }

    pub fn route(&self, trigger: &str) -> Option<RouteStatus> {
        self.table.lock().as_ref()?.status(trigger)
    }

    /// By name.
    pub fn routes(&self) -> Vec<RouteStatus> {
        self.table.lock().as_ref().map(Table::statuses).unwrap_or_default()
    }

    /// The hosts that the tenant was granted, and those that it was refused.
    pub fn hosts(&self) -> (Vec<String>, Vec<String>) {
        self.table.lock().as_ref().map(Table::hosts).unwrap_or_default()
    }

    /// The routes whose path fits, served or not.
    pub(crate) fn routes_for(&self, path: &[u8]) -> Vec<RouteStatus> {
        let fitting =
            |table: &Table| table.statuses().into_iter().filter(|it| table.fits(&it.name, path)).collect();
        self.table.lock().as_ref().map(fitting).unwrap_or_default()
    }

    /// The calls that this router has sent to `function` through `trigger`. They survive edits of both.
    pub fn totals(&self, trigger: &str, function: &str) -> Totals {
        self.counters.totals(trigger, function)
    }

    pub fn metrics(&self) -> Metrics {
        self.counters.snapshot()
    }
}

fn target(path: &str, uri: &Uri) -> Result<PathAndQuery, Failure> {
    let mut target = format!("/{}", path.strip_prefix('/').unwrap_or(path));
    if let Some(query) = uri.query().filter(|_| !path.contains('?')) {
        target = format!("{target}?{query}");
    }
    target.parse().map_err(|_| {
        Reason::BadRequest
            .because(format_args!("{path:?} is not a URL path; percent-encode spaces and the like"))
    })
}
