//! The listening socket that the contract asks for.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};

use crate::{READY_FD_VARIABLE, SOCKET_VARIABLE};

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

enum Socket {
    Unix(UnixListener),
    Tcp(TcpListener),
}

pub(super) struct Listener {
    socket: Mutex<Option<Arc<Socket>>>,
}

impl Listener {
    /// Listens, and says so.
    pub async fn from_environment() -> io::Result<Listener> {
        let path = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
        let socket = match path {
            Some(path) => Socket::Unix(UnixListener::bind(path)?),
            None => {
                let port = std::env::var("RUNTIME_PORT").map_or(Ok(8888), |port| port.parse());
                let port: u16 = port.map_err(|_| io::Error::other("RUNTIME_PORT is not a port number"))?;
                let any =
                    [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()];
                let listener = TcpListener::bind(any.as_slice()).await?;
                // Accepted sockets inherit it.
                sockopt::set_tcp_nodelay(&listener, true)?;
                Socket::Tcp(listener)
            }
        };
        announce_ready()?;
        Ok(Listener { socket: Mutex::new(Some(Arc::new(socket))) })
    }

    pub async fn accept(&self) -> Box<dyn Stream> {
        loop {
            match self.try_accept().await {
                Ok(stream) => return stream,
                Err(error) => {
                    eprintln!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn try_accept(&self) -> io::Result<Box<dyn Stream>> {
        Ok(match &*self.socket()? {
            Socket::Unix(listener) => Box::new(listener.accept().await?.0),
            Socket::Tcp(listener) => Box::new(listener.accept().await?.0),
        })
    }

    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        match &*self.socket()? {
            Socket::Unix(listener) => listener.as_fd().try_clone_to_owned(),
            Socket::Tcp(listener) => listener.as_fd().try_clone_to_owned(),
        }
    }

    /// Closes our copy, so that connections meant for another process do not wake this one.
    pub fn stop_watching(&self) {
        self.socket.lock().take();
    }

    pub fn is_watched(&self) -> bool {
        self.socket.lock().is_some()
    }

    fn socket(&self) -> io::Result<Arc<Socket>> {
        self.socket.lock().clone().ok_or_else(|| io::Error::other("the socket was handed over"))
    }
}

#[allow(unsafe_code)]
fn announce_ready() -> io::Result<()> {
    let Ok(number) = std::env::var(READY_FD_VARIABLE) else { return Ok(()) };
    let number = number.parse::<RawFd>().ok().filter(|number| *number >= 0);
    let number =
        number.ok_or_else(|| io::Error::other(format!("{READY_FD_VARIABLE} is not a descriptor")))?;
    // SAFETY: by the contract the parent left this descriptor open for us alone, and this runs once.
    let ready = unsafe { OwnedFd::from_raw_fd(number) };
    rustix::io::write(&ready, b"\n")?;
    Ok(())
}
