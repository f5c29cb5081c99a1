//! Counts what tenants hold of something that they share, without a lock.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use meitner_limits::headroom;

pub(crate) struct Pool {
    capacity: AtomicU64,
    used: AtomicU64,
}

impl Pool {
    pub fn new(capacity: u64) -> Arc<Self> {
        Arc::new(Self { capacity: capacity.into(), used: 0.into() })
    }

    pub fn set_capacity(&self, capacity: u64) {
        self.capacity.store(capacity, Relaxed);
    }
}

/// One tenant's use of a pool.
pub(crate) struct Share {
    pool: Arc<Pool>,
    held: AtomicU64,
}

impl Share {
    pub fn new(pool: &Arc<Pool>) -> Arc<Self> {
        Arc::new(Self { pool: Arc::clone(pool), held: 0.into() })
    }

    /// `None` if the tenant would hold more than half of what the others leave.
    pub fn take(self: &Arc<Self>, amount: u64) -> Option<Reservation> {
        // Counted first, so that two at once cannot both have the last of it.
        let (held, used) = (self.held.fetch_add(amount, Relaxed), self.pool.used.fetch_add(amount, Relaxed));
        let reservation = Reservation { share: Arc::clone(self), amount };
        let free = self.pool.capacity.load(Relaxed).saturating_sub(used);
        (amount <= headroom(held, free)).then_some(reservation)
    }
}

/// Dropping it gives the amount back.
pub(crate) struct Reservation {
    share: Arc<Share>,
    amount: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.share.held.fetch_sub(self.amount, Relaxed);
        self.share.pool.used.fetch_sub(self.amount, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_gets_half_of_what_the_others_leave_and_no_more() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let capacity = random.u64(1..200);
            let pool = Pool::new(capacity);
            let mut tenants = [(); 4].map(|()| (Share::new(&pool), Vec::<Reservation>::new()));
            for _ in 0..500 {
                let held = tenants.each_ref().map(|(_, all)| all.iter().map(|it| it.amount).sum::<u64>());
                let (index, amount) = (random.usize(..4), random.u64(1..4));
                let half = (capacity + held[index] - held.iter().sum::<u64>()).div_ceil(2);
                let (share, reservations) = &mut tenants[index];
                if random.u8(..3) == 0 {
                    reservations.pop();
                    continue;
                }
                let taken = share.take(amount);
                assert_eq!(taken.is_some(), held[index] + amount <= half, "seed {seed}");
                reservations.extend(taken);
            }
            drop(tenants);
            assert_eq!(pool.used.load(Relaxed), 0);
        }
    }
}
