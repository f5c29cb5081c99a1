//! Whose `Forwarded` and `X-Forwarded-*` headers count.

use std::{net::IpAddr, str::FromStr};

use ipnet::{IpNet, Ipv4Net};

/// An address or a CIDR. An IPv4 address and its IPv6-mapped form are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrustedProxy(IpNet);

impl TrustedProxy {
    pub(super) fn contains(&self, peer: IpAddr) -> bool {
        self.0.contains(&peer.to_canonical())
    }
}

impl FromStr for TrustedProxy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let network = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let network = network.map_err(|_| "use an IP address or a CIDR, such as 10.0.0.0/8 or fd00::/8")?;
        let mapped = || match network {
            IpNet::V6(network) => {
                Ipv4Net::new(network.addr().to_ipv4_mapped()?, network.prefix_len().checked_sub(96)?).ok()
            }
            IpNet::V4(_) => None,
        };
        Ok(Self(mapped().map_or(network, IpNet::V4)))
    }
}

#[cfg(test)]
mod tests {
    use super::TrustedProxy;

    #[test]
    fn both_families_and_mapped_addresses_are_matched() {
        for (proxy, peer, trusted) in [
            ("10.0.0.0/8", "10.9.8.7", true),
            ("10.1.2.3/8", "::ffff:10.9.8.7", true),
            ("10.0.0.0/8", "11.0.0.0", false),
            ("10.0.0.0/8", "::10.0.0.1", false),
            ("::ffff:10.0.0.0/104", "10.9.8.7", true),
            ("::ffff:10.0.0.0/104", "::ffff:11.0.0.1", false),
            ("::ffff:192.0.2.1", "192.0.2.1", true),
            (" 192.0.2.1", "192.0.2.2", false),
            ("fd00::/8", "fd12::1", true),
            ("::1", "127.0.0.1", false),
            ("::/0", "::ffff:192.0.2.1", false),
            ("0.0.0.0/0", "2001:db8::1", false),
        ] {
            let contains = proxy.parse::<TrustedProxy>().unwrap().contains(peer.parse().unwrap());
            assert_eq!(contains, trusted, "{proxy} {peer}");
        }
        for text in ["", "proxy.example", "10.0.0.0/33", "10.0.0.1:80", "::/129"] {
            assert!(text.parse::<TrustedProxy>().is_err(), "{text}");
        }
    }
}
