//! How a sandbox gets a socket on the host's network: its broker asks the server, which applies the
//! address rule. Each request and each answer is one packet.

use std::{
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use rustix::{
    io::{Errno, Result},
    net::SendFlags,
};
use serde::{Deserialize, Serialize};

use crate::descriptors;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Transport {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Request {
    pub transport: Transport,
    /// The socket gets this address's family.
    pub target: SocketAddr,
}

/// The broker's end.
pub(crate) struct Gateway(pub OwnedFd);

impl Gateway {
    /// A socket that does not block, and that is connecting or connected.
    pub fn open(&self, transport: Transport, target: SocketAddr) -> Result<OwnedFd> {
        let request = serde_json::to_vec(&Request { transport, target }).map_err(|_| Errno::INVAL)?;
        rustix::net::send(&self.0, &request, SendFlags::NOSIGNAL)?;
        let mut error = [0; 4];
        match descriptors::receive(&self.0, &mut error)? {
            (_, Some(socket)) => Ok(socket),
            (4, None) if error != [0; 4] => Err(Errno::from_raw_os_error(i32::from_ne_bytes(error))),
            _ => Err(Errno::NETDOWN),
        }
    }
}

/// Gives a socket its source address. Its port is left to `connect`, which can reuse ports where `bind` cannot.
#[allow(unsafe_code)]
pub fn set_source(socket: &OwnedFd, address: IpAddr) -> Result<()> {
    let (on, option): (libc::c_int, _) = (1, libc::IP_BIND_ADDRESS_NO_PORT);
    // SAFETY: the pointer and the length describe `on`.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_IP, option, (&raw const on).cast(), 4) };
    rustix::net::bind(socket, &SocketAddr::new(address, 0))
}

/// The server's answer to a [`Request`].
pub fn answer(channel: impl AsFd, outcome: &Result<OwnedFd>) -> Result<()> {
    match outcome {
        Ok(socket) => descriptors::send(channel, &[0; 4], &[socket.as_fd()]).map(drop),
        Err(error) => descriptors::send(channel, &error.raw_os_error().to_ne_bytes(), &[]).map(drop),
    }
}
