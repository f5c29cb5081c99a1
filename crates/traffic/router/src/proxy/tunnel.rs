//! Carries a WebSocket after its handshake.

use std::{pin::pin, time::Duration};

use http::{HeaderMap, HeaderValue, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use meitner_dispatch::{Connection, Event};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, split},
    time::{timeout, timeout_at},
};

use super::delivery::OpenResponse;
use crate::{
    InvokeError, Reason,
    route::Timeouts,
    tenant::{RequestPermit, RequestTracker},
};

/// How long a function may go on sending once its caller has closed.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The tunnel is a task of the tenant's scope, and so ends with it.
pub(super) fn open(
    tracker: &RequestTracker,
    caller: Option<OnUpgrade>,
    answer: OpenResponse,
    permit: RequestPermit,
    headers: &mut HeaderMap,
) -> Result<(), InvokeError> {
    let OpenResponse { exchange, mut lease, timeouts, sent_at, .. } = answer;
    let Some(caller) = caller.filter(|_| exchange.upload.is_complete()) else {
        return Err(Reason::FunctionError.because("the function switched protocols without being asked to"));
    };
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    lease.note(Event::Upgraded);
    tracker.scope.spawn(async move {
        let pump = pump(caller, exchange.connection);
        match timeouts {
            Timeouts::Streaming { max: Some(max), .. } => drop(timeout_at(sent_at + max, pump).await),
            _ => pump.await,
        }
        drop((lease, permit));
    });
    Ok(())
}

/// Errors here only mean that one side has left, which the other learns when its connection closes.
async fn pump(caller: OnUpgrade, instance: Connection) {
    let Ok(caller) = caller.await else { return };
    let (mut from_caller, mut to_caller) = split(TokioIo::new(caller));
    let (from_instance, mut to_instance) = split(instance.socket);
    let mut from_instance = AsyncReadExt::chain(&instance.received[..], from_instance);
    let mut down = pin!(copy(&mut from_instance, &mut to_caller));
    tokio::select! {
        _ = &mut down => {}
        _ = copy(&mut from_caller, &mut to_instance) => {
            to_instance.shutdown().await.ok();
            timeout(CLOSE_TIMEOUT, down).await.ok();
        }
    }
}
