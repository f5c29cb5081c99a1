//! What all tenants share.

use std::{any::TypeId, collections::HashMap, sync::Arc};

use kube::{Client, core::ApiResource};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{
    Leadership, Selector, Settings,
    list_watch::Watches,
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

    /// The cluster-wide watch of a kind. It starts on first use and runs until shutdown.
    pub fn cluster_store(&self, kind: TypeId, resource: ApiResource, decode: Decode) -> Arc<Store> {
        let start = || {
            let steps = self.watches.start(&resource, None, Selector::default());
            let store = Store::new(resource, decode);
            self.tasks.spawn(Box::pin(store.clone().follow(steps)));
            store
        };
        self.cluster_stores.lock().entry(kind).or_insert_with(start).clone()
    }
}
