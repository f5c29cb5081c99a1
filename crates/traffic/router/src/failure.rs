//! Every way in which the platform fails a call, and what the caller is told.

use std::{fmt::Display, time::Duration};

use http::{HeaderValue, Response, StatusCode, header};
use meitner_dispatch::Refusal;
use meitner_limits::{Limit, OverLimit};
use serde_json::json;

use crate::{Body, TraceContext, body};

macro_rules! reasons {
    ($($name:ident: $status:literal $component:literal $text:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($name,)* }

        impl Reason {
            pub(crate) const ALL: &[Self] = &[$(Self::$name,)*];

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
    RateLimited: 429 "router" "tenant_rate_limit",
    TooManyInFlight: 429 "router" "tenant_in_flight_limit",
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

    pub(crate) fn because(self, cause: impl Display) -> Failure {
        let retry_after = (self.status() == StatusCode::TOO_MANY_REQUESTS).then_some(OverLimit::RETRY_AFTER);
        Failure { reason: self, cause: cause.to_string(), retry_after }
    }
}

/// Rides in the extensions of every response that the platform gave in a function's place,
/// and is the error of a response body that was cut short.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct Failure {
    pub reason: Reason,
    /// For the function's owner. It is never sent to a public caller.
    pub cause: String,
    pub retry_after: Option<Duration>,
}

impl Failure {
    /// For a call that the router did not take. `retry_after` tells it from one that was cut off.
    pub(crate) fn turned_away(self) -> Self {
        Self { retry_after: Some(OverLimit::RETRY_AFTER), ..self }
    }

    /// Whether the function cannot have run, and a later try may get through.
    pub fn is_retryable(&self) -> bool {
        match self.reason {
            Reason::FunctionNotFound
            | Reason::RateLimited
            | Reason::TooManyInFlight
            | Reason::TooManyInstances
            | Reason::CapacityExceeded
            | Reason::SpecializationFailed
            | Reason::ConnectionRefused
            | Reason::DialError => true,
            Reason::TenantUnavailable => self.retry_after.is_some(),
            _ => false,
        }
    }

    pub(crate) fn into_response(
        self,
        request_id: &HeaderValue,
        trace: Option<TraceContext>,
    ) -> Response<Body> {
        let (component, request_id) = (self.reason.component(), request_id.to_str().unwrap_or_default());
        let mut content =
            json!({"component": component, "reason": self.reason.as_str(), "requestId": request_id});
        if let Some(trace) = trace {
            content["traceId"] = hex::encode(trace.trace_id).into();
        }
        let mut response = body::json(self.reason.status(), &content);
        response.headers_mut().insert("x-fission-component", HeaderValue::from_static(component));
        if let Some(wait) = self.retry_after {
            response
                .headers_mut()
                .insert(header::RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).max(1).into());
        }
        response.extensions_mut().insert(self);
        response
    }
}

impl From<Refusal> for Failure {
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

impl From<OverLimit> for Failure {
    fn from(over: OverLimit) -> Self {
        if over.limit == Limit::InFlight { Reason::TooManyInFlight } else { Reason::RateLimited }
            .because(over)
    }
}
