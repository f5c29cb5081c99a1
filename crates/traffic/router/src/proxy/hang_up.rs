//! Holds the lease of a call whose caller has left, so that its timeout still applies.

use std::{future::poll_fn, sync::Arc, time::Duration};

use http::HeaderMap;
use meitner_dispatch::{Event, Lease, Outcome};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, timeout_at},
};

use crate::{
    tenant::RequestTracker,
    upstream::{Decoder, Exchange},
};

/// A function that was kept waiting for its request or its reader gets this long to notice the hang-up.
const GRACE: Duration = Duration::from_secs(1);

/// A request whose response has not begun. Dropping it with its parts inside means that the caller left.
pub(super) struct PendingCall<'a> {
    pub tracker: &'a Arc<RequestTracker>,
    pub parts: Option<(Exchange, Lease)>,
}

impl PendingCall<'_> {
    pub fn into_parts(mut self) -> (Exchange, Lease) {
        self.parts.take().expect("they are put in when it is made, and taken out only here")
    }
}

impl Drop for PendingCall<'_> {
    fn drop(&mut self) {
        if let Some((exchange, lease)) = self.parts.take().filter(|(it, _)| !it.upload.nothing_sent()) {
            hold_lease(self.tracker, exchange, lease, false);
        }
    }
}

/// Keeps the lease until the instance shows that it is not stuck, or the connection's timer is due.
pub(super) fn hold_lease(
    tracker: &RequestTracker,
    mut exchange: Exchange,
    mut lease: Lease,
    is_answering: bool,
) {
    let awaits_answer = !is_answering && exchange.upload.is_complete();
    lease.set_outcome(if awaits_answer { Outcome::Abandoned } else { Outcome::Interrupted });
    let Some(permit) = tracker.hang_up_permit() else { return };
    lease.note(Event::CallerLeft);
    let mut deadline = exchange.connection.timer.deadline();
    if !awaits_answer {
        deadline = deadline.max(Instant::now() + GRACE);
    }
    tracker.scope.spawn(async move {
        let outcome = timeout_at(deadline, wait_for_progress(&mut exchange, awaits_answer)).await;
        lease.set_outcome(outcome.unwrap_or(Outcome::TimedOut));
        drop((exchange, lease, permit));
    });
}

async fn wait_for_progress(exchange: &mut Exchange, awaits_answer: bool) -> Outcome {
    // The function sees a hang-up and may cancel its work, and we still see what it does.
    exchange.connection.socket.shutdown().await.ok();
    if !awaits_answer {
        exchange.connection.socket.read_u8().await.ok();
        return Outcome::Interrupted;
    }
    let mut headers = HeaderMap::new();
    match poll_fn(|cx| exchange.poll_head(cx, &mut headers)).await {
        Ok(head) if matches!(head.body, Decoder::Length(_)) => Outcome::answered(head.status.as_u16()),
        Ok(_) => Outcome::Interrupted,
        Err(_) => Outcome::Abandoned,
    }
}
