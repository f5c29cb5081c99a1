//! Gets a request to an instance, and decides when it may be sent again.

use std::{future::poll_fn, io, sync::Arc, task::Poll, time::Duration};

use http::HeaderMap;
use meitner_dispatch::{Instances, Lease, Outcome};
use tokio::time::Instant;

use super::{CallRecorder, hang_up::PendingCall, slow_body::Pace};
use crate::{
    InvokeError, Reason,
    route::Timeouts,
    tenant::RequestTracker,
    upstream::{Exchange, ExchangeError, Head, Upload},
};

const MAX_TRIES: u32 = 10;

/// A response whose head has come.
pub(super) struct OpenResponse {
    pub head: Head,
    // Before the lease, so that the connection is closed by the time the instance is free.
    pub exchange: Exchange,
    pub lease: Lease,
    pub timeouts: Timeouts,
    pub sent_at: Instant,
}

enum SendError {
    /// The instance saw none of it, so another may have it.
    Unsent(Box<Upload>, InvokeError),
    Final(InvokeError),
}

pub(super) struct Delivery<'a, 'b> {
    pub tracker: &'a Arc<RequestTracker>,
    pub timeouts: Timeouts,
    pub pace: Pace<'a>,
    pub websocket: bool,
    /// Whether HTTP lets the request be sent twice.
    pub is_safe: bool,
    /// Receives the response's fields.
    pub headers: &'a mut HeaderMap,
    pub recorder: &'a mut CallRecorder<'b>,
}

impl Delivery<'_, '_> {
    pub async fn deliver(
        mut self,
        instances: &dyn Instances,
        mut upload: Upload,
    ) -> Result<OpenResponse, InvokeError> {
        if !upload.has_whole_body() {
            self.buffer_body(&mut upload).await?;
        }
        let mut tries = 0;
        loop {
            let lease = if self.websocket {
                instances.lease_for_socket().await?
            } else if let Some(lease) = instances.try_lease() {
                lease
            } else {
                instances.lease().await?
            };
            tries += 1;
            match self.send(lease, upload).await {
                Ok(answer) => return Ok(answer),
                Err(SendError::Unsent(again, _)) if tries < MAX_TRIES => upload = *again,
                Err(SendError::Unsent(_, error) | SendError::Final(error)) => return Err(error),
            }
            if tries > 1 {
                Box::pin(tokio::time::sleep(Duration::from_millis(1 << tries))).await;
            }
        }
    }

    async fn buffer_body(&mut self, upload: &mut Upload) -> Result<(), InvokeError> {
        let (allowed, overrun) = self.response_timeout();
        let is_streaming = matches!(self.timeouts, Timeouts::Streaming { .. });
        let buffered = self.pace.buffer(upload, &self.tracker.body_memory, is_streaming);
        match tokio::time::timeout(allowed, buffered).await {
            Ok(buffered) => buffered.map_err(|error| Reason::BadRequest.because(error)),
            Err(_) => {
                Err(overrun.because(format_args!("the request's body did not arrive within {allowed:?}")))
            }
        }
    }

    fn response_timeout(&self) -> (Duration, Reason) {
        match self.timeouts {
            Timeouts::Request(timeout) => (timeout, Reason::FunctionTimeout),
            Timeouts::Streaming { idle, max: Some(max) } if max <= idle => (max, Reason::StreamMaxDuration),
            Timeouts::Streaming { idle, .. } => (idle, Reason::StreamIdle),
        }
    }

    async fn send(&mut self, mut lease: Lease, mut upload: Upload) -> Result<OpenResponse, SendError> {
        let sent_at = self.recorder.leased(lease.is_cold());
        let (allowed, overrun) = self.response_timeout();
        let mut kept = lease.endpoint().take_idle();
        // Set once the instance may have read the request. From then on no other instance gets it.
        let mut first_error = None;
        loop {
            let was_kept = kept.is_some();
            let connected = match kept.take() {
                Some(connection) => Ok(connection),
                None => Box::pin(lease.endpoint().connect()).await,
            };
            let mut connection = match connected {
                Ok(connection) => connection,
                Err(error) => {
                    lease.set_outcome(if is_local_exhaustion(&error) {
                        Outcome::Fine
                    } else {
                        Outcome::Broken
                    });
                    return Err(first_error.map_or_else(
                        || SendError::Unsent(upload.into(), dial_failure(&error)),
                        SendError::Final,
                    ));
                }
            };
            connection.timer.as_mut().reset(sent_at + allowed);
            upload.restart();
            self.recorder.sent = true;
            let mut call = PendingCall { tracker: self.tracker, parts: None };
            let (exchange, _) = call.parts.insert((Exchange::new(connection, upload), lease));
            let mut is_too_slow = false;
            let head = poll_fn(|cx| match exchange.poll_head(cx, self.headers) {
                Poll::Pending if self.pace.poll_too_slow(cx, &exchange.upload).is_ready() => {
                    is_too_slow = true;
                    Poll::Ready(None)
                }
                Poll::Pending => exchange.connection.timer.as_mut().poll(cx).map(|()| None),
                ready => ready.map(Some),
            });
            let head = head.await;
            let late =
                |what| Err(SendError::Final(overrun.because(format_args!("{what} within {allowed:?}"))));
            // A slow or broken caller counts as one that left, and so gets no instance replaced.
            match &head {
                Some(Err(error @ ExchangeError::RequestBody(_))) => {
                    return Err(SendError::Final(Reason::BadRequest.because(error)));
                }
                None if is_too_slow => {
                    let cause = "the request's body came too slowly, while other slow callers held instances; send it faster";
                    return Err(SendError::Final(Reason::SlowBody.because(cause)));
                }
                None if exchange.upload.awaits_caller() => return late("the request's body did not arrive"),
                _ => {}
            }
            let exchange;
            (exchange, lease) = call.into_parts();
            let error = match head {
                Some(Ok(head)) => {
                    return Ok(OpenResponse { head, exchange, lease, timeouts: self.timeouts, sent_at });
                }
                Some(Err(error)) => error,
                None => {
                    lease.set_outcome(Outcome::TimedOut);
                    return late("the function did not answer");
                }
            };
            let error = Reason::FunctionError.because(error);
            let (unsent, silent) = (exchange.upload.nothing_sent(), !exchange.response_started);
            upload = exchange.upload;
            self.recorder.sent = !unsent || first_error.is_some();
            // The instance may just have closed an idle connection as we took it.
            if was_kept && (unsent || silent && self.is_safe && upload.can_restart()) {
                first_error = (!unsent).then_some(error);
                continue;
            }
            lease.set_outcome(Outcome::Broken);
            return Err(if self.recorder.sent {
                SendError::Final(error)
            } else {
                SendError::Unsent(upload.into(), error)
            });
        }
    }
}

/// Out of descriptors or ports here, which says nothing about the instance.
fn is_local_exhaustion(error: &io::Error) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    matches!(error.raw_os_error(), Some(ENFILE | EMFILE)) || error.kind() == io::ErrorKind::AddrNotAvailable
}

fn dial_failure(error: &io::Error) -> InvokeError {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => {
            Reason::ConnectionRefused.because("the instance refused the connection")
        }
        io::ErrorKind::TimedOut => Reason::DialError
            .because("connecting to the instance timed out; a NetworkPolicy may be in the way"),
        _ => Reason::DialError.because(format_args!("cannot connect to the instance: {error}")),
    }
}
