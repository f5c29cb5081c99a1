//! One tenant, from onboarding to removal.

use std::{
    any::TypeId,
    sync::{Arc, OnceLock},
    time::Duration,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Client, core::ApiResource};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::{
    Condition, Leadership, Selector, WatchScope,
    context::Context,
    report::Reporter,
    store::{Decode, Erased, Store, Subscription},
    tasks::{self, Tasks},
};

/// A tenant, from onboarding to removal. A namespace that is added again gets a new
/// one. Clones are cheap, and equal if they stem from the same onboarding.
#[derive(Clone)]
pub struct Tenant(pub(crate) Arc<TenantState>);

/// `None` once removal has ended, so that late callers leave nothing behind.
type ByType<T> = Mutex<Option<Vec<(TypeId, T)>>>;

pub(crate) struct TenantState {
    name: String,
    uid: String,
    pub context: Arc<Context>,
    pub metadata: watch::Sender<Arc<ObjectMeta>>,
    /// The watches of namespace scope.
    pub tasks: Tasks,
    /// The status writer. It stops at the first instant of removal.
    writer: Tasks,
    reporter: Arc<Reporter>,
    removed: CancellationToken,
    values: ByType<Arc<OnceLock<Erased>>>,
    value_added: Notify,
    subscriptions: ByType<Arc<Subscription>>,
}

impl Tenant {
    pub(crate) fn new(context: Arc<Context>, metadata: Arc<ObjectMeta>) -> Self {
        let tasks = context.tasks.child();
        let writer = tasks.child();
        Self(Arc::new(TenantState {
            name: metadata.name.clone().unwrap_or_default(),
            uid: metadata.uid.clone().unwrap_or_default(),
            metadata: watch::Sender::new(metadata),
            reporter: Reporter::new(context.clone(), writer.clone()),
            context,
            tasks,
            writer,
            removed: CancellationToken::new(),
            values: Mutex::new(Some(Vec::new())),
            value_added: Notify::new(),
            subscriptions: Mutex::new(Some(Vec::new())),
        }))
    }

    /// The namespace's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The namespace's UID.
    pub fn uid(&self) -> &str {
        &self.0.uid
    }

    /// The client for the resource API.
    pub fn client(&self) -> Client {
        self.0.context.watches.client.kube().clone()
    }

    /// The namespace's labels and annotations, as they change.
    pub fn namespace(&self) -> watch::Receiver<Arc<ObjectMeta>> {
        self.0.metadata.subscribe()
    }

    /// Whether this process leads.
    pub fn leadership(&self) -> Leadership {
        self.0.context.leadership.clone()
    }

    /// How long an offboarding of the `Routes` stage may take.
    pub fn drain_deadline(&self) -> Duration {
        self.0.context.settings.drain_deadline
    }

    /// Resolves at the first instant of removal, before any offboarding. Shutdown is not removal.
    pub async fn removed(&self) {
        self.0.removed.cancelled().await;
    }

    /// Whether removal has begun.
    pub fn is_removed(&self) -> bool {
        self.0.removed.is_cancelled()
    }

    /// This tenant's one value of type `T`, made by the first caller. It outlasts a subscriber's
    /// retries, and is dropped when removal ends, even if it holds the tenant.
    pub fn shared<T: Send + Sync + 'static>(&self, init: impl FnOnce() -> T) -> Arc<T> {
        // The lock is not held during `init`, which may ask for values of other types.
        let cell = self.cell(TypeId::of::<T>());
        let value = cell.get_or_init(|| Arc::new(init())).clone();
        self.0.value_added.notify_waiters();
        value.downcast().expect("values are keyed by their type")
    }

    /// The value of type `T` that was [shared](Self::shared) or [provided](crate::Scope::provide).
    pub fn get<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        let values = self.0.values.lock();
        let (_, cell) = values.as_ref()?.iter().find(|(kind, _)| *kind == TypeId::of::<T>())?;
        cell.get()?.clone().downcast().ok()
    }

    /// Waits until [`get`](Self::get) has a value. `None` if the tenant is removed, or the process
    /// shuts down, first.
    pub async fn wait_for<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        loop {
            let added = self.0.value_added.notified();
            if let Some(value) = self.get() {
                return Some(value);
            }
            tokio::select! {
                () = added => {}
                () = self.0.writer.stop.cancelled() => return None,
            }
        }
    }

    fn cell(&self, kind: TypeId) -> Arc<OnceLock<Erased>> {
        find_or_add(&self.0.values, kind, Arc::default)
    }

    /// Puts `value` in the place of any other of its type.
    pub(crate) fn put(&self, kind: TypeId, value: Erased) {
        let _replaced = self.0.values.lock().as_mut().map(|values| {
            let replaced: Vec<_> = values.extract_if(.., |(other, _)| *other == kind).collect();
            values.push((kind, Arc::new(OnceLock::from(value.clone()))));
            replaced
        });
        self.0.value_added.notify_waiters();
    }

    pub(crate) fn withdraw(&self, value: &Erased) {
        if let Some(values) = self.0.values.lock().as_mut() {
            values.retain(|(_, cell)| !cell.get().is_some_and(|other| Arc::ptr_eq(other, value)));
        }
    }

    pub(crate) fn subscribe(&self, kind: TypeId, resource: ApiResource, decode: Decode) -> Arc<Subscription> {
        let TenantState { context, name, tasks, reporter, subscriptions, .. } = &*self.0;
        if tasks.stop.is_cancelled() {
            // The namespace may have been onboarded again by now.
            return Store::new(resource, decode).subscribe(name, None);
        }
        find_or_add(subscriptions, kind, || {
            let store = match context.settings.watch_scope {
                WatchScope::Cluster => context.cluster_store(kind, resource, decode),
                WatchScope::Namespace => {
                    let steps = context.watches.start(&resource, Some(name), Selector::default());
                    let store = Store::new(resource, decode);
                    tasks.spawn(Box::pin(store.clone().follow(steps)));
                    store
                }
            };
            store.subscribe(name, Some(reporter))
        })
    }

    pub(crate) fn request(
        &self,
        owner: &'static str,
        resource: &ApiResource,
        object: &ObjectMeta,
        conditions: Vec<Condition>,
    ) {
        if object.namespace.as_deref() != Some(self.name()) {
            return tracing::warn!(
                tenant = self.name(),
                owner,
                "refusing to report on another namespace's object"
            );
        }
        let watched = || {
            let subscriptions = self.0.subscriptions.lock();
            let same_kind = |it: &ApiResource| it.plural == resource.plural && it.group == resource.group;
            let (_, subscription) =
                subscriptions.as_ref()?.iter().find(|(_, it)| same_kind(it.resource()))?;
            subscription.cache.borrow().objects.get(object.name.as_deref()?).map(|entry| entry.stored.clone())
        };
        self.0.reporter.request(owner, resource, object, conditions, &watched);
    }

    pub(crate) fn begin_removal(&self) {
        self.0.removed.cancel();
        self.0.writer.stop.cancel();
    }

    /// Ends the watches and drops the values, which breaks any cycle through them.
    pub(crate) async fn end(&self) {
        self.0.writer.end().await;
        self.0.tasks.end().await;
        let subscriptions = self.0.subscriptions.lock().take();
        drop(subscriptions);
        let values = self.0.values.lock().take();
        values.into_iter().flatten().for_each(tasks::discard);
    }
}

fn find_or_add<T: Clone>(items: &ByType<T>, kind: TypeId, make: impl FnOnce() -> T) -> T {
    let mut items = items.lock();
    let Some(items) = items.as_mut() else { return make() };
    if let Some((_, item)) = items.iter().find(|(other, _)| *other == kind) {
        return item.clone();
    }
    let item = make();
    items.push((kind, item.clone()));
    item
}
