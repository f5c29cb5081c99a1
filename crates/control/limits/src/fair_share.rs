//! A semaphore that serves waiting tenants round-robin.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Each freed permit goes to the next tenant in turn, so a long queue of one delays another by one turn.
/// A tenant is remembered only while it waits. Clones share the permits.
#[derive(Clone)]
pub struct FairShare(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// Above zero only while nobody waits.
    free: usize,
    tickets: u64,
    turns: BTreeMap<u64, Arc<str>>,
    queues: HashMap<Arc<str>, Queue>,
}

struct Queue {
    turn: u64,
    waiters: BTreeMap<u64, oneshot::Sender<()>>,
}

impl FairShare {
    pub fn new(permits: usize) -> Self {
        Self(Arc::new(Mutex::new(State { free: permits, ..State::default() })))
    }

    /// Waits for the tenant's turn. Dropping the future leaves the queue.
    pub async fn acquire(&self, tenant: &str) -> Permit {
        let (grant, granted) = oneshot::channel();
        let place = self.0.lock().take_or_queue(tenant, grant);
        let mut permit = Permit { share: self.clone(), place };
        if permit.place.is_some() {
            // Only a grant or this permit's own drop removes the sender.
            granted.await.ok();
            permit.place = None;
        }
        permit
    }
}

impl State {
    fn take_or_queue(&mut self, tenant: &str, grant: oneshot::Sender<()>) -> Option<(Arc<str>, u64)> {
        if self.free > 0 {
            self.free -= 1;
            return None;
        }
        self.tickets += 1;
        let (tenant, ticket) = (Arc::<str>::from(tenant), self.tickets);
        let queue = self.queues.entry(Arc::clone(&tenant)).or_insert_with(|| {
            self.turns.insert(ticket, Arc::clone(&tenant));
            Queue { turn: ticket, waiters: BTreeMap::new() }
        });
        queue.waiters.insert(ticket, grant);
        Some((tenant, ticket))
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

    fn release(&mut self) {
        let next = self.turns.pop_first().and_then(|(_, tenant)| self.queues.remove_entry(&tenant));
        let Some((tenant, mut queue)) = next else {
            self.free += 1;
            return;
        };
        if let Some((_, grant)) = queue.waiters.pop_first() {
            // A waiter that is being dropped finds itself out of the queue, and passes the permit on.
            grant.send(()).ok();
        }
        if !queue.waiters.is_empty() {
            self.tickets += 1;
            queue.turn = self.tickets;
            self.turns.insert(queue.turn, Arc::clone(&tenant));
            self.queues.insert(tenant, queue);
        }
    }
}

/// Dropping it serves the next tenant.
#[must_use]
pub struct Permit {
    share: FairShare,
    /// The place in the queue, until the permit is handed out.
    place: Option<(Arc<str>, u64)>,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.share.0.lock();
        if !self.place.as_ref().is_some_and(|(tenant, ticket)| state.leave(tenant, *ticket)) {
            state.release();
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
}
