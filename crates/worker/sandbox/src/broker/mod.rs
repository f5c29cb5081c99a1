//! The supervisor's part in the program's system calls, by seccomp's user notification.
//!
//! The program's network has no way out. When it connects by TCP, the broker gets a socket on the host's
//! network from the server and puts it in place of the program's, so data flows at the host's speed. UDP is
//! relayed, since a socket of the host's could send anywhere.
//!
//! Between a check and the kernel's own reading, another thread can change a call's memory or descriptors.
//! So the broker itself makes every `connect`, `bind` and `listen`, on its own copies. It lets a call
//! proceed only where it judged registers alone, or where cheating gains nothing.

mod address;
mod call;
mod epoll;
mod files;
mod processes;
mod sockets;
mod tcp;
mod udp;

use std::{
    collections::VecDeque,
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    rc::Rc,
    time::{Duration, Instant},
};

use rustix::{
    io::{Errno, Result},
    net::{
        AddressFamily, SocketFlags, SocketType, socketpair,
        sockopt::{Timeout, socket_error, socket_timeout},
    },
};

pub use self::sockets::Surroundings;
use self::{call::Call, sockets::Sockets};
use crate::{
    Context, descriptors,
    filter::{ACT_ON_PROCESS, CHANGE_MODE_OR_TIMES},
    gateway::Gateway,
};

enum Outcome {
    Done,
    /// The kernel carries the call out.
    Proceed,
    /// The result is this socket's, once it has connected.
    Await(OwnedFd),
    /// It would have held up the supervisor.
    Again,
}

struct Connecting {
    call: Call,
    socket: OwnedFd,
    deadline: Option<Instant>,
}

pub struct Broker {
    /// The host's `/proc`.
    processes: Rc<File>,
    /// Until the program has sent its filter's descriptor here.
    handover: Option<OwnedFd>,
    calls: Option<Rc<OwnedFd>>,
    sockets: Sockets,
    /// Each of these holds one of the program's threads, which bounds them.
    connecting: Vec<Connecting>,
    postponed: VecDeque<Call>,
}

impl Broker {
    /// Called before the root changes. Also returns the socket to which the filter's descriptor must be sent.
    pub fn new(gateway: OwnedFd, surroundings: Surroundings) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let broker = Self {
            processes: File::open("/proc").step("open /proc")?.into(),
            handover: Some(ours),
            calls: None,
            sockets: Sockets::new(Gateway(gateway), surroundings)?,
            connecting: Vec::new(),
            postponed: VecDeque::new(),
        };
        Ok((broker, theirs))
    }

    /// What to poll, and for how long at most.
    pub fn interests(&self) -> (impl Iterator<Item = (RawFd, libc::c_short)>, Option<Duration>) {
        let readable = self.handover.iter().chain(self.calls.as_deref()).chain(self.sockets.udp.sockets());
        let writable = self.connecting.iter().map(|it| (it.socket.as_raw_fd(), libc::POLLOUT));
        let deadlines = self
            .connecting
            .iter()
            .filter_map(|it| Some(it.deadline?.saturating_duration_since(Instant::now())));
        let timeout = deadlines
            .chain(self.sockets.udp.timeout())
            .chain(self.postponed.front().map(|_| Duration::ZERO))
            .min();
        (readable.map(|socket| (socket.as_raw_fd(), libc::POLLIN)).chain(writable), timeout)
    }

    /// `ready` has the descriptors for which the poll reported anything.
    pub fn serve(&mut self, ready: &[libc::pollfd]) {
        let events =
            |socket: &OwnedFd| ready.iter().find(|it| it.fd == socket.as_raw_fd()).map(|it| it.revents);
        for it in self.connecting.extract_if(.., |it| events(&it.socket).is_some()) {
            it.call.answer(socket_error(it.socket).flatten());
        }
        for it in self
            .connecting
            .extract_if(.., |it| it.deadline.is_some_and(|deadline| deadline <= Instant::now()))
        {
            it.call.answer(Err(Errno::INPROGRESS));
        }
        self.sockets.udp.relay(&self.sockets.gateway, |socket| events(socket).is_some());
        if let Some(call) = self.postponed.pop_front().filter(Call::is_waiting) {
            self.take(call);
        }
        if let Some(calls) = self.calls.clone() {
            match events(&calls) {
                Some(events) if events & libc::POLLIN == 0 => self.calls = None,
                Some(_) => {
                    Call::receive(calls, self.processes.clone()).into_iter().for_each(|it| self.take(it))
                }
                None => {}
            }
        }
        if let Some(handover) = self.handover.take_if(|handover| events(handover).is_some()) {
            let calls = descriptors::receive(handover, &mut [0]).ok().and_then(|(_, calls)| calls);
            self.calls = calls.inspect(call::wake_on_same_core).map(Rc::new);
        }
    }

    fn take(&mut self, call: Call) {
        match self.carry_out(&call) {
            Ok(Outcome::Done) => call.answer(Ok(())),
            Ok(Outcome::Proceed) => call.proceed(),
            Ok(Outcome::Await(socket)) => {
                let timeout = socket_timeout(&socket, Timeout::Send).ok().flatten();
                let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                self.connecting.retain(|it| it.call.is_waiting());
                self.connecting.push(Connecting { call, socket, deadline });
            }
            Ok(Outcome::Again) => {
                self.postponed.retain(Call::is_waiting);
                self.postponed.push_back(call);
            }
            Err(error) => call.answer(Err(error)),
        }
    }

    fn carry_out(&mut self, call: &Call) -> Result<Outcome> {
        match call.number {
            libc::SYS_connect => self.sockets.connect(call),
            libc::SYS_bind => self.sockets.bind(call),
            libc::SYS_listen => self.sockets.listen(call),
            number if CHANGE_MODE_OR_TIMES.contains(&number) => files::change(call, self.sockets.writable()),
            number if ACT_ON_PROCESS.contains(&number) => processes::judge(call),
            _ => self.sockets.send(call),
        }
    }
}
