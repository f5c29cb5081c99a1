//! Tells the [`Quota`](crate::state::quota::Quota) what runs, and carries out its evictions.

use std::sync::Arc;

use tokio::time::Instant;

use super::Driver;
use crate::{
    queue::Slot,
    state::quota::{Admission, Eviction, Loaded, Need, SERVER_FULL_RETRY, Usage},
    work_queue::{Name, Work},
};

impl Driver {
    /// Never [`Admission::After`].
    pub(super) fn admit(&mut self, function: &Name, pool: &str, need: Need, now: Instant) -> Admission {
        loop {
            let usage = if self.quota.fits_one_more() { Usage::default() } else { self.usage(function, now) };
            match self.quota.admit(function, pool, need, usage) {
                Admission::Granted => return Admission::Granted,
                Admission::After(eviction) => self.evict(&eviction, now),
                admission => {
                    let has_min_scale =
                        self.functions.get(function).is_some_and(|it| it.object.min_scale() > 0);
                    if has_min_scale && !self.quota.budget.server_has_room(true) {
                        self.io.timers.set(Work::Function(Arc::clone(function)), now + SERVER_FULL_RETRY);
                    }
                    if let Admission::Wait(Some(eviction)) = &admission {
                        self.evict(eviction, now);
                    }
                    return admission;
                }
            }
        }
    }

    pub(super) fn step_quota(&mut self, now: Instant) {
        if self.role.is_leader() && self.quota.used() > self.quota.limit {
            self.quota.excess(self.usage("", now)).iter().for_each(|eviction| self.evict(eviction, now));
        }
        while let Some(work) = self.quota.next_waiter() {
            self.io.work.push(work);
        }
        if self.quota.limit < usize::MAX {
            self.deployments.keys().for_each(|name| self.io.work.push(Work::Function(Arc::clone(name))));
        }
    }

    pub(super) fn evict(&mut self, eviction: &Eviction, now: Instant) {
        match eviction {
            Eviction::Warm(pool) => {
                let action = self.pools.get_mut(pool).and_then(|pool| pool.evict());
                self.act_for_pool(pool, action, now);
            }
            Eviction::Loaded(instance) => {
                self.retire(instance, now);
                let queue = self.instances.get(instance).and_then(|running| running.queue.clone());
                queue.into_iter().for_each(|queue| self.release_drained(&queue.function, now));
            }
            Eviction::Deployment(function) => {
                if let Some(deployed) = self.deployments.get_mut(function) {
                    deployed.is_evicted = true;
                }
                self.io.work.push(Work::Function(Arc::clone(function)));
            }
        }
    }

    pub(super) fn usage(&self, asking: &str, now: Instant) -> Usage {
        let mut usage = Usage {
            pools: self.pools.iter().map(|(name, pool)| (Arc::clone(name), pool.spare())).collect(),
            draining: self.leaving().count(),
            is_freeing: self.leaving().any(|(_, loan)| !loan.is_exclusive),
            has_own: self.queues_of(asking).any(|queue| !queue.slots().slots.is_empty()),
            ..Usage::default()
        };
        let current = self.functions.values().map(|function| &function.current.queue);
        for queue in current.chain(self.draining.values().flatten()) {
            let slots = queue.slots();
            let pooled = slots.slots.iter().filter(|_| !slots.rules.deployed);
            let (retired, live): (Vec<_>, Vec<_>) = pooled.partition(|slot| slot.is_retired());
            usage.draining += retired.len();
            // An instance that has just loaded for a follower or is in use there has its last use ahead.
            let is_busy = |slot: &Slot| slot.in_flight() > 0 || slot.last_used > now;
            let last = live.iter().max_by_key(|slot| (is_busy(slot), slot.last_used)).map(|slot| slot.id);
            usage.loaded.extend(live.iter().map(|slot| Loaded {
                is_busy: is_busy(slot),
                is_last: Some(slot.id) == last,
                last_used: slot.last_used,
                name: Arc::clone(&slot.name),
            }));
        }
        for (name, deployed) in &self.deployments {
            let Some(function) = self.functions.get(name) else { continue };
            let last_use = deployed.last_use(function, now);
            if last_use < now && self.quota.replicas.get(name) > Some(&function.object.min_scale()) {
                usage.deployments.push((last_use, Arc::clone(name)));
            }
        }
        usage
    }
}
