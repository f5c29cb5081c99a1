//! What matching knows of a route, and of the tenant that has it.

use std::{
    cmp::Ordering,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
};

use http::Method;
use tokio::sync::Notify;

use super::{PathKind, Template};

fn next_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    SERIAL.fetch_add(1, Relaxed)
}

/// A tenant in the route tables. It gets a new `id` each time it is onboarded.
pub(crate) struct RouteTenant {
    pub id: u64,
    pub name: Box<str>,
    /// When its Namespace was made: the older of two keeps a host that both were given.
    pub created: i64,
    /// Notified when another tenant's edit changes which of this one's routes win.
    pub status_changed: Notify,
    winner_changed: AtomicBool,
}

impl RouteTenant {
    pub fn new(name: &str, created: i64) -> Arc<Self> {
        let (status_changed, winner_changed) = Default::default();
        Arc::new(Self { id: next_serial(), name: name.into(), created, status_changed, winner_changed })
    }

    pub fn notify_winner_changed(&self) {
        self.winner_changed.store(true, SeqCst);
        self.status_changed.notify_one();
    }

    /// Whether one of its routes may have won or lost a path since the last call.
    pub fn take_winner_changed(&self) -> bool {
        self.winner_changed.swap(false, SeqCst)
    }
}

/// A tenant's place in the order for one host, path and method in the shared table. The lesser wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Claim {
    /// In microseconds.
    pub since: u64,
    /// When the route that made the claim was created. Those found at the start have the same `since`.
    pub created: i64,
}

/// A route as the index sees it, with `action` for whoever finds it. Within a tenant, lesser rules win.
pub(crate) struct Rule<T> {
    pub tenant: Arc<RouteTenant>,
    pub name: Box<str>,
    pub created: i64,
    pub host: Option<Box<str>>,
    /// The hosts of its Ingress or HTTPRoute.
    pub exposed_hosts: Box<[Box<str>]>,
    pub path: Box<str>,
    pub template: Template,
    pub methods: Box<[Method]>,
    /// One for each method, or none if it is not for the shared table.
    pub claims: Box<[Claim]>,
    pub action: T,
}

impl<T> Rule<T> {
    pub fn is_root(&self) -> bool {
        self.template.kind() == PathKind::Prefix && &*self.path == "/"
    }

    pub fn claim(&self, method: &Method) -> Claim {
        let found = self.methods.iter().zip(&self.claims).find(|(own, _)| *own == method);
        found.map(|(_, claim)| *claim).unwrap_or_default()
    }

    /// All hosts that it names.
    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.host.iter().chain(&self.exposed_hosts).map(|host| &**host)
    }

    fn rank(&self) -> impl Ord {
        // The address tells the two versions of an edited route apart while both are in the index.
        let identity = std::ptr::from_ref(self);
        (self.template.precedence(), self.created, &self.name, identity)
    }
}

impl<T> Ord for Rule<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.rank().cmp(&other.rank())
    }
}

impl<T> PartialOrd for Rule<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Rule<T> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl<T> Eq for Rule<T> {}
