//! A semaphore that serves waiting tenants round-robin.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::headroom;

/// Each freed permit goes to the next tenant in turn, so a long queue of one delays another by one turn.
/// A tenant is remembered only while it waits or holds a permit. Clones share the permits.
#[derive(Clone)]
pub struct FairShare(Arc<Mutex<State>>);

/// No waiting tenant may take a permit.
#[derive(Default)]
struct State {
    free: u64,
    is_capped: bool,
    held: HashMap<Arc<str>, u64>,
    tickets: u64,
    turns: BTreeMap<u64, Arc<str>>,
    queues: HashMap<Arc<str>, Queue>,
}

struct Queue {
    turn: u64,
    waiters: BTreeMap<u64, oneshot::Sender<()>>,
}

impl FairShare {
    /// For brief work: one tenant may hold all permits.
    pub fn new(permits: usize) -> Self {
        Self(Arc::new(Mutex::new(State { free: permits as u64, ..State::default() })))
    }

    /// For work that a tenant can drag out: each takes only its [`headroom`].
    pub fn capped(permits: usize) -> Self {
        Self(Arc::new(Mutex::new(State { free: permits as u64, is_capped: true, ..State::default() })))
    }

    /// Waits for the tenant's turn. Dropping the future leaves the queue.
    pub async fn acquire(&self, tenant: &str) -> Permit {
        let (tenant, (grant, granted)) = (Arc::from(tenant), oneshot::channel());
        let ticket = self.0.lock().take_or_queue(&tenant, grant);
        let mut permit = Permit { share: self.clone(), tenant, ticket };
        if permit.ticket.is_some() {
            // Only a grant or this permit's own drop removes the sender.
            granted.await.ok();
            permit.ticket = None;
        }
        permit
    }
}

impl State {
    fn may_take(&self, tenant: &str) -> bool {
        let held = self.held.get(tenant).filter(|_| self.is_capped);
        headroom(held.copied().unwrap_or(0), self.free) > 0
    }

    fn take(&mut self, tenant: &Arc<str>) {
        self.free -= 1;
        *self.held.entry(Arc::clone(tenant)).or_default() += 1;
    }

    fn take_or_queue(&mut self, tenant: &Arc<str>, grant: oneshot::Sender<()>) -> Option<u64> {
        if self.may_take(tenant) {
            self.take(tenant);
            return None;
        }
        self.tickets += 1;
        let ticket = self.tickets;
        let queue = self.queues.entry(Arc::clone(tenant)).or_insert_with(|| {
            self.turns.insert(ticket, Arc::clone(tenant));
            Queue { turn: ticket, waiters: BTreeMap::new() }
        });
        queue.waiters.insert(ticket, grant);
        Some(ticket)
    }

    /// False if the waiter has been granted a permit already.
    fn leave(&mut self, tenant: &str, ticket: u64) -> bool {
        let Some(queue) = self.queues.get_mut(tenant) else { return false };
        let was_waiting = queue.waiters.remove(&ticket).is_some();
        if queue.waiters.is_empty() {
            self.turns.remove(&queue.turn);
            self.queues.remove(tenant);
        }
        was_waiting
    }

    fn release(&mut self, tenant: &Arc<str>) {
        self.free += 1;
        if let Some(held @ 2..) = self.held.remove(tenant) {
            self.held.insert(Arc::clone(tenant), held - 1);
        }
        while self.free > 0 && self.grant_next().is_some() {}
    }

    /// A tenant at its cap is passed over, and keeps its place.
    fn grant_next(&mut self) -> Option<()> {
        let turn = *self.turns.iter().find(|(_, tenant)| self.may_take(tenant))?.0;
        let (tenant, mut queue) = self.queues.remove_entry(&self.turns.remove(&turn)?)?;
        let (_, grant) = queue.waiters.pop_first()?;
        self.take(&tenant);
        // A waiter that is being dropped finds itself out of the queue, and passes the permit on.
        grant.send(()).ok();
        if !queue.waiters.is_empty() {
            self.tickets += 1;
            queue.turn = self.tickets;
            self.turns.insert(queue.turn, Arc::clone(&tenant));
            self.queues.insert(tenant, queue);
        }
        Some(())
    }
}

/// Dropping it serves the next tenant.
#[must_use]
pub struct Permit {
    share: FairShare,
    tenant: Arc<str>,
    /// The place in the queue, until the permit is handed out.
    ticket: Option<u64>,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.share.0.lock();
        if !self.ticket.is_some_and(|ticket| state.leave(&self.tenant, ticket)) {
            state.release(&self.tenant);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::BoxFuture};

    use super::*;

    fn queued<'a>(share: &'a FairShare, tenant: &'a str) -> BoxFuture<'a, Permit> {
        let mut waiter = share.acquire(tenant).boxed();
        assert!((&mut waiter).now_or_never().is_none());
        waiter
    }

    #[test]
    fn tenants_take_turns() {
        let share = FairShare::new(1);
        let mut held = share.acquire("other").now_or_never();
        let mut waiters = Vec::from(["a", "a", "a", "b", "b", "c"].map(|name| (name, queued(&share, name))));
        let mut order = String::new();
        while !waiters.is_empty() {
            drop(held.take());
            let served = waiters.iter_mut().position(|(_, waiter)| {
                held = waiter.now_or_never();
                held.is_some()
            });
            order += waiters.remove(served.unwrap()).0;
        }
        assert_eq!(order, "abcaba");
    }

    #[test]
    fn waiters_that_leave_keep_nothing_and_lose_no_permit() {
        let share = FairShare::new(1);
        let held = share.acquire("other").now_or_never();
        let (granted, never_granted, last) = (queued(&share, "a"), queued(&share, "b"), queued(&share, "c"));
        drop(never_granted);
        assert_eq!(share.0.lock().queues.values().map(|queue| queue.waiters.len()).sum::<usize>(), 2);
        drop(held);
        drop(granted);
        let permit = last.now_or_never().unwrap();
        assert!(share.acquire("other").now_or_never().is_none());
        drop(permit);
        let state = share.0.lock();
        assert_eq!((state.free, state.turns.len(), state.queues.len()), (1, 0, 0));
    }

    #[test]
    fn capped_permits_follow_the_rule_and_nobody_waits_needlessly() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let permits = random.usize(1..12);
            let share = FairShare::capped(permits);
            let (mut waiters, mut held) =
                (Vec::<(&str, BoxFuture<Permit>)>::new(), Vec::<(&str, Permit)>::new());
            for _ in 0..200 {
                match (random.u8(..5), ["a", "a", "b", "c"][random.usize(..4)]) {
                    (0 | 1, _) if !held.is_empty() => drop(held.remove(random.usize(..held.len()))),
                    (2, _) if !waiters.is_empty() => drop(waiters.remove(random.usize(..waiters.len()))),
                    (_, tenant) => waiters.push((tenant, share.acquire(tenant).boxed())),
                }
                let before = held.len();
                waiters.retain_mut(|(tenant, waiter)| {
                    waiter.now_or_never().map(|permit| held.push((*tenant, permit))).is_none()
                });
                let own = |tenant: &str| held.iter().filter(|(holder, _)| *holder == tenant).count();
                let half = |tenant: &str| (permits - held.len() + own(tenant)).div_ceil(2);
                // Of two grants, the second may shrink the first one's half.
                let is_within = |(tenant, _): &(&str, Permit)| own(tenant) <= half(tenant);
                assert!(held.len() == before || held[before..].iter().any(is_within), "seed {seed}");
                assert!(waiters.iter().all(|(tenant, _)| own(tenant) >= half(tenant)), "seed {seed}");
            }
            drop((waiters, held));
            let state = share.0.lock();
            assert_eq!((state.free, state.held.len(), state.queues.len()), (permits as u64, 0, 0));
        }
    }
}
