//! A TCP `connect`: the program's socket is replaced by one that is already connecting.
#![allow(unsafe_code)]

use std::{
    net::SocketAddr,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::{
    fs::{OFlags, fcntl_getfl, fcntl_setfl},
    io::{Errno, Result},
    net::{getpeername, sockopt::socket_error},
};

use super::{Outcome, call::Call, epoll, sockets::option};

/// States, as the first byte of `struct tcp_info` gives them.
const SYN_SENT: u8 = 2;
const CLOSE: u8 = 7;
/// What programs set before they connect.
const OPTIONS: [(libc::c_int, libc::c_int); 9] = [
    (libc::SOL_SOCKET, libc::SO_KEEPALIVE),
    (libc::SOL_SOCKET, libc::SO_LINGER),
    (libc::SOL_SOCKET, libc::SO_RCVTIMEO),
    (libc::SOL_SOCKET, libc::SO_SNDTIMEO),
    (libc::IPPROTO_TCP, libc::TCP_NODELAY),
    (libc::IPPROTO_TCP, libc::TCP_KEEPIDLE),
    (libc::IPPROTO_TCP, libc::TCP_KEEPINTVL),
    (libc::IPPROTO_TCP, libc::TCP_KEEPCNT),
    (libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT),
];

pub fn connect(
    call: &Call,
    socket: OwnedFd,
    target: SocketAddr,
    open: impl FnOnce() -> Result<OwnedFd>,
) -> Result<Outcome> {
    let flags = fcntl_getfl(&socket)?;
    let unfinished = |socket, error| {
        if flags.contains(OFlags::NONBLOCK) { Err(error) } else { Ok(Outcome::Await(socket)) }
    };
    // Programs call again to learn how it went, and so does a restart after a signal.
    match option(&socket, libc::IPPROTO_TCP, libc::TCP_INFO).map_or(CLOSE, |([state], _)| state) {
        CLOSE => socket_error(&socket)??,
        SYN_SENT => return unfinished(socket, Errno::ALREADY),
        _ => {
            let peer = getpeername(&socket).ok().flatten().and_then(|peer| peer.try_into().ok());
            return if peer == Some(target) { Ok(Outcome::Done) } else { Err(Errno::ISCONN) };
        }
    }
    let (replacement, number) = (open()?, call.int(0));
    for (level, name) in OPTIONS {
        if let Ok((value, length)) = option::<16>(&socket, level, name)
            && value != [0; 16]
        {
            // SAFETY: the kernel gave the length, within `value`.
            unsafe { libc::setsockopt(replacement.as_raw_fd(), level, name, value.as_ptr().cast(), length) };
        }
    }
    fcntl_setfl(&replacement, flags)?;
    let watchers = if flags.contains(OFlags::NONBLOCK) { epoll::watchers(call, number) } else { Vec::new() };
    call.replace(number, &replacement)?;
    watchers.into_iter().try_for_each(|watcher| watcher.watch(&replacement, number))?;
    unfinished(replacement, Errno::INPROGRESS)
}
