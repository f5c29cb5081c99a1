//! The group of all tenants, and the thread that moves their limits as their use changes.

use std::{
    fs, io,
    path::Path,
    sync::{Arc, Weak},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::process::{Pid, test_kill_process};

use super::{
    group::{Group, remove_tree},
    latency::{self, TenantsWeight},
    own,
    shares::{self, Amounts, is_notable},
    tenant::TenantGroup,
};

const PREFIX: &str = "meitner-";
/// How often the use of all tenants together is read.
const TICK: Duration = Duration::from_millis(200);
/// While that stays the same, passes over all tenants come further apart the longer they take.
const QUIET_INTERVAL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
const QUIET_PAUSE_FACTOR: u32 = 200;
/// How long a group's last processes may take to end.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(300);

/// Dropping it ends the thread, and removes the groups that are empty.
pub struct Tree {
    pub(super) shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

pub struct Shared {
    pub all: Group,
    pub capacity: Amounts,
    /// The limit of the server's own cgroups.
    pub millicores: Option<u64>,
    /// Never held over a system call, so async code may take it.
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    tenants: Vec<Weak<TenantGroup>>,
    removals: Vec<(Group, Instant)>,
    is_pass_due: bool,
    is_closed: bool,
}

impl Tree {
    /// The error gives the cause and the cure.
    pub fn create() -> Result<Self, String> {
        let own = own::delegated()?;
        own.folders().into_iter().for_each(remove_stale);
        latency::shorten_time_slices();
        // Holds the server's process ID, by which a later server knows a stale one.
        let all = own.child(&format!("{PREFIX}{}-{:08x}", std::process::id(), fastrand::u32(..)));
        let (capacity, millicores) = (shares::capacity(own::budget(&own)), own.ceiling().millicores);
        let shared = Shared { all, capacity, millicores, state: Mutex::default(), changed: Condvar::new() };
        let mut tree = Self { shared: Arc::new(shared), thread: None };
        tree.start().map_err(|error| error.to_string())?;
        Ok(tree)
    }

    fn start(&mut self) -> io::Result<()> {
        let shared = Arc::clone(&self.shared);
        shared.all.create()?;
        shared.all.enable_controllers()?;
        shared.all.kill_at_memory_limit();
        shared.all.limit_memory(shared.capacity.memory)?;
        shared.all.limit_processes(shared.capacity.processes)?;
        self.thread = Some(thread::Builder::new().name("cgroups".to_owned()).spawn(move || shared.run())?);
        Ok(())
    }

    pub fn has_cpu(&self) -> bool {
        self.shared.all.cpu.is_some()
    }

    /// What the operator should know if tenants' processor time cannot be shared out.
    pub fn lack_of_cpu(&self) -> Option<String> {
        let cure = match (self.shared.all.is_v2, rustix::process::geteuid().is_root()) {
            (true, false) => {
                "add Delegate=cpu under [Service] with `sudo systemctl edit user@.service`, and reboot"
            }
            _ => "start the machine with `systemd.unified_cgroup_hierarchy=1` on the kernel's command line",
        };
        let consequence = "a tenant can take the others' processor time, and no CPU limit holds";
        (!self.has_cpu()).then(|| format!("the cpu controller ({cure}): {consequence}"))
    }

    /// Has the tenants' limits applied now.
    pub fn wake(&self) {
        self.shared.change(|state| state.is_pass_due = true);
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.shared.change(|state| state.is_closed = true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
        self.shared.all.remove();
    }
}

impl Shared {
    /// What no tenant holds.
    pub fn free(&self) -> Amounts {
        let (all, held) = (self.capacity, self.all.held().unwrap_or_default());
        Amounts {
            memory: all.memory.saturating_sub(held.memory),
            processes: all.processes.saturating_sub(held.processes),
        }
    }

    pub fn follow(&self, tenant: &Arc<TenantGroup>) {
        self.change(|state| state.tenants.push(Arc::downgrade(tenant)));
    }

    pub fn remove_soon(&self, group: Group) {
        self.change(|state| state.removals.push((group, Instant::now() + REMOVAL_TIMEOUT)));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_one();
    }

    fn run(&self) {
        let (mut state, mut passes) = (self.state.lock(), Passes::default());
        let (mut removals, mut weight) = (Vec::new(), TenantsWeight::new());
        while !state.is_closed {
            state.tenants.retain(|tenant| tenant.strong_count() > 0);
            removals.append(&mut state.removals);
            let (tenants, is_due) = (state.tenants.clone(), std::mem::take(&mut state.is_pass_due));
            // Unlocked, also because dropping a tenant's last handle takes the lock.
            MutexGuard::unlocked(&mut state, || {
                removals.retain(|(group, deadline)| !group.remove() && Instant::now() < *deadline);
                if !tenants.is_empty() {
                    passes.make_if_needed(self, &tenants, is_due);
                    weight.update(&self.all, TICK / 2);
                }
            });
            if state.is_pass_due || state.is_closed || !state.removals.is_empty() {
                continue;
            }
            if state.tenants.is_empty() && removals.is_empty() {
                self.changed.wait(&mut state);
            } else {
                self.changed.wait_for(&mut state, TICK);
            }
        }
    }
}

/// The last pass over all tenants.
#[derive(Default)]
struct Passes {
    free: Amounts,
    ended: Option<Instant>,
    took: Duration,
}

impl Passes {
    fn make_if_needed(&mut self, shared: &Shared, tenants: &[Weak<TenantGroup>], is_due: bool) {
        let pause = self.ended.map_or(Duration::MAX, |ended| ended.elapsed());
        if !is_due && pause < TICK {
            return;
        }
        let (began, free) = (Instant::now(), shared.free());
        let has_moved =
            is_notable(free.memory, self.free.memory) || is_notable(free.processes, self.free.processes);
        if is_due
            || has_moved
            || pause >= (self.took * QUIET_PAUSE_FACTOR).clamp(QUIET_INTERVAL.0, QUIET_INTERVAL.1)
        {
            tenants.iter().filter_map(Weak::upgrade).for_each(|tenant| tenant.update(free));
            *self = Self { free, ended: Some(Instant::now()), took: began.elapsed() };
        }
    }
}

/// A server that is killed leaves its groups behind, empty.
fn remove_stale(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split_once('-')?.0.parse().ok());
        let is_gone = |pid| test_kill_process(pid) == Err(rustix::io::Errno::SRCH);
        if owner.and_then(Pid::from_raw).is_some_and(is_gone) {
            remove_tree(&entry.path());
        }
    }
}
