//! Whether an address is one of this machine's. Nothing is sent to it.

use std::{io, net::IpAddr};

/// Asks the routing table. A trial `bind` would not do: hosts with floating addresses let any be bound.
#[cfg(target_os = "linux")]
pub fn is_own_address(address: IpAddr) -> io::Result<bool> {
    use rustix::net::{
        AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
    };

    // From rtnetlink(7): a header of 16 bytes, a route of 12, then attributes.
    const NLM_F_REQUEST: u16 = 1;
    const RTM_NEWROUTE: u16 = 24;
    const RTM_GETROUTE: u16 = 26;
    const RTA_DST: u16 = 1;
    const ROUTE_TYPE_OFFSET: usize = 16 + 7;
    const LOCAL_BROADCAST_ANYCAST: [u8; 3] = [2, 3, 4];

    let (family, octets) = match address {
        IpAddr::V4(four) => (AddressFamily::INET, four.octets().to_vec()),
        IpAddr::V6(six) => (AddressFamily::INET6, six.octets().to_vec()),
    };
    let request = [
        &(32 + octets.len() as u32).to_ne_bytes()[..],
        &RTM_GETROUTE.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        &[family.as_raw() as u8, 8 * octets.len() as u8],
        &[0; 10],
        &(4 + octets.len() as u16).to_ne_bytes(),
        &RTA_DST.to_ne_bytes(),
        &octets,
    ];
    let kernel = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    send(&kernel, &request.concat(), SendFlags::empty())?;
    // The kernel has answered by now: with the route, or with an error if there is none.
    let mut reply = [0; 64];
    recv(&kernel, &mut reply, RecvFlags::DONTWAIT)?;
    Ok(reply[4..6] == RTM_NEWROUTE.to_ne_bytes()
        && LOCAL_BROADCAST_ANYCAST.contains(&reply[ROUTE_TYPE_OFFSET]))
}

#[cfg(not(target_os = "linux"))]
pub fn is_own_address(address: IpAddr) -> io::Result<bool> {
    Ok(std::net::UdpSocket::bind((address, 0)).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_this_machine_and_addresses_for_documentation_are_not() {
        assert!(is_own_address([127, 0, 0, 1].into()).unwrap());
        for other in ["203.0.113.7", "2001:db8::7"] {
            assert!(!is_own_address(other.parse().unwrap()).unwrap(), "{other}");
        }
    }
}
