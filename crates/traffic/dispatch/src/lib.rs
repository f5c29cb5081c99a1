//! The interfaces on the path of a call: the [`Invoker`] that takes it, and the [`Provider`] that leases
//! it an instance.

mod body;
mod connection;
mod endpoint;
mod error;
mod exposure;
mod headers;
mod invoker;

use std::{sync::Arc, time::Duration};

pub use body::{Body, RequestBody, boxed_body};
pub use connection::{Connection, Socket};
pub use endpoint::{Address, Endpoint};
pub use error::{InvokeError, Reason};
pub use exposure::{ExposureVerdict, ExposureVerdicts};
use futures::future::BoxFuture;
pub use headers::is_hop_by_hop;
pub use invoker::{Invocation, Invoker, Totals};
use meitner_tenancy::Tenant;

/// The provider of instances for all tenants.
pub trait Provider: Send + Sync + 'static {
    /// Works before the provider has onboarded the tenant; leases then wait for it.
    fn functions(&self, tenant: &Tenant) -> Arc<dyn Functions>;
}

/// One tenant's functions.
pub trait Functions: Send + Sync + 'static {
    /// A handle that follows the name through edits and re-creation, so a route table can keep it.
    fn instances(&self, function: &str) -> Arc<dyn Instances>;
}

/// The instances of one function.
pub trait Instances: Send + Sync + 'static {
    /// The warm path: no wait and no allocation.
    fn try_lease(&self) -> Option<Lease>;

    /// Waits, for a bounded time, for a freed or a new instance. Dropping the future leaves the queue.
    fn lease(&self) -> BoxFuture<'_, Result<Lease, Refusal>>;

    /// The same for a WebSocket's handshake, which should go where the function's other sockets are.
    fn lease_for_socket(&self) -> BoxFuture<'_, Result<Lease, Refusal>> {
        self.lease()
    }
}

/// An instance as its leases see it.
pub trait Lender: Send + Sync + 'static {
    fn endpoint(&self) -> &Endpoint;
    fn note(&self, _event: Event) {}
    fn release(self: Arc<Self>, outcome: Outcome);
}

/// What became of a request that still holds its lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    CallerLeft,
    /// It is a WebSocket now, and will end with [`Outcome::SocketClosed`].
    Upgraded,
}

/// What a request showed about the instance that took it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Outcome {
    /// It answered, or the request was never sent.
    Fine,
    /// It answered, with this status of 500 or more.
    ServerError(u16),
    /// The caller left, and nothing shows that the function has stopped working.
    Abandoned,
    /// The caller left in the middle of a body, and the function was not stuck.
    Interrupted,
    SocketClosed,
    /// It overran the function's timeout.
    TimedOut,
    /// It refused the connection or broke off.
    Broken,
}

impl Outcome {
    pub fn answered(status: u16) -> Self {
        if status < 500 { Self::Fine } else { Self::ServerError(status) }
    }
}

/// The right to send one request to an instance. Dropping it frees the slot.
pub struct Lease {
    lender: Arc<dyn Lender>,
    outcome: Outcome,
    cold: bool,
}

impl Lease {
    pub fn warm(lender: Arc<dyn Lender>) -> Self {
        Self { lender, outcome: Outcome::Fine, cold: false }
    }

    /// The first lease on an instance that was loaded for it.
    pub fn cold(lender: Arc<dyn Lender>) -> Self {
        Self { lender, outcome: Outcome::Fine, cold: true }
    }

    pub fn is_cold(&self) -> bool {
        self.cold
    }

    pub fn endpoint(&self) -> &Endpoint {
        self.lender.endpoint()
    }

    pub fn note(&mut self, event: Event) {
        if event == Event::Upgraded {
            self.outcome = Outcome::SocketClosed;
        }
        self.lender.note(event);
    }

    /// Sets what the provider is told when the lease is dropped.
    pub fn set_outcome(&mut self, outcome: Outcome) {
        self.outcome = outcome;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        Arc::clone(&self.lender).release(self.outcome);
    }
}

/// Why no lease was given. The text is for the function's owner, never for a public caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The function or its tenant is gone.
    Gone,
    /// The queue is full, or the wait for a busy instance ran out.
    Busy { why: Arc<str>, retry_after: Duration },
    /// The tenant is at its limit of instances.
    OverLimit { why: Arc<str> },
    /// No instance can be started.
    Failed { why: Arc<str> },
}
