//! One tenant's group, which its instances and builds share.

use std::{
    cmp::Reverse,
    io,
    path::PathBuf,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use meitner_backend::{Problem, Reason};
use meitner_limits::{Limit, Limits, TenantLimits};
use meitner_tenancy::Tenant;
use parking_lot::Mutex;

use super::{
    ProgramGroup, ProgramLimits, Shortage, Tree,
    group::{Group, least},
    shares::{Amounts, is_notable, share},
    tree::Shared,
};
use crate::{machine_problem, network::TenantConnections};

/// Holds the supervisors and the zygote, so that starts and teardowns count as the tenant's.
const SUPERVISORS: &str = "supervisors";
/// Against 100 for each instance: however many of those spin, they can be stopped.
const SUPERVISORS_WEIGHT: u64 = 1000;
/// With less room, a start would only get a running instance killed.
const ROOM_TO_START: Amounts = Amounts { memory: 32 << 20, processes: 16 };
const CPU_SAMPLE: Duration = Duration::from_millis(900);

/// A tenant's part in the tree, also while it has no group.
pub struct TenantShare {
    pub namespace: String,
    pub limits: Option<Arc<TenantLimits>>,
    pub connections: TenantConnections,
    /// Whether its Namespace names a memory limit, as opposed to taking the server's default.
    names_memory: Box<dyn Fn() -> bool + Send + Sync>,
    group: Mutex<Weak<TenantGroup>>,
    stops: AtomicUsize,
}

pub struct TenantGroup {
    pub(super) tree: Arc<Shared>,
    pub(super) group: Group,
    owner: Arc<TenantShare>,
    /// Held while its files, or its programs' CPU limits, are written.
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    /// The limits in force.
    pub applied: Amounts,
    /// What sets the memory limit.
    pub shortage: Shortage,
    millicores: Option<u64>,
    cpu_sample: (Instant, Duration),
    programs: Vec<Weak<ProgramGroup>>,
}

impl TenantShare {
    pub fn of(tenant: &Tenant, defaults: &Limits) -> Arc<Self> {
        let (limits, namespace) = (TenantLimits::of(tenant, defaults), tenant.namespace());
        let names_memory = Box::new(move || {
            namespace
                .borrow()
                .annotations
                .as_ref()
                .is_some_and(|all| all.contains_key(Limit::Memory.annotation()))
        });
        tenant.shared(|| Self { limits: Some(limits), names_memory, ..Self::without_limits(tenant.name()) })
    }

    pub fn without_limits(namespace: &str) -> Self {
        let (namespace, names_memory) = (namespace.to_owned(), Box::new(|| false));
        Self {
            namespace,
            limits: None,
            connections: Default::default(),
            names_memory,
            group: Mutex::default(),
            stops: AtomicUsize::new(0),
        }
    }

    /// Makes the group of an instance or a build, if the tenant has room for one.
    pub fn admit(
        self: &Arc<Self>,
        tree: &Tree,
        id: &str,
        limits: ProgramLimits,
    ) -> Result<Arc<ProgramGroup>, Problem> {
        if self.limit(Limit::Cpu) == Some(0) {
            return Err(self.over_limit(
                "the tenant may use no processor (meitner/max-cpu is 0). An operator can raise that",
                "--max-cpu 1",
            ));
        }
        if let Some(bytes) = self.limit(Limit::Memory).filter(|bytes| *bytes < 2 * ROOM_TO_START.memory) {
            let why = format!(
                "the tenant's meitner/max-memory is {}, and code needs at least 64Mi. An operator can raise that",
                Limit::Memory.format(bytes)
            );
            return Err(self.over_limit(&why, "--max-memory 256Mi"));
        }
        let tenant = self.group_in(&tree.shared).map_err(machine_problem)?;
        let mut state = tenant.state.lock();
        let held = tenant.apply(&mut state, tree.shared.free()).map_err(machine_problem)?;
        let limit =
            self.limit(Limit::Memory).map_or(state.applied.memory, |set| set.min(state.applied.memory));
        if limit.saturating_sub(held.memory) < ROOM_TO_START.memory {
            let problem = Problem::new(
                Reason::OverLimit,
                format!("there is no memory for a start, {}", state.shortage.limit()),
            );
            return Err(state.shortage.with_tenants_cure(problem, &self.namespace));
        }
        if state.applied.processes.saturating_sub(held.processes) < ROOM_TO_START.processes {
            let message = format!(
                "the tenant has {} processes and threads, which is its share of the machine's; run fewer",
                held.processes
            );
            return Err(Problem::new(Reason::OverLimit, message));
        }
        let program = ProgramGroup::create(Arc::clone(&tenant), id, limits, tenant.cpu_ceiling(&state));
        let program = Arc::new(program.map_err(machine_problem)?);
        state.programs.retain(|program| program.strong_count() > 0);
        state.programs.push(Arc::downgrade(&program));
        Ok(program)
    }

    /// Lifts the CPU limit while `stop` runs, since processes need processor time to end.
    pub async fn unthrottled(&self, tree: Option<&Tree>, stop: impl Future<Output = ()>) {
        struct Stopping<'a>(&'a AtomicUsize);
        impl Drop for Stopping<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        self.stops.fetch_add(1, Relaxed);
        let _stopping = Stopping(&self.stops);
        tree.filter(|_| self.limit(Limit::Cpu).is_some()).into_iter().for_each(Tree::wake);
        stop.await;
    }

    fn limit(&self, limit: Limit) -> Option<u64> {
        self.limits.as_ref()?.get(limit)
    }

    fn set_used(&self, limit: Limit, used: u64) {
        self.limits.iter().for_each(|limits| limits.set_used(limit, used));
    }

    fn over_limit(&self, why: &str, flag: &str) -> Problem {
        Problem::new(Reason::OverLimit, why).cured_by(format!("meitner tenant set {} {flag}", self.namespace))
    }

    fn group_in(self: &Arc<Self>, tree: &Arc<Shared>) -> io::Result<Arc<TenantGroup>> {
        let mut known = self.group.lock();
        if let Some(tenant) = known.upgrade() {
            return Ok(tenant);
        }
        let state = State {
            applied: Amounts::default(),
            shortage: Shortage::Machine,
            millicores: None,
            cpu_sample: (Instant::now(), Duration::ZERO),
            programs: Vec::new(),
        };
        // The last one may not have been removed yet.
        let group = tree.all.child(&format!("{}-{:08x}", self.namespace, fastrand::u32(..)));
        let tenant =
            TenantGroup { tree: Arc::clone(tree), group, owner: Arc::clone(self), state: Mutex::new(state) };
        tenant.group.create()?;
        tenant.group.enable_controllers()?;
        tenant.supervisors().create()?;
        tenant.supervisors().set_cpu_weight(SUPERVISORS_WEIGHT)?;
        let tenant = Arc::new(tenant);
        *known = Arc::downgrade(&tenant);
        tree.follow(&tenant);
        Ok(tenant)
    }
}

impl TenantGroup {
    fn supervisors(&self) -> Group {
        self.group.child(SUPERVISORS)
    }

    pub fn supervisor_join_files(&self) -> Vec<PathBuf> {
        self.supervisors().join_files()
    }

    /// The greatest CPU limit that a program of the tenant can be given.
    pub(super) fn cpu_ceiling(&self, state: &State) -> Option<u64> {
        least(state.millicores, self.tree.millicores)
    }

    /// Moves its limits, and reports its use.
    pub(super) fn update(&self, free: Amounts) {
        let mut state = self.state.lock();
        if let Err(error) = self.apply(&mut state, free) {
            tracing::warn!(tenant = self.owner.namespace, %error, "cannot change a tenant's limits; will retry");
        }
        let (since, before) = state.cpu_sample;
        if since.elapsed() >= CPU_SAMPLE {
            state.cpu_sample = (Instant::now(), self.group.cpu_time());
            let cores = state.cpu_sample.1.saturating_sub(before).div_duration_f64(since.elapsed());
            self.owner.set_used(Limit::Cpu, (cores * 1000.0).round() as u64);
        }
    }

    /// Returns what the tenant holds.
    fn apply(&self, state: &mut State, free: Amounts) -> io::Result<Amounts> {
        // Taken for nothing, it would give a limit below the use.
        let held = self.group.held().ok_or_else(|| io::Error::other("cannot read what the tenant uses"))?;
        self.owner.set_used(Limit::Memory, held.memory);
        let processes = share(held.processes, free.processes, state.applied.processes);
        if is_notable(processes, state.applied.processes) {
            self.group.limit_processes(processes)?;
            state.applied.processes = processes;
        }
        self.apply_cpu_limit(state)?;
        self.apply_memory_limit(state, held.memory, free.memory)?;
        Ok(held)
    }

    fn apply_memory_limit(&self, state: &mut State, held: u64, free: u64) -> io::Result<()> {
        let set = self.owner.limit(Limit::Memory);
        // An operator may grant one tenant more than its share. A default for all only tightens.
        let is_granted = set.is_some() && (self.owner.names_memory)();
        let most = if is_granted { held + free } else { share(held, free, state.applied.memory) };
        let (bytes, is_set) = set.filter(|set| *set <= most).map_or((most, false), |set| (set, true));
        let shortage = match (is_set, is_granted) {
            (true, _) => Shortage::TenantLimit(bytes),
            (_, true) => Shortage::Machine,
            _ => Shortage::TenantShare(bytes),
        };
        if held > bytes {
            // A later pass writes the limit. Now, version 1 would refuse it, and version 2 kill more than it must.
            kill_largest(state, held - bytes, shortage);
        } else if is_notable(bytes, state.applied.memory) || is_set && bytes != state.applied.memory {
            match self.group.limit_memory(bytes) {
                Ok(()) => state.applied.memory = bytes,
                // It has grown since it was read, and a later pass tries again.
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
                Err(error) => return Err(error),
            }
        }
        state.shortage = shortage;
        Ok(())
    }

    fn apply_cpu_limit(&self, state: &mut State) -> io::Result<()> {
        let set = self.owner.limit(Limit::Cpu).filter(|_| self.owner.stops.load(Relaxed) == 0);
        let millicores = set.and_then(|set| least(Some(set), self.tree.millicores));
        if millicores == state.millicores {
            return Ok(());
        }
        // In this order, no child's limit is ever above its parent's.
        self.group.limit_cpu(None)?;
        for program in state.programs.iter().filter_map(Weak::upgrade) {
            program.apply_cpu_limit(least(millicores, self.tree.millicores))?;
        }
        self.group.limit_cpu(millicores)?;
        state.millicores = millicores;
        Ok(())
    }
}

/// For a limit that an operator has set below the use.
fn kill_largest(state: &State, mut excess: u64, shortage: Shortage) {
    let programs = state.programs.iter().filter_map(Weak::upgrade);
    let mut programs: Vec<_> = programs.map(|it| (it.group.memory_held().unwrap_or(0), it)).collect();
    // Those that are ending already come first.
    programs.sort_by_key(|(bytes, program)| Reverse((program.was_killed(), *bytes)));
    for (bytes, program) in programs {
        if excess > 0 {
            program.kill(shortage);
        }
        excess = excess.saturating_sub(bytes);
    }
}

impl Drop for TenantGroup {
    fn drop(&mut self) {
        self.owner.set_used(Limit::Memory, 0);
        self.owner.set_used(Limit::Cpu, 0);
        self.tree.remove_soon(self.group.clone());
    }
}
