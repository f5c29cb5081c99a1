//! The open connections of one listener: their tasks, timeouts and eviction.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use hyper::server::conn::http1;
use hyper::service::Service;
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;

use crate::activity::{Activity, Wait};
use crate::exchange::Tracked;
use crate::transport::{Socket, Transport};
use crate::{BoxError, Limits, RequestBody};

/// Request line and headers together; more, or over 100 fields, is answered with 431.
const MAX_HEADER_BYTES: usize = 64 * 1024;
/// A shorter wait is ordinary latency, such as a new connection whose request has not been read yet.
const EVICTABLE_AFTER: Duration = Duration::from_millis(500);
/// A closed connection keeps its descriptor until its task has ended, so accepts must not outrun that.
const MAX_CLOSING: usize = 8;

/// Dropping it closes the connection.
struct OpenConnection {
    activity: Arc<Activity>,
    task: AbortHandle,
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.task.abort();
        self.activity.close();
    }
}

pub(crate) struct Connections {
    limits: Limits,
    tls: Option<TlsAcceptor>,
    tasks: JoinSet<()>,
    open: HashMap<Id, OpenConnection>,
}

impl Connections {
    pub fn new(limits: Limits, tls: Option<TlsAcceptor>) -> Self {
        Self { limits, tls, tasks: JoinSet::new(), open: HashMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn start<S, B>(&mut self, stream: TcpStream, service: S)
    where
        S: Service<Request<RequestBody>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
        S: Send + 'static,
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let activity = Activity::new();
        let service = Tracked { service, activity: activity.clone() };
        let tls = self.tls.clone();
        let task = self.tasks.spawn(async move {
            let Ok(socket) = handshake(stream, tls, &service.activity).await else { return };
            let (transport, dropped) = Transport::new(socket, service.activity.clone());
            let mut http = http1::Builder::new();
            http.header_read_timeout(None).max_header_size(MAX_HEADER_BYTES);
            // An error here is the caller's: a hang-up, or a malformed request that hyper has answered.
            if http.serve_connection(TokioIo::new(transport), service).with_upgrades().await.is_ok() {
                _ = dropped.await;
            }
        });
        self.open.insert(task.id(), OpenConnection { activity, task });
    }

    /// Waits for one connection to end. Cancel-safe.
    pub async fn reap(&mut self) {
        let id = match self.tasks.join_next_with_id().await {
            Some(Ok((id, ()))) => id,
            Some(Err(error)) => error.id(),
            None => return std::future::pending().await,
        };
        self.open.remove(&id);
    }

    /// Closes the connections whose callers have kept them waiting too long.
    pub fn sweep(&mut self) {
        let (now, limits) = (Instant::now(), &self.limits);
        self.open.retain(|_, open| match open.activity.waiting(now) {
            None => true,
            Some((Wait::Request, waited)) => waited < limits.idle_timeout,
            Some((Wait::Headers, waited)) => waited < limits.header_timeout,
            Some((Wait::Transfer, waited)) => waited < limits.stall_timeout,
        });
    }

    /// Whether one more connection fits, if need be at the expense of a waiting one.
    pub fn make_room(&mut self) -> bool {
        let closing = self.tasks.len().saturating_sub(self.open.len());
        closing < MAX_CLOSING && (self.open.len() < self.limits.capacity() || self.evict())
    }

    /// Closes the connection that loses least by it; false if all are busy, and one is then asked to close.
    pub fn evict(&mut self) -> bool {
        let now = Instant::now();
        let candidates = self.open.iter().filter_map(|(id, open)| {
            let (wait, waited) = open.activity.waiting(now)?;
            // Else a byte now and then would hold a slot for ever.
            let waited = waited + open.activity.lag();
            (waited >= EVICTABLE_AFTER).then_some((*id, (wait, Reverse(waited))))
        });
        let victim = candidates.min_by_key(|(_, rank)| *rank);
        if let Some((id, _)) = victim {
            return self.open.remove(&id).is_some();
        }
        // Else callers that send one request after another would keep a new caller out for ever.
        let mut activities = self.open.values().map(|open| &open.activity);
        if let Some(activity) = activities.find(|it| it.between_requests() && !it.draining.load(Relaxed)) {
            activity.draining.store(true, Relaxed);
        }
        false
    }

    /// Ends every connection, and returns how many were cut off at the deadline.
    ///
    /// Closing an idle connection races with its next request. So each gets to finish with a response
    /// that says `Connection: close`, and only one that stays quiet is closed from this side.
    pub async fn drain(mut self) -> usize {
        self.limits.idle_timeout = self.limits.drain_linger;
        for open in self.open.values() {
            open.activity.draining.store(true, Relaxed);
        }
        let mut sweep = tokio::time::interval(Duration::from_millis(25));
        _ = tokio::time::timeout(self.limits.drain_timeout, async {
            while !self.is_empty() {
                tokio::select! {
                    () = self.reap() => {}
                    _ = sweep.tick() => self.sweep(),
                }
            }
        })
        .await;
        let cut_off = self.open.drain().count();
        self.tasks.shutdown().await;
        cut_off
    }
}

async fn handshake(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    activity: &Activity,
) -> std::io::Result<Socket> {
    stream.set_nodelay(true)?;
    // A quiet WebSocket has no timeout, so only this notices that its caller has vanished.
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, Duration::from_secs(60))?;
    sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(15))?;
    let Some(tls) = tls else { return Ok(Socket::Left(stream)) };
    activity.begin(&activity.headers);
    // Boxed so that plain connections do not carry the handshake's state in their task.
    let stream = Box::pin(tls.accept(stream)).await?;
    activity.headers.clear();
    Ok(Socket::Right(Box::new(stream)))
}
