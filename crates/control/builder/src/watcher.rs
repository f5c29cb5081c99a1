//! Follows one tenant's Packages and Environments, and keeps a worker on each Package that is not up to date.

use std::{collections::HashMap, sync::Arc};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use meitner_limits::Limit;
use meitner_resources::{Environment, Package};
use meitner_tenancy::Snapshot;
use tokio::sync::Notify;

use crate::{
    TenantContext,
    decide::{Observed, Step, StoredPackage, decide},
    worker,
};

struct Watcher<'a> {
    context: &'a TenantContext,
    packages: Arc<Snapshot<Package>>,
    environments: Arc<Snapshot<Environment>>,
    active: HashMap<String, Worker>,
    /// Each ends with its Package's name.
    workers: FuturesUnordered<BoxFuture<'a, String>>,
}

#[derive(Default)]
struct Worker {
    changed: Arc<Notify>,
    /// Something changed that the worker may have left too early to see.
    is_stale: bool,
}

/// Losing leadership ends the builds; the next leader finds them `running` and starts them again.
pub async fn watch(context: &TenantContext) {
    let (mut packages, mut environments) =
        (context.scope.feed::<Package>(), context.scope.feed::<Environment>());
    let mut limits = context.limits.changes();
    let mut watcher = Watcher {
        context,
        packages: Arc::default(),
        environments: Arc::default(),
        active: HashMap::new(),
        workers: FuturesUnordered::new(),
    };
    loop {
        tokio::select! {
            now = packages.next() => watcher.on_packages(now),
            now = environments.next() => watcher.on_environments(now),
            _ = limits.next() => watcher.enqueue_sources(|_| true),
            Some(name) = watcher.workers.next() => watcher.on_worker_done(&name),
        }
    }
}

impl Watcher<'_> {
    fn on_packages(&mut self, now: Arc<Snapshot<Package>>) {
        let before = std::mem::replace(&mut self.packages, now.clone());
        for package in now.iter() {
            if !before.get(package.name()).is_some_and(|old| Arc::ptr_eq(old, package)) {
                self.enqueue(package.name());
            }
        }
        for broken in now.undecodable() {
            if !before.undecodable().iter().any(|old| old.metadata == broken.metadata) {
                self.enqueue(&broken.name);
            }
        }
        for (_, worker) in self.active.iter().filter(|(name, _)| now.get(name).is_none()) {
            worker.changed.notify_one();
        }
    }

    fn on_environments(&mut self, now: Arc<Snapshot<Environment>>) {
        let before = std::mem::replace(&mut self.environments, now.clone());
        let version = |all: &Snapshot<Environment>, name: &str| {
            all.get(name)
                .map(|environment| (environment.metadata.uid.clone(), environment.metadata.generation))
        };
        self.enqueue_sources(|environment| version(&before, environment) != version(&now, environment));
    }

    fn enqueue_sources(&mut self, has_environment: impl Fn(&str) -> bool) {
        for package in self.packages.clone().iter() {
            if !package.spec.source.is_empty() && has_environment(&package.spec.environment.name) {
                self.enqueue(package.name());
            }
        }
    }

    fn on_worker_done(&mut self, name: &str) {
        if self.active.remove(name).is_some_and(|worker| worker.is_stale) {
            self.enqueue(name);
        }
        if self.active.is_empty() {
            self.active.shrink_to_fit();
        }
    }

    fn enqueue(&mut self, name: &str) {
        if let Some(worker) = self.active.get_mut(name) {
            worker.is_stale = true;
            worker.changed.notify_one();
        } else if self.needs_work(name) {
            let (context, name) = (self.context, name.to_owned());
            let changed = self.active.entry(name.clone()).or_default().changed.clone();
            self.workers.push(Box::pin(async move {
                worker::reconcile(context, &name, &changed).await;
                name
            }));
        }
    }

    fn needs_work(&self, name: &str) -> bool {
        let Some(package) = self.packages.get(name) else {
            return self.packages.undecodable().iter().any(|broken| broken.name == name);
        };
        let observed = Observed {
            environment: self.environments.get(&package.spec.environment.name).cloned(),
            max_builds: self.context.limits.get(Limit::Builds),
            ..Observed::default()
        };
        decide(&StoredPackage::of(package.clone()), &observed) != Step::Idle
    }
}
