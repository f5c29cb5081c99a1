//! Keeps a tenant within its limit of instances, and chooses which give way.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use meitner_backend::{Problem, Reason};
use meitner_limits::Limit;
use tokio::time::Instant;

use super::budget::Budget;
use crate::work_queue::{Name, Work, WorkSet};

/// Nothing tells a tenant when other tenants free some of the server's instances.
pub const SERVER_FULL_RETRY: Duration = Duration::from_secs(30);

pub struct Quota {
    pub budget: Budget,
    /// `usize::MAX` if there is none.
    pub limit: usize,
    pub stopping: usize,
    /// Deployment replicas by function, if above zero.
    pub replicas: HashMap<Name, usize>,
    /// Functions with calls and no instance, for which another instance is giving way.
    pub starved: HashSet<Name>,
    waiting_functions: WorkSet,
    waiting_pools: WorkSet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Calls wait, and the function has no instance.
    First,
    More,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    Granted,
    /// Evict this, and ask again.
    After(Eviction),
    /// Evict this, if any. The function is stepped when the count changes.
    Wait(Option<Eviction>),
    Refused(Problem),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Eviction {
    /// One instance of this pool.
    Warm(Name),
    Loaded(Name),
    /// This function's Deployment goes to its `MinScale`.
    Deployment(Name),
}

/// What could give way.
#[derive(Default)]
pub struct Usage {
    /// Each pool, with its spare instances.
    pub pools: Vec<(Name, usize)>,
    pub loaded: Vec<Loaded>,
    /// Unused Deployments above their `MinScale`, by their last use.
    pub deployments: Vec<(Instant, Name)>,
    /// Pool instances that take no more calls.
    pub draining: usize,
    /// Followers are releasing an instance, which is then stopped.
    pub is_freeing: bool,
    /// The asking function has an instance that drains.
    pub has_own: bool,
}

/// The least gives way first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Loaded {
    pub is_busy: bool,
    /// The one that its function would keep longest.
    pub is_last: bool,
    pub last_used: Instant,
    pub name: Name,
}

impl Usage {
    fn take_warm(&mut self, but: Option<&str>) -> Option<Eviction> {
        let pools = self.pools.iter_mut().filter(|(name, spare)| Some(&**name) != but && *spare > 0);
        let (name, spare) = pools.max_by_key(|(_, spare)| *spare)?;
        *spare -= 1;
        Some(Eviction::Warm(Name::clone(name)))
    }

    fn take_loaded(&mut self, busy_too: bool) -> Option<Eviction> {
        let candidates = self.loaded.iter().enumerate().filter(|(_, it)| busy_too || !it.is_busy);
        let (index, _) = candidates.min_by_key(|(_, it)| *it)?;
        Some(Eviction::Loaded(self.loaded.swap_remove(index).name))
    }
}

impl Quota {
    pub fn new(budget: Budget) -> Self {
        let (replicas, starved, waiting_functions, waiting_pools) = Default::default();
        Self { budget, limit: usize::MAX, stopping: 0, replicas, starved, waiting_functions, waiting_pools }
    }

    pub fn used(&self) -> usize {
        self.budget.used() + self.replicas.values().sum::<usize>()
    }

    pub fn fits_one_more(&self) -> bool {
        self.used() < self.limit && self.budget.server_has_room(true)
    }

    /// True if no further instance could be loaded, whatever warm ones gave way.
    pub fn is_full(&self, loaded: usize) -> bool {
        loaded + self.replicas.values().sum::<usize>() >= self.limit
    }

    /// A pool that is refused is stepped when the count changes.
    pub fn admit_refill(&mut self, pool: &Name) -> bool {
        let fits = self.budget.server_has_room(false) && self.used() < self.limit && self.starved.is_empty();
        if !fits {
            self.waiting_pools.push(Work::Pool(Name::clone(pool)));
        }
        fits
    }

    /// Warm instances of other pools give way to any function, idle ones to a function that has none.
    /// `usage` counts only while no more instances fit.
    pub fn admit(&mut self, function: &Name, pool: &str, need: Need, mut usage: Usage) -> Admission {
        if need == Need::First || self.starved.is_empty() {
            if self.fits_one_more() {
                return Admission::Granted;
            } else if let Some(warm) = usage.take_warm(Some(pool)).filter(|_| self.stopping == 0) {
                return Admission::After(self.refilling_later(warm));
            }
        }
        self.waiting_functions.push(Work::Function(Name::clone(function)));
        match need {
            Need::First if self.stopping > 0 => {
                self.starved.insert(Name::clone(function));
                Admission::Wait(None)
            }
            Need::First => self.free_one_for(function, usage),
            Need::More if self.stopping > 0 => Admission::Wait(None),
            Need::More => Admission::Refused(self.over_limit()),
        }
    }

    /// For a function that has calls and no instance.
    pub fn free_one_for(&mut self, function: &Name, mut usage: Usage) -> Admission {
        let unused = usage.deployments.iter().min().map(|(_, name)| Eviction::Deployment(Name::clone(name)));
        let eviction =
            usage.take_loaded(false).or(unused.filter(|_| !usage.has_own)).filter(|_| !usage.is_freeing);
        if self.limit == 0 || (eviction.is_none() && !usage.is_freeing && !usage.has_own) {
            return Admission::Refused(self.over_limit());
        }
        self.starved.insert(Name::clone(function));
        Admission::Wait(eviction)
    }

    /// What must go after the limit was lowered.
    pub fn excess(&mut self, mut usage: Usage) -> Vec<Eviction> {
        let going = self.stopping + usage.draining;
        // Deployments scale down to what pool instances leave, so those only have to meet the limit alone.
        let pooled_excess = self.budget.used().saturating_sub(going).saturating_sub(self.limit);
        let excess = 0..self.used().saturating_sub(going).saturating_sub(self.limit);
        let next = |evicted| {
            usage.take_warm(None).or_else(|| usage.take_loaded(true).filter(|_| evicted < pooled_excess))
        };
        excess.map_while(next).map(|eviction| self.refilling_later(eviction)).collect()
    }

    fn refilling_later(&mut self, eviction: Eviction) -> Eviction {
        if let Eviction::Warm(pool) = &eviction {
            self.waiting_pools.push(Work::Pool(Name::clone(pool)));
        }
        eviction
    }

    /// Functions come before refills.
    pub fn next_waiter(&mut self) -> Option<Work> {
        self.waiting_functions.pop().or_else(|| self.waiting_pools.pop())
    }

    /// How many replicas a function's Deployment may have. Warm instances do not count: they give way.
    pub fn max_replicas(&self, function: &Name, loaded: usize) -> usize {
        let others = || self.replicas.iter().filter(|(name, _)| *name != function);
        let left = self.limit.saturating_sub(loaded);
        let keeps_one = self.replicas.contains_key(function) && others().count() < left;
        left.saturating_sub(others().map(|(_, count)| count).sum()).max(usize::from(keeps_one))
    }

    fn over_limit(&self) -> Problem {
        let message = if self.used() >= self.limit {
            format!("the tenant is at its limit ({} is {})", Limit::Instances.annotation(), self.limit)
        } else {
            "the tenant has its share of all the instances that this server may run".to_owned()
        };
        Problem::new(Reason::OverLimit, message)
    }
}
