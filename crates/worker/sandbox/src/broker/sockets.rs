//! `connect`, `bind`, `listen` and sends to an address, for sockets of every kind.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsRawFd, OwnedFd},
    path::PathBuf,
};

use rustix::{
    fs::{Mode, OFlags},
    io::{Errno, Result},
    net::{
        AddressFamily, SocketAddrUnix, SocketFlags, SocketType, ipproto, socket_with,
        sockopt::{ipv6_v6only, set_socket_reuseaddr, socket_domain, socket_protocol},
    },
    process::{Gid, Uid, fchdir},
    thread::{
        CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_res_gid, set_thread_res_uid,
    },
};

use super::{
    Outcome,
    address::{
        covers, destination, family, family_of, internet_address, is_bound_to, local_address, plain,
        read_address,
    },
    call::{Call, checked},
    files, tcp,
    udp::Relay,
};
use crate::{
    gateway::{Gateway, Transport},
    network,
};

/// The kernel sends no more in one `sendmmsg`.
const MAX_MESSAGES: usize = 1024;
const MAX_LISTENERS: usize = 256;
/// How long a `connect` on the program's behalf may hold up the supervisor.
const CONNECT_TIMEOUT: libc::timeval = libc::timeval { tv_sec: 0, tv_usec: 10_000 };

pub enum Surroundings {
    /// The supervisor shares the program's root and network. `user` is the program's, if not its own.
    Namespaces {
        user: Option<u32>,
    },
    Host {
        writable: Vec<PathBuf>,
    },
}

pub struct Sockets {
    pub gateway: Gateway,
    pub udp: Relay,
    surroundings: Surroundings,
    /// Tells the supervisor's network namespace from others.
    namespace: [u8; 8],
    /// On the host's network, the last addresses at which the program has listened.
    listeners: VecDeque<SocketAddr>,
}

impl Sockets {
    pub fn new(gateway: Gateway, surroundings: Surroundings) -> io::Result<Self> {
        extern "C" fn interrupt(_: libc::c_int) {}
        // SAFETY: the handler does nothing. Without SA_RESTART it ends the system call that is waiting.
        checked(unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = interrupt as *const () as usize;
            libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut())
        })?;
        let namespace = namespace_of(&new_socket(Ipv4Addr::LOCALHOST.into(), SocketType::DGRAM)?)?;
        Ok(Self { gateway, udp: Relay::default(), surroundings, namespace, listeners: VecDeque::new() })
    }

    pub fn connect(&mut self, call: &Call) -> Result<Outcome> {
        let (socket, address) =
            (call.argument_descriptor(0)?, read_address(call, call.arguments[1], call.int(2))?);
        let domain = socket_domain(&socket)?;
        if domain == AddressFamily::UNIX {
            return self.connect_to_path(call, &socket, &address);
        }
        let is_internet = [AddressFamily::INET, AddressFamily::INET6].contains(&domain);
        match (socket_protocol(&socket)?.filter(|_| is_internet), destination(&address)) {
            (Some(ipproto::TCP | ipproto::MPTCP), Some(target)) if family_of(target.ip()) == domain => {
                return tcp::connect(call, socket, target, || self.open_stream(target));
            }
            // Only to disconnect is harmless.
            (Some(ipproto::TCP | ipproto::MPTCP), _) if family(&address) != Some(libc::AF_UNSPEC) => {
                return Err(Errno::AFNOSUPPORT);
            }
            (Some(ipproto::UDP), Some(target)) if self.has_namespaces() => self.udp.connect(call, target)?,
            // Some others, such as SMC, fall back to TCP.
            (Some(other), Some(_)) if other != ipproto::UDP => return Err(Errno::PROTONOSUPPORT),
            _ => {}
        }
        connect_briefly(&socket, &address)
    }

    pub fn bind(&mut self, call: &Call) -> Result<Outcome> {
        let (socket, address) = (self.own_socket(call)?, read_address(call, call.arguments[1], call.int(2))?);
        let wanted = internet_address(&address);
        if let Some(wanted) = wanted.filter(|_| socket_protocol(&socket) == Ok(Some(ipproto::UDP))) {
            self.udp.release(wanted);
            // It may send to the same port elsewhere, for which a socket of the relay must be bound.
            if wanted.ip().is_unspecified() && wanted.port() != 0 {
                set_socket_reuseaddr(&socket, true)?;
            }
        }
        // SAFETY: the pointer and the length describe `address`.
        let bind = || {
            checked(unsafe { libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) })
        };
        match self.as_program(call, bind) {
            // A signal restarted the call after the broker had made it.
            Err(Errno::INVAL) if wanted.is_some_and(|wanted| is_bound_to(&socket, wanted)) => {
                Ok(Outcome::Done)
            }
            result => result.map(|_| Outcome::Done),
        }
    }

    pub fn listen(&mut self, call: &Call) -> Result<Outcome> {
        let socket = self.own_socket(call)?;
        self.as_program(call, || rustix::net::listen(&socket, call.int(1)))?;
        if let Some(address) = local_address(&socket).filter(|_| !self.has_namespaces()) {
            self.listeners.truncate(MAX_LISTENERS);
            self.listeners.push_front(address);
            if address.ip() == Ipv6Addr::UNSPECIFIED && ipv6_v6only(&socket) == Ok(false) {
                self.listeners.push_front((Ipv4Addr::UNSPECIFIED, address.port()).into());
            }
        }
        Ok(Outcome::Done)
    }

    /// Prepares the way for the datagrams. One whose address is changed afterwards goes nowhere.
    pub fn send(&mut self, call: &Call) -> Result<Outcome> {
        let (header_bytes, count) = match call.number {
            libc::SYS_sendto => {
                return self.prepare(call, call.arguments[4], call.int(5)).map(|()| Outcome::Proceed);
            }
            libc::SYS_sendmsg => (size_of::<libc::msghdr>(), 1),
            _ => (size_of::<libc::mmsghdr>(), (call.int(2) as u32 as usize).min(MAX_MESSAGES)),
        };
        // The kernel says best what is wrong with a call.
        let headers = call.read_some(call.arguments[1], header_bytes * count).unwrap_or_default();
        for header in headers.chunks_exact(header_bytes) {
            if let Some((name, rest)) = header.split_first_chunk()
                && let Some(length) = rest.first_chunk()
            {
                self.prepare(call, u64::from_ne_bytes(*name), i32::from_ne_bytes(*length))?;
            }
        }
        Ok(Outcome::Proceed)
    }

    fn prepare(&mut self, call: &Call, address: u64, length: i32) -> Result<()> {
        let address = (address != 0).then(|| read_address(call, address, length).ok()).flatten();
        address.as_deref().and_then(destination).map_or(Ok(()), |target| self.udp.send(&self.gateway, target))
    }

    /// Where the program may change files, if it has no mount namespace.
    pub fn writable(&self) -> &[PathBuf] {
        match &self.surroundings {
            Surroundings::Host { writable } => writable,
            Surroundings::Namespaces { .. } => &[],
        }
    }

    fn has_namespaces(&self) -> bool {
        matches!(self.surroundings, Surroundings::Namespaces { .. })
    }

    /// The call's socket, unless it is one of the host's: a port there is not the program's to take.
    fn own_socket(&self, call: &Call) -> Result<OwnedFd> {
        let socket = call.argument_descriptor(0)?;
        (namespace_of(&socket)? == self.namespace).then_some(socket).ok_or(Errno::INVAL)
    }

    /// The program's own listener comes before one of the host's at the same address.
    fn open_stream(&self, target: SocketAddr) -> Result<OwnedFd> {
        let plain = plain(target);
        let is_listening = || {
            let trial = new_socket(plain.ip(), SocketType::STREAM)?;
            set_socket_reuseaddr(&trial, true)?;
            Result::Ok(rustix::net::bind(&trial, &plain) == Err(Errno::ADDRINUSE))
        };
        let is_own = match self.has_namespaces() {
            true => network::is_own(plain.ip()) && is_listening()?,
            false => plain.ip().is_loopback() && self.listeners.iter().any(|it| covers(*it, plain)),
        };
        if !is_own {
            return self.gateway.open(Transport::Tcp, target);
        }
        let socket = new_socket(target.ip(), SocketType::STREAM)?;
        match rustix::net::connect(&socket, &target) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error),
        }
    }

    fn connect_to_path(&self, call: &Call, socket: &OwnedFd, address: &[u8]) -> Result<Outcome> {
        let Surroundings::Host { writable } = &self.surroundings else {
            return self.as_program(call, || connect_briefly(socket, address));
        };
        // An abstract name is an empty path here, and is refused.
        let path = address.get(2..).and_then(|path| path.split(|byte| *byte == 0).next()).unwrap_or_default();
        let file = files::own_file(call, libc::AT_FDCWD, path, OFlags::empty(), writable)?;
        let link = SocketAddrUnix::new(files::link_to(&file))?;
        briefly(|| rustix::net::connect(socket, &link))
    }

    /// Acts in the program's working folder and with no more rights, so that a path means what it does there.
    fn as_program<T>(&self, call: &Call, act: impl FnOnce() -> Result<T>) -> Result<T> {
        let Surroundings::Namespaces { user } = self.surroundings else { return act() };
        let (stage, folder) =
            (rustix::fs::open(".", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?, call.working_folder()?);
        let own = capabilities(None)?;
        let become_user = |id| {
            set_thread_res_gid(None, Gid::from_raw(id), None)?;
            set_thread_res_uid(None, Uid::from_raw(id), None)
        };
        let result = fchdir(folder)
            .and_then(|()| user.map_or(Ok(()), become_user))
            .and_then(|()| {
                set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..own })
            })
            .and_then(|()| act());
        let restored = set_capabilities(None, own).and_then(|()| user.map_or(Ok(()), |_| become_user(0)));
        // Code and Secrets are placed relative to the stage, so it must not go on anywhere else.
        if restored.and_then(|()| fchdir(stage)).is_err() {
            std::process::abort();
        }
        result
    }
}

fn connect_briefly(socket: &OwnedFd, address: &[u8]) -> Result<Outcome> {
    // SAFETY: the pointer and the length describe `address`.
    briefly(|| {
        checked(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) })
    })
}

/// The program decides whether its socket blocks, so only a timer can bound the wait.
fn briefly<T>(connect: impl FnOnce() -> Result<T>) -> Result<Outcome> {
    let set_timer = |period| {
        let timer = libc::itimerval { it_interval: period, it_value: period };
        // SAFETY: the pointer is valid for the call.
        checked(unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) })
    };
    set_timer(CONNECT_TIMEOUT)?;
    let result = connect();
    set_timer(libc::timeval { tv_sec: 0, tv_usec: 0 })?;
    match result {
        Err(Errno::INTR) => Ok(Outcome::Again),
        // The latter when a signal restarted the call after the broker had made it.
        Ok(_) | Err(Errno::ISCONN) => Ok(Outcome::Done),
        Err(error) => Err(error),
    }
}

/// It does not block.
pub fn new_socket(address: IpAddr, kind: SocketType) -> Result<OwnedFd> {
    socket_with(family_of(address), kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}

/// The start of an option's value, and its length.
pub fn option<const N: usize>(
    socket: &OwnedFd,
    level: libc::c_int,
    name: libc::c_int,
) -> Result<([u8; N], u32)> {
    let (mut value, mut length) = ([0; N], N as u32);
    // SAFETY: the pointer and the length describe `value`.
    checked(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut length)
    })?;
    Ok((value, length))
}

fn namespace_of(socket: &OwnedFd) -> Result<[u8; 8]> {
    option(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE).map(|(cookie, _)| cookie)
}
