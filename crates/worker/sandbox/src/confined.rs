//! Running in namespaces.
//!
//! An ordinary user gets the right to mount from a user namespace, so that comes first. Root mounts as
//! itself, since an interpreter may lie in a folder that only root can enter; init then becomes another
//! user, and makes the user namespace last.
#![allow(unsafe_code)]

use std::{
    fs,
    io::{self, PipeWriter},
    path::Path,
};

use rustix::{
    fs::Mode,
    process::{
        DumpableBehavior, Gid, Pid, Resource, Rlimit, Signal, Uid, WaitOptions, getegid, geteuid, getrlimit,
        kill_process, set_dumpable_behavior, setrlimit, waitpid,
    },
    thread::{UnshareFlags, set_thread_groups, set_thread_res_gid, set_thread_res_uid, unshare_unsafe},
};

use crate::{
    Context, Isolator,
    cgroup::{self, Cgroup},
    filesystem,
    protocol::{Confinement, Exit, Placement, Plan},
    restrict,
    zygote::ForkRequest,
};
use meitner_packaging::place::{code_path, place_files};

/// A data limit counts what is reserved, such as thread stacks, where a cgroup counts what is used.
const RESERVED_BYTES: u64 = 128 << 20;

pub struct Confined<'a> {
    plan: &'a Plan,
    confinement: &'a Confinement,
    cgroups: Vec<Cgroup>,
    /// Set if a zygote is to fork the program.
    fork: Option<ForkRequest>,
}

impl<'a> Confined<'a> {
    pub fn new(plan: &'a Plan, confinement: &'a Confinement) -> io::Result<Self> {
        if geteuid().is_root() && confinement.user.is_none_or(|user| user == 0) {
            return Err(io::Error::other("the sandbox does not run code as root; give it another user ID"));
        }
        let fork = plan.zygote.as_deref().and_then(|socket| ForkRequest::connect(socket).ok());
        rustix::process::umask(Mode::from_raw_mode(0o022));
        let cgroups = Cgroup::open_all(&confinement.cgroups)?;
        match confinement.user {
            // Opening /dev/stdout checks the pipe's owner.
            Some(user) => std::os::unix::fs::fchown(io::stdout(), Some(user), Some(user))
                .step(format_args!("hand the log to user {user}"))?,
            None => enter_user_namespace().step(
                "make a user namespace (see the sysctls user.max_user_namespaces, \
                 kernel.unprivileged_userns_clone and kernel.apparmor_restrict_unprivileged_userns)",
            )?,
        }
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)
            .step("make mount, PID, IPC and UTS namespaces (in a container, root needs CAP_SYS_ADMIN)")?;
        let host_name = &plan.name.as_bytes()[plan.name.len().saturating_sub(63)..];
        rustix::system::sethostname(host_name).step("set the host name")?;
        filesystem::assemble(plan, confinement)?;
        Ok(Self { plan, confinement, cgroups, fork })
    }
}

impl Isolator for Confined<'_> {
    fn enter(&mut self) -> io::Result<Vec<String>> {
        let mut lacking = Vec::new();
        self.cgroups.iter().try_for_each(Cgroup::join)?;
        cgroup::volunteer_for_oom_kill();
        filesystem::enter(self.plan)?;
        if let Some(fork) = &mut self.fork {
            fork.record_namespaces(&self.cgroups, self.confinement.user)?;
        }

        let mut has_user_namespace = true;
        if let Some(user) = self.confinement.user {
            become_user(user).step(format_args!("become user {user}"))?;
            if let Err(error) = enter_user_namespace() {
                has_user_namespace = false;
                lacking.push(format!("user namespaces ({error}): instances share one user's quotas"));
            }
        }
        if has_user_namespace {
            // Holds for this namespace alone: the program cannot gain capabilities in one of its own.
            let _ = fs::write("/proc/sys/user/max_user_namespaces", "0");
            self.fork.iter_mut().try_for_each(ForkRequest::record_user_namespace)?;
        }
        let mut limits = vec![lower_limit(Resource::Core, 0)?];
        if self.cgroups.is_empty() {
            // Counted for each user namespace.
            limits.push(lower_limit(Resource::Nproc, self.confinement.processes)?);
        }
        if let Some(bytes) = self.confinement.memory_bytes.filter(|_| self.cgroups.is_empty()) {
            limits.push(lower_limit(Resource::Data, bytes.saturating_add(RESERVED_BYTES))?);
        }
        let mut restrictions = restrict::apply(self.confinement)?;
        lacking.append(&mut restrictions.lacking);
        if let Some(fork) = &mut self.fork {
            fork.record_restrictions(&limits, restrictions);
        }
        // The program has init's user ID, but must not read its memory or descriptors.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        Ok(lacking)
    }

    fn fork_from_zygote(&mut self, ready: PipeWriter) -> Result<io::Result<Exit>, PipeWriter> {
        match self.fork.take() {
            Some(fork) => Ok(fork.send_and_wait(self.plan, ready)),
            None => Err(ready),
        }
    }

    fn place(&self, placement: &Placement) -> io::Result<()> {
        let target = code_path(Path::new("/"), placement.environment_version);
        filesystem::mount_code(&placement.code, &target, self.confinement.user)?;
        // Relative to the stage: the program's own view of these folders is read-only.
        place_files(Path::new(""), &self.plan.namespace, &placement.secrets, &placement.config_maps)
    }

    fn end(&mut self, init: Pid) {
        // The kernel ends the whole PID namespace before init can be reaped.
        let _ = kill_process(init, Signal::KILL);
        let _ = waitpid(Some(init), WaitOptions::empty());
    }
}

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: the descriptor table is not among the things unshared.
    Ok(unsafe { unshare_unsafe(flags) }?)
}

/// The user keeps its IDs, so nothing is root inside and running a program drops all capabilities.
fn enter_user_namespace() -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

fn become_user(id: u32) -> io::Result<()> {
    let (user, group) = (Uid::from_raw(id), Gid::from_raw(id));
    set_thread_groups(&[])?;
    set_thread_res_gid(group, group, group)?;
    set_thread_res_uid(user, user, user)?;
    // The change made /proc/self root's, and the ID maps are written there.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// Returns the limit as it was set.
fn lower_limit(resource: Resource, value: u64) -> io::Result<(Resource, u64)> {
    let value = getrlimit(resource).maximum.map_or(value, |maximum| maximum.min(value));
    let limit = Rlimit { current: Some(value), maximum: Some(value) };
    setrlimit(resource, limit).step(format_args!("limit {resource:?}"))?;
    Ok((resource, value))
}
