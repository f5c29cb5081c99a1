//! The last steps into the sandbox: resource limits, no capabilities, Landlock and the system-call filter.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    os::fd::{AsFd, OwnedFd},
};

use landlock::RulesetCreated;
use rustix::{
    process::{DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit},
    thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs},
};

use crate::{
    Context, descriptors,
    filter::Filter,
    protocol::{Confinement, Method},
};

/// A data limit counts what is reserved, such as thread stacks, where a cgroup counts what is used.
const RESERVED_BYTES: u64 = 128 << 20;

pub struct Restrictions {
    /// `None` where the kernel has no Landlock.
    pub ruleset: Option<OwnedFd>,
    pub filter: Filter,
}

/// Returns the limits as they were set.
pub fn lower_limits(confinement: &Confinement) -> io::Result<Vec<(Resource, u64)>> {
    let mut limits = vec![(Resource::Core, 0)];
    if confinement.cgroups.is_empty() {
        // Counted for each user namespace, so without one it would count all of the user's processes.
        limits.extend(confinement.method.has_own_root().then_some((Resource::Nproc, confinement.processes)));
        limits.extend(confinement.memory_bytes.map(|it| (Resource::Data, it.saturating_add(RESERVED_BYTES))));
    }
    for (resource, value) in &mut limits {
        *value = getrlimit(*resource).maximum.map_or(*value, |maximum| maximum.min(*value));
        let limit = Rlimit { current: Some(*value), maximum: Some(*value) };
        setrlimit(*resource, limit).step(format_args!("limit {resource:?}"))?;
    }
    Ok(limits)
}

/// Without a `broker`, brokered calls fail.
pub fn apply(rules: RulesetCreated, method: Method, broker: Option<OwnedFd>) -> io::Result<Restrictions> {
    set_no_new_privs(true).step("forbid new privileges")?;
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .step("drop capabilities")?;
    rules.try_clone()?.restrict_self().map_err(io::Error::other).step("apply Landlock")?;
    let filter = Filter::new(method)?;
    let calls =
        filter.install().step("install a seccomp filter (another supervisor may have its notifications)")?;
    if let Some((calls, broker)) = calls.zip(broker) {
        descriptors::send(broker, &[0], &[calls.as_fd()]).step("reach the broker")?;
        drop(calls);
        // Code that finds its first call refused could not say why.
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .step("broker a system call (see kernel.yama.ptrace_scope; a container needs CAP_SYS_PTRACE)")?;
    }
    // The program has init's user ID, but must not read its memory or descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(Restrictions { ruleset: rules.into(), filter })
}
