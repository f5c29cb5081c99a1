//! What one watch has seen, decoded once and split by namespace.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak},
};

use futures::{StreamExt, stream::BoxStream};
use kube::core::ApiResource;
use meitner_api_client::shorten;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::{
    ApiError, EventType, Undecodable,
    list_watch::{Change, Step},
    object::{RawObject, Stored},
    report::Reporter,
};

pub(crate) type Erased = Arc<dyn Any + Send + Sync>;
pub(crate) type Decode = fn(&str) -> serde_json::Result<Erased>;

pub(crate) fn decode<K: DeserializeOwned + Send + Sync + 'static>(json: &str) -> serde_json::Result<Erased> {
    Ok(Arc::new(serde_json::from_str::<K>(json)?))
}

pub(crate) struct Entry {
    pub stored: Arc<Stored>,
    pub decoded: Result<Erased, Arc<Undecodable>>,
}

/// The objects of one kind in one namespace.
#[derive(Default)]
pub(crate) struct NamespaceCache {
    pub objects: BTreeMap<Arc<str>, Entry>,
    /// Grows with each change to `objects`.
    pub revision: u64,
    pub health: Health,
    /// The snapshot of this revision, so that feeds share it.
    pub snapshot: Mutex<Option<Erased>>,
    reporter: Weak<Reporter>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Health {
    pub listed: bool,
    pub error: Option<ApiError>,
}

pub(crate) struct Store {
    resource: Arc<ApiResource>,
    decode: Decode,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    health: Health,
    /// Each cache with the number of its subscriptions. It goes when it has none and is empty.
    caches: HashMap<String, (watch::Sender<NamespaceCache>, usize)>,
}

impl State {
    fn cache(&mut self, namespace: &str) -> &mut (watch::Sender<NamespaceCache>, usize) {
        let new = || {
            (
                watch::Sender::new(NamespaceCache {
                    health: self.health.clone(),
                    ..NamespaceCache::default()
                }),
                0,
            )
        };
        self.caches.entry(namespace.to_owned()).or_insert_with(new)
    }

    fn prune(&mut self, namespace: &str) {
        let cache = self.caches.get(namespace);
        if cache.is_some_and(|(cache, users)| *users == 0 && cache.borrow().objects.is_empty()) {
            self.caches.remove(namespace);
        }
    }
}

/// Keeps a namespace's cache in its store.
pub(crate) struct Subscription {
    store: Arc<Store>,
    namespace: String,
    pub cache: watch::Receiver<NamespaceCache>,
}

impl Subscription {
    pub fn resource(&self) -> &Arc<ApiResource> {
        &self.store.resource
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut state = self.store.state.lock();
        state.cache(&self.namespace).1 -= 1;
        state.prune(&self.namespace);
    }
}

impl Store {
    pub fn new(resource: ApiResource, decode: Decode) -> Arc<Self> {
        Arc::new(Self { resource: Arc::new(resource), decode, state: Mutex::default() })
    }

    /// `reporter` is told of each change, so that it can put lost conditions back.
    pub fn subscribe(
        self: &Arc<Self>,
        namespace: &str,
        reporter: Option<&Arc<Reporter>>,
    ) -> Arc<Subscription> {
        let mut state = self.state.lock();
        let (cache, users) = state.cache(namespace);
        *users += 1;
        if let Some(reporter) = reporter {
            cache.send_modify(|cache| cache.reporter = Arc::downgrade(reporter));
        }
        Arc::new(Subscription {
            store: self.clone(),
            namespace: namespace.to_owned(),
            cache: cache.subscribe(),
        })
    }

    pub async fn follow(self: Arc<Self>, mut steps: BoxStream<'static, Step>) {
        while let Some(step) = steps.next().await {
            let health = match step {
                Step::Changes(changes) => {
                    self.apply(changes);
                    Health { listed: true, error: None }
                }
                Step::Failed(error) => Health { listed: self.state.lock().health.listed, error: Some(error) },
            };
            let mut state = self.state.lock();
            if state.health != health {
                for (cache, _) in state.caches.values() {
                    cache.send_modify(|cache| cache.health = health.clone());
                }
                state.health = health;
            }
        }
    }

    /// Each namespace sees its part of a relist at once.
    fn apply(&self, changes: Vec<Change>) {
        let mut by_namespace: HashMap<String, Vec<_>> = HashMap::new();
        for change in changes {
            let (entry, object) = match change {
                (EventType::Added | EventType::Modified, object) => (Some(self.entry(&object)), object),
                (EventType::Deleted, object) => (None, object),
            };
            by_namespace.entry(object.id.namespace).or_default().push((object.id.name, object.id.uid, entry));
        }
        for (namespace, changes) in by_namespace {
            let (mut seen, mut reporter) = (Vec::new(), None);
            let mut state = self.state.lock();
            state.cache(&namespace).0.send_modify(|cache| {
                for (name, uid, entry) in changes {
                    seen.push((uid, entry.as_ref().map(|entry| entry.stored.clone())));
                    match entry {
                        Some(entry) => cache.objects.insert(name.into(), entry),
                        None => cache.objects.remove(&*name),
                    };
                }
                cache.revision += 1;
                *cache.snapshot.get_mut() = None;
                reporter = cache.reporter.upgrade();
            });
            state.prune(&namespace);
            drop(state);
            if let Some(reporter) = reporter {
                seen.into_iter().for_each(|(uid, stored)| reporter.observe(&uid, stored));
            }
        }
    }

    fn entry(&self, object: &RawObject) -> Entry {
        let decoded = (self.decode)(&object.lean_json()).map_err(|error| {
            // The error may quote the object, so it stays out of the log.
            let (kind, id) = (&self.resource.kind, &object.id);
            tracing::warn!(kind, namespace = id.namespace, name = id.name, "cannot decode an object");
            Arc::new(Undecodable {
                name: id.name.clone(),
                metadata: object.metadata().unwrap_or_default(),
                error: shorten(error.to_string()),
                resource: self.resource.clone(),
            })
        });
        Entry { stored: object.stored(), decoded }
    }
}
