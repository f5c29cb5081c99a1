//! Taking over the instances that an earlier process or another replica started.

use std::{collections::HashMap, sync::Arc, time::Duration};

use meitner_backend::{Cluster, Discovered, Found, Problem, Reason};
use meitner_resources::ExecutorType;
use tokio::time::{Instant, timeout};

use super::{Driver, Job, functions::Tracked, instances::Held};
use crate::{
    agenda::{Name, Topic},
    backoff::Failure,
    recipe::Recipe,
};

const SURVEY_TIMEOUT: Duration = Duration::from_secs(15);
/// Stands for the replicas that have not reported to a new leader yet.
const ANY_REPLICA: &str = "";

#[derive(Default)]
pub struct Survey {
    /// Starting instances before the first answer would double what runs.
    pub holds_back: bool,
    pub failure: Option<Failure>,
    job: Option<Job>,
    /// Loaded instances by function, until its recipe is known.
    found: HashMap<Name, Vec<Found>>,
}

impl Survey {
    /// True if an instance that the driver does not know may yet be adopted.
    pub fn may_adopt(&self, instance: &str) -> bool {
        let found = || self.found.values().flatten().any(|found| found.instance.name() == instance);
        self.holds_back || self.failure.is_some() || found()
    }
}

impl Driver {
    pub(super) fn cluster(&self) -> Option<Arc<dyn Cluster>> {
        Arc::clone(&self.runtime).cluster()
    }

    pub(super) fn begin_survey(&mut self) {
        self.survey = Survey { holds_back: true, ..Survey::default() };
        self.inbox.raise(Topic::Survey);
    }

    pub(super) fn change_role(&mut self, leads: bool) {
        self.leads = leads;
        self.stand_by();
        let now = Instant::now();
        for pool in self.pools.values_mut() {
            // Warm instances are the leader's; a new one finds them by its survey.
            (pool.starting, pool.warm, pool.reported) = Default::default();
        }
        for tracked in self.functions.values_mut() {
            (tracked.asking, tracked.ask_after) = (None, now);
            tracked.asks.clear();
            tracked.reported.clear();
            tracked.deployed.iter_mut().for_each(|deployed| deployed.applied = None);
        }
        for name in std::mem::take(&mut self.leaving) {
            self.running.remove(&name);
        }
        self.reports = Default::default();
        for name in self.running.keys().cloned().collect::<Vec<_>>() {
            self.presume_in_use(&name, now);
        }
        if leads {
            self.begin_survey();
        } else {
            self.inbox.raise(Topic::Report);
        }
        self.raise_all();
    }

    fn presume_in_use(&mut self, instance: &str, now: Instant) {
        if self.leads && self.common.peers.is_some() {
            self.note_hold(instance, ANY_REPLICA, true, now);
        }
    }

    pub(super) fn step_survey(&mut self) {
        let (cluster, leads) = (self.cluster(), self.leads);
        let functions = self.catalog.functions.iter().filter_map(|(_, entry)| entry.as_ref().ok());
        let deployed = functions.filter(|function| function.executor_type() != ExecutorType::PoolMgr);
        let uids: Vec<_> = deployed.filter_map(|function| function.metadata.uid.clone()).collect();
        let survey = async move {
            let Some(cluster) = cluster else {
                return Ok((Discovered { found: Vec::new(), is_complete: true }, Ok(())));
            };
            let found = cluster.discover().await?;
            let retained = if leads { cluster.retain_deployments(&uids).await } else { Ok(()) };
            Ok((found, retained))
        };
        self.survey.job = Some(self.job(timeout(SURVEY_TIMEOUT, survey), |driver, result| {
            (driver.survey.job, driver.survey.holds_back) = (None, false);
            let result =
                result.unwrap_or_else(|_| Err(Problem::new(Reason::SurveyTimedOut, "it took too long")));
            let retained = result.and_then(|(Discovered { found, is_complete }, retained)| {
                found.into_iter().for_each(|found| driver.sort_out(found));
                retained.map(|()| is_complete)
            });
            match retained {
                Ok(false) if driver.leads => {
                    let why = "some are still starting or loading, or do not answer";
                    driver.survey_again_later(Problem::new(Reason::SurveyIncomplete, why));
                }
                Ok(_) => driver.survey.failure = None,
                Err(problem) => driver.survey_again_later(problem),
            }
            // Functions that came during the survey were not on the list to retain.
            let deployed = driver.functions.values_mut().filter_map(|tracked| tracked.deployed.as_mut());
            deployed.for_each(|deployed| deployed.applied = None);
            driver.raise_all();
        }));
    }

    pub(super) fn survey_again_later(&mut self, problem: Problem) {
        tracing::warn!(tenant = self.scope.name(), ?problem.message, "cannot survey the instances; will retry");
        let failure = Failure::after(self.survey.failure.as_ref(), problem, Instant::now());
        self.alarms.set(Topic::Survey, failure.retry_at);
        self.survey.failure = Some(failure);
    }

    pub(super) fn knows(&self, instance: &str) -> bool {
        self.running.contains_key(instance)
            || self.pools.values().flat_map(|pool| &pool.warm).any(|warm| *warm.held.name == *instance)
            || self.functions.values().flat_map(|it| &it.loading).any(|it| *it.held.name == *instance)
    }

    fn sort_out(&mut self, found: Found) {
        if let Some(holding) = &found.holds {
            let function: Name = holding.function.as_str().into();
            self.inbox.raise(Topic::Function(Arc::clone(&function)));
            self.survey.found.entry(function).or_default().push(found);
        } else if self.leads && !self.knows(found.instance.name()) {
            self.refresh_pool(&found.environment, Instant::now());
            let template = self.pools.get(&*found.environment).and_then(|pool| pool.template.as_ref().ok());
            let fits = template.is_some_and(|template| template.key == found.template_key);
            let held = Held::new(found.instance, self.budget.take());
            if fits {
                self.add_warm(&found.environment.as_str().into(), held);
            } else {
                self.stop(held);
            }
        }
    }

    /// Seats the function's found instances that hold its recipe. The leader drains the others.
    pub(super) fn adopt(&mut self, function: &Name, mut into: Option<(&mut Tracked, &Recipe)>, now: Instant) {
        for found in self.survey.found.remove(function).unwrap_or_default() {
            let name: Name = found.instance.name().into();
            let loading = |tracked: &Tracked| tracked.loading.iter().any(|loading| loading.held.name == name);
            if self.knows(&name) || into.as_ref().is_some_and(|(tracked, _)| loading(tracked)) {
                continue;
            }
            // Nothing says whether a onceOnly instance has had its call.
            let fitting = into.as_mut().filter(|(tracked, recipe)| {
                let rules = tracked.line.seats().rules;
                found.holds == Some(recipe.holding()) && !rules.once_only && !rules.deployed
            });
            let held = Held::new(found.instance, self.budget.take());
            if let Some((tracked, _)) = fitting {
                self.seat(tracked, held);
                self.presume_in_use(&name, now);
            } else if self.leads {
                self.keep(Arc::clone(function), held);
                self.presume_in_use(&name, now);
                self.let_go(&name, false, now + self.common.settings.drain_timeout);
            }
        }
    }
}
