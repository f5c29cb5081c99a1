//! Whether an address is on this machine. Nothing is sent to it.

use std::{io, net::IpAddr};

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice, recv, send, socket_with,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Own,
    /// One of its containers or virtual machines, which strangers cannot reach either.
    Guest,
    Beyond,
}

/// Asks the routing table. A trial `bind` would not do: hosts with floating addresses let any be bound.
pub fn reach_of(address: IpAddr) -> io::Result<Reach> {
    // From rtnetlink(7): a header of 16 bytes, a route of 12, then attributes.
    const NLM_F_REQUEST: u16 = 1;
    const RTM_NEWROUTE: u16 = 24;
    const RTM_GETROUTE: u16 = 26;
    const RTA_DST: u16 = 1;
    const RTA_OIF: u16 = 4;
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
    let mut reply = [0; 512];
    let (length, _) = recv(&kernel, &mut reply, RecvFlags::DONTWAIT)?;
    if reply[4..6] != RTM_NEWROUTE.to_ne_bytes() {
        return Ok(Reach::Beyond);
    } else if LOCAL_BROADCAST_ANYCAST.contains(&reply[ROUTE_TYPE_OFFSET]) {
        return Ok(Reach::Own);
    }
    let mut attributes = reply.get(28..length).unwrap_or_default();
    while let Some(&[a, b, c, d, e, f, g, h]) = attributes.first_chunk() {
        if u16::from_ne_bytes([c, d]) == RTA_OIF {
            let device = netdevice::index_to_name(&kernel, u32::from_ne_bytes([e, f, g, h]))?;
            return Ok(if is_for_guests(&device) { Reach::Guest } else { Reach::Beyond });
        }
        let size = usize::from(u16::from_ne_bytes([a, b])).next_multiple_of(4).max(4);
        attributes = attributes.get(size..).unwrap_or_default();
    }
    Ok(Reach::Beyond)
}

/// By name, since a bridge may just as well be the way to the LAN.
fn is_for_guests(device: &str) -> bool {
    let is_dockers = device
        .strip_prefix("br-")
        .is_some_and(|id| id.len() == 12 && id.bytes().all(|it| it.is_ascii_hexdigit()));
    is_dockers
        || ["docker", "podman", "cni", "virbr", "lxcbr", "lxdbr", "incusbr"]
            .iter()
            .any(|it| device.starts_with(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_this_machine_and_addresses_for_documentation_are_not() {
        assert_eq!(reach_of([127, 0, 0, 1].into()).unwrap(), Reach::Own);
        for other in ["203.0.113.7", "2001:db8::7"] {
            assert_eq!(reach_of(other.parse().unwrap()).unwrap(), Reach::Beyond, "{other}");
        }
    }

    #[test]
    fn only_container_engines_bridges_are_for_guests() {
        let devices = ["docker0", "br-3f2a9c0d41be", "virbr0", "br0", "br-lan", "eth0"];
        assert_eq!(devices.map(is_for_guests), [true, true, true, false, false, false]);
    }
}
