//! The address rule: what a tenant supplies reaches only what a stranger on this network could, less the
//! host itself. The operator grants exceptions.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use crate::{InvalidLimit, Reach, reach_of};

/// Comma-separated grants, and `none` to close all else.
pub const EGRESS_ANNOTATION: &str = "meitner/egress";

const NONE: &str = "none";
const MAX_GRANTS: usize = 256;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Link-local addresses, where most clouds keep their metadata service, and the other such services.
pub const METADATA: &[IpNet] = &[
    v4([169, 254, 0, 0], 16),
    // Alibaba, Azure, Oracle.
    v4([100, 100, 100, 200], 32),
    v4([168, 63, 129, 16], 32),
    v4([192, 0, 0, 192], 32),
    v6([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10),
    // AWS, Google, Oracle, Linode, Scaleway.
    v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0], 32),
    v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128),
    v6([0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128),
    v6([0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1], 128),
    v6([0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42], 128),
];
/// Addresses that end in an IPv4 address, to which a gateway or the kernel may take them.
const HOLDS_IPV4: [IpNet; 2] = [v6([0x64, 0xff9b, 0, 0, 0, 0, 0, 0], 96), v6([0; 8], 96)];

const fn v4(octets: [u8; 4], prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), prefix))
}

const fn v6(segments: [u16; 8], prefix: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::from_segments(segments), prefix))
}

/// What the operator has changed of the rule for one tenant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Egress {
    /// Only the grants are reachable.
    pub closed: bool,
    pub grants: Vec<Grant>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Grant {
    /// On every port.
    Network(IpNet),
    Address(SocketAddr),
    Host(String, u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it is an address on the server's own machine")]
    OwnMachine,
    #[error("it is a link-local, metadata or multicast address")]
    Special,
    #[error("the tenant's network is closed")]
    Closed,
}

impl Egress {
    /// Reads the value of [`EGRESS_ANNOTATION`].
    pub fn parse(text: &str) -> Result<Self, InvalidLimit> {
        let grants = items(text).filter(|item| !item.eq_ignore_ascii_case(NONE)).map(Grant::parse);
        let grants: Vec<_> = grants.collect::<Result<_, _>>()?;
        if grants.len() > MAX_GRANTS {
            return Err(InvalidLimit::new(EGRESS_ANNOTATION, text, "give at most 256 grants, or use CIDRs"));
        }
        Ok(Self { closed: Self::asks_to_close(text), grants })
    }

    pub(crate) fn asks_to_close(text: &str) -> bool {
        items(text).any(|item| item.eq_ignore_ascii_case(NONE))
    }

    /// The rule itself. `is_own` says that the address is on this machine. Granted names are not looked up.
    pub fn judge(&self, target: SocketAddr, is_own: bool) -> Result<(), Refusal> {
        let address = target.ip().to_canonical();
        let is_granted = self.grants.iter().any(|grant| match grant {
            Grant::Network(network) => network.contains(&address),
            Grant::Address(granted) => is_same_endpoint(*granted, target),
            Grant::Host(..) => false,
        });
        let translated = match address {
            IpAddr::V6(six) if HOLDS_IPV4.iter().any(|network| network.contains(&address)) => {
                Ipv4Addr::from_bits(six.to_bits() as u32).into()
            }
            other => other,
        };
        if is_granted {
            Ok(())
        } else if is_own || [address, translated].iter().any(|it| it.is_loopback() || it.is_unspecified()) {
            Err(Refusal::OwnMachine)
        } else if is_special(translated) {
            Err(Refusal::Special)
        } else if self.closed {
            Err(Refusal::Closed)
        } else {
            Ok(())
        }
    }

    /// [`Self::judge`], with this machine's addresses and those of the granted names as they are now.
    pub async fn check(&self, target: SocketAddr) -> io::Result<Result<(), Refusal>> {
        let verdict = self.judge(target, reach_of(target.ip().to_canonical())? != Reach::Beyond);
        for grant in self.grants.iter().filter(|_| verdict.is_err()) {
            if let Grant::Host(name, port) = grant
                && *port == target.port()
                && resolves_to(name, target).await
            {
                return Ok(Ok(()));
            }
        }
        Ok(verdict)
    }

    /// Why `target` is refused, and the command that adds it to the tenant's grants.
    pub fn explain(&self, refusal: Refusal, tenant: &str, target: SocketAddr) -> String {
        let mut wider = self.clone();
        wider.grants.push(Grant::Address(SocketAddr::new(target.ip().to_canonical(), target.port())));
        let value = wider.to_string();
        // A shell takes brackets for a pattern.
        let value = if value.contains('[') { format!("'{value}'") } else { value };
        format!("{refusal}. The operator can grant it: `meitner tenant set {tenant} --egress {value}`")
    }
}

/// Whether `name` has the address of `target` now.
pub async fn resolves_to(name: &str, target: SocketAddr) -> bool {
    let found = tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((name, target.port()))).await;
    found.into_iter().flatten().flatten().any(|address| is_same_endpoint(address, target))
}

fn is_same_endpoint(one: SocketAddr, other: SocketAddr) -> bool {
    one.port() == other.port() && one.ip().to_canonical() == other.ip().to_canonical()
}

fn is_special(address: IpAddr) -> bool {
    let is_reserved = matches!(address, IpAddr::V4(four) if four.is_broadcast() || four.octets()[0] == 0);
    is_reserved || address.is_multicast() || METADATA.iter().any(|network| network.contains(&address))
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

impl Grant {
    fn parse(item: &str) -> Result<Self, InvalidLimit> {
        let host = || {
            let (name, port) = item.rsplit_once(':')?;
            let name = crate::parse_hosts(name).ok()?.pop()?;
            // No top-level domain is a number, so that is a mistyped address.
            let is_name = !name.starts_with('*') && name.rsplit('.').next()?.parse::<u64>().is_err();
            Some(Self::Host(name, port.parse().ok()?)).filter(|_| is_name)
        };
        let network = || item.parse().ok().map(|network: IpNet| Self::Network(network.trunc()));
        let grant = item.parse().ok().map(Self::Address).or_else(network).or_else(host);
        grant.filter(|_| !item.ends_with(":0")).ok_or_else(|| {
            let cure = "use HOST:PORT or a CIDR, such as 127.0.0.1:5432,[::1]:5432,10.0.0.0/8, or \"none\"";
            InvalidLimit::new(EGRESS_ANNOTATION, item, cure)
        })
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network(network) => network.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
            Self::Host(name, port) => write!(formatter, "{name}:{port}"),
        }
    }
}

/// As the annotation's value.
impl fmt::Display for Egress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let none = self.closed.then(|| NONE.to_owned());
        let items: Vec<_> = none.into_iter().chain(self.grants.iter().map(Grant::to_string)).collect();
        formatter.write_str(&items.join(","))
    }
}

/// Only decisions are tested: nothing is sent to any of these addresses.
#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(egress: &str, target: &str) -> Result<(), Refusal> {
        Egress::parse(egress).unwrap().judge(target.parse().unwrap(), false)
    }

    #[test]
    fn the_host_and_metadata_services_are_refused_and_the_rest_is_open() {
        for target in
            ["127.0.0.1:80", "127.9.9.9:80", "0.0.0.0:80", "[::1]:80", "[::]:80", "[::127.0.0.1]:80"]
        {
            assert_eq!(verdict("", target), Err(Refusal::OwnMachine), "{target}");
        }
        for target in [
            "169.254.169.254:80",
            "[::ffff:169.254.169.254]:80",
            "[64:ff9b::169.254.169.254]:80",
            "100.100.100.200:80",
            "168.63.129.16:80",
            "[fd00:ec2::254]:80",
            "[fd20:ce::254]:80",
            "[fe80::1]:80",
            "0.1.2.3:80",
            "224.0.0.251:5353",
            "255.255.255.255:67",
            "[ff02::1]:80",
        ] {
            assert_eq!(verdict("", target), Err(Refusal::Special), "{target}");
        }
        for target in ["10.0.0.5:5432", "203.0.113.7:443", "[2001:db8::7]:443", "[64:ff9b::203.0.113.7]:443"]
        {
            assert_eq!(
                (verdict("", target), verdict("none", target)),
                (Ok(()), Err(Refusal::Closed)),
                "{target}"
            );
        }
    }

    /// Each address in every spelling, against grants made at random.
    #[test]
    fn only_a_grant_that_names_it_opens_what_a_stranger_cannot_reach() {
        for seed in 0..20_000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut draw = || {
                let first = [[127, 0], [169, 254], [10, 0], [203, 0], [239, 1]][random.usize(..5)];
                (Ipv4Addr::new(first[0], first[1], random.u8(..2), random.u8(..3)), random.u16(1..3))
            };
            let ((address, port), granted, network) = (draw(), draw(), draw().0.octets());
            let (closed, is_own) = (random.bool(), random.u8(..4) == 0);
            let none = if closed { "none" } else { "" };
            let text = format!("{none} {}:{}, {}/24", granted.0, granted.1, Ipv4Addr::from(network));
            let egress = Egress::parse(&text).unwrap();
            let is_granted = (address, port) == granted || address.octets()[..3] == network[..3];
            let is_strangers = [10, 203].contains(&address.octets()[0]) && !is_own;
            for spelling in [IpAddr::from(address), address.to_ipv6_mapped().into()] {
                let (target, expected) =
                    (SocketAddr::new(spelling, port), is_granted || is_strangers && !closed);
                let verdict = egress.judge(target, is_own);
                assert_eq!(verdict.is_ok(), expected, "seed {seed}: {target} under {text}");
                if let Err(refusal) = verdict {
                    let advice = egress.explain(refusal, "shop", target);
                    let cured =
                        Egress::parse(advice.rsplit(' ').next().unwrap().trim_end_matches('`')).unwrap();
                    assert_eq!(cured.judge(target, is_own), Ok(()), "seed {seed}: {advice}");
                    assert!(cured.closed == closed && cured.grants.starts_with(&egress.grants), "{advice}");
                }
            }
        }
    }

    #[test]
    fn grants_are_read_as_people_write_them() {
        let egress = Egress::parse("None, DB.example.:5432\r\n[::1]:80 10.1.2.3/8,").unwrap();
        assert_eq!(egress.to_string(), "none,db.example:5432,[::1]:80,10.0.0.0/8");
        for bad in
            ["127.0.0.1", "db", "db:0", "db:70000", "http://db:80", "*.example:80", "10.0.0.256:80", "::1:80"]
        {
            assert!(Egress::parse(bad).unwrap_err().to_string().contains("HOST:PORT"), "{bad}");
        }
    }

    #[tokio::test]
    async fn a_granted_name_opens_its_addresses_on_that_port() {
        let egress = Egress::parse("localhost:5432").unwrap();
        assert_eq!(egress.check(([127, 0, 0, 1], 5432).into()).await.unwrap(), Ok(()));
        for target in [([127, 0, 0, 1], 5433), ([127, 0, 0, 2], 5432)] {
            assert_eq!(egress.check(target.into()).await.unwrap(), Err(Refusal::OwnMachine));
        }
    }
}
