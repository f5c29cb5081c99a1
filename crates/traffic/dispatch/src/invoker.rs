//! How the server's own parts call a function.

use async_trait::async_trait;
use http::{Request, Response};
use meitner_tenancy::Tenant;
use serde::{Deserialize, Serialize};

use crate::{Body, InvokeError};

/// Calls functions on the path of a public request, with its limits, retries and metrics.
#[async_trait]
pub trait Invoker: Send + Sync + 'static {
    /// The function sees the path and query of `path`. `X-Fission-*` headers pass, except those that the
    /// proxy sets. If the tenant is still being onboarded, it waits for that for a bounded time.
    async fn invoke(&self, tenant: &Tenant, function: &str, path: &str, request: Request<Body>)
    -> Invocation;

    /// The calls that this replica has sent to `function` through an HTTP trigger. They survive edits of both.
    fn totals(&self, tenant: &Tenant, trigger: &str, function: &str) -> Totals;
}

pub struct Invocation {
    pub response: Response<Body>,
    /// Set if the response is the platform's, not the function's.
    pub error: Option<InvokeError>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub calls: u64,
    /// Those with a status of 400 or more.
    pub errors: u64,
}
