//! One tenant's objects of one kind, as a series of snapshots.

use std::{marker::PhantomData, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::ApiResource;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    ApiError,
    store::{NamespaceCache, Subscription},
};

/// An object that does not fit its type. It harms no other.
#[derive(Clone, Debug)]
pub struct Undecodable {
    /// Its name.
    pub name: String,
    /// Its metadata.
    pub metadata: ObjectMeta,
    /// What is wrong. This may quote the object: show it to the owner, and do not log it.
    pub error: String,
    pub(crate) resource: Arc<ApiResource>,
}

/// All objects of a feed at one moment. An object that did not change is the same `Arc` as before.
#[derive(Debug)]
pub struct Snapshot<K> {
    /// Sorted by name.
    objects: Vec<(Arc<str>, Arc<K>)>,
    undecodable: Vec<Undecodable>,
}

impl<K> Default for Snapshot<K> {
    fn default() -> Self {
        Self { objects: Vec::new(), undecodable: Vec::new() }
    }
}

impl<K> Snapshot<K> {
    /// The object of this name.
    pub fn get(&self, name: &str) -> Option<&Arc<K>> {
        let at = self.objects.binary_search_by(|(other, _)| (**other).cmp(name)).ok()?;
        self.objects.get(at).map(|(_, object)| object)
    }

    /// The objects, by name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Arc<K>> + Clone {
        self.objects.iter().map(|(_, object)| object)
    }

    /// The number of decoded objects.
    pub fn len(&self) -> usize {
        self.objects.len()
    }

    /// Whether there is no decoded object.
    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    /// The objects that `get` and `iter` leave out.
    pub fn undecodable(&self) -> &[Undecodable] {
        &self.undecodable
    }
}

/// Follows one tenant's objects of one kind. It yields nothing more when its scope ends.
/// They come without `metadata.managedFields`.
pub struct Feed<K> {
    cursor: Cursor,
    kind: PhantomData<fn() -> K>,
}

/// The part of a feed that does not depend on the kind.
pub(crate) struct Cursor {
    cache: watch::Receiver<NamespaceCache>,
    seen: Option<u64>,
    reported: Option<ApiError>,
    scope_ended: CancellationToken,
    _subscription: Arc<Subscription>,
    _watch: Option<DropGuard>,
}

impl Cursor {
    pub fn new(
        subscription: Arc<Subscription>,
        scope_ended: CancellationToken,
        watch: Option<DropGuard>,
    ) -> Self {
        let cache = subscription.cache.clone();
        Self { cache, seen: None, reported: None, scope_ended, _subscription: subscription, _watch: watch }
    }

    /// Waits for objects that are not yet seen, or for an error that is not yet reported.
    async fn changed(&mut self) -> Result<(), ApiError> {
        while !self.scope_ended.is_cancelled() {
            {
                let cache = self.cache.borrow_and_update();
                let ready = match self.seen {
                    // What a broken watch holds may be from an earlier namespace of this name.
                    None => cache.health.listed && cache.health.error.is_none(),
                    Some(seen) => seen != cache.revision,
                };
                // A reader that got the error must learn of the recovery.
                let recovered = cache.health.error.is_none() && self.reported.take().is_some();
                if ready || (recovered && cache.health.listed) {
                    return Ok(());
                }
                if let Some(error) =
                    cache.health.error.as_ref().filter(|it| Some(*it) != self.reported.as_ref())
                {
                    self.reported = Some(error.clone());
                    return Err(error.clone());
                }
            }
            if self.cache.changed().await.is_err() {
                break;
            }
        }
        std::future::pending().await
    }
}

impl<K: Send + Sync + 'static> Feed<K> {
    pub(crate) fn new(cursor: Cursor) -> Self {
        Self { cursor, kind: PhantomData }
    }

    /// The full state: first as soon as it is known, then whenever it has changed. A slow reader
    /// skips to the latest. Errors are waited out. Cancel-safe.
    pub async fn next(&mut self) -> Arc<Snapshot<K>> {
        loop {
            if self.cursor.changed().await.is_ok()
                && self.cursor.seen != Some(self.cursor.cache.borrow().revision)
            {
                return self.take_snapshot();
            }
        }
    }

    /// Like [`next`](Self::next), but returns each new error once, and a snapshot when the watch
    /// works again. The feed retries by itself.
    pub async fn next_or_error(&mut self) -> Result<Arc<Snapshot<K>>, ApiError> {
        self.cursor.changed().await?;
        Ok(self.take_snapshot())
    }

    /// Why the watch is broken at the moment, such as a 403.
    pub fn error(&self) -> Option<ApiError> {
        self.cursor.cache.borrow().health.error.clone()
    }

    fn take_snapshot(&mut self) -> Arc<Snapshot<K>> {
        let cache = self.cursor.cache.borrow();
        self.cursor.seen = Some(cache.revision);
        let mut shared = cache.snapshot.lock();
        if let Some(snapshot) = shared.clone().and_then(|snapshot| snapshot.downcast().ok()) {
            return snapshot;
        }
        let mut snapshot =
            Snapshot { objects: Vec::with_capacity(cache.objects.len()), undecodable: Vec::new() };
        for (name, entry) in &cache.objects {
            match &entry.decoded {
                Ok(object) => {
                    snapshot.objects.extend(object.clone().downcast().ok().map(|it| (name.clone(), it)))
                }
                Err(undecodable) => snapshot.undecodable.push(Undecodable::clone(undecodable)),
            }
        }
        let snapshot = Arc::new(snapshot);
        *shared = Some(snapshot.clone());
        snapshot
    }
}
