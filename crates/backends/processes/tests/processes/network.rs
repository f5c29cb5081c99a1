//! The address rule, with real sockets. Every target is a mock of the test's own, on loopback or in a
//! network namespace that it made.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpListener, UdpSocket},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use futures::StreamExt;
use meitner_backend::{Instance, LogQuery, TenantBackend};
use meitner_limits::Egress;
use meitner_processes::{SandboxMode, Settings};
use rustix::thread::UnshareFlags;
use serde_json::{Value, json};

use crate::fixture::{Fixture, call_json, loaded};

const REFUSED: &str = "ECONNREFUSED";

/// Echoes on one port, by TCP and UDP, until the tests end.
struct Mock {
    address: SocketAddr,
    visits: Arc<AtomicUsize>,
}

impl Mock {
    fn at(host: &str) -> Self {
        let host: IpAddr = host.parse().unwrap();
        let both = |_| {
            let listener = TcpListener::bind((host, 0)).unwrap();
            Some((UdpSocket::bind(listener.local_addr().unwrap()).ok()?, listener))
        };
        let (datagrams, listener) = (0..100).find_map(both).unwrap();
        let mock = Self { address: listener.local_addr().unwrap(), visits: Arc::default() };
        let (by_tcp, by_udp) = (mock.visits.clone(), mock.visits.clone());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                by_tcp.fetch_add(1, SeqCst);
                thread::spawn(move || io::copy(&mut &stream, &mut &stream));
            }
        });
        thread::spawn(move || {
            let mut bytes = [0; 64];
            while let Ok((length, sender)) = datagrams.recv_from(&mut bytes) {
                by_udp.fetch_add(1, SeqCst);
                datagrams.send_to(&bytes[..length], sender).unwrap();
            }
        });
        mock
    }

    fn probe(&self, name: &str, expected: impl Into<Value>) -> Probe {
        self.probe_as(&self.address.ip().to_string(), name, expected)
    }

    fn probe_as(&self, host: &str, name: &str, expected: impl Into<Value>) -> Probe {
        (json!([name, host, self.address.port()]), expected.into())
    }

    /// Each way to reach it.
    fn probes(&self, expected: impl Into<Value> + Copy) -> [Probe; 3] {
        ["tcp", "udp", "connected_udp"].map(|name| self.probe(name, expected))
    }
}

type Probe = (Value, Value);

async fn fixture(egress: &str, adjust: impl FnOnce(&mut Settings)) -> Fixture {
    let egress = Egress::parse(egress).unwrap();
    let adjust = |settings: &mut Settings| {
        settings.default_limits.egress = egress;
        adjust(settings);
    };
    Fixture::with(SandboxMode::TrustTenants, adjust).await
}

async fn run(
    fixture: &Fixture,
    tenant: &dyn TenantBackend,
    granted: &Mock,
    probes: &[Probe],
) -> Arc<dyn Instance> {
    let (asked, granted): (Vec<_>, _) = (probes.iter().map(|it| &it.0).collect(), granted.address);
    let mocks = json!({"granted": [granted.ip(), granted.port()], "probes": asked});
    let code = fixture.zip(&[("main.py", include_str!("network.py")), ("mocks.json", &mocks.to_string())]);
    let instance = loaded(tenant, json!({}), code).await;
    let results = call_json(&*instance).await;
    let found: Vec<_> =
        asked.into_iter().cloned().zip(results["results"].as_array().unwrap().clone()).collect();
    let wrong: Vec<_> = found.iter().zip(probes).filter(|(found, expected)| found != expected).collect();
    assert!(wrong.is_empty() && found.len() == probes.len(), "found, and expected: {wrong:?}");
    instance
}

async fn log(tenant: &dyn TenantBackend) -> String {
    let query = LogQuery { function: "hello".to_owned(), tail: 100, follow: false };
    tenant.logs(query).map(|line| line.text + "\n").collect().await
}

pub async fn the_hosts_services_are_refused_unless_granted() {
    let [granted, granted_six, private, private_six, public] =
        ["127.0.0.1", "::1", "127.0.0.1", "::1", "127.0.0.1"].map(Mock::at);
    let grants = format!("{},{}", granted.address, granted_six.address);
    let fixture = fixture(&grants, |settings| settings.public_listener = Some(public.address)).await;
    let mut probes = [
        granted.probes(true),
        granted_six.probes(true),
        private.probes(REFUSED),
        private_six.probes(REFUSED),
    ]
    .concat();
    for host in ["localhost", "0.0.0.0", "::ffff:127.0.0.1"] {
        probes.extend([granted.probe_as(host, "tcp", true), private.probe_as(host, "tcp", REFUSED)]);
    }
    probes.extend([
        public.probe("tcp", true),
        public.probe("udp", REFUSED),
        granted.probe("reconnects", true),
        private.probe("reconnects", REFUSED),
        private.probe("takes_the_brokers_place", "EBUSY"),
        private.probe("fast_opens", "ENOTSUP"),
        private.probe("listens_on_the_host", "EINVAL"),
        private.probe("binds_on_the_host", "EINVAL"),
    ]);
    let tenant = fixture.processes.functions_of("shop");
    // The second may be a fork.
    let _first = run(&fixture, &*tenant, &granted, &probes).await;
    run(&fixture, &*tenant, &granted, &probes).await;
    assert_eq!([private.visits.load(SeqCst), private_six.visits.load(SeqCst)], [0, 0]);
    let log = log(&*tenant).await;
    let cure = format!("`meitner tenant set shop --egress '{grants},{}'`", private.address);
    for what in ["connection", "datagram"] {
        let start = format!("meitner: a {what} to {} was refused", private.address);
        assert!(log.lines().any(|line| line.starts_with(&start) && line.ends_with(&cure)), "{log}");
    }
    assert!(!log.contains(&format!(":{} was refused", granted.address.port())), "{log}");
}

pub async fn sockets_behave_as_on_the_host() {
    let [granted, taken] = ["127.0.0.1"; 2].map(Mock::at);
    let fixture = fixture(&granted.address.to_string(), |_| ()).await;
    let habits = ["keeps_its_settings", "watched_before_connect", "with_asyncio", "amid_signals"];
    let mut probes = Vec::from(habits.map(|name| granted.probe(name, true)));
    let own = ["serves_itself", "serves_itself_by_udp", "serves_itself_by_path"];
    probes.extend(own.map(|name| taken.probe(name, true)));
    probes.extend([taken.probe_as("::1", "serves_itself", true), granted.probe("serves_itself", true)]);
    let tenant = fixture.processes.functions_of("shop");
    let _first = run(&fixture, &*tenant, &granted, &probes).await;
    run(&fixture, &*tenant, &granted, &probes).await;
    assert_eq!(taken.visits.load(SeqCst), 0);
}

pub async fn a_tenants_ports_are_its_own_and_sockets_are_shared() {
    let granted = Mock::at("127.0.0.1");
    let free = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = free.local_addr().unwrap().port();
    // Even a grant of all of loopback leads to the host's, not to another tenant's.
    let fixture = fixture("127.0.0.0/8", |settings| settings.sockets = 16).await;
    let (shop, other) = (fixture.processes.functions_of("shop"), fixture.processes.functions_of("other"));
    let listen = (json!(["keeps_listening", "0.0.0.0", port]), true.into());
    let _shop = run(&fixture, &*shop, &granted, &[listen.clone(), granted.probe("holds", 8)]).await;
    free.set_nonblocking(true).unwrap();
    // Bound but not listening, so that no other test takes the port.
    rustix::net::shutdown(&free, rustix::net::Shutdown::Read).unwrap();
    let visit = (json!(["tcp", "127.0.0.1", port]), REFUSED.into());
    // A tenant of its own, since a closed socket may be counted a moment longer. Half of 7 or of 8 is 4.
    run(&fixture, &*fixture.processes.functions_of("visitor"), &granted, &[visit]).await;
    run(&fixture, &*other, &granted, &[listen, granted.probe("holds", 4)]).await;
    assert!(log(&*shop).await.contains("has 8 sockets open, which is its share"));
}

/// This thread becomes a host with an address on a LAN, a neighbour there, a container, and a name server on loopback.
pub async fn the_lan_and_dns_are_open_until_the_operator_closes_them() {
    let sh = |script: &str| {
        assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}")
    };
    let join_lan = move |device: &str, number: u8| {
        sh(&format!(
            "ip link set lo up; ip link set {device} up
             ip address add 10.99.0.{number}/24 dev {device}; ip address add fd99::{number}/64 dev {device} nodad"
        ));
    };
    unshare(UnshareFlags::NEWNET | UnshareFlags::NEWNS);
    let host = rustix::thread::gettid().as_raw_pid();
    let neighbour = thread::spawn(move || {
        unshare(UnshareFlags::NEWNET);
        sh(&format!("ip link add far type veth peer name near netns {host}"));
        join_lan("far", 2);
        sh(&format!("ip link add inner type veth peer name docker0 netns {host}; ip link set inner up"));
        sh("ip address add 10.98.0.2/24 dev inner");
        ["10.99.0.2", "fd99::2", "10.98.0.2"].map(Mock::at)
    });
    let [lan, lan_six, container] = neighbour.join().unwrap();
    join_lan("near", 1);
    sh("ip link set docker0 up; ip address add 10.98.0.1/24 dev docker0");
    let settings = tempfile::NamedTempFile::new().unwrap();
    sh(&format!(
        "ip address add 10.99.0.3/24 dev near; echo nameserver 127.0.0.53 > {0}; chmod 644 {0}
         mount --make-rprivate /; mount --bind {0} /etc/resolv.conf",
        settings.path().display()
    ));
    serve_names(UdpSocket::bind("127.0.0.53:53").unwrap());
    let own = ["10.99.0.1", "10.99.0.3", "fd99::1"].map(Mock::at);

    let mut probes = [lan.probes(true), lan_six.probes(true)].concat();
    probes.extend(own.iter().chain([&container]).flat_map(|mock| mock.probes(REFUSED)));
    probes.extend([
        lan.probe_as("host.test", "resolves", "10.99.0.1"),
        own[0].probe_as("host.test", "tcp", REFUSED),
    ]);
    probes.extend([
        lan.probe("sends_from_the_same_port", true),
        lan.probe_as("10.99.0.9", "gives_up_in_time", "EINPROGRESS"),
    ]);
    let open = fixture("", |_| ()).await;
    run(&open, &*open.processes.functions_of("shop"), &lan, &probes).await;

    let closed = fixture(&format!("none,host.test:{}", own[0].address.port()), |_| ()).await;
    let mut probes = [lan.probes(REFUSED), lan_six.probes(REFUSED)].concat();
    probes.push(own[0].probe_as("host.test", "tcp", true));
    run(&closed, &*closed.processes.functions_of("shop"), &lan, &probes).await;
    assert_eq!(own.map(|mock| mock.visits.load(SeqCst)), [1, 0, 0]);
}

#[allow(unsafe_code)]
fn unshare(flags: UnshareFlags) {
    // SAFETY: the descriptor table is not among the things unshared.
    unsafe { rustix::thread::unshare_unsafe(flags) }.unwrap();
}

/// Every name has the IPv4 address 10.99.0.1, and no other.
fn serve_names(socket: UdpSocket) {
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, sender)) = socket.recv_from(&mut query) {
            let (question, is_ipv4) = (&query[12..length], query[length - 3] == 1);
            let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, is_ipv4.into(), 0, 0, 0, 0];
            let record: &[u8] =
                if is_ipv4 { &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 10, 99, 0, 1] } else { &[] };
            socket.send_to(&[&header, question, record].concat(), sender).unwrap();
        }
    });
}
