//! Asking a zygote, which has already done the slow part of a start, to fork into the sandbox.
//! Init records each step by which it entered the sandbox, and the fork repeats them.
//! The other side is `environments/python/meitner_env/forking.py`.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, PipeWriter, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
};

use rustix::process::Resource;
use serde::Serialize;

use crate::{
    Context,
    cgroup::Cgroup,
    descriptors,
    filter::UNBROKERED,
    protocol::{Confinement, Exit, Plan, encode},
    restrict::Restrictions,
};

/// A place in the list of descriptors that comes with the steps.
type Descriptor = usize;

#[derive(Default, Serialize)]
struct Steps {
    namespaces_before_fork: Vec<Descriptor>,
    cgroups: Vec<Descriptor>,
    namespaces: Vec<Descriptor>,
    user: Option<u32>,
    namespaces_as_user: Vec<Descriptor>,
    limits: Vec<(u32, u64)>,
    landlock: Option<Landlock>,
    seccomp: Seccomp,
    working_folder: PathBuf,
    variables: BTreeMap<String, String>,
    output: Descriptor,
    ready: Descriptor,
}

#[derive(Serialize)]
struct Landlock {
    call: libc::c_long,
    ruleset: Descriptor,
}

#[derive(Default, Serialize)]
struct Seccomp {
    call: libc::c_long,
    mode: libc::c_uint,
    flags: libc::c_ulong,
    filter: Vec<(u16, u8, u8, u32)>,
    /// Where to send the descriptor that the call returns, with these flags.
    broker: Option<Descriptor>,
    send_flags: libc::c_int,
}

pub struct ForkRequest {
    zygote: UnixStream,
    steps: Steps,
    descriptors: Vec<OwnedFd>,
}

impl ForkRequest {
    pub fn connect(socket: &Path) -> io::Result<Self> {
        let (folder, name) = socket.parent().zip(socket.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        // The path itself may be too long for a socket.
        let folder = File::open(folder)?;
        let short = Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name);
        Ok(Self { zygote: UnixStream::connect(short)?, steps: Steps::default(), descriptors: Vec::new() })
    }

    /// Called with the new root in place, and before the change of user.
    pub fn record_namespaces(&mut self, cgroups: &[Cgroup], confinement: &Confinement) -> io::Result<()> {
        for cgroup in cgroups {
            let procs_file = self.add(cgroup.procs_file()?);
            self.steps.cgroups.push(procs_file);
        }
        self.steps.namespaces_before_fork = vec![self.namespace("pid")?];
        self.steps.namespaces = vec![self.namespace("mnt")?, self.namespace("ipc")?, self.namespace("uts")?];
        if confinement.method.is_brokered() {
            let network = self.namespace("net")?;
            self.steps.namespaces.push(network);
        }
        self.steps.user = confinement.user;
        Ok(())
    }

    pub fn record_user_namespace(&mut self) -> io::Result<()> {
        let namespace = self.namespace("user")?;
        match self.steps.user {
            Some(_) => self.steps.namespaces_as_user.push(namespace),
            // It is what gives an ordinary user the right to enter the others.
            None => self.steps.namespaces_before_fork.insert(0, namespace),
        }
        Ok(())
    }

    pub fn record_restrictions(
        &mut self,
        limits: &[(Resource, u64)],
        restrictions: Restrictions,
        broker: Option<OwnedFd>,
    ) {
        self.steps.limits = limits.iter().map(|(resource, value)| (*resource as u32, *value)).collect();
        self.steps.landlock = (restrictions.ruleset)
            .map(|ruleset| Landlock { call: libc::SYS_landlock_restrict_self, ruleset: self.add(ruleset) });
        self.steps.seccomp = Seccomp {
            call: libc::SYS_seccomp,
            mode: libc::SECCOMP_SET_MODE_FILTER,
            flags: restrictions.filter.flags,
            filter: restrictions
                .filter
                .code
                .iter()
                .map(|step| (step.code, step.jt, step.jf, step.k))
                .collect(),
            broker: broker.map(|broker| self.add(broker)),
            send_flags: UNBROKERED,
        };
    }

    /// Returns when the fork has ended.
    pub fn send_and_wait(mut self, plan: &Plan, ready: PipeWriter) -> io::Result<Exit> {
        self.steps.working_folder.clone_from(&plan.working_folder);
        self.steps.variables.clone_from(&plan.variables);
        self.steps.output = self.add(io::stdout().as_fd().try_clone_to_owned()?);
        self.steps.ready = self.add(ready);
        // SAFETY: no handler is set. The kernel now reaps the orphans that the program leaves to init.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        self.send().step("reach the process that forks instances")?;
        self.descriptors.clear();

        let mut exit = String::new();
        let _ = BufReader::new(&self.zygote).read_line(&mut exit);
        // No reply means that the zygote was stopped.
        Ok(serde_json::from_str(&exit).unwrap_or(Exit::Stopped))
    }

    fn send(&mut self) -> io::Result<()> {
        let line = encode(&self.steps)?;
        let descriptors: Vec<_> = self.descriptors.iter().map(AsFd::as_fd).collect();
        let sent = descriptors::send(&self.zygote, &line, &descriptors)?;
        self.zygote.write_all(&line[sent..])
    }

    fn namespace(&mut self, kind: &str) -> io::Result<Descriptor> {
        let file =
            File::open(format!("/proc/self/ns/{kind}")).step(format_args!("open the {kind} namespace"))?;
        Ok(self.add(file))
    }

    fn add(&mut self, descriptor: impl Into<OwnedFd>) -> Descriptor {
        self.descriptors.push(descriptor.into());
        self.descriptors.len() - 1
    }
}
