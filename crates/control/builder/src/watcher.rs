//! Follows one tenant's Packages and Environments, and keeps a worker on each Package that is not at rest.

use std::{collections::HashMap, sync::Arc};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use meitner_limits::Limit;
use meitner_resources::{Environment, Package};
use meitner_tenancy::Snapshot;
use tokio::sync::Notify;

use crate::{
    Site,
    decide::{Facts, Step, Subject, decide},
    worker,
};

/// Losing the lead ends the builds; the next leader finds them `running` and starts them again.
pub async fn watch_while_leading(site: &Site) {
    let leadership = site.scope.leadership();
    loop {
        leadership.acquired().await;
        tokio::select! {
            biased;
            () = leadership.lost() => {}
            () = watch(site) => {}
        }
    }
}

struct Watcher<'a> {
    site: &'a Site,
    packages: Arc<Snapshot<Package>>,
    environments: Arc<Snapshot<Environment>>,
    at_work: HashMap<String, Post>,
    /// Each ends with its Package's name.
    workers: FuturesUnordered<BoxFuture<'a, String>>,
}

#[derive(Default)]
struct Post {
    changed: Arc<Notify>,
    /// Something changed that the worker may have left too early to see.
    is_stale: bool,
}

async fn watch(site: &Site) {
    let (mut packages, mut environments) = (site.scope.feed::<Package>(), site.scope.feed::<Environment>());
    let mut limits = site.limits.changes();
    let mut watcher = Watcher {
        site,
        packages: Arc::default(),
        environments: Arc::default(),
        at_work: HashMap::new(),
        workers: FuturesUnordered::new(),
    };
    loop {
        tokio::select! {
            now = packages.next() => watcher.on_packages(now),
            now = environments.next() => watcher.on_environments(now),
            _ = limits.next() => watcher.attend_to_sources(|_| true),
            Some(name) = watcher.workers.next() => watcher.on_worker_left(&name),
        }
    }
}

fn name(package: &Package) -> &str {
    package.metadata.name.as_deref().unwrap_or_default()
}

impl Watcher<'_> {
    fn on_packages(&mut self, now: Arc<Snapshot<Package>>) {
        let before = std::mem::replace(&mut self.packages, now.clone());
        for package in now.iter() {
            if !before.get(name(package)).is_some_and(|old| Arc::ptr_eq(old, package)) {
                self.attend_to(name(package));
            }
        }
        for broken in now.undecodable() {
            if !before.undecodable().iter().any(|old| old.metadata == broken.metadata) {
                self.attend_to(&broken.name);
            }
        }
        for (_, post) in self.at_work.iter().filter(|(name, _)| now.get(name).is_none()) {
            post.changed.notify_one();
        }
    }

    fn on_environments(&mut self, now: Arc<Snapshot<Environment>>) {
        let before = std::mem::replace(&mut self.environments, now.clone());
        let version = |all: &Snapshot<Environment>, name: &str| {
            all.get(name)
                .map(|environment| (environment.metadata.uid.clone(), environment.metadata.generation))
        };
        self.attend_to_sources(|environment| version(&before, environment) != version(&now, environment));
    }

    fn attend_to_sources(&mut self, has_environment: impl Fn(&str) -> bool) {
        for package in self.packages.clone().iter() {
            if !package.spec.source.is_empty() && has_environment(&package.spec.environment.name) {
                self.attend_to(name(package));
            }
        }
    }

    fn on_worker_left(&mut self, name: &str) {
        if self.at_work.remove(name).is_some_and(|post| post.is_stale) {
            self.attend_to(name);
        }
        if self.at_work.is_empty() {
            self.at_work.shrink_to_fit();
        }
    }

    fn attend_to(&mut self, name: &str) {
        if let Some(post) = self.at_work.get_mut(name) {
            post.is_stale = true;
            post.changed.notify_one();
        } else if self.needs_work(name) {
            let (site, name) = (self.site, name.to_owned());
            let changed = self.at_work.entry(name.clone()).or_default().changed.clone();
            self.workers.push(Box::pin(async move {
                worker::settle(site, &name, &changed).await;
                name
            }));
        }
    }

    fn needs_work(&self, name: &str) -> bool {
        let Some(package) = self.packages.get(name) else {
            return self.packages.undecodable().iter().any(|broken| broken.name == name);
        };
        let facts = Facts {
            environment: self.environments.get(&package.spec.environment.name).cloned(),
            max_builds: self.site.limits.get(Limit::Builds),
            ..Facts::default()
        };
        decide(&Subject::of(package.clone()), &facts) != Step::Rest
    }
}
