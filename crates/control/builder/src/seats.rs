//! Whose turn it is to build.

use std::sync::Arc;

use meitner_limits::{FairShare, Limit, Permit, TenantLimits};
use tokio::sync::{Mutex, watch};

/// One tenant's builds start in order, within its limit and its share of the server's.
pub struct Seats {
    limits: Arc<TenantLimits>,
    shared: FairShare,
    head_of_line: Mutex<()>,
    taken: watch::Sender<u64>,
}

pub struct Seat<'a> {
    seats: &'a Seats,
    _permit: Permit,
}

impl Seats {
    pub fn new(limits: Arc<TenantLimits>, shared: FairShare) -> Self {
        Self { limits, shared, head_of_line: Mutex::default(), taken: watch::Sender::default() }
    }

    pub async fn take(&self, tenant: &str) -> Seat<'_> {
        let _head = self.head_of_line.lock().await;
        let (mut taken, mut limit_changes) = (self.taken.subscribe(), self.limits.changes());
        loop {
            if self.has_room() {
                let permit = self.shared.acquire(tenant).await;
                // The limit may have been lowered during the wait.
                if self.has_room() {
                    self.count(1);
                    return Seat { seats: self, _permit: permit };
                }
            }
            tokio::select! {
                _ = taken.changed() => {}
                _ = limit_changes.next() => {}
            }
        }
    }

    /// Whether the tenant's own limit allows another build.
    pub fn has_room(&self) -> bool {
        self.limits.get(Limit::Builds).is_none_or(|most| *self.taken.borrow() < most)
    }

    fn count(&self, change: i64) {
        self.taken.send_modify(|taken| {
            *taken = taken.saturating_add_signed(change);
            self.limits.set_used(Limit::Builds, *taken);
        });
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.seats.count(-1);
    }
}
