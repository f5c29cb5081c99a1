//! Running in namespaces.
//!
//! An ordinary user gets the right to mount from a user namespace, so that comes first. Root mounts as
//! itself, since an interpreter may lie in a folder that only root can enter; init then becomes another
//! user, and makes the user namespace last.
#![allow(unsafe_code)]

use std::{
    fs,
    io::{self, PipeWriter},
    os::fd::OwnedFd,
    path::Path,
};

use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetError, Scope,
    path_beneath_rules,
};
use rustix::{
    fs::Mode,
    process::{
        DumpableBehavior, Gid, Pid, Signal, Uid, WaitOptions, getegid, geteuid, kill_process,
        set_dumpable_behavior, waitpid,
    },
    thread::{UnshareFlags, set_thread_groups, set_thread_res_gid, set_thread_res_uid, unshare_unsafe},
};

use crate::{
    Context, Isolator,
    cgroup::{self, Cgroup},
    filesystem, network,
    protocol::{Confinement, Exit, Placement, Plan},
    restrict,
    zygote::ForkRequest,
};
use meitner_packaging::place::{code_path, place_files};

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
            None => enter_user_namespace().step("make a user namespace")?,
        }
        unshare(UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)
            .step("make mount, PID, IPC and UTS namespaces")?;
        if confinement.method.is_brokered() {
            unshare(UnshareFlags::NEWNET).step("make a network namespace")?;
            network::configure()?;
        }
        let host_name = &plan.name.as_bytes()[plan.name.len().saturating_sub(63)..];
        rustix::system::sethostname(host_name).step("set the host name")?;
        filesystem::assemble(plan, confinement)?;
        Ok(Self { plan, confinement, cgroups, fork })
    }
}

impl Isolator for Confined<'_> {
    fn enter(&mut self, broker: Option<OwnedFd>) -> io::Result<()> {
        self.cgroups.iter().try_for_each(Cgroup::join)?;
        cgroup::volunteer_for_oom_kill();
        filesystem::enter(self.plan)?;
        if let Some(fork) = &mut self.fork {
            fork.record_namespaces(&self.cgroups, self.confinement)?;
        }

        let mut has_user_namespace = true;
        if let Some(user) = self.confinement.user {
            become_user(user).step(format_args!("become user {user}"))?;
            // Root can do without it.
            has_user_namespace = enter_user_namespace().is_ok();
        }
        if has_user_namespace {
            // Holds for this namespace alone: the program cannot gain capabilities in one of its own.
            let _ = fs::write("/proc/sys/user/max_user_namespaces", "0");
            self.fork.iter_mut().try_for_each(ForkRequest::record_user_namespace)?;
        }
        let limits = restrict::lower_limits(self.confinement)?;
        let rules = landlock(self.confinement).map_err(io::Error::other).step("make Landlock's rules")?;
        let Some(fork) = &mut self.fork else {
            return restrict::apply(rules, self.confinement.method, broker).map(drop);
        };
        // The fork installs the filter again, and it is that one's calls that the broker gets.
        fork.record_restrictions(&limits, restrict::apply(rules, self.confinement.method, None)?, broker);
        Ok(())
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

/// A second wall behind the mounts, where the kernel has it.
fn landlock(confinement: &Confinement) -> Result<RulesetCreated, RulesetError> {
    let abi = ABI::V6;
    let scratch = filesystem::SCRATCH.iter().map(|(_, inside)| Path::new(inside));
    let shared = confinement.writable.iter().map(|(_, inside)| inside.as_path());
    let writable = scratch.chain(shared).chain([Path::new("/dev")]);
    Ruleset::default()
        .handle_access(AccessFs::from_all(abi))?
        .scope(Scope::from_all(abi))?
        .create()?
        .add_rules(path_beneath_rules(["/"], AccessFs::from_read(abi)))?
        .add_rules(path_beneath_rules(writable, AccessFs::from_all(abi)))
}
