//! The tenant's objects, as last seen.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use meitner_resources::{Environment, Function, Package};

#[derive(Default)]
pub struct Catalog {
    pub functions: Objects<Function>,
    pub environments: Objects<Environment>,
    pub packages: Objects<Package>,
    pub secrets: Objects<Secret>,
    pub config_maps: Objects<ConfigMap>,
}

/// An object, or why it cannot be read.
pub type Entry<K> = Result<Arc<K>, String>;

/// The objects of one kind by name; `None` until the first list.
#[derive(Clone)]
pub struct Objects<K>(Option<HashMap<String, Entry<K>>>);

impl<K> Default for Objects<K> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K> Objects<K> {
    pub fn is_loaded(&self) -> bool {
        self.0.is_some()
    }

    pub fn get(&self, name: &str) -> Option<&Entry<K>> {
        self.0.as_ref()?.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Entry<K>)> {
        self.0.iter().flatten()
    }

    /// Returns the names that came, went or changed.
    pub fn replace(&mut self, entries: HashMap<String, Entry<K>>) -> HashSet<String> {
        let mut before = self.0.take().unwrap_or_default();
        let mut changed = HashSet::new();
        for (name, entry) in &entries {
            if !before.remove(name).is_some_and(|old| same(&old, entry)) {
                changed.insert(name.clone());
            }
        }
        changed.extend(before.into_keys());
        self.0 = Some(entries);
        changed
    }
}

pub fn same<K>(one: &Entry<K>, other: &Entry<K>) -> bool {
    match (one, other) {
        (Ok(one), Ok(other)) => Arc::ptr_eq(one, other),
        (Err(one), Err(other)) => one == other,
        _ => false,
    }
}
