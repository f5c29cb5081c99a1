//! What a tenant's driver should look at next.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

pub type Name = Arc<str>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Work {
    Function(Name),
    Pool(Name),
    /// The tenant's count of instances against its limit.
    Quota,
    Discover,
    /// The leader stops what followers have returned; a follower reports.
    Peers,
}

/// Items in the order they came, each at most once.
#[derive(Default)]
pub struct WorkSet {
    order: VecDeque<Work>,
    present: HashSet<Work>,
}

impl WorkSet {
    pub fn push(&mut self, work: Work) {
        if self.present.insert(work.clone()) {
            self.order.push_back(work);
        }
    }

    pub fn pop(&mut self) -> Option<Work> {
        let work = self.order.pop_front()?;
        self.present.remove(&work);
        Some(work)
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}

/// Any task may push to it.
#[derive(Default)]
pub struct WorkQueue {
    pending: Mutex<WorkSet>,
    pushed: Notify,
}

impl WorkQueue {
    pub fn push(&self, work: Work) {
        self.pending.lock().push(work);
        self.pushed.notify_one();
    }

    pub fn pop(&self) -> Option<Work> {
        self.pending.lock().pop()
    }

    pub async fn not_empty(&self) {
        while self.pending.lock().is_empty() {
            self.pushed.notified().await;
        }
    }
}

/// At most one time per work: the earliest asked for.
#[derive(Default)]
pub struct Timers {
    by_time: BTreeSet<(Instant, Work)>,
    by_work: HashMap<Work, Instant>,
}

impl Timers {
    pub fn set(&mut self, work: Work, time: Instant) {
        if self.by_work.get(&work).is_none_or(|set| time < *set) {
            self.clear(&work);
            self.by_work.insert(work.clone(), time);
            self.by_time.insert((time, work));
        }
    }

    pub fn clear(&mut self, work: &Work) {
        if let Some((work, time)) = self.by_work.remove_entry(work) {
            self.by_time.remove(&(time, work));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|(time, _)| *time)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Work> {
        self.next().filter(|time| *time <= now)?;
        let (_, work) = self.by_time.pop_first()?;
        self.by_work.remove(&work);
        Some(work)
    }
}
