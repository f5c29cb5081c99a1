//! What one subscriber may start for one tenant.

use std::{any::TypeId, ops::Deref, sync::Arc};

use futures::future::BoxFuture;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, core::ApiResource};
use meitner_api_client::describe;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::SetOnce;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    BoxError, Condition, EventWatch, Feed, Selector, Tenant, Undecodable,
    feed::Cursor,
    store::{Decode, Erased, Store, decode},
    tasks::{self, Tasks},
};

/// Owns the tasks and watches of one attempt of one subscriber to serve one tenant. Once it has
/// ended it starts nothing and reports nothing. Clones are cheap, and it derefs to [`Tenant`].
#[derive(Clone)]
pub struct Scope(Arc<Attempt>);

struct Attempt {
    tenant: Tenant,
    subscriber: &'static str,
    tasks: Tasks,
    failure: SetOnce<String>,
    provided: Mutex<Vec<(TypeId, Erased)>>,
}

impl Scope {
    pub(crate) fn new(tenant: Tenant, subscriber: &'static str) -> Self {
        let tasks = tenant.0.tasks.child();
        let (failure, provided) = Default::default();
        Self(Arc::new(Attempt { tenant, subscriber, tasks, failure, provided }))
    }

    /// Runs `task` until it returns or the scope ends, which drops it. A panic in it [fails](Self::fail) the scope.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_boxed(Box::pin(task));
    }

    /// Like [`spawn`](Self::spawn), but dropping the guard ends the task too.
    pub fn spawn_guarded(&self, task: impl Future<Output = ()> + Send + 'static) -> DropGuard {
        let stop = CancellationToken::new();
        let guard = stop.clone().drop_guard();
        self.spawn(async move {
            stop.run_until_cancelled(task).await;
        });
        guard
    }

    fn spawn_boxed(&self, task: BoxFuture<'static, ()>) {
        let scope = self.clone();
        self.0.tasks.spawn(Box::pin(async move {
            if let Err(panic) = tasks::catch(task).await {
                scope.fail(panic);
            }
        }));
    }

    /// Gives up this attempt: the scope ends, the state is dropped, and the subscriber is retried.
    pub fn fail(&self, error: impl Into<BoxError>) {
        drop(self.0.failure.set(describe(&*error.into())));
    }

    /// Resolves when the scope ends: after its offboarding, on failure, or at shutdown. Spawned
    /// tasks are dropped at that moment and do not see it; see also [`Tenant::removed`].
    pub async fn cancelled(&self) {
        self.0.tasks.stop.cancelled().await;
    }

    /// Whether the scope has ended.
    pub fn is_cancelled(&self) -> bool {
        self.0.tasks.stop.is_cancelled()
    }

    /// A token that is cancelled when the scope ends. Cancelling it does not end the scope.
    pub fn child_token(&self) -> CancellationToken {
        self.0.tasks.stop.child_token()
    }

    /// Offers `value` through [`Tenant::get`] until this scope ends, so that a retry can offer a new one.
    pub fn provide<T: Send + Sync + 'static>(&self, value: Arc<T>) {
        let kind = TypeId::of::<T>();
        let mut provided = self.0.provided.lock();
        if !self.is_cancelled() {
            self.put(kind, value.clone());
            provided.retain(|(other, _)| *other != kind);
            provided.push((kind, value));
        }
    }

    /// The tenant's objects of kind `K`, from a watch that is shared as the [`WatchScope`](crate::WatchScope) says.
    pub fn feed<K>(&self) -> Feed<K>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned + Send + Sync + 'static,
    {
        let subscription = self.subscribe(TypeId::of::<K>(), ApiResource::erase::<K>(&()), decode::<K>);
        Feed::new(Cursor::new(subscription, self.0.tasks.stop.clone(), None))
    }

    /// Like [`feed`](Self::feed), from a watch of its own in this namespace alone, which ends when
    /// the feed is dropped. For Secrets, Pods and other kinds not to be read cluster-wide.
    pub fn local_feed<K>(&self, selector: impl Into<Selector>) -> Feed<K>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned + Send + Sync + 'static,
    {
        self.local_feed_as(&ApiResource::erase::<K>(&()), selector)
    }

    /// A [`local_feed`](Self::local_feed) decoded as any type, such as a struct of the few fields that matter.
    pub fn local_feed_as<T>(&self, resource: &ApiResource, selector: impl Into<Selector>) -> Feed<T>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        Feed::new(self.local_cursor(resource, selector.into(), decode::<T>))
    }

    fn local_cursor(&self, resource: &ApiResource, selector: Selector, decode: Decode) -> Cursor {
        let steps = self.0.tenant.0.context.watches.start(resource, Some(self.name()), selector);
        let store = Store::new(resource.clone(), decode);
        let subscription = store.subscribe(self.name(), None);
        let guard = self.spawn_guarded(async move { store.follow(steps).await });
        Cursor::new(subscription, self.0.tasks.stop.clone(), Some(guard))
    }

    /// Each event of a kind in this namespace, not coalesced. Read it in a task of this scope.
    pub fn watch_events(&self, resource: &ApiResource, selector: impl Into<Selector>) -> EventWatch {
        let steps = self.0.tenant.0.context.watches.start(resource, Some(self.name()), selector.into());
        EventWatch::new(resource.clone(), steps)
    }

    /// Asks for these conditions on an object of this tenant, and returns at once.
    ///
    /// They are merged by type into those that are there, written by the leader only if they differ,
    /// retried, and written again if an object of a [`feed`](Self::feed) loses them.
    pub fn report<K: Resource<DynamicType = ()>>(
        &self,
        object: &K,
        conditions: impl IntoIterator<Item = Condition>,
    ) {
        self.report_on(&ApiResource::erase::<K>(&()), object.meta(), conditions.into_iter().collect());
    }

    /// [`report`](Self::report) for an object that could not be decoded.
    pub fn report_undecodable(&self, object: &Undecodable, conditions: impl IntoIterator<Item = Condition>) {
        self.report_on(&object.resource, &object.metadata, conditions.into_iter().collect());
    }

    /// [`report`](Self::report) for an object known by its kind and metadata.
    pub fn report_on(&self, resource: &ApiResource, object: &ObjectMeta, conditions: Vec<Condition>) {
        if !self.is_cancelled() && !self.is_removed() {
            self.request(self.0.subscriber, resource, object, conditions);
        }
    }

    pub(crate) async fn failure(&self) -> String {
        self.0.failure.wait().await.clone()
    }

    pub(crate) async fn close(&self) {
        self.0.tasks.stop.cancel();
        let provided = std::mem::take(&mut *self.0.provided.lock());
        provided.iter().for_each(|(_, value)| self.withdraw(value));
        self.0.tasks.end().await;
        provided.into_iter().for_each(tasks::discard);
    }
}

impl Deref for Scope {
    type Target = Tenant;

    fn deref(&self) -> &Tenant {
        &self.0.tenant
    }
}
