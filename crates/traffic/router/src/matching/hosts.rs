//! Who owns which host name.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{RouteTenant, ShardedMap};

const MAX_HOST_BYTES: usize = 253;

pub(crate) enum Ownership {
    /// Nobody's: the shared table answers.
    Unowned,
    /// The address of a tenant that does not exist.
    Reserved,
    Tenant(u64),
}

pub(crate) struct Hosts {
    /// `.<domain>`
    suffix: String,
    hasher: RandomState,
    /// By name, or by `.suffix` for a wildcard.
    owners: ShardedMap<u64>,
    registry: Mutex<Registry>,
}

#[derive(Default)]
struct Registry {
    /// The first claimant owns the name.
    claims: HashMap<String, Vec<Arc<RouteTenant>>>,
    /// Whom to notify of a new owner. Names are reversed, so that those under a wildcard lie together.
    users: BTreeMap<(String, u64), (Arc<RouteTenant>, usize)>,
}

/// A Host header's name: lower case, without port or final dot.
pub(crate) fn host_name(header: &str) -> Cow<'_, str> {
    let name =
        header.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(header, |(name, _)| name);
    let name = name.trim_end_matches('.');
    if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
        name.to_ascii_lowercase().into()
    } else {
        name.into()
    }
}

fn reversed(name: &str) -> String {
    name.chars().rev().collect()
}

impl Hosts {
    pub fn new(domain: &str) -> Self {
        let suffix = format!(".{}", host_name(domain.trim_start_matches('.')));
        Self { suffix, hasher: RandomState::new(), owners: ShardedMap::default(), registry: Mutex::default() }
    }

    pub fn shared_address(&self) -> &str {
        &self.suffix[1..]
    }

    pub fn address_of(&self, tenant: &str) -> String {
        format!("{tenant}{}", self.suffix)
    }

    /// The tenant, present or not, whose own address this is.
    pub fn reserved_for<'a>(&self, host: &'a str) -> Option<&'a str> {
        host.strip_suffix(&self.suffix).filter(|label| !label.contains('.'))
    }

    /// A full name beats a wildcard, and a longer wildcard a shorter one.
    pub fn ownership(&self, host: &str) -> Ownership {
        let owner = |name: &str| self.owners.read(self.hasher.hash_one(name), |id| Ownership::Tenant(*id));
        if self.reserved_for(host).is_some() {
            return owner(host).unwrap_or(Ownership::Reserved);
        }
        let dots = host.match_indices('.').filter(|(at, _)| host.len() - at <= MAX_HOST_BYTES);
        owner(host).or_else(|| dots.map(|(at, _)| &host[at..]).find_map(owner)).unwrap_or(Ownership::Unowned)
    }

    /// Whether a tenant's claim to a name or a `*.` wildcard is the one that counts.
    pub fn is_granted(&self, tenant: &RouteTenant, pattern: &str) -> bool {
        self.owners.read(self.hasher.hash_one(pattern.trim_start_matches('*')), |id| *id) == Some(tenant.id)
    }

    /// Makes or withdraws a tenant's claim to a name or a `*.` wildcard.
    pub fn set_claim(&self, tenant: &Arc<RouteTenant>, pattern: &str, claimed: bool) {
        let name = pattern.trim_start_matches('*');
        let mut registry = self.registry.lock();
        let claimants = registry.claims.entry(name.to_owned()).or_default();
        claimants.retain(|claimant| claimant.id != tenant.id);
        claimants.extend(claimed.then(|| Arc::clone(tenant)));
        claimants.sort_by(|a, b| (a.created, &a.name).cmp(&(b.created, &b.name)));
        let owner = claimants.first().map(|owner| owner.id);
        if owner.is_none() {
            registry.claims.remove(name);
        }
        self.owners.set(self.hasher.hash_one(name), owner);

        let start = reversed(name);
        let affected = |user: &str| if name == pattern { user == start } else { user.starts_with(&start) };
        let users = registry.users.range((start.clone(), 0)..).take_while(|((user, _), _)| affected(user));
        users.for_each(|(_, (tenant, _))| tenant.status_changed.notify_one());
    }

    pub fn add_user(&self, tenant: &Arc<RouteTenant>, host: &str) {
        self.registry.lock().users.entry((reversed(host), tenant.id)).or_insert((Arc::clone(tenant), 0)).1 +=
            1;
    }

    pub fn remove_user(&self, tenant: &RouteTenant, host: &str) {
        let (key, users) = ((reversed(host), tenant.id), &mut self.registry.lock().users);
        match users.get_mut(&key) {
            Some((_, routes)) if *routes > 1 => *routes -= 1,
            _ => drop(users.remove(&key)),
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let registry = self.registry.lock();
        registry.claims.is_empty() && registry.users.is_empty() && self.owners.is_empty()
    }
}
