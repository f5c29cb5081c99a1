//! Counts and times one call.

use std::time::{Duration, SystemTime};

use http::{Method, StatusCode};
use tokio::time::Instant;

use super::Call;
use crate::{Reason, RequestSpan, TraceContext, metrics::Series, route::FunctionHandle};

/// Records the call when it is dropped, so that a caller who hangs up is counted too.
pub(super) struct CallRecorder<'a> {
    function: &'a FunctionHandle,
    series: &'a Series,
    method: Method,
    started: Instant,
    leased: Option<Instant>,
    cold: bool,
    /// Whether an instance may have read any of the request.
    pub sent: bool,
    result: Result<StatusCode, Reason>,
    parent: Option<TraceContext>,
    span: Option<TraceContext>,
}

impl<'a> CallRecorder<'a> {
    pub fn start(call: &Call<'a>, method: Method, parent: Option<TraceContext>) -> Self {
        let sampled = call.function.tracker.spans.as_ref().is_some_and(|sink| sink.sample(parent.as_ref()));
        call.series.begin();
        Self {
            function: call.function,
            series: call.series,
            method,
            started: Instant::now(),
            leased: None,
            cold: false,
            sent: false,
            result: Err(Reason::ClientDisconnect),
            parent,
            span: sampled.then(|| TraceContext::child_of(parent.as_ref())),
        }
    }

    pub fn span(&self) -> Option<TraceContext> {
        self.span
    }

    /// Records that an instance was leased, and returns when.
    pub fn leased(&mut self, cold: bool) -> Instant {
        self.cold |= cold;
        *self.leased.insert(Instant::now())
    }

    pub fn finish(mut self, result: Result<StatusCode, Reason>) {
        self.result = result;
    }
}

impl Drop for CallRecorder<'_> {
    fn drop(&mut self) {
        let (tracker, took) = (&self.function.tracker, self.started.elapsed());
        let status = self.result.unwrap_or_else(Reason::status);
        self.series.record(&self.method, status, took);
        if let Err(reason) = self.result {
            tracker.counters.count_failure(reason);
        }
        let (Some(sink), Some(context)) = (&tracker.spans, self.span) else { return };
        let waited = self.leased.map_or(took, |leased| leased - self.started);
        let starting = self.cold || self.result == Err(Reason::SpecializationFailed);
        let cold_start = if starting { waited } else { Duration::ZERO };
        sink.record(RequestSpan {
            context,
            parent_span_id: self.parent.map(|parent| parent.span_id),
            tenant: tracker.scope.name().into(),
            function: self.function.name.to_string(),
            path: self.series.path(),
            method: self.method.clone(),
            status,
            failure: self.result.err(),
            start: SystemTime::now() - took,
            queue: waited - cold_start,
            cold_start,
            function_time: took.saturating_sub(waited),
        });
    }
}
