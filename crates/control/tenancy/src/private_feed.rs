//! What a program stores about a tenant where that tenant cannot write.

use std::any::TypeId;

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::ApiResource;
use serde::de::DeserializeOwned;

use crate::{
    Feed, Scope, Selector,
    feed::Cursor,
    list_watch::Step,
    store::{Store, decode},
};

impl Scope {
    /// The ConfigMap in `namespace` that has `label` and is named `prefix` and then the tenant's name.
    /// All tenants share one watch, so a type `T` must always be asked for with the same arguments.
    pub fn private_feed<T>(&self, namespace: &str, label: &str, prefix: &'static str) -> Feed<T>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        let context = &self.0.context;
        let store = context.shared_store(TypeId::of::<Feed<T>>(), || {
            let resource = ApiResource::erase::<ConfigMap>(&());
            let steps = context.watches.start(&resource, Some(namespace), Selector::from(label));
            (Store::new(resource, decode::<T>), steps.map(move |step| by_tenant(step, prefix)).boxed())
        });
        Feed::new(Cursor::new(store.subscribe(self.name(), None), self.child_token(), None))
    }
}

/// A store splits objects by namespace, so each is given that of its tenant.
fn by_tenant(mut step: Step, prefix: &str) -> Step {
    if let Step::Changes(changes) = &mut step {
        for (_, object) in changes {
            object.id.namespace = object.id.name.strip_prefix(prefix).unwrap_or_default().to_owned();
        }
    }
    step
}
