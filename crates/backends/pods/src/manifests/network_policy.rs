//! The NetworkPolicy of a tenant's function and builder pods.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};
use meitner_limits::{Egress, Grant, METADATA};
use serde_json::{Value, json};

use super::{WORKLOAD, rights};
use crate::{Settings, api::NETWORK_POLICY};

pub(crate) const POLICY: &str = "meitner";
/// A NAT64 gateway takes these addresses to the IPv4 address that they end in.
const NAT64: Ipv6Addr = Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0);

pub(crate) fn object(settings: &Settings, egress: &Egress) -> Value {
    let meitner = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": settings.namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "meitner"}},
    });
    // Agents announce themselves to a port that each replica picks. Nothing else there takes UDP.
    let mut rules = vec![json!({"to": [meitner], "ports": [{"protocol": "UDP"}]})];
    if !egress.closed {
        let refused = if settings.allow_metadata { Vec::new() } else { metadata() };
        let all_but_refused = |any: IpAddr| {
            let except = refused.iter().filter(|it| it.addr().is_ipv4() == any.is_ipv4());
            json!({"ipBlock": {"cidr": format!("{any}/0"), "except": except.map(IpNet::to_string).collect::<Vec<_>>()}})
        };
        // With some network plugins, Cilium for one, an address block matches no pod.
        let pods = [
            json!({"namespaceSelector": {}, "podSelector": workloads("DoesNotExist")}),
            json!({"podSelector": {}}),
        ];
        rules.extend([
            json!({"to": [all_but_refused(Ipv4Addr::UNSPECIFIED.into()), all_but_refused(Ipv6Addr::UNSPECIFIED.into())]}),
            json!({"to": pods}),
            // To anywhere: node-local DNS has a link-local address, and some clouds' DNS that of their metadata.
            json!({"ports": ports(53)}),
        ]);
    }
    rules.extend(egress.grants.iter().filter_map(rule));
    let spec = json!({
        "podSelector": workloads("Exists"),
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": [meitner]}],
        "egress": rules,
    });
    rights::object(NETWORK_POLICY, POLICY, json!({"spec": spec}))
}

fn workloads(operator: &str) -> Value {
    json!({"matchExpressions": [{"key": WORKLOAD, "operator": operator}]})
}

fn ports(port: u16) -> Value {
    json!([{"protocol": "TCP", "port": port}, {"protocol": "UDP", "port": port}])
}

fn metadata() -> Vec<IpNet> {
    let through_nat64 = |network: &IpNet| match network {
        IpNet::V4(four) => {
            let address = Ipv6Addr::from_bits(NAT64.to_bits() | u128::from(four.addr().to_bits()));
            Ipv6Net::new(address, 96 + four.prefix_len()).ok().map(IpNet::V6)
        }
        IpNet::V6(_) => None,
    };
    METADATA.iter().copied().chain(METADATA.iter().filter_map(through_nat64)).collect()
}

/// `None` if a NetworkPolicy cannot say it.
pub(crate) fn rule(grant: &Grant) -> Option<Value> {
    let to = |network: IpNet| json!([{"ipBlock": {"cidr": network.to_string()}}]);
    match grant {
        // Kubernetes refuses IPv4 in the form of IPv6.
        Grant::Network(network) => {
            (network.addr() == network.addr().to_canonical()).then(|| json!({"to": to(*network)}))
        }
        Grant::Address(address) => {
            Some(json!({"to": to(address.ip().to_canonical().into()), "ports": ports(address.port())}))
        }
        Grant::Host(..) => None,
    }
}

/// The policy is only read, as Kubernetes defines it: nothing is sent to any of these addresses.
#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;
    use crate::manifests::merge::items;

    fn rules(egress: &str, allow_metadata: bool) -> Value {
        let settings = Settings { namespace: "meitner".into(), allow_metadata, ..Settings::default() };
        let mut policy = object(&settings, &Egress::parse(egress).unwrap());
        assert_eq!(policy["spec"]["policyTypes"], json!(["Ingress", "Egress"]));
        policy["spec"]["egress"].take()
    }

    /// For an address that is no pod's.
    fn allows(rules: &Value, target: &str) -> bool {
        let target: SocketAddr = target.parse().unwrap();
        let holds = |cidr: &Value| {
            cidr.as_str().is_some_and(|it| it.parse::<IpNet>().unwrap().contains(&target.ip()))
        };
        let is_peer =
            |peer: &Value| holds(&peer["ipBlock"]["cidr"]) && !items(&peer["ipBlock"]["except"]).any(holds);
        let over = |protocol: &str| {
            let is_port = |it: &Value| {
                it["protocol"] == protocol && it.get("port").is_none_or(|it| *it == target.port())
            };
            items(rules).any(|rule| {
                (rule["to"].is_null() || items(&rule["to"]).any(is_peer))
                    && (rule["ports"].is_null() || items(&rule["ports"]).any(is_port))
            })
        };
        assert_eq!(over("TCP"), over("UDP"), "{target}");
        over("TCP")
    }

    const SPECIAL: [&str; 7] = [
        "169.254.169.254:80",
        "169.254.170.23:80",
        "100.100.100.200:80",
        "168.63.129.16:80",
        "[fd00:ec2::254]:80",
        "[fe80::1]:80",
        "[64:ff9b::169.254.169.254]:80",
    ];
    const ORDINARY: [&str; 5] = [
        "203.0.113.7:443",
        "10.0.0.5:5432",
        "[2001:db8::7]:443",
        "[64:ff9b::203.0.113.7]:443",
        "169.254.20.10:53",
    ];

    #[test]
    fn metadata_is_closed_unless_the_operator_opens_it() {
        for target in SPECIAL {
            assert!(!allows(&rules("", false), target) && allows(&rules("", true), target), "{target}");
        }
        assert!(ORDINARY.iter().all(|target| allows(&rules("", false), target)));
        let granted = rules("169.254.170.23:80", false);
        assert_eq!(SPECIAL.iter().filter(|target| allows(&granted, target)).count(), 1);
    }

    #[test]
    fn of_other_namespaces_no_function_or_builder_is_selected() {
        let rules = rules("", false);
        let peers = items(&rules).flat_map(|rule| items(&rule["to"]));
        let everywhere: Vec<_> = peers.filter(|peer| peer["namespaceSelector"] == json!({})).collect();
        assert_eq!(everywhere, [&json!({"namespaceSelector": {}, "podSelector": workloads("DoesNotExist")})]);
    }

    #[test]
    fn none_leaves_only_the_grants() {
        let closed = rules("none", true);
        assert!(!SPECIAL.iter().chain(&ORDINARY).any(|target| allows(&closed, target)));
        assert_eq!(
            items(&closed).map(|rule| &rule["ports"]).collect::<Vec<_>>(),
            [&json!([{"protocol": "UDP"}])]
        );

        let granted = rules("none,10.0.0.5:5432,[::ffff:10.0.0.6]:80,2001:db8::1/32,db.example:443", false);
        for (target, is_open) in [
            ("10.0.0.5:5432", true),
            ("10.0.0.5:5433", false),
            ("10.0.0.6:80", true),
            ("[2001:db8::7]:1", true),
            ("203.0.113.7:443", false),
        ] {
            assert_eq!(allows(&granted, target), is_open, "{target}");
        }
    }
}
