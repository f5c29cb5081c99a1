//! The group of one instance or build.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use meitner_backend::{Problem, Usage};
use meitner_limits::Limit;
use parking_lot::Mutex;

use super::{
    TenantGroup,
    group::{Group, least},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProgramLimits {
    pub memory_bytes: Option<u64>,
    pub millicores: Option<u64>,
    /// Processes and threads together.
    pub processes: u64,
}

/// The memory limit at which a program was killed, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Own(u64),
    TenantLimit(u64),
    TenantShare(u64),
    Machine,
}

impl Shortage {
    /// Completes "ran out of memory".
    pub fn limit(self) -> String {
        match self {
            Self::Own(bytes) => format!("at its limit of {} MiB", bytes >> 20),
            Self::TenantLimit(bytes) => {
                format!("at the tenant's limit (meitner/max-memory is {})", Limit::Memory.format(bytes))
            }
            Self::TenantShare(bytes) => {
                format!("at the tenant's share of {} MiB, half of what other tenants leave", bytes >> 20)
            }
            Self::Machine => "as the machine had none left".to_owned(),
        }
    }

    /// Adds the cure for a limit that is not the program's own.
    pub fn with_tenants_cure(self, problem: Problem, namespace: &str) -> Problem {
        let (Self::TenantLimit(bytes) | Self::TenantShare(bytes)) = self else {
            return problem.continued(". Use less, or ask the operator for more");
        };
        let command =
            format!("meitner tenant set {namespace} --max-memory {}Mi", ((bytes >> 20) * 2).max(256));
        problem.continued(". Use less, or have an operator allow more").cured_by(command)
    }
}

/// Removed when it is dropped and its processes are gone.
pub struct ProgramGroup {
    pub tenant: Arc<TenantGroup>,
    pub(super) group: Group,
    limits: Mutex<ProgramLimits>,
    /// Set if the server killed it, and not the kernel.
    killed_at: OnceLock<Shortage>,
}

impl ProgramGroup {
    pub(super) fn create(
        tenant: Arc<TenantGroup>,
        id: &str,
        limits: ProgramLimits,
        cpu_ceiling: Option<u64>,
    ) -> io::Result<Self> {
        let group = tenant.group.child(id);
        let program = Self { tenant, group, limits: Mutex::new(limits), killed_at: OnceLock::new() };
        program.group.create()?;
        program.group.limit_processes(limits.processes)?;
        limits.memory_bytes.map_or(Ok(()), |bytes| program.group.limit_memory(bytes))?;
        program.apply_cpu_limit(cpu_ceiling)?;
        Ok(program)
    }

    pub fn join_files(&self) -> Vec<PathBuf> {
        self.group.join_files()
    }

    /// Replaces the limits that are given. A program that holds more memory than that is killed.
    pub fn change_limits(&self, memory_bytes: Option<u64>, millicores: Option<u64>) -> io::Result<()> {
        if let Some(bytes) = memory_bytes {
            self.limits.lock().memory_bytes = memory_bytes;
            match self.group.limit_memory(bytes) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => self.kill(Shortage::Own(bytes)),
                other => other?,
            }
        }
        if millicores.is_some() {
            let state = self.tenant.state.lock();
            self.limits.lock().millicores = millicores;
            self.apply_cpu_limit(self.tenant.cpu_ceiling(&state))?;
        }
        Ok(())
    }

    pub fn usage(&self) -> Usage {
        Usage { memory_bytes: self.group.memory_held().unwrap_or(0), cpu_time: self.group.cpu_time() }
    }

    /// `None` if none of its processes was killed for memory.
    pub fn shortage(&self) -> Option<Shortage> {
        if self.was_killed() || !self.group.had_oom_kill() {
            return self.killed_at.get().copied();
        }
        let own = self.limits.lock().memory_bytes;
        if let Some(bytes) = own.filter(|bytes| self.group.has_reached(*bytes)) {
            return Some(Shortage::Own(bytes));
        }
        let tenant = self.tenant.state.lock();
        Some(if self.tenant.group.has_reached(tenant.applied.memory) {
            tenant.shortage
        } else {
            Shortage::Machine
        })
    }

    pub(super) fn apply_cpu_limit(&self, ceiling: Option<u64>) -> io::Result<()> {
        let own = self.limits.lock().millicores;
        if own.is_some() { self.group.limit_cpu(least(own, ceiling)) } else { Ok(()) }
    }

    pub(super) fn kill(&self, shortage: Shortage) {
        self.killed_at.get_or_init(|| shortage);
        self.group.kill();
    }

    pub(super) fn was_killed(&self) -> bool {
        self.killed_at.get().is_some()
    }
}

impl Drop for ProgramGroup {
    fn drop(&mut self) {
        self.tenant.tree.remove_soon(self.group.clone());
    }
}
