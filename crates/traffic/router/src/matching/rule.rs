//! What matching knows of a route, and of the tenant that has it.

use std::{
    cmp::Ordering,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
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
}

impl RouteTenant {
    pub fn new(name: &str, created: i64) -> Arc<Self> {
        Arc::new(Self { id: next_serial(), name: name.into(), created, status_changed: Notify::new() })
    }
}

/// A route as the index sees it, with `action` for whoever finds it. Lesser rules win.
pub(crate) struct Rule<T> {
    pub tenant: Arc<RouteTenant>,
    pub name: Box<str>,
    pub created: i64,
    pub host: Option<Box<str>>,
    pub path: Box<str>,
    pub template: Template,
    pub methods: Box<[Method]>,
    pub action: T,
}

impl<T> Rule<T> {
    /// The prefix `/` would take every free path, so it answers only at hosts that its tenant owns.
    pub fn is_root(&self) -> bool {
        self.template.kind() == PathKind::Prefix && &*self.path == "/"
    }

    fn rank(&self) -> impl Ord {
        // The address tells the two versions of an edited route apart while both are in the index.
        let identity = std::ptr::from_ref(self);
        (self.template.precedence(), self.created, &self.tenant.name, &self.name, identity)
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
