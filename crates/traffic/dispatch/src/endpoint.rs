//! Where an instance listens, and the connections kept open to it.

use std::{io, net::SocketAddr, path::PathBuf, time::Duration};

use parking_lot::Mutex;

use crate::Connection;

const MAX_IDLE_CONNECTIONS: usize = 128;
/// Long enough for one lost SYN to be sent again.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// Dropping it closes its connections.
pub struct Endpoint {
    address: Address,
    idle: Mutex<Vec<Connection>>,
}

impl Endpoint {
    pub fn new(address: Address) -> Self {
        Self { address, idle: Mutex::default() }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub async fn connect(&self) -> io::Result<Connection> {
        tokio::time::timeout(CONNECT_TIMEOUT, Connection::open(&self.address)).await?
    }

    /// The most recently used connection that is not known to be closed.
    pub fn take_idle(&self) -> Option<Connection> {
        std::iter::from_fn(|| self.idle.lock().pop()).find(Connection::is_reusable)
    }

    /// Keeps a connection whose last exchange is complete.
    pub fn keep(&self, connection: Connection) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(connection);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, net::TcpListener};

    use super::*;

    #[tokio::test]
    async fn a_connection_is_kept_until_the_endpoint_is_dropped() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = Endpoint::new(Address::Tcp(listener.local_addr().unwrap()));
        endpoint.keep(endpoint.connect().await.unwrap());
        let (mut accepted, _) = listener.accept().await.unwrap();
        let connection = endpoint.take_idle().unwrap();
        assert!(endpoint.take_idle().is_none());
        endpoint.keep(connection);
        drop(endpoint);
        assert_eq!(accepted.read(&mut [0]).await.unwrap(), 0);
    }
}
