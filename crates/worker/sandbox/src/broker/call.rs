//! One system call that waits for the broker, and the way to its process.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    rc::Rc,
};

use rustix::{
    fs::{Mode, OFlags, openat},
    io::{Errno, Result},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

#[derive(Clone)]
pub struct Call {
    pub number: libc::c_long,
    pub arguments: [u64; 6],
    pub thread: Pid,
    id: u64,
    calls: Rc<OwnedFd>,
    processes: Rc<File>,
}

/// The error of a call to `libc` that returned `result`.
pub fn checked(result: impl TryInto<usize>) -> Result<usize> {
    result.try_into().map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Makes the switch between program and broker quicker, from Linux 6.6.
pub fn wake_on_same_core(calls: &OwnedFd) {
    const SYNC_WAKE_UP: libc::c_ulong = 1;
    // SAFETY: the argument is a number.
    unsafe { libc::ioctl(calls.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
}

impl Call {
    /// `None` if a signal has ended the call meanwhile.
    pub fn receive(calls: Rc<OwnedFd>, processes: Rc<File>) -> Option<Self> {
        // SAFETY: it holds only numbers, and the kernel wants it zeroed.
        let mut notice: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the request's number holds the size of `notice`.
        checked(unsafe { libc::ioctl(calls.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice) })
            .ok()?;
        let (number, thread) = (notice.data.nr.into(), Pid::from_raw(notice.pid as i32)?);
        Some(Self { number, arguments: notice.data.args, thread, id: notice.id, calls, processes })
    }

    /// An argument of C's type `int`.
    pub fn int(&self, index: usize) -> i32 {
        self.arguments[index] as i32
    }

    pub fn is_waiting(&self) -> bool {
        self.request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &self.id).is_ok()
    }

    pub fn answer(self, result: Result<()>) {
        self.respond(result.err().map_or(0, |error| -error.raw_os_error()), 0);
    }

    pub fn proceed(self) {
        self.respond(0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
    }

    /// Up to `length` bytes: it stops at a page that is not there.
    pub fn read_some(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: length };
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: length };
        // SAFETY: `local` describes `bytes`, and `remote` is read in the other process.
        let count =
            checked(unsafe { libc::process_vm_readv(self.thread.as_raw_pid(), &local, 1, &remote, 1, 0) })?;
        bytes.truncate(count);
        self.confirm(bytes)
    }

    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        Some(self.read_some(address, length)?).filter(|bytes| bytes.len() == length).ok_or(Errno::FAULT)
    }

    /// The open file that the caller has at `number`.
    pub fn descriptor(&self, number: RawFd) -> Result<OwnedFd> {
        let process = pidfd_open(self.thread, PidfdFlags::empty()).or_else(|_| {
            let leader = self.field("status", "Tgid:")?.parse().ok().and_then(Pid::from_raw);
            pidfd_open(leader.ok_or(Errno::SRCH)?, PidfdFlags::empty())
        })?;
        pidfd_getfd(process, number, PidfdGetfdFlags::empty())
    }

    /// [`Self::descriptor`], while the call waits.
    pub fn argument_descriptor(&self, index: usize) -> Result<OwnedFd> {
        self.confirm(self.descriptor(self.int(index))?)
    }

    /// Puts `file` in place of the caller's descriptor `number`.
    pub fn replace(&self, number: RawFd, file: &OwnedFd) -> Result<()> {
        let flags = u32::from_str_radix(&self.field(&format!("fdinfo/{number}"), "flags:")?, 8);
        let addition = libc::seccomp_notif_addfd {
            id: self.id,
            flags: libc::SECCOMP_ADDFD_FLAG_SETFD as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: number as u32,
            newfd_flags: flags.map_err(|_| Errno::IO)? & libc::O_CLOEXEC as u32,
        };
        self.request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &addition)
    }

    pub fn working_folder(&self) -> Result<OwnedFd> {
        self.confirm(self.open("cwd", OFlags::PATH)?)
    }

    /// The text of a file in the caller's folder of `/proc`.
    pub fn text(&self, file: &str) -> Result<String> {
        let mut bytes = Vec::with_capacity(2048);
        let read = io::Read::read_to_end(&mut File::from(self.open(file, OFlags::RDONLY)?), &mut bytes);
        read.map(|_| String::from_utf8_lossy(&bytes).into_owned()).map_err(|_| Errno::IO)
    }

    fn field(&self, file: &str, name: &str) -> Result<String> {
        let text = self.text(file)?;
        text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned())).ok_or(Errno::IO)
    }

    fn open(&self, file: &str, flags: OFlags) -> Result<OwnedFd> {
        let path = format!("{}/{file}", self.thread.as_raw_pid());
        openat(&*self.processes, path, flags | OFlags::CLOEXEC, Mode::empty())
    }

    /// Only while the call waits does the thread's ID still mean the caller.
    fn confirm<T>(&self, found: T) -> Result<T> {
        self.is_waiting().then_some(found).ok_or(Errno::SRCH)
    }

    fn respond(&self, error: i32, flags: u32) {
        // It fails if the caller no longer waits.
        let response = libc::seccomp_notif_resp { id: self.id, val: 0, error, flags };
        let _ = self.request(libc::SECCOMP_IOCTL_NOTIF_SEND, &response);
    }

    fn request<T>(&self, kind: libc::Ioctl, argument: &T) -> Result<()> {
        // SAFETY: each caller gives the type of its `kind`, which the kernel only reads.
        checked(unsafe { libc::ioctl(self.calls.as_raw_fd(), kind, std::ptr::from_ref(argument)) }).map(drop)
    }
}
