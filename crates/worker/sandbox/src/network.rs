//! The sandbox's own network: a loopback device that takes every address, so that the broker can stand in
//! for any UDP destination. Nothing leaves it.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::OwnedFd,
};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

use crate::Context;

/// Resolvers give no address of a family in which the machine has only loopback. With a unique local
/// address they prefer IPv4, which more hosts can reach.
const OWN_IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);
const OWN_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd6d, 0x6569, 0x746e, 0, 0, 0, 0, 1);
const LOOPBACK_INDEX: [u8; 4] = 1u32.to_ne_bytes();

/// Whether code means itself by this address.
pub fn is_own(address: IpAddr) -> bool {
    address.is_loopback() || address == OWN_IPV4 || address == OWN_IPV6
}

/// Called in a new network namespace. The messages are those of rtnetlink(7).
pub fn configure() -> io::Result<()> {
    let kernel = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    request(&kernel, libc::RTM_SETLINK, &[&[0; 4], &LOOPBACK_INDEX, &up, &up]).step("start loopback")?;
    take_every_address(&kernel, libc::AF_INET, &OWN_IPV4.octets()).step("set the sandbox's addresses")?;
    // A kernel may have no IPv6.
    let _ = take_every_address(&kernel, libc::AF_INET6, &OWN_IPV6.octets());
    Ok(())
}

fn take_every_address(kernel: &OwnedFd, family: libc::c_int, own: &[u8]) -> io::Result<()> {
    let address = [family as u8, 8 * own.len() as u8, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
    request(kernel, libc::RTM_NEWADDR, &[&address, &LOOPBACK_INDEX, &attribute(libc::IFA_LOCAL, own)])?;
    let kind = [libc::RT_TABLE_LOCAL, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST, libc::RTN_LOCAL];
    let device = attribute(libc::RTA_OIF, &LOOPBACK_INDEX);
    // IPv4 would take each destination for the source too.
    let source = if family == libc::AF_INET { attribute(libc::RTA_PREFSRC, own) } else { Vec::new() };
    request(kernel, libc::RTM_NEWROUTE, &[&[family as u8, 0, 0, 0], &kind, &[0; 4], &device, &source])
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
}

fn request(kernel: &OwnedFd, kind: u16, parts: &[&[u8]]) -> io::Result<()> {
    let (body, flags) = (parts.concat(), (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE) as u16);
    let length = (16 + body.len() as u32).to_ne_bytes();
    let message = [&length[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat();
    send(kernel, &message, SendFlags::empty())?;
    let mut reply = [0; 20];
    recv(kernel, &mut reply, RecvFlags::empty())?;
    let [.., a, b, c, d] = reply;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        negative => Err(io::Error::from_raw_os_error(-negative)),
    }
}
