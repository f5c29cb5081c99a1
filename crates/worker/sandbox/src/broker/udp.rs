//! Relaying UDP. A socket in the sandbox's network stands in for each destination, and each sender gets a
//! socket of the host's that is connected to it.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use rustix::{
    io::{Errno, Result},
    net::{
        RecvFlags, SendFlags, SocketType, bind, getpeername, recv, recvfrom, send, sendto,
        sockopt::{set_ipv6_freebind, set_socket_reuseaddr},
    },
};

use super::{address::plain, call::Call, sockets::new_socket};
use crate::{
    gateway::{Gateway, Transport},
    network,
};

/// Past these, the one that was used longest ago goes.
const MAX_DESTINATIONS: usize = 256;
const MAX_FLOWS: usize = 256;
/// Each flow holds one of the host's ports, and resolvers take a new one for each question.
const IDLE: Duration = Duration::from_secs(120);
const IDLE_DNS: Duration = Duration::from_secs(10);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(5);
/// From one socket before the others get their turn.
const BATCH: usize = 32;

#[derive(Default)]
pub struct Relay {
    destinations: BTreeMap<SocketAddr, Destination>,
    /// By destination and sender. One with no sender was opened for the next.
    flows: BTreeMap<(SocketAddr, Option<SocketAddr>), Flow>,
}

struct Destination {
    socket: OwnedFd,
    made: Instant,
    /// `None` until a datagram is sent to it.
    used: Option<Instant>,
    /// The last `connect` to it.
    connect: Option<Call>,
}

struct Flow {
    socket: OwnedFd,
    used: Instant,
}

impl Relay {
    /// The server is asked only at the first datagram, since resolvers connect just to sort addresses.
    pub fn connect(&mut self, call: &Call, target: SocketAddr) -> Result<()> {
        if let Some(destination) = self.stand_in(plain(target))? {
            destination.connect = Some(call.clone());
        }
        Ok(())
    }

    pub fn send(&mut self, gateway: &Gateway, target: SocketAddr) -> Result<()> {
        let target = plain(target);
        let is_open = self.flows.range((target, None)..).next().is_some_and(|((it, _), _)| *it == target);
        if self.stand_in(target)?.is_some() && !is_open {
            let socket = gateway.open(Transport::Udp, target)?;
            self.add_flow((target, None), socket);
        }
        Ok(())
    }

    /// Makes way for the program's own `bind`.
    pub fn release(&mut self, wanted: SocketAddr) {
        let is_in_the_way = |target: &SocketAddr| {
            *target == plain(wanted)
                || wanted.ip().is_unspecified()
                    && target.port() == wanted.port()
                    && network::is_own(target.ip())
        };
        self.destinations.retain(|target, _| !is_in_the_way(target));
    }

    pub fn sockets(&self) -> impl Iterator<Item = &OwnedFd> {
        self.destinations.values().map(|it| &it.socket).chain(self.flows.values().map(|it| &it.socket))
    }

    pub fn timeout(&self) -> Option<Duration> {
        (!self.flows.is_empty()).then_some(EXPIRY_INTERVAL)
    }

    pub fn relay(&mut self, gateway: &Gateway, is_ready: impl Fn(&OwnedFd) -> bool) {
        self.flows.retain(|(target, _), flow| {
            flow.used.elapsed() < if target.port() == 53 { IDLE_DNS } else { IDLE }
        });
        let replies: Vec<_> =
            self.flows.iter().filter(|(_, it)| is_ready(&it.socket)).map(|(key, _)| *key).collect();
        let requests: Vec<_> =
            self.destinations.iter().filter(|(_, it)| is_ready(&it.socket)).map(|(key, _)| *key).collect();
        if replies.is_empty() && requests.is_empty() {
            return;
        }
        let mut datagram = vec![0; 1 << 16];
        for key in replies {
            (0..BATCH).try_for_each(|_| self.pass_in(key, &mut datagram));
        }
        for target in requests {
            (0..BATCH).try_for_each(|_| self.pass_out(gateway, target, &mut datagram));
        }
    }

    /// `None` once there is no more.
    fn pass_out(&mut self, gateway: &Gateway, target: SocketAddr, datagram: &mut [u8]) -> Option<()> {
        let destination = self.destinations.get_mut(&target)?;
        let (length, _, sender) = recvfrom(&destination.socket, &mut *datagram, RecvFlags::empty()).ok()?;
        destination.used = Some(Instant::now());
        let key = (target, Some(sender?.try_into().ok()?));
        if !self.flows.contains_key(&key) {
            let spare = self.flows.remove(&(target, None)).map(|flow| flow.socket);
            let Some(socket) = spare.or_else(|| gateway.open(Transport::Udp, target).ok()) else {
                return self.refuse(target);
            };
            self.add_flow(key, socket);
        }
        let flow = self.flows.get_mut(&key)?;
        flow.used = Instant::now();
        // What does not fit is lost, as on any network.
        let _ = send(&flow.socket, &datagram[..length], SendFlags::empty());
        Some(())
    }

    fn pass_in(&mut self, key: (SocketAddr, Option<SocketAddr>), datagram: &mut [u8]) -> Option<()> {
        let flow = self.flows.get_mut(&key)?;
        let length = match recv(&flow.socket, &mut *datagram, RecvFlags::empty()) {
            Ok((length, _)) => length,
            Err(Errno::AGAIN) => return None,
            Err(_) => return self.refuse(key.0),
        };
        flow.used = Instant::now();
        sendto(&self.destinations.get(&key.0)?.socket, &datagram[..length], SendFlags::empty(), &key.1?)
            .ok()
            .map(drop)
    }

    /// Fails the connected sender's next call: with no stand-in, the kernel answers "port unreachable".
    fn refuse(&mut self, target: SocketAddr) -> Option<()> {
        let connect = self.destinations.get_mut(&target)?.connect.clone()?;
        let sender = connect.descriptor(connect.int(0)).ok()?;
        let peer: SocketAddr = getpeername(&sender).ok()??.try_into().ok()?;
        if plain(peer) == target && rustix::net::sockopt::socket_type(&sender) == Ok(SocketType::DGRAM) {
            self.destinations.remove(&target);
            let _ = send(&sender, &[], SendFlags::DONTWAIT);
            let _ = self.connect(&connect, target);
        }
        None
    }

    /// `None` if the program itself has that address.
    fn stand_in(&mut self, target: SocketAddr) -> Result<Option<&mut Destination>> {
        if !self.destinations.contains_key(&target) && target.port() != 0 {
            let (socket, is_own) =
                (new_socket(target.ip(), SocketType::DGRAM)?, network::is_own(target.ip()));
            // The program may have the same port on every address.
            set_socket_reuseaddr(&socket, !is_own)?;
            if target.is_ipv6() {
                set_ipv6_freebind(&socket, true)?;
            }
            match bind(&socket, &target) {
                Err(Errno::ADDRINUSE) if is_own => return Ok(None),
                // A link-local address with no device.
                Err(Errno::INVAL) => return Err(Errno::CONNREFUSED),
                other => other?,
            }
            // A connected socket's sends do not reach the broker, so nothing would bring its stand-in back.
            let worth =
                |it: &Destination| (it.connect.is_some() && it.used.is_some(), it.used.unwrap_or(it.made));
            make_room(&mut self.destinations, MAX_DESTINATIONS, worth);
            self.destinations
                .insert(target, Destination { socket, made: Instant::now(), used: None, connect: None });
        }
        Ok(self.destinations.get_mut(&target))
    }

    fn add_flow(&mut self, key: (SocketAddr, Option<SocketAddr>), socket: OwnedFd) {
        make_room(&mut self.flows, MAX_FLOWS, |it| it.used);
        self.flows.insert(key, Flow { socket, used: Instant::now() });
    }
}

fn make_room<K: Ord + Copy, V, W: Ord>(map: &mut BTreeMap<K, V>, most: usize, worth: impl Fn(&V) -> W) {
    if map.len() >= most
        && let Some((&oldest, _)) = map.iter().min_by_key(|(_, value)| worth(value))
    {
        map.remove(&oldest);
    }
}
