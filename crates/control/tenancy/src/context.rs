//! What all tenants share.

use std::{any::TypeId, collections::HashMap, sync::Arc};

use futures::stream::BoxStream;
use kube::{Client, core::ApiResource};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    Leadership, Selector, Settings,
    list_watch::{Step, Watches},
    store::{Decode, Store},
    tasks::Tasks,
};

const STATUS_WRITES_AT_ONCE: usize = 8;

pub(crate) struct Context {
    pub settings: Settings,
    pub leadership: Leadership,
    pub watches: Watches,
    /// Stops at shutdown.
    pub tasks: Tasks,
    pub write_permits: Semaphore,
    cluster_stores: Mutex<HashMap<TypeId, Arc<Store>>>,
}

impl Context {
    pub fn new(client: Client, settings: Settings, leadership: Leadership) -> Arc<Self> {
        Arc::new(Self {
            settings,
            leadership,
            watches: Watches::new(client),
            tasks: Tasks::default(),
            write_permits: Semaphore::new(STATUS_WRITES_AT_ONCE),
            cluster_stores: Mutex::default(),
        })
    }

    /// The cluster-wide watch of a kind.
    pub fn cluster_store(&self, kind: TypeId, resource: ApiResource, decode: Decode) -> Arc<Store> {
        self.shared_store(kind, || {
            let steps = self.watches.start(&resource, None, Selector::default());
            (Store::new(resource, decode), steps)
        })
    }

    /// A watch that all tenants share. It starts on first use and runs until shutdown.
    pub fn shared_store(
        &self,
        key: TypeId,
        open: impl FnOnce() -> (Arc<Store>, BoxStream<'static, Step>),
    ) -> Arc<Store> {
        let start = || {
            let (store, steps) = open();
            self.tasks.spawn(Box::pin(store.clone().follow(steps)));
            store
        };
        self.cluster_stores.lock().entry(key).or_insert_with(start).clone()
    }
}
