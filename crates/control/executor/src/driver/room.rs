//! Keeping a tenant within its limit of instances, and choosing which give way.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use meitner_backend::{Problem, Reason};
use meitner_limits::Limit;
use tokio::time::Instant;

use super::{Driver, functions::Tracked};
use crate::{
    agenda::{Name, Topic, Topics},
    seats::Seat,
};

/// Nothing tells a tenant when other tenants free room on the server.
const SERVER_FULL_RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Room {
    pub stopping: usize,
    /// Deployment replicas by function, if above zero.
    pub replicas: HashMap<Name, usize>,
    /// Functions with calls and no instance, for which room is being made.
    pub needy: HashSet<Name>,
    waiting_functions: Topics,
    waiting_pools: Topics,
    counted: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Calls wait, and the function has no instance.
    First,
    More,
}

pub enum Verdict {
    Go,
    Wait,
    Refuse(Problem),
}

impl Driver {
    pub(super) fn limit(&self) -> usize {
        self.limits
            .get(Limit::Instances)
            .map_or(usize::MAX, |limit| usize::try_from(limit).unwrap_or(usize::MAX))
    }

    fn used(&self) -> usize {
        self.budget.used() + self.room.replicas.values().sum::<usize>()
    }

    /// True if no further instance could be loaded, whatever warm ones gave way.
    pub(super) fn is_at_limit(&self) -> bool {
        self.running.len() + self.room.replicas.values().sum::<usize>() >= self.limit()
    }

    pub(super) fn notice_count(&mut self) {
        let used = self.used();
        if std::mem::replace(&mut self.room.counted, used) != used {
            self.limits.set_used(Limit::Instances, used as u64);
            self.inbox.raise(Topic::Room);
        }
    }

    pub(super) fn room_for_warm(&mut self, pool: &Topic, now: Instant) -> bool {
        if !self.budget.server_has_room(false) {
            self.alarms.set(pool.clone(), now + SERVER_FULL_RETRY);
        } else if self.used() < self.limit() && self.room.needy.is_empty() {
            return true;
        }
        self.room.waiting_pools.push(pool.clone());
        false
    }

    pub(super) fn over_limit(&self) -> Problem {
        let message = match self.limits.get(Limit::Instances) {
            Some(limit) if self.used() as u64 >= limit => {
                format!("the tenant is at its limit ({} is {limit})", Limit::Instances.annotation())
            }
            _ => "the tenant has its share of all the instances that this server may run".to_owned(),
        };
        Problem::new(Reason::OverLimit, message)
    }

    /// Warm instances of other pools give way to any function, idle ones to a function that has none.
    pub(super) fn find_room(
        &mut self,
        tracked: &Tracked,
        environment: &str,
        need: Need,
        now: Instant,
    ) -> Verdict {
        let fits = |driver: &Self| driver.used() < driver.limit() && driver.budget.server_has_room(true);
        let its_turn = need == Need::First || self.room.needy.is_empty();
        if its_turn
            && (fits(self) || (self.room.stopping == 0 && self.evict_warm(Some(environment)) && fits(self)))
        {
            return Verdict::Go;
        }
        self.room.waiting_functions.push(tracked.topic());
        if !self.budget.server_has_room(true) && tracked.object.min_scale() > 0 {
            self.alarms.set(tracked.topic(), now + SERVER_FULL_RETRY);
        }
        let coming =
            self.room.stopping > 0 || (need == Need::First && self.make_room_for_first(tracked, now));
        if coming && need == Need::First {
            self.room.needy.insert(tracked.name());
        }
        if coming { Verdict::Wait } else { Verdict::Refuse(self.over_limit()) }
    }

    /// True if a place is about to be free.
    pub(super) fn make_room_for_first(&mut self, tracked: &Tracked, now: Instant) -> bool {
        let elsewhere =
            self.leaving.iter().any(|name| self.running.get(name).is_some_and(|it| !it.exclusive));
        self.limit() > 0
            && (elsewhere
                || self.evict_seat(false, now)
                || !tracked.line.seats().seats.is_empty()
                || self.rest_a_deployment(now))
    }

    fn evict_warm(&mut self, spared: Option<&str>) -> bool {
        let spare = |pool: &super::pools::Pool| {
            (pool.warm.len() + pool.starting.len()).saturating_sub(pool.awaited())
        };
        let pools = self.pools.iter_mut().filter(|(name, pool)| Some(&***name) != spared && spare(pool) > 0);
        let Some((name, pool)) = pools.max_by_key(|(_, pool)| spare(pool)) else { return false };
        self.room.waiting_pools.push(Topic::Pool(Arc::clone(name)));
        if pool.starting.pop().is_none()
            && let Some(warm) = pool.warm.pop()
        {
            self.stop(warm.held);
        }
        true
    }

    /// Retires the idle instance that was used longest ago; with `busy_too`, a busy one if none is idle.
    fn evict_seat(&mut self, busy_too: bool, now: Instant) -> bool {
        // An instance that has just loaded for a follower or is in use there has its last use ahead.
        let is_busy = |seat: &Seat| seat.in_flight() > 0 || seat.last_used > now;
        let candidates =
            self.functions.values().filter(|tracked| tracked.deployed.is_none()).filter_map(|tracked| {
                let seats = tracked.line.seats();
                let free =
                    seats.seats.iter().filter(|seat| !seat.is_retired() && (busy_too || !is_busy(seat)));
                let seat = free.min_by_key(|seat| (is_busy(seat), seat.last_used))?;
                let order = (is_busy(seat), seats.serving() == 1, seat.last_used);
                Some((order, Arc::clone(&seat.name), Arc::clone(&tracked.line)))
            });
        let Some((_, name, line)) = candidates.min_by_key(|(order, ..)| *order) else { return false };
        if let Some(seat) = line.seats().named(&name) {
            seat.retire(now);
        }
        self.remove_drained(&line, now);
        self.inbox.raise(Topic::Function(Arc::clone(&line.name)));
        true
    }

    pub(super) fn step_room(&mut self, now: Instant) {
        let limit = self.limit();
        if self.leads && self.used() > limit {
            let retired =
                |tracked: &Tracked| tracked.line.seats().seats.iter().filter(|it| it.is_retired()).count();
            let pooled = self.functions.values().filter(|tracked| tracked.deployed.is_none());
            let going = self.room.stopping + self.leaving.len() + pooled.map(|it| retired(it)).sum::<usize>();
            // Deployments cut themselves down to what pool instances leave, so those only meet the limit alone.
            let mut pooled_over = self.budget.used().saturating_sub(going).saturating_sub(limit);
            for _ in limit..self.used().saturating_sub(going) {
                if !self.evict_warm(None) && (pooled_over == 0 || !self.evict_seat(true, now)) {
                    break;
                }
                pooled_over = pooled_over.saturating_sub(1);
            }
        }
        // Functions come before refills.
        while let Some(topic) = self.room.waiting_functions.pop().or_else(|| self.room.waiting_pools.pop()) {
            self.inbox.raise(topic);
        }
        if limit < usize::MAX {
            let deployed = self.functions.values().filter(|tracked| tracked.deployed.is_some());
            deployed.for_each(|tracked| self.inbox.raise(tracked.topic()));
        }
    }

    /// How many replicas a function's Deployment may have. Warm instances do not count: they give way.
    pub(super) fn allowance(&self, tracked: &Tracked) -> usize {
        let others = || self.room.replicas.iter().filter(|(name, _)| **name != tracked.line.name);
        let left = self.limit().saturating_sub(self.running.len());
        let keeps_one = self.room.replicas.contains_key(&tracked.line.name) && others().count() < left;
        let share = left.saturating_sub(others().map(|(_, count)| count).sum()).max(usize::from(keeps_one));
        share.min(tracked.object.max_scale().max(1))
    }
}
