//! Binding a port and accepting connections on it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use hyper::service::Service;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::MissedTickBehavior;

use crate::connection::Connections;
use crate::{BoxError, Limits, RequestBody};

const BACKLOG: u32 = 4096;
/// How soon to look again when there is no room or no file descriptor for a new connection.
const RETRY: Duration = Duration::from_millis(20);

/// A port that cannot be had, as one line.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} for {what}: {}", explain(.cause))]
pub struct BindError {
    address: SocketAddr,
    what: String,
    cause: io::Error,
}

fn explain(cause: &io::Error) -> String {
    match cause.kind() {
        io::ErrorKind::AddrInUse => "the port is in use; stop what uses it or choose another".into(),
        io::ErrorKind::PermissionDenied => "permission denied; choose a port above 1023".into(),
        io::ErrorKind::AddrNotAvailable => {
            "this machine has no such address; try 127.0.0.1 or 0.0.0.0".into()
        }
        _ => cause.to_string(),
    }
}

/// Opens a port; call it inside a tokio runtime. `what` names the port in messages, such as
/// `"functions (--listen)"`.
pub fn bind(address: SocketAddr, what: &str) -> Result<Listener, BindError> {
    let open = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let socket = socket.listen(BACKLOG)?;
        let address = socket.local_addr()?;
        Ok(Listener { socket, address, what: what.to_owned(), limits: Limits::default(), tls: None })
    };
    open().map_err(|cause| BindError { address, what: what.to_owned(), cause })
}

/// A bound port. Callers queue until [`Listener::serve`] runs.
#[derive(Debug)]
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    what: String,
    limits: Limits,
    tls: Option<Arc<rustls::ServerConfig>>,
}

impl Listener {
    /// The address as bound, with the real port if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    pub fn with_tls(self, config: Arc<rustls::ServerConfig>) -> Self {
        Self { tls: Some(config), ..self }
    }

    /// Serves each connection with `service_for(peer)` until `stop` resolves, then drains.
    /// Dropping the future closes every connection at once, upgraded ones too.
    pub async fn serve<S, B>(
        self,
        mut service_for: impl FnMut(SocketAddr) -> S,
        stop: impl Future<Output = ()>,
    ) where
        S: Service<Request<RequestBody>, Response = Response<B>, Error: Into<BoxError>, Future: Send>,
        S: Send + 'static,
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let Self { socket, what, limits, tls, .. } = self;
        let mut connections = Connections::new(limits, tls.map(Into::into));
        let mut sweep = tokio::time::interval(limits.sweep_period());
        sweep.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut retry = tokio::time::interval(RETRY);
        retry.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut stop = std::pin::pin!(stop);
        let mut pending = None;
        let (mut paused, mut failing) = (false, false);
        loop {
            tokio::select! {
                () = &mut stop => break,
                () = connections.reap() => {}
                _ = sweep.tick(), if !connections.is_empty() => connections.sweep(),
                _ = retry.tick(), if paused || pending.is_some() => paused = false,
                accepted = socket.accept(), if !paused && pending.is_none() => match accepted {
                    Ok(accepted) => (pending, failing) = (Some(accepted), false),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                    Err(error) => {
                        if !std::mem::replace(&mut failing, true) {
                            tracing::warn!("cannot accept connections for {what}: {error}; check `ulimit -n`");
                        }
                        connections.evict();
                        paused = true;
                    }
                },
            }
            if let Some((stream, peer)) = pending.take_if(|_| connections.make_room()) {
                connections.start(stream, service_for(peer));
            }
        }
        for (stream, peer) in pending.into_iter().chain(queued(socket)) {
            connections.start(stream, service_for(peer));
        }
        let cut_off = connections.drain().await;
        if cut_off > 0 {
            tracing::warn!("closed {cut_off} connections for {what} that outlasted the drain deadline");
        }
    }
}

/// Closes the port, keeping the callers that the kernel has already let in: they would be reset otherwise.
fn queued(socket: TcpListener) -> Vec<(TcpStream, SocketAddr)> {
    let Ok(socket) = socket.into_std() else { return Vec::new() };
    let accept = || {
        let (stream, peer) = socket.accept()?;
        stream.set_nonblocking(true)?;
        io::Result::Ok((TcpStream::from_std(stream)?, peer))
    };
    (0..BACKLOG).map_while(|_| accept().ok()).collect()
}
