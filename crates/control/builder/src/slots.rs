//! Limits how many builds run at once.

use std::sync::Arc;

use meitner_limits::{FairShare, Limit, Permit, TenantLimits};
use tokio::sync::{Mutex, watch};

/// One tenant's builds start in order, within its limit and its share of the server's.
pub struct BuildSlots {
    limits: Arc<TenantLimits>,
    shared: FairShare,
    /// Only for a tenant with no build running, so that others' slow builds do not keep it waiting.
    reserved: FairShare,
    queue: Mutex<()>,
    taken: watch::Sender<u64>,
}

pub struct BuildSlot<'a> {
    slots: &'a BuildSlots,
    _permit: Permit,
}

impl BuildSlots {
    pub fn new(limits: Arc<TenantLimits>, shared: FairShare, reserved: FairShare) -> Self {
        Self { limits, shared, reserved, queue: Mutex::default(), taken: watch::Sender::default() }
    }

    pub async fn take(&self, tenant: &str) -> BuildSlot<'_> {
        let _head = self.queue.lock().await;
        let (mut taken, mut limit_changes) = (self.taken.subscribe(), self.limits.changes());
        loop {
            if self.is_under_limit() {
                let reserved = async {
                    drop(taken.wait_for(|&taken| taken == 0).await);
                    self.reserved.acquire(tenant).await
                };
                let permit = tokio::select! {
                    biased;
                    permit = self.shared.acquire(tenant) => permit,
                    permit = reserved => permit,
                };
                // The limit may have been lowered during the wait.
                if self.is_under_limit() {
                    self.count(1);
                    return BuildSlot { slots: self, _permit: permit };
                }
            }
            tokio::select! {
                _ = taken.changed() => {}
                _ = limit_changes.next() => {}
            }
        }
    }

    /// Whether the tenant's own limit allows another build.
    pub fn is_under_limit(&self) -> bool {
        self.limits.get(Limit::Builds).is_none_or(|most| *self.taken.borrow() < most)
    }

    fn count(&self, change: i64) {
        self.taken.send_modify(|taken| {
            *taken = taken.saturating_add_signed(change);
            self.limits.set_used(Limit::Builds, *taken);
        });
    }
}

impl Drop for BuildSlot<'_> {
    fn drop(&mut self) {
        self.slots.count(-1);
    }
}
