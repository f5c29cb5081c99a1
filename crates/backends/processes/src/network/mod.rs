//! The server's side of a sandbox's gateway: it applies the address rule, and opens the host's sockets.

mod connections;

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
    sync::Arc,
    time::Duration,
};

use meitner_limits::{Egress, Grant, Limits, Reach, Refusal, reach_of};
use meitner_sandbox::gateway::{Request, Transport, answer, set_source};
use rustix::{
    io::Errno,
    net::{AddressFamily, SocketFlags, SocketType, connect, socket_with, socketpair},
};
use tokio::{io::AsyncReadExt, net::UnixStream, time::Instant};

use self::connections::Connections;
pub use self::connections::TenantConnections;
use crate::{Settings, cgroups::TenantShare};

const DNS_PORT: u16 = 53;
/// Calls to the public listener come from here, so that they are not taken for those of a trusted proxy.
const CALLERS_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
/// A refusal is logged once in this time, for so many targets.
const REMINDER: Duration = Duration::from_secs(10);
const LOGGED_TARGETS: usize = 32;

/// What all tenants share.
pub struct HostNetwork {
    connections: Connections,
    public_listener: Option<SocketAddr>,
    /// For a tenant that has no limits of its own.
    default_limits: Limits,
}

impl HostNetwork {
    pub fn new(settings: &Settings) -> Self {
        let (public_listener, default_limits) = (settings.public_listener, settings.default_limits.clone());
        Self { connections: Connections::new(settings.sockets), public_listener, default_limits }
    }
}

/// What one instance or build may reach.
pub struct Access {
    pub tenant: Arc<TenantShare>,
    pub machine: Arc<HostNetwork>,
    /// For a build, the operator's indexes and proxies.
    pub sources: Vec<Grant>,
}

/// The server's end, and the supervisor's.
pub fn channel() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    Ok((UnixStream::from_std(ours.into())?, theirs))
}

impl Access {
    /// Answers until the supervisor is gone. It asks one thing at a time.
    pub async fn serve(&self, mut channel: UnixStream, log: &(dyn Fn(&str) + Send + Sync)) -> Option<()> {
        let mut logged = HashMap::new();
        loop {
            let mut packet = [0; 256];
            let length = channel.read(&mut packet).await.ok()?;
            let request: Request = serde_json::from_slice(&packet[..length]).ok()?;
            let outcome = self.open(request).await.map_err(|(error, why)| {
                logged.retain(|_, when: &mut Instant| when.elapsed() < REMINDER);
                if let Some(why) =
                    why.filter(|_| logged.len() < LOGGED_TARGETS && !logged.contains_key(&request))
                {
                    logged.insert(request, Instant::now());
                    let what = if request.transport == Transport::Tcp { "connection" } else { "datagram" };
                    log(&format!("meitner: a {what} to {} was refused: {why}", request.target));
                }
                error
            });
            answer(&channel, &outcome).ok()?;
        }
    }

    /// An error may come with a cause for the log.
    async fn open(&self, Request { transport, target }: Request) -> Result<OwnedFd, (Errno, Option<String>)> {
        let limits = self.tenant.limits.as_ref().map(|limits| limits.current());
        let egress = &limits.as_deref().unwrap_or(&self.machine.default_limits).egress;
        let failed =
            |error: io::Error| (Errno::NETDOWN, Some(format!("its address cannot be checked: {error}")));
        if let Err(refusal) = self.check(egress, transport, target).await.map_err(failed)? {
            // `localhost` has two addresses, and programs try both.
            let twin = SocketAddr::new(other_loopback(target.ip()), target.port());
            let is_first_try =
                target.ip().is_loopback() && matches!(self.check(egress, transport, twin).await, Ok(Ok(())));
            let why = (!is_first_try).then(|| egress.explain(refusal, &self.tenant.namespace, target));
            return Err((Errno::CONNREFUSED, why));
        }
        let family = if target.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let kind = if transport == Transport::Tcp { SocketType::STREAM } else { SocketType::DGRAM };
        let plain = |error| (error, None);
        let socket =
            socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None).map_err(plain)?;
        self.machine
            .connections
            .add(&self.tenant.connections, &socket)
            .map_err(|why| (Errno::ADDRNOTAVAIL, Some(why)))?;
        let target = self.as_caller(&socket, target).map_err(plain)?;
        match connect(&socket, &target) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(plain(error)),
        }
    }

    async fn check(
        &self,
        egress: &Egress,
        transport: Transport,
        target: SocketAddr,
    ) -> io::Result<Result<(), Refusal>> {
        let Err(refusal) = egress.check(target).await? else { return Ok(Ok(())) };
        let has_names = egress.grants.iter().any(|grant| matches!(grant, Grant::Host(..)));
        if target.port() == DNS_PORT && (has_names || !egress.closed) && is_name_server(target.ip()).await {
            return Ok(Ok(()));
        }
        let is_open = transport == Transport::Tcp
            && !egress.closed
            && (self.is_public_listener(target)?
                || Egress { closed: true, grants: self.sources.clone() }.check(target).await?.is_ok());
        Ok(if is_open { Ok(()) } else { Err(refusal) })
    }

    /// Gives a call to the public listener its source, and returns where to connect.
    fn as_caller(&self, socket: &OwnedFd, mut target: SocketAddr) -> Result<SocketAddr, Errno> {
        let address = target.ip().to_canonical();
        if !self.is_public_listener(target).unwrap_or(false) {
            return Ok(target);
        }
        // IPv6 has no second loopback address, but a listener on all addresses takes IPv4 too.
        if address.is_ipv6() && self.machine.public_listener.is_some_and(|it| it.ip().is_unspecified()) {
            target.set_ip(Ipv4Addr::LOCALHOST.to_ipv6_mapped().into());
        }
        match target.ip() {
            IpAddr::V4(_) => set_source(socket, CALLERS_ADDRESS.into())?,
            six if six.to_canonical().is_ipv4() => {
                set_source(socket, CALLERS_ADDRESS.to_ipv6_mapped().into())?
            }
            _ => {}
        }
        Ok(target)
    }

    fn is_public_listener(&self, target: SocketAddr) -> io::Result<bool> {
        let address = target.ip().to_canonical();
        let fits = self.machine.public_listener.filter(|it| it.port() == target.port()).is_some_and(|it| {
            match it.ip() {
                IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.is_ipv4(),
                IpAddr::V6(Ipv6Addr::UNSPECIFIED) => true,
                one => one == address,
            }
        });
        Ok(fits && reach_of(address)? == Reach::Own)
    }
}

fn other_loopback(address: IpAddr) -> IpAddr {
    if address.is_ipv4() { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() }
}

/// Name servers are often on loopback, or share a metadata address.
async fn is_name_server(address: IpAddr) -> bool {
    let settings = tokio::fs::read_to_string("/etc/resolv.conf").await.unwrap_or_default();
    name_servers(&settings).contains(&address.to_canonical())
}

/// As resolv.conf(5) says.
fn name_servers(settings: &str) -> Vec<IpAddr> {
    let server = |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    let servers: Vec<_> = settings.lines().filter_map(server).collect();
    if servers.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { servers }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_servers_are_read_as_the_resolver_does() {
        let settings = "# nameserver 10.0.0.1\nnameserver\t127.0.0.53 # stub\r\nsearch a\nnameserver ::1\n";
        assert_eq!(name_servers(settings), ["127.0.0.53", "::1"].map(|it| it.parse::<IpAddr>().unwrap()));
        assert_eq!(name_servers("options ndots:2"), [Ipv4Addr::LOCALHOST]);
    }
}
