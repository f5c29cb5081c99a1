//! The last step into the sandbox: Landlock, a system-call filter, and no capabilities.
#![allow(unsafe_code)]

use std::{io, os::fd::OwnedFd, path::Path};

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetError,
    RulesetStatus, Scope, path_beneath_rules,
};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};

use crate::{Context, filesystem::SCRATCH, protocol::Confinement};

/// Without it, older kernels slow every filtered process with speculation defences.
pub const FILTER_FLAGS: libc::c_ulong = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;

pub struct Restrictions {
    pub ruleset: Option<OwnedFd>,
    pub filter: Option<Vec<libc::sock_filter>>,
    /// The protections that this kernel lacks.
    pub lacking: Vec<String>,
}

pub fn apply(confinement: &Confinement) -> io::Result<Restrictions> {
    set_no_new_privs(true).step("forbid new privileges")?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .step("drop capabilities")?;
    let mut lacking = Vec::new();
    let consequence = "code can connect to the host's abstract Unix sockets";
    let ruleset = landlock(confinement).map_err(io::Error::other).step("make Landlock's rules")?;
    let status = ruleset.try_clone()?.restrict_self().map_err(io::Error::other).step("apply Landlock")?;
    match status.ruleset {
        RulesetStatus::FullyEnforced => {}
        RulesetStatus::PartiallyEnforced => {
            lacking.push(format!("Landlock scopes (Linux 6.12): {consequence}"))
        }
        RulesetStatus::NotEnforced => lacking.push(format!("Landlock: {consequence}")),
    }
    let filter = filter_system_calls();
    if let Err(error) = &filter {
        lacking.push(format!("seccomp ({error}): code can use the server's kernel keyring"));
    }
    Ok(Restrictions { ruleset: ruleset.into(), filter: filter.ok(), lacking })
}

fn landlock(confinement: &Confinement) -> Result<RulesetCreated, RulesetError> {
    let abi = ABI::V6;
    let scratch = SCRATCH.iter().map(|(_, inside)| Path::new(inside));
    let shared = confinement.writable.iter().map(|(_, inside)| inside.as_path());
    let writable = scratch.chain(shared).chain([Path::new("/dev")]);
    Ruleset::default()
        .handle_access(AccessFs::from_all(abi))?
        .scope(Scope::from_all(abi))?
        .create()?
        .add_rules(path_beneath_rules(["/"], AccessFs::from_read(abi)))?
        .add_rules(path_beneath_rules(writable, AccessFs::from_all(abi)))
}

/// Refuses the keyring, which no namespace covers, and calls that mostly serve to attack the kernel.
fn filter_system_calls() -> io::Result<Vec<libc::sock_filter>> {
    const REFUSED: [libc::c_long; 7] = [
        libc::SYS_keyctl,
        libc::SYS_add_key,
        libc::SYS_request_key,
        libc::SYS_bpf,
        libc::SYS_perf_event_open,
        libc::SYS_userfaultfd,
        libc::SYS_io_uring_setup,
    ];
    /// Offsets in the kernel's `struct seccomp_data`.
    const NUMBER: u32 = 0;
    const ARCHITECTURE: u32 = 4;
    const FIRST_X32_CALL: u32 = 0x4000_0000;
    let native: u32 = match std::env::consts::ARCH {
        "x86_64" => 0xC000_003E,
        "aarch64" => 0xC000_00B7,
        other => return Err(io::Error::other(format!("no filter for {other}"))),
    };

    let instruction = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0, 0);
    let skip_if = |test, value| instruction(libc::BPF_JMP | test, value, 1, 0);
    let skip_unless = |test, value| instruction(libc::BPF_JMP | test, value, 0, 1);
    let refuse = instruction(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0);

    let mut filter = vec![load(ARCHITECTURE), skip_if(libc::BPF_JEQ, native), refuse];
    filter.extend([load(NUMBER), skip_unless(libc::BPF_JGE, FIRST_X32_CALL), refuse]);
    filter.extend(REFUSED.iter().flat_map(|call| [skip_unless(libc::BPF_JEQ, *call as u32), refuse]));
    filter.push(instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0));

    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: `program` describes `filter`, and both outlive the call.
    if unsafe { libc::syscall(libc::SYS_seccomp, mode, FILTER_FLAGS, &raw const program) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(filter)
}
