//! W3C trace context, and the timings of sampled requests.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use http::{HeaderMap, Method, StatusCode};

use crate::Reason;

/// Takes the timings of requests. Both methods run on the request's path and must not block.
pub trait SpanSink: Send + Sync + 'static {
    /// Whether to record a request that came with this context.
    fn sample(&self, parent: Option<&TraceContext>) -> bool;
    fn record(&self, span: RequestSpan);
}

/// A `traceparent` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceContext {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
    pub sampled: bool,
}

impl TraceContext {
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let mut fields = headers.get(crate::proxy::TRACEPARENT)?.as_bytes().split(|byte| *byte == b'-');
        let (mut version, mut trace_id, mut span_id, mut flags) = ([0], [0; 16], [0; 8], [0]);
        for into in [&mut version[..], &mut trace_id, &mut span_id, &mut flags] {
            hex::decode_to_slice(fields.next()?, into).ok()?;
        }
        let valid = version != [0xff] && trace_id != [0; 16] && span_id != [0; 8];
        valid.then_some(Self { trace_id, span_id, sampled: flags[0] & 1 == 1 })
    }

    /// A new sampled span in the parent's trace, or in a new one.
    pub fn child_of(parent: Option<&Self>) -> Self {
        let trace_id = parent.map_or_else(|| fastrand::u128(1..).to_be_bytes(), |parent| parent.trace_id);
        Self { trace_id, span_id: fastrand::u64(1..).to_be_bytes(), sampled: true }
    }
}

impl fmt::Display for TraceContext {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (trace, span) = (u128::from_be_bytes(self.trace_id), u64::from_be_bytes(self.span_id));
        write!(formatter, "00-{trace:032x}-{span:016x}-{:02x}", u8::from(self.sampled))
    }
}

/// One request, from its arrival to its response's head. The three durations follow each other.
#[derive(Clone, Debug)]
pub struct RequestSpan {
    /// The router's own span, which the function sees as its parent.
    pub context: TraceContext,
    pub parent_span_id: Option<[u8; 8]>,
    pub tenant: String,
    pub function: String,
    /// The route's template; empty for an in-process call.
    pub path: String,
    pub method: Method,
    pub status: StatusCode,
    pub failure: Option<Reason>,
    pub start: SystemTime,
    /// The wait for an instance that was already loaded.
    pub queue: Duration,
    /// The wait for an instance that was loaded for this request.
    pub cold_start: Duration,
    pub function_time: Duration,
}
