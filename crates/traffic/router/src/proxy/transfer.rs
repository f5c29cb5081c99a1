//! A response's body on its way from the instance. It holds the lease until its last byte is read.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::{Buf, Bytes};
use http::{HeaderMap, header};
use http_body::{Frame, SizeHint};
use meitner_dispatch::Outcome;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{delivery::OpenResponse, hang_up};
use crate::{
    Body, InvokeError, Reason,
    route::Timeouts,
    tenant::{RequestPermit, RequestTracker},
    upstream::{Decoder, ExchangeError},
};

const MIN_EVENT_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn body(
    tracker: &Arc<RequestTracker>,
    mut answer: OpenResponse,
    permit: RequestPermit,
    headers: &HeaderMap,
) -> Body {
    let length = if let Decoder::Length(length) = answer.head.body { Some(length) } else { None };
    let received = &mut answer.exchange.connection.received;
    if let Some(length) = length.filter(|length| *length <= received.len() as u64) {
        // The usual case: it came with its head. A copy leaves the buffer free for the next response.
        let content = Bytes::copy_from_slice(&received[..length as usize]);
        received.advance(content.len());
        answer.head.body = Decoder::DONE;
        release(answer);
        return content.into();
    }
    let is_events =
        headers.get(header::CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/event-stream"));
    let after = |limit, reason| Some((answer.sent_at + limit, reason));
    let (idle_timeout, deadline) = match answer.timeouts {
        Timeouts::Streaming { idle, max } => {
            (idle, max.and_then(|max| after(max, Reason::StreamMaxDuration)))
        }
        Timeouts::Request(timeout) if length.is_some() => (timeout, after(timeout, Reason::FunctionTimeout)),
        Timeouts::Request(timeout) if is_events => (timeout.max(MIN_EVENT_IDLE_TIMEOUT), None),
        Timeouts::Request(timeout) => (timeout, None),
    };
    answer.lease.set_outcome(Outcome::Interrupted);
    let mut state = TransferState { answer, idle_timeout, deadline, waker: None, _permit: permit };
    state.reset_timer(Instant::now());
    let transfer = Arc::new(Transfer(Mutex::new(Some(state))));
    let key = tracker.add_transfer(&transfer);
    Body::stream(StreamBody { transfer, tracker: Arc::clone(tracker), key, remaining: length, ended: false })
}

/// After the response's last byte.
fn release(answer: OpenResponse) {
    let OpenResponse { head, exchange, mut lease, .. } = answer;
    if let Some(connection) = exchange.into_idle().filter(|_| head.keep_alive && head.body == Decoder::DONE) {
        lease.endpoint().keep(connection);
    }
    lease.set_outcome(Outcome::answered(head.status.as_u16()));
}

/// Shared with the tenant's tracker, which can abort it even while a stalled caller keeps it from being polled.
pub(crate) struct Transfer(Mutex<Option<TransferState>>);

impl Transfer {
    pub fn abort(&self) {
        let state = self.0.lock().take();
        if let Some(waker) = state.and_then(|state| state.waker) {
            waker.wake();
        }
    }
}

struct TransferState {
    answer: OpenResponse,
    idle_timeout: Duration,
    deadline: Option<(Instant, Reason)>,
    waker: Option<Waker>,
    _permit: RequestPermit,
}

impl TransferState {
    fn reset_timer(&mut self, now: Instant) {
        let idle_deadline = now + self.idle_timeout;
        let due = self.deadline.map_or(idle_deadline, |(deadline, _)| deadline.min(idle_deadline));
        self.answer.exchange.connection.timer.as_mut().reset(due);
    }

    fn overdue(&self, now: Instant) -> Option<InvokeError> {
        let (_, reason) = self.deadline.filter(|(deadline, _)| *deadline <= now)?;
        Some(reason.because("the response did not end in the time that the function allows"))
    }

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, InvokeError>> {
        let OpenResponse { head, exchange, lease, .. } = &mut self.answer;
        Poll::Ready(match exchange.poll_data(cx, &mut head.body) {
            Poll::Ready(Ok(Some(data))) if head.body != Decoder::DONE => {
                let now = Instant::now();
                self.reset_timer(now);
                // With data at hand it may be the caller who is slow, so the instance is not blamed.
                self.overdue(now).map_or(Ok(Some(data)), Err)
            }
            Poll::Ready(Ok(last)) => Ok(last),
            Poll::Ready(Err(error @ ExchangeError::RequestBody(_))) => Err(Reason::BadRequest.because(error)),
            Poll::Ready(Err(error)) => {
                lease.set_outcome(Outcome::Broken);
                Err(Reason::FunctionError.because(error))
            }
            Poll::Pending if exchange.connection.timer.as_mut().poll(cx).is_pending() => {
                self.waker = Some(cx.waker().clone());
                return Poll::Pending;
            }
            Poll::Pending => {
                if !exchange.upload.awaits_caller() {
                    lease.set_outcome(Outcome::TimedOut);
                }
                let silent = || {
                    Reason::StreamIdle
                        .because(format_args!("the stream was silent for {:?}", self.idle_timeout))
                };
                Err(self.overdue(Instant::now()).unwrap_or_else(silent))
            }
        })
    }
}

struct StreamBody {
    transfer: Arc<Transfer>,
    tracker: Arc<RequestTracker>,
    key: usize,
    remaining: Option<u64>,
    ended: bool,
}

impl http_body::Body for StreamBody {
    type Data = Bytes;
    type Error = InvokeError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, InvokeError>>> {
        let this = self.get_mut();
        if this.ended {
            return Poll::Ready(None);
        }
        let mut state = this.transfer.0.lock();
        let next = match state.as_mut() {
            Some(state) => std::task::ready!(state.poll_data(cx)),
            None => Err(crate::tenant::removed()),
        };
        match &next {
            Ok(data) => {
                let size = data.as_ref().map_or(0, Bytes::len) as u64;
                this.remaining = this.remaining.map(|remaining| remaining.saturating_sub(size));
                this.ended = data.is_none() || this.remaining == Some(0);
                if let Some(state) = state.take_if(|_| this.ended) {
                    release(state.answer);
                }
            }
            Err(error) => {
                this.tracker.counters.count_failure(error.reason);
                (this.ended, *state) = (true, None);
            }
        }
        Poll::Ready(next.map(|data| data.map(Frame::data)).transpose())
    }

    fn is_end_stream(&self) -> bool {
        self.ended
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}

impl Drop for StreamBody {
    fn drop(&mut self) {
        self.tracker.remove_transfer(self.key);
        let state = self.transfer.0.lock().take();
        if let Some(TransferState { answer: OpenResponse { exchange, lease, .. }, .. }) = state {
            hang_up::hold_lease(&self.tracker, exchange, lease, true);
        }
    }
}
