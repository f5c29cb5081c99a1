//! Tenants' shares of the host's outgoing sockets, each of which takes a port and kernel memory.
//!
//! The server never sees a socket close. But an epoll forgets a socket when it does, so one for each tenant
//! holds the true count. That is read only when the count of opened sockets reaches the share.

use std::{
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use meitner_limits::headroom;
use parking_lot::Mutex;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

/// One tenant cannot have all counted again sooner.
const RECOUNT_PAUSE: Duration = Duration::from_millis(250);

pub struct Connections {
    capacity: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tenants: Vec<Weak<Mutex<Ledger>>>,
    /// The sum of the ledgers' counts.
    at_most: u64,
}

#[derive(Default)]
pub struct TenantConnections(Arc<Mutex<Ledger>>);

#[derive(Default)]
struct Ledger {
    /// Set while the tenant is in the list.
    epoll: Option<OwnedFd>,
    at_most: u64,
    recounted: Option<Instant>,
}

impl Connections {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, state: Mutex::default() }
    }

    /// The error says why the socket must not be used.
    pub fn add(&self, tenant: &TenantConnections, socket: &OwnedFd) -> Result<(), String> {
        let mut state = self.state.lock();
        let is_full = |state: &State| {
            headroom(tenant.0.lock().at_most, self.capacity.saturating_sub(state.at_most)) == 0
        };
        if is_full(&state) && tenant.0.lock().recounted.is_none_or(|when| when.elapsed() >= RECOUNT_PAUSE) {
            state.recount();
            tenant.0.lock().recounted = Some(Instant::now());
        }
        let (is_full, mut ledger) = (is_full(&state), tenant.0.lock());
        if is_full {
            let count = ledger.at_most;
            return Err(format!(
                "the tenant has {count} sockets open, which is its share of the machine's; close some"
            ));
        }
        let mut watch = || {
            let epoll = match &mut ledger.epoll {
                Some(epoll) => epoll,
                none => {
                    let epoll = none.insert(epoll::create(CreateFlags::CLOEXEC)?);
                    state.tenants.push(Arc::downgrade(&tenant.0));
                    epoll
                }
            };
            io::Result::Ok(epoll::add(epoll, socket, EventData::new_u64(0), EventFlags::ONESHOT)?)
        };
        watch().map_err(|error| format!("the server cannot count its socket: {error}"))?;
        ledger.at_most += 1;
        state.at_most += 1;
        Ok(())
    }
}

impl State {
    fn recount(&mut self) {
        self.at_most = 0;
        self.tenants.retain(|ledger| {
            let Some(ledger) = ledger.upgrade() else { return false };
            let mut ledger = ledger.lock();
            let path = ledger.epoll.as_ref().map(|epoll| format!("/proc/self/fdinfo/{}", epoll.as_raw_fd()));
            if let Some(Ok(entries)) = path.map(fs::read_to_string) {
                ledger.at_most = entries.matches("tfd:").count() as u64;
            }
            self.at_most += ledger.at_most;
            if ledger.at_most == 0 {
                ledger.epoll = None;
            }
            ledger.epoll.is_some()
        });
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn a_tenant_gets_half_of_what_the_others_leave_and_closed_sockets_are_free_again() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let connections = Connections::new(24);
            let mut tenants: [(TenantConnections, Vec<OwnedFd>); 3] = Default::default();
            for _ in 0..300 {
                let free = 24 - tenants.iter().map(|(_, open)| open.len()).sum::<usize>();
                let (tenant, open) = &mut tenants[random.usize(..3)];
                if random.u8(..8) == 0 {
                    open.truncate(random.usize(..=open.len()));
                    continue;
                }
                tenant.0.lock().recounted = None;
                let socket = UnixDatagram::unbound().unwrap().into();
                let is_added = connections.add(tenant, &socket).is_ok();
                assert_eq!(is_added, open.len() < (open.len() + free).div_ceil(2), "seed {seed}");
                open.extend(is_added.then_some(socket));
            }
        }
    }
}
