//! Some event loops, such as Boost.Asio's and Netty's, watch a socket before they connect it. They must
//! watch its replacement.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};

use super::call::{Call, checked};

/// A loop is older than its sockets, so it has a lower number, but for gaps that were filled since.
const SEARCHED_ABOVE: RawFd = 32;
const MOST_SEARCHED: RawFd = 1024;

pub struct Watcher {
    epoll: OwnedFd,
    event: libc::epoll_event,
}

/// The caller's epolls that watch its descriptor `number`.
pub fn watchers(call: &Call, number: RawFd) -> Vec<Watcher> {
    const KCMP_EPOLL_TFD: libc::c_int = 7;
    let thread = call.thread.as_raw_pid();
    let watches = |epoll: &RawFd| {
        // The kernel's `struct kcmp_epoll_slot`.
        let slot = [*epoll as u32, number as u32, 0];
        // SAFETY: the pointer is valid for the call.
        unsafe {
            libc::syscall(
                libc::SYS_kcmp,
                thread,
                thread,
                KCMP_EPOLL_TFD,
                number as libc::c_long,
                slot.as_ptr(),
            ) == 0
        }
    };
    let watcher = |epoll| {
        let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["tfd:", watched, "events:", events, "data:", data, ..] if watched.parse() == Ok(number) => {
                Some((u32::from_str_radix(events, 16).ok()?, u64::from_str_radix(data, 16).ok()?))
            }
            _ => None,
        };
        let (events, data) = call.text(&format!("fdinfo/{epoll}")).ok()?.lines().find_map(entry)?;
        Some(Watcher { epoll: call.descriptor(epoll).ok()?, event: libc::epoll_event { events, u64: data } })
    };
    (0..number.saturating_add(SEARCHED_ABOVE).min(MOST_SEARCHED))
        .filter(watches)
        .filter_map(watcher)
        .collect()
}

impl Watcher {
    /// An entry is known by file and number, so the socket takes that number in this process for a moment.
    pub fn watch(mut self, socket: &OwnedFd, number: RawFd) -> Result<()> {
        let above = number.checked_add(1).ok_or(Errno::BADF)?;
        let epoll = fcntl_dupfd_cloexec(&self.epoll, above)?;
        // It has the number, unless something else does.
        let placed = fcntl_dupfd_cloexec(socket, number)?;
        // SAFETY: this process has one thread, and what held the number is back before anything uses it.
        unsafe {
            let mut add =
                || checked(libc::epoll_ctl(epoll.as_raw_fd(), libc::EPOLL_CTL_ADD, number, &mut self.event));
            if placed.as_raw_fd() == number {
                return add().map(drop);
            }
            let displaced = checked(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, above))? as RawFd;
            let added = checked(libc::dup2(placed.as_raw_fd(), number)).and_then(|_| add());
            libc::dup2(displaced, number);
            libc::close(displaced);
            added.map(drop)
        }
    }
}
