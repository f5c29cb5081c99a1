//! Takes over the instances that an earlier process or another replica started.

use std::{collections::HashMap, sync::Arc, time::Duration};

use meitner_backend::{Discovered, Found, Problem, Reason};
use meitner_resources::ExecutorType;
use tokio::time::{Instant, timeout};

use super::{Driver, io::Job};
use crate::{
    retry::Retry,
    state::{Role, pool::Action},
    work_queue::{Name, Work},
};

const TIMEOUT: Duration = Duration::from_secs(15);
/// Stands for the replicas that have not reported to a new leader yet.
const ANY_REPLICA: &str = "";

#[derive(Default)]
pub struct Discovery {
    /// The first answer has not come yet.
    pub is_pending: bool,
    failure: Option<Retry>,
    /// Loaded instances by function, until its revision is known.
    found: HashMap<Name, Vec<Found>>,
}

impl Discovery {
    /// True if an instance that the driver does not know may yet be adopted.
    pub fn may_adopt(&self, instance: &str) -> bool {
        let found = || self.found.values().flatten().any(|found| found.instance.name() == instance);
        self.is_pending || self.failure.is_some() || found()
    }
}

impl Driver {
    pub(super) fn begin_discovery(&mut self) {
        self.discovery = Discovery { is_pending: self.io.cluster.is_some(), ..Discovery::default() };
        self.discover();
    }

    pub(super) fn change_role(&mut self, role: Role) {
        // Warm instances and those that only followers use are the leader's; the next one discovers them.
        let mut handed_over: Vec<_> = self.leaving().map(|(name, _)| Arc::clone(name)).collect();
        for pool in self.pools.values_mut() {
            pool.reported.clear();
            for action in pool.clear() {
                match action {
                    Action::CancelStart(id) => self.io.cancel(&Job::Start(id)),
                    Action::Stop(instance) => handed_over.push(instance),
                    _ => {}
                }
            }
        }
        handed_over.iter().for_each(|instance| drop(self.forget(instance)));
        for (name, function) in &mut self.functions {
            self.io.cancel(&Job::AskLeader(Arc::clone(name)));
            function.change_role();
        }
        self.deployments.values_mut().for_each(|deployed| deployed.applied = None);
        self.io.cancel(&Job::Report);
        self.role = role;
        self.stand_by();
        let loaded = self.instances.iter().filter_map(|(name, it)| Some((name.clone(), it.queue.clone()?)));
        for (name, queue) in loaded.collect::<Vec<_>>() {
            self.presume_in_use(&name, &queue.function, Instant::now());
        }
        if self.role.is_leader() {
            self.begin_discovery();
        }
        self.io.work.push(Work::Peers);
        self.step_all_soon();
    }

    fn presume_in_use(&mut self, instance: &Name, function: &Name, now: Instant) {
        if self.io.common.peers.is_some() {
            self.note_loan(instance, function, ANY_REPLICA, true, now);
        }
    }

    pub(super) fn discover(&mut self) {
        let Some(cluster) = self.io.cluster.clone() else { return };
        let functions = self.catalog.functions.iter().filter_map(|(_, entry)| entry.as_ref().ok());
        let deployed = functions.filter(|function| function.executor_type() != ExecutorType::PoolMgr);
        let uids: Vec<_> = deployed.filter_map(|function| function.metadata.uid.clone()).collect();
        let is_leader = self.role.is_leader();
        let discover = async move {
            let Discovered { found, is_complete } = cluster.discover().await?;
            let retained = if is_leader { cluster.retain_deployments(&uids).await } else { Ok(()) };
            let why = "some are still starting or loading, or do not answer";
            let incomplete = (is_leader && !is_complete).then(|| Problem::new(Reason::NotReady, why));
            Ok((found, retained.err().or(incomplete)))
        };
        self.io.spawn(Job::Discover, timeout(TIMEOUT, discover), |driver, result| {
            let result =
                result.unwrap_or_else(|_| Err(Problem::new(Reason::ApiTimedOut, "it took too long")));
            let (found, problem) = result.unwrap_or_else(|problem| (Vec::new(), Some(problem)));
            found.into_iter().for_each(|found| driver.take_found(found));
            driver.discovery.is_pending = false;
            match problem {
                Some(problem) => driver.discover_again_later(problem),
                None => driver.discovery.failure = None,
            }
            // Functions that came meanwhile were not on the list to retain.
            driver.deployments.values_mut().for_each(|deployed| deployed.applied = None);
            driver.step_all_soon();
        });
    }

    pub(super) fn discover_again_later(&mut self, problem: Problem) {
        tracing::warn!(tenant = self.io.scope.name(), ?problem.message, "cannot discover the instances; will retry");
        let failure = Retry::after(self.discovery.failure.as_ref(), problem, Instant::now());
        self.io.timers.set(Work::Discover, failure.retry_at);
        self.discovery.failure = Some(failure);
    }

    fn take_found(&mut self, found: Found) {
        if let Some(revision) = &found.holds {
            let function: Name = revision.function.as_str().into();
            self.io.work.push(Work::Function(Arc::clone(&function)));
            self.discovery.found.entry(function).or_default().push(found);
        } else if self.role.is_leader() && !self.instances.contains_key(found.instance.name()) {
            let environment: Name = found.environment.into();
            self.refresh_pool(&environment, Instant::now());
            let template = self.pools.get(&environment).and_then(|pool| pool.template.as_ref().ok());
            if template.is_some_and(|template| template.key == found.template_key) {
                self.add_warm(&environment, found.instance, self.quota.budget.take());
            } else {
                let name = self.register(found.instance, self.quota.budget.take());
                self.stop(&name);
            }
        }
    }

    /// Puts the function's found instances in service if they hold its revision. The leader drains the others.
    pub(super) fn adopt(&mut self, name: &Name, now: Instant) {
        let function = self.functions.get(name).filter(|function| !function.is_halted(now));
        if function.is_some_and(|function| function.obstacle.is_some()) {
            return;
        }
        let Some(all) = self.discovery.found.remove(name) else { return };
        let wanted = function.and_then(|function| {
            let rules = function.current.queue.slots().rules;
            // Nothing says whether a `onceOnly` instance has had its call.
            function
                .current
                .revision
                .as_ref()
                .filter(|_| !rules.once_only && !rules.deployed)
                .map(|it| it.id())
        });
        for Found { instance, holds, .. } in all {
            if self.instances.contains_key(instance.name()) {
                continue;
            } else if holds == wanted {
                let instance = self.add_loaded(name, instance, now);
                self.presume_in_use(&instance, name, now);
            } else if self.role.is_leader() {
                let instance = self.register(instance, self.quota.budget.take());
                self.presume_in_use(&instance, name, now);
                self.release(&instance, false, now + self.io.common.settings.drain_timeout);
            }
        }
        self.io.work.push(Work::Peers);
    }
}
