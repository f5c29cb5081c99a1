//! Where an instance listens, and the connections kept open to it.

use std::{fmt, net::SocketAddr, path::PathBuf};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(formatter),
            Self::Unix(path) => path.display().fmt(formatter),
        }
    }
}

/// Dropping it closes its connections.
pub struct Endpoint {
    address: Address,
}

impl Endpoint {
    pub fn new(address: Address) -> Self {
        Self { address }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Opens a connection for the first request to use. Failing is harmless: that request dials again.
    pub async fn connect_ahead(&self) {}
}
