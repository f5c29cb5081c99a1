//! Telling owners and the control API how functions and pools are doing.

use std::{sync::Arc, time::Duration};

use meitner_backend::Problem;
use meitner_resources::{Environment, ExecutorType, ObjectMeta};
use meitner_tenancy::Condition;
use tokio::{sync::oneshot, time::Instant};

use super::{Driver, functions::Tracked, health};
use crate::{
    FunctionSnapshot, InstanceSnapshot, InstanceState, PoolSnapshot,
    agenda::Name,
    conditions,
    recipe::{self, ObstacleKind},
    symptoms,
};

/// How far a function is from being tried.
pub enum Readiness {
    /// That generation has not been seen.
    Unseen,
    /// The Package, or what is in the way, may change in a moment.
    Unsettled,
    Trying(oneshot::Receiver<Result<(), Problem>>),
    Undecodable(Problem),
}

/// True if they say something new.
fn remember(reported: &mut Vec<Condition>, conditions: &[Condition]) -> bool {
    let new = reported != conditions;
    if new {
        *reported = conditions.to_vec();
    }
    new
}

impl Driver {
    fn problem_of(&self, tracked: &Tracked) -> Option<Problem> {
        if let Some((obstacle, _)) = &tracked.obstacle {
            return Some(obstacle.problem.clone());
        }
        let own = tracked.failure.as_ref().map(|failure| failure.problem.clone());
        let of_code = || tracked.health.failure().cloned();
        if let Some(deployed) = &tracked.deployed {
            let of_pods = || deployed.problem().map(|problem| symptoms::died(&tracked.object, problem));
            return own.or_else(of_pods).or_else(of_code);
        }
        let environment = tracked.object.environment_name();
        let of_pool = || {
            let failure =
                self.pools.get(environment).filter(|pool| pool.warm.is_empty())?.failure.as_ref()?;
            Some(recipe::of_environment(environment, &failure.problem))
        };
        let serves = tracked.line.seats().serving() > 0;
        own.or_else(of_pool).filter(|_| !serves).or_else(of_code)
    }

    /// How long its code has been loading, if calls have nothing else to go to and no other step is named.
    fn slow_load_of(tracked: &Tracked, now: Instant) -> Option<Duration> {
        let took = tracked.health.slow_load(now)?;
        let serves = tracked.line.seats().serving() > 0;
        (!serves && tracked.progress.lock().is_none()).then_some(took)
    }

    fn warnings_of(&self, environment: &Environment) -> Vec<String> {
        conditions::warnings(environment.warnings(), self.runtime.ignored_in_environment(environment))
    }

    fn progress_of(&self, tracked: &Tracked) -> Option<String> {
        let seats = tracked.line.seats();
        let (serves, called) = (seats.serving() > 0, seats.waiting() + tracked.probes.len() > 0);
        drop(seats);
        if serves {
            None
        } else if !tracked.loading.is_empty() {
            tracked.progress.lock().clone()
        } else if let Some(deployed) = &tracked.deployed {
            (deployed.state.borrow().replicas > 0).then(|| "waiting for a pod to become ready".to_owned())
        } else {
            let pool = self.pools.get(tracked.object.environment_name());
            pool.filter(|pool| called && !pool.starting.is_empty())?.progress.lock().clone()
        }
    }

    pub(super) fn report_function(&self, tracked: &mut Tracked, now: Instant) {
        let is_quiet = tracked.quiet.as_ref().is_some_and(|quiet| quiet.holds(&tracked.object, now));
        if !self.leads || is_quiet || tracked.obstacle.as_ref().is_some_and(|(_, from)| now < *from) {
            return;
        }
        let slow_load = Self::slow_load_of(tracked, now).map(health::stated);
        let problem =
            self.problem_of(tracked).or(slow_load.map(|took| symptoms::loading(&tracked.object, took)));
        let ready = conditions::ready(problem.as_ref(), self.progress_of(tracked).as_deref());
        let fields =
            conditions::fields_honored(&[&tracked.warnings[..], &tracked.environment_warnings].concat());
        self.log_conditions(tracked, &ready, &fields);
        let mut conditions = vec![ready, fields];
        if let Some(recipe) = &tracked.recipe {
            conditions.extend(conditions::record_failure(
                &tracked.object,
                &recipe.key,
                tracked.health.failure(),
            ));
        }
        if tracked.object.executor_type() != ExecutorType::Container {
            conditions.push(conditions::package_ready(tracked.object.package_name(), &self.catalog.packages));
        }
        if remember(&mut tracked.reported, &conditions) {
            self.scope.report(&*tracked.object, conditions);
        }
    }

    pub(super) fn report_pool(&mut self, name: &Name, namespace: &ObjectMeta) {
        let Some(pool) = self.pools.get(name).filter(|_| self.leads) else { return };
        let Ok(environment) = pool.entry.clone() else { return };
        let mut warnings = self.warnings_of(&environment);
        let Some(pool) = self.pools.get_mut(name) else { return };
        warnings.extend(pool.idle_timeout(namespace).err());
        let progress =
            pool.progress.lock().clone().filter(|_| pool.warm.is_empty() && !pool.starting.is_empty());
        let is_coming = !pool.starting.is_empty() || pool.target > 0 && self.survey.holds_back;
        let untried = (is_coming && !pool.proven).then_some("its first instance is starting");
        let conditions = vec![
            conditions::ready(pool.problem().as_ref(), progress.as_deref().or(untried)),
            conditions::fields_honored(&warnings),
        ];
        if remember(&mut pool.reported, &conditions) {
            self.scope.report(&*environment, conditions);
            if progress.is_some() {
                self.raise_functions_of(name);
            }
        }
    }

    /// With `patient`, a function whose feeds may be lagging is not tried yet.
    pub fn readiness(&mut self, name: &str, generation: i64, patient: bool) -> Readiness {
        if let Some(Err(error)) = self.catalog.functions.get(name) {
            return Readiness::Undecodable(recipe::undecodable("Function", name, error));
        }
        let seen = |tracked: &&Tracked| tracked.object.metadata.generation.unwrap_or(0) >= generation;
        let Some(tracked) = self.functions.get(name).map(Box::as_ref).filter(seen) else {
            return Readiness::Unseen;
        };
        let number = |version: &str| version.parse::<u64>().ok();
        let named = number(&tracked.object.spec.package.package_ref.resource_version);
        let lags = named > tracked.package_version.as_deref().and_then(number);
        let blocked = tracked.obstacle.as_ref().is_some_and(|(it, _)| it.kind == ObstacleKind::Certain);
        if patient && (lags || blocked) {
            return Readiness::Unsettled;
        }
        let (probe, answer) = oneshot::channel();
        self.with_function(name, |_, tracked| {
            tracked.probes.push(probe);
            // The owner has asked, so it is tried now.
            tracked.failure.iter_mut().for_each(|failure| failure.retry_at = Instant::now());
        });
        Readiness::Trying(answer)
    }

    pub fn function_snapshots(&self, only: Option<&str>) -> Vec<FunctionSnapshot> {
        let chosen = |name: &str| only.is_none_or(|only| only == name);
        let tracked = self.functions.values().filter(|tracked| chosen(&tracked.line.name));
        let undecodable =
            self.catalog.functions.iter().filter(|(name, _)| chosen(name)).filter_map(|(name, entry)| {
                let problem = Some(recipe::undecodable("Function", name, entry.as_ref().err()?));
                Some(FunctionSnapshot { name: name.clone(), problem, ..FunctionSnapshot::default() })
            });
        let mut snapshots: Vec<_> =
            tracked.map(|tracked| self.snapshot_of(tracked)).chain(undecodable).collect();
        snapshots.sort_by(|one, other| one.name.cmp(&other.name));
        snapshots
    }

    fn snapshot_of(&self, tracked: &Tracked) -> FunctionSnapshot {
        let (problem, progress) = (self.problem_of(tracked), self.progress_of(tracked));
        let slow_load = Self::slow_load_of(tracked, Instant::now());
        let seats = tracked.line.seats();
        let seated = seats.seats.iter().map(|seat| InstanceSnapshot {
            name: seat.name.to_string(),
            address: seat.address().to_string(),
            state: match seat.standing {
                _ if seat.is_retired() => InstanceState::Draining,
                crate::seats::Standing::Serving if seat.in_flight() == 0 => InstanceState::Idle,
                _ => InstanceState::Busy,
            },
            in_flight: seat.in_flight(),
            age_seconds: seat.since.elapsed().as_secs(),
        });
        let loading = tracked.loading.iter().map(|loading| loading.held.snapshot(InstanceState::Loading));
        let leaving = self.leaving.iter().filter_map(|name| self.running.get(name));
        let leaving = leaving.filter(|running| Arc::ptr_eq(&running.function, &tracked.line.name));
        let leaving = leaving.map(|running| running.held.snapshot(InstanceState::Draining));
        FunctionSnapshot {
            name: tracked.line.name.to_string(),
            uid: tracked.object.metadata.uid.clone().unwrap_or_default(),
            observed_generation: tracked.object.metadata.generation.unwrap_or(0),
            package_resource_version: tracked.package_version.clone(),
            problem,
            progress,
            slow_load: slow_load.map(|took| symptoms::loading(&tracked.object, took)),
            death: tracked.health.death(),
            warnings: tracked.warnings.clone(),
            waiting: seats.waiting(),
            instances: seated.chain(loading).chain(leaving).collect(),
            cold_starts: tracked.cold_starts,
            cold_start_errors: tracked.cold_start_errors,
            running_seconds: seats.durations.clone(),
        }
    }

    pub fn pool_snapshots(&self) -> Vec<PoolSnapshot> {
        let pools = self.pools.iter().map(|(name, pool)| PoolSnapshot {
            environment: name.to_string(),
            observed_generation: pool.entry.as_ref().ok().and_then(|it| it.metadata.generation).unwrap_or(0),
            size: pool.size(),
            target: pool.target,
            warm: pool.warm.iter().map(|warm| warm.held.snapshot(InstanceState::Warm)).collect(),
            starting: pool.starting.len(),
            warnings: pool.entry.as_ref().map(|it| self.warnings_of(it)).unwrap_or_default(),
            problem: pool.problem(),
            progress: pool.progress.lock().clone().filter(|_| !pool.starting.is_empty()),
        });
        let mut snapshots: Vec<_> = pools.collect();
        snapshots.sort_by(|one, other| one.environment.cmp(&other.environment));
        snapshots
    }
}
