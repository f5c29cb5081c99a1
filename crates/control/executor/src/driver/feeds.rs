//! Takes in what changed among the tenant's objects.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Resource, ResourceExt};
use meitner_resources::{Environment, Function, ObjectRef, Package};
use meitner_tenancy::{Feed, Scope, Selector, Snapshot};

use tokio::time::Instant;

use super::Driver;
use crate::{
    catalog::{Entry, Objects},
    conditions, revision,
    state::status_hold::StatusHold,
    work_queue::Work,
};

pub struct Feeds {
    functions: Feed<Function>,
    environments: Feed<Environment>,
    packages: Feed<Package>,
    /// These two cost a watch each, so they are open only while a function names such an object.
    secrets: Option<Feed<Secret>>,
    config_maps: Option<Feed<ConfigMap>>,
}

pub enum Update {
    Functions(Arc<Snapshot<Function>>),
    Environments(Arc<Snapshot<Environment>>),
    Packages(Arc<Snapshot<Package>>),
    Secrets(Arc<Snapshot<Secret>>),
    ConfigMaps(Arc<Snapshot<ConfigMap>>),
}

impl Feeds {
    pub fn open(scope: &Scope) -> Self {
        let (functions, environments, packages) = (scope.feed(), scope.feed(), scope.feed());
        Self { functions, environments, packages, secrets: None, config_maps: None }
    }

    pub async fn first(&mut self) -> [Update; 3] {
        [
            Update::Environments(self.environments.next().await),
            Update::Packages(self.packages.next().await),
            Update::Functions(self.functions.next().await),
        ]
    }

    pub async fn next(&mut self) -> Update {
        tokio::select! {
            snapshot = self.functions.next() => Update::Functions(snapshot),
            snapshot = self.environments.next() => Update::Environments(snapshot),
            snapshot = self.packages.next() => Update::Packages(snapshot),
            Some(snapshot) = next_if_open(&mut self.secrets) => Update::Secrets(snapshot),
            Some(snapshot) = next_if_open(&mut self.config_maps) => Update::ConfigMaps(snapshot),
        }
    }
}

async fn next_if_open<K: Send + Sync + 'static>(feed: &mut Option<Feed<K>>) -> Option<Arc<Snapshot<K>>> {
    Some(feed.as_mut()?.next().await)
}

fn entries<K: Resource>(snapshot: &Snapshot<K>) -> HashMap<String, Entry<K>> {
    let objects = snapshot.iter().map(|object| (object.name_any(), Ok(Arc::clone(object))));
    objects
        .chain(snapshot.undecodable().iter().map(|bad| (bad.name.clone(), Err(bad.error.clone()))))
        .collect()
}

fn names_any(references: &[ObjectRef], names: &HashSet<String>) -> bool {
    references.iter().any(|reference| names.contains(&reference.name))
}

impl Driver {
    pub fn take_update(&mut self, update: Update, feeds: &mut Feeds) {
        match update {
            Update::Functions(snapshot) => {
                let changed = self.catalog.functions.replace(entries(&snapshot));
                self.report_undecodable("Function", &snapshot, &changed);
                changed.into_iter().for_each(|name| self.io.work.push(Work::Function(name.into())));
                self.follow_named_objects(&snapshot, feeds);
            }
            Update::Environments(snapshot) => {
                let changed = self.catalog.environments.replace(entries(&snapshot));
                self.report_undecodable("Environment", &snapshot, &changed);
                self.stand_by();
                self.mark_stale(|function| changed.contains(function.environment_name()));
                changed.into_iter().for_each(|name| self.io.work.push(Work::Pool(name.into())));
            }
            Update::Packages(snapshot) => {
                let before = self.catalog.packages.clone();
                let changed = self.catalog.packages.replace(entries(&snapshot));
                for function in
                    self.functions.values_mut().filter(|it| changed.contains(it.object.package_name()))
                {
                    let name = function.object.package_name();
                    if let (Some(Ok(old)), Some(Ok(new))) =
                        (before.get(name), self.catalog.packages.get(name))
                    {
                        function.status_hold =
                            StatusHold::after(old, new, Instant::now()).or(function.status_hold.take());
                    }
                }
                self.mark_stale(|function| changed.contains(function.package_name()));
            }
            Update::Secrets(snapshot) => {
                let first = !self.catalog.secrets.is_loaded();
                let changed = self.catalog.secrets.replace(entries(&snapshot));
                self.mark_stale(|function| first || names_any(&function.spec.secrets, &changed));
            }
            Update::ConfigMaps(snapshot) => {
                let first = !self.catalog.config_maps.is_loaded();
                let changed = self.catalog.config_maps.replace(entries(&snapshot));
                self.mark_stale(|function| first || names_any(&function.spec.configmaps, &changed));
            }
        }
    }

    fn report_undecodable<K>(&self, kind: &str, snapshot: &Snapshot<K>, changed: &HashSet<String>) {
        for object in snapshot.undecodable().iter().filter(|object| changed.contains(&object.name)) {
            let problem = revision::undecodable(kind, &object.name, &object.error);
            self.io.scope.report_undecodable(object, [conditions::ready(Some(&problem), None)]);
        }
    }

    fn follow_named_objects(&mut self, functions: &Snapshot<Function>, feeds: &mut Feeds) {
        if functions.iter().all(|function| function.spec.secrets.is_empty()) {
            (feeds.secrets, self.catalog.secrets) = (None, Objects::default());
        } else if feeds.secrets.is_none() {
            feeds.secrets = Some(self.io.scope.local_feed(Selector::default()));
        }
        if functions.iter().all(|function| function.spec.configmaps.is_empty()) {
            (feeds.config_maps, self.catalog.config_maps) = (None, Objects::default());
        } else if feeds.config_maps.is_none() {
            feeds.config_maps = Some(self.io.scope.local_feed(Selector::default()));
        }
    }

    pub(super) fn mark_stale(&mut self, affected: impl Fn(&Function) -> bool) {
        for function in self.functions.values_mut().filter(|function| affected(&function.object)) {
            function.is_stale = true;
            self.io.work.push(function.work());
        }
    }
}
