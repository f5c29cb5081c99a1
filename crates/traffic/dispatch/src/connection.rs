//! One connection to an instance. No task drives it: whoever holds it does.

use std::{io, pin::Pin, time::Duration};

use bytes::BytesMut;
use tokio::{
    net::{TcpStream, UnixStream},
    time::{Sleep, sleep},
};
use tokio_util::either::Either;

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
                Either::Left(stream)
            }
            Address::Unix(path) => loop {
                match UnixStream::connect(path).await {
                    // A Unix socket whose backlog is full says so at once, where TCP would wait.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        sleep(Duration::from_millis(2)).await;
                    }
                    result => break Either::Right(result?),
                }
            },
        };
        Ok(Self { socket, received: BytesMut::new(), timer: Box::pin(sleep(Duration::ZERO)) })
    }

    /// False if the instance closed it or sent bytes unasked. Costs no system call while neither happened.
    pub(crate) fn is_reusable(&self) -> bool {
        let read = match &self.socket {
            Either::Left(stream) => stream.try_read(&mut [0]),
            Either::Right(stream) => stream.try_read(&mut [0]),
        };
        self.received.is_empty() && read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

pub type Socket = Either<TcpStream, UnixStream>;
