//! What a tenant's driver should look at next.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

pub type Name = Arc<str>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Topic {
    Function(Name),
    Pool(Name),
    /// The tenant's count of instances against its limit.
    Room,
    /// Instances that wait for another replica to finish with them.
    Leaving,
    Survey,
    Report,
}

/// Topics in the order they came, each at most once.
#[derive(Default)]
pub struct Topics {
    order: VecDeque<Topic>,
    present: HashSet<Topic>,
}

impl Topics {
    pub fn push(&mut self, topic: Topic) {
        if self.present.insert(topic.clone()) {
            self.order.push_back(topic);
        }
    }

    pub fn pop(&mut self) -> Option<Topic> {
        let topic = self.order.pop_front()?;
        self.present.remove(&topic);
        Some(topic)
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}

/// Topics raised from any task.
#[derive(Default)]
pub struct Inbox {
    topics: Mutex<Topics>,
    raised: Notify,
}

impl Inbox {
    pub fn raise(&self, topic: Topic) {
        self.topics.lock().push(topic);
        self.raised.notify_one();
    }

    pub fn pop(&self) -> Option<Topic> {
        self.topics.lock().pop()
    }

    pub async fn not_empty(&self) {
        while self.topics.lock().is_empty() {
            self.raised.notified().await;
        }
    }
}

/// At most one time per topic: the earliest asked for.
#[derive(Default)]
pub struct Alarms {
    by_time: BTreeSet<(Instant, Topic)>,
    by_topic: HashMap<Topic, Instant>,
}

impl Alarms {
    pub fn set(&mut self, topic: Topic, time: Instant) {
        if self.by_topic.get(&topic).is_none_or(|set| time < *set) {
            self.clear(&topic);
            self.by_topic.insert(topic.clone(), time);
            self.by_time.insert((time, topic));
        }
    }

    pub fn clear(&mut self, topic: &Topic) {
        if let Some((topic, time)) = self.by_topic.remove_entry(topic) {
            self.by_time.remove(&(time, topic));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|(time, _)| *time)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Topic> {
        self.next().filter(|time| *time <= now)?;
        let (_, topic) = self.by_time.pop_first()?;
        self.by_topic.remove(&topic);
        Some(topic)
    }
}
