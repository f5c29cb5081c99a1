//! Every way in which the platform fails a call, and what the caller is told.

use std::{fmt::Display, time::Duration};

use http::StatusCode;
use meitner_limits::{Limit, OverLimit};

use crate::Refusal;

macro_rules! reasons {
    ($($name:ident: $status:literal $component:literal $text:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($name,)* }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            fn row(self) -> (u16, &'static str, &'static str) {
                match self { $(Self::$name => ($status, $component, $text),)* }
            }
        }
    };
}

reasons! {
    BadRequest: 400 "router" "bad_request",
    ReservedPath: 404 "router" "reserved_path",
    FunctionNotFound: 404 "router" "function_not_found",
    SlowBody: 408 "router" "slow_body",
    RateLimited: 429 "router" "tenant_rate_limit",
    TooManyInFlight: 429 "router" "tenant_in_flight_limit",
    TooManyConnections: 429 "router" "tenant_connection_share",
    TooManyInstances: 429 "executor" "tenant_instance_limit",
    CapacityExceeded: 429 "executor" "capacity_exceeded",
    ClientDisconnect: 499 "router" "client_disconnect",
    SpecializationFailed: 500 "executor" "specialization_failed",
    ConnectionRefused: 500 "function" "connection_refused",
    DialError: 500 "function" "dial_error",
    FunctionError: 500 "function" "function_error",
    TenantUnavailable: 503 "router" "tenant_unavailable",
    FunctionTimeout: 504 "timeout" "function_timeout",
    StreamIdle: 504 "timeout" "stream_idle",
    StreamMaxDuration: 504 "timeout" "stream_max_duration",
}

impl Reason {
    pub fn status(self) -> StatusCode {
        StatusCode::from_u16(self.row().0).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub fn component(self) -> &'static str {
        self.row().1
    }

    pub fn as_str(self) -> &'static str {
        self.row().2
    }

    pub fn because(self, cause: impl Display) -> InvokeError {
        let retry_after = (self.status() == StatusCode::TOO_MANY_REQUESTS).then_some(OverLimit::RETRY_AFTER);
        InvokeError { reason: self, cause: cause.to_string(), retry_after, sent: true }
    }
}

/// Why the platform answered in a function's place, or cut a response's body short.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct InvokeError {
    pub reason: Reason,
    /// For the function's owner. It is never sent to a public caller.
    pub cause: String,
    pub retry_after: Option<Duration>,
    /// Whether an instance may have read any of the request. True until the proxy says otherwise.
    pub sent: bool,
}

impl InvokeError {
    /// For a call that was not admitted, and that another replica or a later try may take.
    #[must_use]
    pub fn with_retry_after(self) -> Self {
        Self { retry_after: Some(OverLimit::RETRY_AFTER), ..self }
    }

    /// Whether the function cannot have run, and the request itself is not at fault.
    pub fn is_retryable(&self) -> bool {
        !self.sent && !matches!(self.reason, Reason::BadRequest | Reason::ReservedPath)
    }
}

impl From<Refusal> for InvokeError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Gone => Reason::FunctionNotFound.because("the function or its tenant is gone"),
            Refusal::Busy { why, retry_after } => {
                Self { retry_after: Some(retry_after), ..Reason::CapacityExceeded.because(why) }
            }
            Refusal::OverLimit { why } => Reason::TooManyInstances.because(why),
            Refusal::Failed { why } => Reason::SpecializationFailed.because(why),
        }
    }
}

impl From<OverLimit> for InvokeError {
    fn from(over: OverLimit) -> Self {
        if over.limit == Limit::InFlight { Reason::TooManyInFlight } else { Reason::RateLimited }
            .because(over)
    }
}
