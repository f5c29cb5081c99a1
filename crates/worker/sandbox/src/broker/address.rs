//! Socket addresses, as programs give them.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
};

use rustix::{
    io::{Errno, Result},
    net::{AddressFamily, getsockname},
};

use super::call::Call;

const MAX_ADDRESS_BYTES: usize = size_of::<libc::sockaddr_storage>();

/// Whether a socket that is bound to the first address gets what is sent to the second.
pub fn covers(bound: SocketAddr, target: SocketAddr) -> bool {
    bound == target
        || bound.ip().is_unspecified() && (bound.port(), bound.is_ipv4()) == (target.port(), target.is_ipv4())
}

pub fn local_address(socket: &OwnedFd) -> Option<SocketAddr> {
    getsockname(socket).ok()?.try_into().ok()
}

pub fn is_bound_to(socket: &OwnedFd, wanted: SocketAddr) -> bool {
    let is_match =
        |bound: SocketAddr| bound.ip() == wanted.ip() && [0, bound.port()].contains(&wanted.port());
    local_address(socket).filter(|bound| bound.port() != 0).is_some_and(is_match)
}

pub fn read_address(call: &Call, address: u64, length: i32) -> Result<Vec<u8>> {
    call.read(
        address,
        usize::try_from(length).ok().filter(|it| *it <= MAX_ADDRESS_BYTES).ok_or(Errno::INVAL)?,
    )
}

pub fn family_of(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

pub fn family(address: &[u8]) -> Option<libc::c_int> {
    Some(u16::from_ne_bytes(*address.first_chunk()?).into())
}

/// Reads a `sockaddr_in` or `sockaddr_in6`.
pub fn internet_address(address: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(*address.get(2..)?.first_chunk()?);
    match family(address)? {
        libc::AF_INET => Some((*address.get(4..)?.first_chunk::<4>()?, port).into()),
        libc::AF_INET6 => Some((*address.get(8..)?.first_chunk::<16>()?, port).into()),
        _ => None,
    }
}

/// As for the kernel, the unspecified address means loopback.
pub fn destination(address: &[u8]) -> Option<SocketAddr> {
    let mut target = internet_address(address)?;
    if target.ip().to_canonical().is_unspecified() {
        target.set_ip(match target.ip() {
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            IpAddr::V6(_) => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
        });
    }
    Some(target)
}

/// An IPv4 address is sent to by IPv4, however it is written.
pub fn plain(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_of_any_length_is_read_or_refused() {
        let six = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 7);
        for (family, address, needed, expected) in [
            (libc::AF_INET, vec![203, 0, 113, 7], 8, "203.0.113.7:443"),
            (libc::AF_INET, vec![0; 4], 8, "127.0.0.1:443"),
            (libc::AF_INET6, [&[9; 4][..], &six.octets()].concat(), 24, "[2001:db8::7]:443"),
            (libc::AF_INET6, vec![0; 20], 24, "[::1]:443"),
        ] {
            let bytes =
                [&(family as u16).to_ne_bytes()[..], &443u16.to_be_bytes(), &address, &[0; 8]].concat();
            for length in 0..=bytes.len() {
                assert_eq!(
                    destination(&bytes[..length]),
                    (length >= needed).then(|| expected.parse().unwrap())
                );
            }
        }
    }
}
