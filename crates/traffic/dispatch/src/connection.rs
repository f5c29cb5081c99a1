//! One connection to an instance. No task drives it: whoever holds it does.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::BytesMut;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, UnixStream},
    time::{Sleep, sleep},
};

use crate::Address;

pub struct Connection {
    pub socket: Socket,
    /// Read from the socket and not yet consumed.
    pub received: BytesMut,
    /// Kept from one request to the next, since moving a timer later costs far less than making one.
    pub timer: Pin<Box<Sleep>>,
}

impl Connection {
    pub(crate) async fn open(address: &Address) -> io::Result<Self> {
        let socket = match address {
            Address::Tcp(address) => {
                let stream = TcpStream::connect(address).await?;
                stream.set_nodelay(true)?;
                Socket::Tcp(stream)
            }
            Address::Unix(path) => loop {
                match UnixStream::connect(path).await {
                    // A Unix socket whose backlog is full says so at once, where TCP would wait.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        sleep(Duration::from_millis(2)).await;
                    }
                    result => break Socket::Unix(result?),
                }
            },
        };
        Ok(Self { socket, received: BytesMut::new(), timer: Box::pin(sleep(Duration::ZERO)) })
    }

    /// False if the instance closed it or sent bytes unasked. Costs no system call while neither happened.
    pub(crate) fn is_reusable(&self) -> bool {
        let read = match &self.socket {
            Socket::Tcp(stream) => stream.try_read(&mut [0]),
            Socket::Unix(stream) => stream.try_read(&mut [0]),
        };
        self.received.is_empty() && read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

pub enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
}

macro_rules! on_stream {
    ($socket:ident.$method:ident($($argument:expr),*)) => {
        match $socket.get_mut() {
            Socket::Tcp(stream) => Pin::new(stream).$method($($argument),*),
            Socket::Unix(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        on_stream!(self.poll_read(cx, into))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        on_stream!(self.poll_write(cx, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_stream!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_stream!(self.poll_shutdown(cx))
    }
}
