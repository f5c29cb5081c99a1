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

use super::delivery::Answer;
use crate::{
    InvokeError, Reason,
    route::Patience,
    tenant::{Gate, Ticket},
};

/// How long a function may go on sending once its caller has closed.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// The tunnel is a task of the tenant's scope, and so ends with it.
pub(super) fn open(
    gate: &Gate,
    caller: Option<OnUpgrade>,
    answer: Answer,
    ticket: Ticket,
    headers: &mut HeaderMap,
) -> Result<(), InvokeError> {
    let Answer { exchange, mut lease, patience, sent_at, .. } = answer;
    let Some(caller) = caller.filter(|_| exchange.upload.is_complete()) else {
        return Err(Reason::FunctionError.because("the function switched protocols without being asked to"));
    };
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    lease.note(Event::Upgraded);
    gate.scope.spawn(async move {
        let pump = pump(caller, exchange.connection);
        match patience {
            Patience::Streaming { max: Some(max), .. } => drop(timeout_at(sent_at + max, pump).await),
            _ => pump.await,
        }
        drop((lease, ticket));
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
            timeout(LAST_WORDS, down).await.ok();
        }
    }
}
