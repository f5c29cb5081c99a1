//! The tenants from the start whose routes are not in the tables yet. Their claims and hosts stand meanwhile.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use meitner_tenancy::Tenant;
use parking_lot::RwLock;
use tokio::time::Instant;

use super::{ANY_SEGMENT, ClaimSet, SegmentKey, segment_key};
use crate::matching::Claim;

/// From when the listener opens. After it, a tenant that is stuck counts as removed until it has loaded.
const MAX_WAIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Loading {
    /// Spares requests the lock.
    has_tenants: AtomicBool,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    /// Set when the listener opens.
    deadline: Option<Instant>,
    tenants: HashMap<String, Awaited>,
}

struct Awaited {
    tenant: Tenant,
    /// Names and `*.` wildcards.
    hosts: Vec<String>,
    /// `None` until its record has been read.
    earliest: Option<HashMap<SegmentKey, Claim>>,
}

impl Awaited {
    fn earliest_claim(&self, host: &str, segment: SegmentKey) -> Option<Claim> {
        let covers = |own: &String| own.strip_prefix('*').map_or(own == host, |end| host.ends_with(end));
        match &self.earliest {
            _ if self.tenant.is_removed() => None,
            Some(earliest) if !self.hosts.iter().any(covers) => {
                [segment, ANY_SEGMENT].iter().filter_map(|key| earliest.get(key)).min().copied()
            }
            _ => Some(Claim::default()),
        }
    }
}

impl Loading {
    fn edit(&self, edit: impl FnOnce(&mut State)) {
        let mut state = self.state.write();
        edit(&mut state);
        self.has_tenants.store(!state.tenants.is_empty(), SeqCst);
    }

    pub fn mark_started(&self) {
        self.edit(|state| state.deadline = Some(Instant::now() + MAX_WAIT));
    }

    /// Does nothing after the start. It lasts through failed attempts at onboarding.
    pub fn begin(&self, tenant: &Tenant, hosts: Vec<String>) {
        self.edit(|state| {
            if state.deadline.is_none() {
                let awaited = Awaited { tenant: tenant.clone(), hosts, earliest: None };
                state.tenants.insert(tenant.name().to_owned(), awaited);
            }
        });
    }

    pub fn set_claims(&self, tenant: &str, stored: &ClaimSet) {
        let mut earliest = HashMap::new();
        for (key, claim) in stored {
            let known = earliest.entry(key.segment()).or_insert(*claim);
            *known = *claim.min(known);
        }
        if let Some(awaited) = self.state.write().tenants.get_mut(tenant) {
            awaited.earliest = Some(earliest);
        }
    }

    pub fn end(&self, tenant: &str) {
        self.edit(|state| drop(state.tenants.remove(tenant)));
    }

    /// No route that is yet to be loaded has an earlier claim than this on the request.
    pub fn earliest_claim(&self, host: &str, path: &[u8]) -> Option<Claim> {
        if !self.has_tenants.load(SeqCst) {
            return None;
        }
        let state = self.state.read();
        if state.deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let segment = segment_key(path.split(|byte| *byte == b'/').nth(1).unwrap_or_default());
            return state.tenants.values().filter_map(|awaited| awaited.earliest_claim(host, segment)).min();
        }
        drop(state);
        self.edit(|state| {
            for (tenant, _) in state.tenants.drain().filter(|(_, awaited)| !awaited.tenant.is_removed()) {
                tracing::warn!(tenant, "its routes have not loaded; later claims answer until they have");
            }
        });
        None
    }
}
