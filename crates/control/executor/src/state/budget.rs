//! Counts pool instances, per tenant and over the server.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use meitner_limits::headroom;

/// One tenant's view of the count.
#[derive(Clone)]
pub struct Budget {
    server_max: usize,
    server: Arc<AtomicUsize>,
    tenant: Arc<AtomicUsize>,
}

impl Budget {
    pub fn new(server_max: usize, server: Arc<AtomicUsize>) -> Self {
        Self { server_max, server, tenant: Arc::default() }
    }

    pub fn used(&self) -> usize {
        self.tenant.load(Relaxed)
    }

    /// Warm instances leave the last quarter to calls.
    pub fn server_has_room(&self, for_a_call: bool) -> bool {
        let free = self.server_max.saturating_sub(self.server.load(Relaxed));
        headroom(self.used() as u64, free as u64) > 0 && (for_a_call || free > self.server_max / 4)
    }

    pub fn take(&self) -> Reservation {
        self.server.fetch_add(1, Relaxed);
        self.tenant.fetch_add(1, Relaxed);
        Reservation(self.clone())
    }
}

/// Goes with an instance from before its start until it is gone.
pub struct Reservation(Budget);

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.server.fetch_sub(1, Relaxed);
        self.0.tenant.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(budget: &Budget, for_a_call: bool) -> Vec<Reservation> {
        std::iter::from_fn(|| budget.server_has_room(for_a_call).then(|| budget.take())).collect()
    }

    #[test]
    fn no_tenant_uses_up_the_server() {
        let server = Arc::default();
        let [first, second, third] = [(); 3].map(|()| Budget::new(100, Arc::clone(&server)));
        let held = [take_all(&first, true), take_all(&second, true)];
        assert_eq!((first.used(), second.used()), (50, 25));
        assert!(third.server_has_room(true) && !third.server_has_room(false));
        drop(held);
        assert_eq!((first.used(), server.load(Relaxed)), (0, 0));
    }
}
