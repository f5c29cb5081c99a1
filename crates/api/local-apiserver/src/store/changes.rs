//! The newest changes, for watches.
//!
//! A change is filed under its kind and under its kind and namespace, and wakes only those two topics.
//! Watchers pull at their own pace, so a slow one holds no memory: it falls off the log and lists again.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Key, Version};
use crate::error::{ApiResult, StatusError};
use crate::kinds::Kind;
use crate::selector::Selector;

const MAX_CHANGES: usize = 4096;
const MAX_BYTES: usize = 16 << 20;

pub(crate) struct Change {
    pub key: Key,
    pub revision: i64,
    pub created: bool,
    /// The state before, under the new revision. Kept only if a selector could stop matching the object.
    pub old: Option<Version>,
    pub new: Option<Version>,
}

impl Change {
    /// The watch event for someone who sees only what `selector` matches.
    pub fn seen_through(&self, selector: &Selector) -> Option<(&'static str, &Bytes)> {
        let visible = |version: &&Version| selector.matches(&version.selectable);
        match (self.old.as_ref().filter(visible), self.new.as_ref().filter(visible)) {
            (None, Some(new)) if self.created || self.old.is_some() => Some(("ADDED", &new.body)),
            (_, Some(new)) => Some(("MODIFIED", &new.body)),
            (Some(old), None) => Some(("DELETED", &old.body)),
            (None, None) => None,
        }
    }

    fn bytes(&self) -> usize {
        self.old.iter().chain(&self.new).map(|version| version.body.len()).sum()
    }

    fn topics(&self) -> impl Iterator<Item = TopicName> + use<> {
        let plural = self.key.kind.plural;
        let namespace = self.key.kind.namespaced.then(|| (plural, self.key.namespace.clone()));
        namespace.into_iter().chain([(plural, String::new())])
    }
}

/// A kind's plural and a namespace, empty for all.
type TopicName = (&'static str, String);

struct Topic {
    changes: VecDeque<Arc<Change>>,
    /// Every change after this revision is in `changes`.
    floor: i64,
    watchers: usize,
    wake: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    opened_at: i64,
    published: i64,
    /// A list can show a revision a moment before it is published, but never one beyond this.
    announced: i64,
    /// By kind, the newest revision that has left the log.
    floors: HashMap<&'static str, i64>,
    topics: HashMap<TopicName, Topic>,
    all: VecDeque<Arc<Change>>,
    bytes: usize,
}

impl State {
    fn topic(&mut self, name: TopicName) -> &mut Topic {
        let floor = self.floors.get(name.0).copied().unwrap_or(self.opened_at);
        let new = || Topic { changes: VecDeque::new(), floor, watchers: 0, wake: watch::Sender::new(()) };
        self.topics.entry(name).or_insert_with(new)
    }

    fn tidy(&mut self, name: &TopicName, change: impl FnOnce(&mut Topic)) {
        let Some(topic) = self.topics.get_mut(name) else { return };
        change(topic);
        if topic.changes.is_empty() && topic.watchers == 0 {
            self.topics.remove(name);
        } else if topic.changes.capacity() > 4 * topic.changes.len() + 16 {
            topic.changes.shrink_to_fit();
        }
    }

    fn trim(&mut self) {
        while self.all.len() > MAX_CHANGES || self.bytes > MAX_BYTES {
            let Some(oldest) = self.all.pop_front() else { return };
            self.bytes -= oldest.bytes();
            self.floors.insert(oldest.key.kind.plural, oldest.revision);
            for name in oldest.topics() {
                self.tidy(&name, |topic| {
                    topic.changes.pop_front();
                    topic.floor = oldest.revision;
                });
            }
        }
    }
}

pub(crate) struct ChangeLog(Mutex<State>);

impl ChangeLog {
    pub(super) fn new(revision: i64) -> Self {
        Self(Mutex::new(State {
            opened_at: revision,
            published: revision,
            announced: revision,
            ..State::default()
        }))
    }

    pub(super) fn announce(&self, revision: i64) {
        self.0.lock().announced = revision;
    }

    pub(super) fn publish(&self, changes: Vec<Change>) {
        let mut state = self.0.lock();
        for change in changes.into_iter().map(Arc::new) {
            for name in change.topics() {
                let topic = state.topic(name);
                topic.changes.push_back(change.clone());
                topic.wake.send_replace(());
            }
            state.published = change.revision;
            state.bytes += change.bytes();
            state.all.push_back(change);
        }
        state.trim();
    }

    /// Starts at the newest change; see [`Subscription::cursor`].
    pub fn subscribe(self: &Arc<Self>, kind: &Kind, namespace: &str) -> Subscription {
        let name = (kind.plural, namespace.to_owned());
        let mut state = self.0.lock();
        let cursor = state.published;
        let topic = state.topic(name.clone());
        topic.watchers += 1;
        Subscription { log: self.clone(), woken: topic.wake.subscribe(), name, cursor }
    }
}

pub(crate) struct Subscription {
    log: Arc<ChangeLog>,
    name: TopicName,
    woken: watch::Receiver<()>,
    /// The revision up to which this watcher has missed nothing.
    pub cursor: i64,
}

impl Subscription {
    /// The next change, if there is one yet. Fails if the log does not reach the cursor.
    pub fn pull(&mut self) -> ApiResult<Option<Arc<Change>>> {
        let state = self.log.0.lock();
        // A revision from the future comes from before a restore.
        let reachable = |topic: &&Topic| (topic.floor..=state.announced).contains(&self.cursor);
        let topic = state.topics.get(&self.name).filter(reachable);
        let changes = &topic.ok_or_else(|| StatusError::expired(self.cursor))?.changes;
        let next = changes.get(changes.partition_point(|change| change.revision <= self.cursor));
        self.cursor = next.map_or(state.published.max(self.cursor), |change| change.revision);
        Ok(next.cloned())
    }

    pub async fn changed(&mut self) {
        // The topic, and so the sender, lives as long as it has a watcher.
        _ = self.woken.changed().await;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.log.0.lock().tidy(&self.name, |topic| topic.watchers -= 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::SECRETS;
    use crate::selector::Selectable;

    fn write(log: &ChangeLog, namespace: &str, revision: i64) {
        let new = Some(Version { selectable: Selectable::default(), body: Bytes::new() });
        log.announce(revision);
        log.publish(vec![Change {
            key: Key::new(&SECRETS, namespace, "a"),
            revision,
            created: true,
            old: None,
            new,
        }]);
    }

    #[test]
    fn a_flood_elsewhere_neither_wakes_nor_expires_a_watcher_and_stays_bounded() {
        let log = Arc::new(ChangeLog::new(1));
        let (mut quiet, mut slow) = (log.subscribe(&SECRETS, "quiet"), log.subscribe(&SECRETS, ""));
        for revision in 2..=10_000 {
            write(&log, &format!("tenant-{revision}"), revision);
        }
        assert!(!quiet.woken.has_changed().unwrap());
        assert!(quiet.pull().unwrap().is_none());
        assert_eq!(quiet.cursor, 10_000);
        assert_eq!(slow.pull().err().unwrap().code, 410);
        drop((quiet, slow));
        assert_eq!(log.0.lock().topics.len(), MAX_CHANGES + 1);
    }

    #[test]
    fn a_change_that_left_the_log_is_never_skipped() {
        let log = Arc::new(ChangeLog::new(1));
        write(&log, "shop", 2);
        (3..5000).for_each(|revision| write(&log, "other", revision));
        let mut late = log.subscribe(&SECRETS, "shop");
        late.cursor = 1;
        assert_eq!(late.pull().err().unwrap().code, 410);
    }
}
