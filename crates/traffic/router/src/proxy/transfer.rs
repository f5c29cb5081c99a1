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

use super::{delivery::Answer, hang_up};
use crate::{
    Body, InvokeError, Reason,
    route::Patience,
    tenant::{Gate, Ticket},
    upstream::{Decoder, Fault},
};

const LEAST_EVENT_SILENCE: Duration = Duration::from_secs(60);

pub(super) fn body(gate: &Arc<Gate>, mut answer: Answer, ticket: Ticket, headers: &HeaderMap) -> Body {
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
    let (silence, deadline) = match answer.patience {
        Patience::Streaming { idle, max } => {
            (idle, max.and_then(|max| after(max, Reason::StreamMaxDuration)))
        }
        Patience::Timeout(timeout) if length.is_some() => (timeout, after(timeout, Reason::FunctionTimeout)),
        Patience::Timeout(timeout) if is_events => (timeout.max(LEAST_EVENT_SILENCE), None),
        Patience::Timeout(timeout) => (timeout, None),
    };
    answer.lease.set_outcome(Outcome::Interrupted);
    let mut flow = Flow { answer, silence, deadline, waker: None, _ticket: ticket };
    flow.wind_timer(Instant::now());
    let transfer = Arc::new(Transfer(Mutex::new(Some(flow))));
    let key = gate.add_transfer(&transfer);
    Body::stream(Streamed { transfer, gate: Arc::clone(gate), key, remaining: length, ended: false })
}

/// After the response's last byte.
fn release(answer: Answer) {
    let Answer { head, exchange, mut lease, .. } = answer;
    if let Some(connection) = exchange.into_idle().filter(|_| head.keep_alive && head.body == Decoder::DONE) {
        lease.endpoint().keep(connection);
    }
    lease.set_outcome(Outcome::answered(head.status.as_u16()));
}

/// Shared with the tenant's gate, which can so end it even while a stalled caller keeps it from being polled.
pub(crate) struct Transfer(Mutex<Option<Flow>>);

impl Transfer {
    pub fn cut(&self) {
        let flow = self.0.lock().take();
        if let Some(waker) = flow.and_then(|flow| flow.waker) {
            waker.wake();
        }
    }
}

struct Flow {
    answer: Answer,
    silence: Duration,
    deadline: Option<(Instant, Reason)>,
    waker: Option<Waker>,
    _ticket: Ticket,
}

impl Flow {
    fn wind_timer(&mut self, now: Instant) {
        let quiet_until = now + self.silence;
        let due = self.deadline.map_or(quiet_until, |(deadline, _)| deadline.min(quiet_until));
        self.answer.exchange.connection.timer.as_mut().reset(due);
    }

    fn overdue(&self, now: Instant) -> Option<InvokeError> {
        let (_, reason) = self.deadline.filter(|(deadline, _)| *deadline <= now)?;
        Some(reason.because("the response did not end in the time that the function allows"))
    }

    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, InvokeError>> {
        let Answer { head, exchange, lease, .. } = &mut self.answer;
        Poll::Ready(match exchange.poll_data(cx, &mut head.body) {
            Poll::Ready(Ok(Some(data))) if head.body != Decoder::DONE => {
                let now = Instant::now();
                self.wind_timer(now);
                // With data at hand it may be the caller who is slow, so the instance is not blamed.
                self.overdue(now).map_or(Ok(Some(data)), Err)
            }
            Poll::Ready(Ok(last)) => Ok(last),
            Poll::Ready(Err(fault @ Fault::Caller(_))) => Err(Reason::BadRequest.because(fault)),
            Poll::Ready(Err(fault)) => {
                lease.set_outcome(Outcome::Broken);
                Err(Reason::FunctionError.because(fault))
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
                    Reason::StreamIdle.because(format_args!("the stream was silent for {:?}", self.silence))
                };
                Err(self.overdue(Instant::now()).unwrap_or_else(silent))
            }
        })
    }
}

struct Streamed {
    transfer: Arc<Transfer>,
    gate: Arc<Gate>,
    key: usize,
    remaining: Option<u64>,
    ended: bool,
}

impl http_body::Body for Streamed {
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
        let mut flow = this.transfer.0.lock();
        let next = match flow.as_mut() {
            Some(flow) => std::task::ready!(flow.poll_data(cx)),
            None => Err(crate::tenant::removed()),
        };
        match &next {
            Ok(data) => {
                let size = data.as_ref().map_or(0, Bytes::len) as u64;
                this.remaining = this.remaining.map(|remaining| remaining.saturating_sub(size));
                this.ended = data.is_none() || this.remaining == Some(0);
                if let Some(flow) = flow.take_if(|_| this.ended) {
                    release(flow.answer);
                }
            }
            Err(failure) => {
                this.gate.counters.count_failure(failure.reason);
                (this.ended, *flow) = (true, None);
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

impl Drop for Streamed {
    fn drop(&mut self) {
        self.gate.remove_transfer(self.key);
        let flow = self.transfer.0.lock().take();
        if let Some(Flow { answer: Answer { exchange, lease, .. }, .. }) = flow {
            hang_up::follow(&self.gate, exchange, lease, true);
        }
    }
}
