//! The system-call filter: what is refused, and what is left to the [broker](crate::broker).
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{FromRawFd, OwnedFd},
};

use libc::{c_long, sock_filter};

use crate::protocol::Method;

/// A `sendmsg` with this flag is not brokered, so that a process can hand over the filter's own descriptor.
/// That opens nothing: an unannounced datagram stays in the sandbox's network.
pub const UNBROKERED: libc::c_int = libc::MSG_EOR;
/// The same on all architectures.
pub const SYS_FCHMODAT2: c_long = 452;
/// `setxattrat`. From here on, calls are newer than the lists below.
const FIRST_UNKNOWN_CALL: u32 = 463;
const FIRST_X32_CALL: u32 = 0x4000_0000;

/// The keyring, which no namespace covers, and calls that mostly serve to attack the kernel.
const NEVER: &[c_long] = &[
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_io_uring_setup,
    // It would undo the short time slice that lets neighbours in.
    libc::SYS_sched_setattr,
];
/// These reach the user's other processes and files, and neither Landlock nor the broker judges them.
const NEED_NAMESPACES: &[c_long] = &[
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
    libc::SYS_pidfd_send_signal,
    libc::SYS_ioprio_set,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utime,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_utimes,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_futimesat,
];
const CHANGE_OWNER: &[c_long] = &[
    libc::SYS_fchown,
    libc::SYS_fchownat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
];
const CHANGE_ATTRIBUTES: &[c_long] = &[
    libc::SYS_setxattr,
    libc::SYS_lsetxattr,
    libc::SYS_fsetxattr,
    libc::SYS_removexattr,
    libc::SYS_lremovexattr,
    libc::SYS_fremovexattr,
];
pub const CHANGE_MODE_OR_TIMES: &[c_long] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    SYS_FCHMODAT2,
    libc::SYS_utimensat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chmod,
];
/// The first argument names a process, and 0 the caller or its group.
pub const ACT_ON_PROCESS: &[c_long] = &[
    libc::SYS_kill,
    libc::SYS_tkill,
    libc::SYS_tgkill,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_prlimit64,
    libc::SYS_sched_setaffinity,
    libc::SYS_sched_setscheduler,
    libc::SYS_sched_setparam,
];

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const BROKER: u32 = libc::SECCOMP_RET_USER_NOTIF;

const fn fail(error: libc::c_int) -> u32 {
    libc::SECCOMP_RET_ERRNO | error as u32
}

/// A test of the low 32 bits of the argument with that index, but for `NotNull`.
#[derive(Clone, Copy)]
enum Test {
    Is(u32, libc::c_int),
    IsNot(u32, libc::c_int),
    HasAny(u32, libc::c_int),
    NotNull(u32),
}

pub struct Filter {
    pub code: Vec<sock_filter>,
    pub flags: libc::c_ulong,
}

impl Filter {
    pub fn new(method: Method) -> io::Result<Self> {
        use Test::{HasAny, Is, IsNot, NotNull};
        /// Offsets in the kernel's `struct seccomp_data`.
        const NUMBER: u32 = 0;
        const ARCHITECTURE: u32 = 4;
        let native: u32 = match std::env::consts::ARCH {
            "x86_64" => 0xC000_003E,
            "aarch64" => 0xC000_00B7,
            other => return Err(io::Error::other(format!("no filter for {other}"))),
        };
        let has_namespaces = method != Method::Landlock;
        // Without the first flag, older kernels slow every filtered process with speculation defences.
        let listener = if method.is_brokered() { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER } else { 0 };
        let mut filter = Self { code: Vec::new(), flags: libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW | listener };
        let missing = give(fail(libc::ENOSYS));
        let first_refused = if has_namespaces { FIRST_X32_CALL } else { FIRST_UNKNOWN_CALL };
        filter.code.extend([load(ARCHITECTURE), jump(libc::BPF_JEQ, native, 1, 0), missing]);
        filter.code.extend([load(NUMBER), jump(libc::BPF_JGE, first_refused, 0, 1), missing]);
        filter.rule(NEVER, &[], fail(libc::ENOSYS));
        // It could fill the disk between two checks of a build's share. Programs then write, as on NFS.
        filter.rule(&[libc::SYS_fallocate], &[], fail(libc::EOPNOTSUPP));

        // Some other families, such as vsock, know no namespaces.
        let mut families =
            [libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK].map(|it| (Is(0, it), ALLOW)).to_vec();
        families.push((IsNot(0, libc::AF_UNIX), fail(libc::EAFNOSUPPORT)));
        // Such a socket can send to any path, with no `connect`.
        families.extend((!has_namespaces).then_some((HasAny(1, libc::SOCK_DGRAM), fail(libc::EACCES))));
        filter.rule(&[libc::SYS_socket, libc::SYS_socketpair], &families, ALLOW);
        if !method.is_brokered() {
            filter.code.push(give(ALLOW));
            return Ok(filter);
        }

        // Once the broker is gone, a newer filter's listener would get its calls.
        let listens = HasAny(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as libc::c_int);
        filter.rule(&[libc::SYS_seccomp], &[(listens, fail(libc::EBUSY))], ALLOW);
        filter.rule(&[libc::SYS_connect, libc::SYS_listen], &[], BROKER);
        // It would connect.
        let fast_open = |flags| (HasAny(flags, libc::MSG_FASTOPEN), fail(libc::EOPNOTSUPP));
        let datagram = if has_namespaces { BROKER } else { ALLOW };
        filter.rule(&[libc::SYS_sendto], &[fast_open(3), (NotNull(4), datagram)], ALLOW);
        filter.rule(&[libc::SYS_sendmsg], &[fast_open(2), (HasAny(2, UNBROKERED), ALLOW)], datagram);
        filter.rule(&[libc::SYS_sendmmsg], &[fast_open(3)], datagram);
        if has_namespaces {
            filter.rule(&[libc::SYS_bind], &[], BROKER);
        } else {
            filter.stand_in_for_namespaces();
        }
        filter.code.push(give(ALLOW));
        Ok(filter)
    }

    fn stand_in_for_namespaces(&mut self) {
        use Test::{Is, IsNot};
        const F_SETOWN_EX: libc::c_int = 15;
        /// FIOSETOWN and SIOCSPGRP, which aim signals; FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR.
        const IOCTLS: [libc::c_int; 4] = [0x8901, 0x8902, 0x4008_6602, 0x401c_5820];
        let refuse = fail(libc::EPERM);
        self.rule(NEED_NAMESPACES, &[], fail(libc::ENOSYS));
        // Archivers expect it to work. Without capabilities it could not change the owner anyway.
        self.rule(CHANGE_OWNER, &[], fail(0));
        self.rule(CHANGE_ATTRIBUTES, &[], fail(libc::EOPNOTSUPP));
        self.rule(CHANGE_MODE_OR_TIMES, &[], BROKER);
        self.rule(ACT_ON_PROCESS, &[(Is(0, 0), ALLOW)], BROKER);
        self.rule(&[libc::SYS_setpriority], &[(IsNot(0, 0), refuse), (IsNot(1, 0), refuse)], ALLOW);
        self.rule(&[libc::SYS_fcntl], &[libc::F_SETOWN, F_SETOWN_EX].map(|it| (Is(1, it), refuse)), ALLOW);
        self.rule(&[libc::SYS_ioctl], &IOCTLS.map(|it| (Is(1, it), refuse)), ALLOW);
    }

    /// For each of `calls`, the first test that holds decides.
    fn rule(&mut self, calls: &[c_long], tests: &[(Test, u32)], otherwise: u32) {
        // Both architectures are little-endian.
        let low = |argument: u32| 16 + 8 * argument;
        let mut block = Vec::new();
        for &(test, action) in tests {
            let mut step = |offset, kind, value: libc::c_int, negated: bool| {
                let skip = jump(kind, value as u32, negated.into(), (!negated).into());
                block.extend([load(offset), skip, give(action)]);
            };
            match test {
                Test::Is(argument, value) => step(low(argument), libc::BPF_JEQ, value, false),
                Test::IsNot(argument, value) => step(low(argument), libc::BPF_JEQ, value, true),
                Test::HasAny(argument, bits) => step(low(argument), libc::BPF_JSET, bits, false),
                Test::NotNull(argument) => {
                    step(low(argument), libc::BPF_JEQ, 0, true);
                    step(low(argument) + 4, libc::BPF_JEQ, 0, true);
                }
            }
        }
        block.push(give(otherwise));
        for (index, call) in calls.iter().enumerate() {
            let later = (calls.len() - 1 - index) as u8;
            self.code.push(jump(
                libc::BPF_JEQ,
                *call as u32,
                later,
                if later == 0 { block.len() as u8 } else { 0 },
            ));
        }
        self.code.extend(block);
    }

    /// Returns the descriptor on which brokered calls arrive, if there are any.
    pub fn install(&self) -> io::Result<Option<OwnedFd>> {
        let program = libc::sock_fprog { len: self.code.len() as u16, filter: self.code.as_ptr().cast_mut() };
        let mode = libc::SECCOMP_SET_MODE_FILTER;
        // SAFETY: `program` describes the code, which the kernel only reads.
        let result = unsafe { libc::syscall(libc::SYS_seccomp, mode, self.flags, &raw const program) };
        if result < 0 {
            return Err(io::Error::last_os_error());
        }
        let has_listener = self.flags & libc::SECCOMP_FILTER_FLAG_NEW_LISTENER != 0;
        // SAFETY: with that flag the result is a new descriptor.
        Ok(has_listener.then(|| unsafe { OwnedFd::from_raw_fd(result as i32) }))
    }
}

fn load(offset: u32) -> sock_filter {
    sock_filter { code: (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16, jt: 0, jf: 0, k: offset }
}

fn jump(test: u32, value: u32, if_true: u8, if_false: u8) -> sock_filter {
    sock_filter { code: (libc::BPF_JMP | test) as u16, jt: if_true, jf: if_false, k: value }
}

fn give(action: u32) -> sock_filter {
    sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: action }
}
