//! Tells owners and the control API how functions and pools are doing.

use std::time::Duration;

use meitner_backend::{Problem, Reason};
use meitner_control_api::{InstanceState, InstanceView};
use meitner_resources::{Environment, ExecutorType, ObjectMeta};
use meitner_tenancy::Condition;
use tokio::{sync::oneshot, time::Instant};

use super::Driver;
use crate::{
    FunctionSnapshot, PoolSnapshot, conditions,
    queue::SlotState,
    revision::{self, ObstacleKind},
    state::{function::FunctionState, health},
    symptoms,
    work_queue::Name,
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
    std::mem::replace(reported, conditions.to_vec()) != conditions
}

/// How long its code has been loading, if calls have nothing else to go to and no other step is named.
fn slow_load(function: &FunctionState, now: Instant) -> Option<Duration> {
    function
        .current
        .health
        .slow_load(now)
        .filter(|_| !function.serves() && function.progress.lock().is_none())
}

impl Driver {
    fn problem_of(&self, function: &FunctionState) -> Option<Problem> {
        if let Some((obstacle, _)) = &function.obstacle {
            return Some(obstacle.problem.clone());
        }
        let own = function.current.failure.as_ref().map(|failure| failure.problem.clone());
        let of_code = || function.current.health.failure().cloned();
        if let Some(deployed) = self.deployments.get(&function.queue.name) {
            let of_pods = || deployed.problem().map(|problem| symptoms::died(&function.object, problem));
            return own.or_else(of_pods).or_else(of_code);
        }
        let environment = function.object.environment_name();
        let of_pool = || {
            let failure =
                self.pools.get(environment).filter(|pool| pool.warm.is_empty())?.failure.as_ref()?;
            Some(revision::of_environment(environment, &failure.problem))
        };
        own.or_else(of_pool).filter(|_| !function.serves()).or_else(of_code)
    }

    fn warnings_of(&self, environment: &Environment) -> Vec<String> {
        conditions::warnings(environment.warnings(), self.io.backend.ignored_in_environment(environment))
    }

    fn progress_of(&self, function: &FunctionState) -> Option<String> {
        if function.serves() {
            None
        } else if !function.current.loading.is_empty() {
            function.progress.lock().clone()
        } else if let Some(deployed) = self.deployments.get(&function.queue.name) {
            (deployed.state.borrow().replicas > 0).then(|| "waiting for a pod to become ready".to_owned())
        } else {
            let pool = self.pools.get(function.object.environment_name());
            pool.filter(|pool| function.is_called() && !pool.starting.is_empty())?.progress.lock().clone()
        }
    }

    pub(super) fn report_function(&mut self, name: &str, now: Instant) {
        let Some(function) = self.functions.get(name) else { return };
        let object = &function.object;
        if let Some(hold) = function.status_hold.as_ref().filter(|hold| hold.holds(object, now)) {
            return self.io.timers.set(function.work(), hold.until);
        } else if function.obstacle.as_ref().is_some_and(|(_, from)| now < *from) {
            return;
        }
        let loading = slow_load(function, now).map(|took| symptoms::loading(object, health::rounded(took)));
        let problem = self.problem_of(function).or(loading);
        let fields =
            conditions::fields_honored(&[&function.warnings[..], &function.environment_warnings].concat());
        let for_log = [self.unprinted(function, problem.as_ref()).to_owned(), fields.message.clone()];
        let mut conditions =
            vec![conditions::ready(problem.as_ref(), self.progress_of(function).as_deref()), fields];
        if let Some(revision) = &function.current.revision {
            conditions.extend(conditions::record_failure(
                object,
                &revision.key,
                function.current.health.failure(),
            ));
        }
        if object.executor_type() != ExecutorType::Container {
            conditions.push(conditions::package_ready(object.package_name(), &self.catalog.packages));
        }
        let Some(function) = self.functions.get_mut(name) else { return };
        for (logged, text) in function.current.health.logged.iter_mut().zip(for_log) {
            if *logged != text && !text.is_empty() {
                self.io.backend.note(name, &text);
            }
            *logged = text;
        }
        if remember(&mut function.reported, &conditions) {
            self.io.scope.report(&*function.object, conditions);
        }
    }

    /// What the function's log should say of a problem, because its code could not have printed it.
    fn unprinted<'a>(&self, function: &FunctionState, problem: Option<&'a Problem>) -> &'a str {
        let package = self.catalog.packages.get(function.object.package_name());
        let is_news = |problem: &&Problem| match problem.reason {
            Reason::Loading | Reason::LoadTimedOut | Reason::CallsFailing | Reason::CallsTimingOut => true,
            Reason::BuildPending => {
                matches!(package, Some(Ok(package)) if package.queued_because().is_some())
            }
            // The process died as it loaded. A traceback is in the log already.
            Reason::LoadFailed => problem.message.starts_with(Problem::WHILE_LOADING),
            _ => false,
        };
        problem.filter(is_news).map_or("", Problem::headline)
    }

    pub(super) fn report_pool(&mut self, name: &Name, namespace: &ObjectMeta) {
        let Some(Ok(environment)) = self.pools.get(name).map(|pool| pool.environment.clone()) else { return };
        let mut warnings = self.warnings_of(&environment);
        let Some(pool) = self.pools.get_mut(name) else { return };
        warnings.extend(pool.idle_timeout(namespace).err());
        let progress =
            pool.progress.lock().clone().filter(|_| pool.warm.is_empty() && !pool.starting.is_empty());
        let is_coming = !pool.starting.is_empty() || pool.target > 0 && self.discovery.is_pending;
        let untried = (is_coming && !pool.has_started).then_some("its first instance is starting");
        let conditions = vec![
            conditions::ready(pool.problem().as_ref(), progress.as_deref().or(untried)),
            conditions::fields_honored(&warnings),
        ];
        if remember(&mut pool.reported, &conditions) {
            self.io.scope.report(&*environment, conditions);
            if progress.is_some() {
                self.step_functions_soon(name);
            }
        }
    }

    /// With `waits_for_feeds`, a function whose feeds may be lagging is not tried yet.
    pub fn readiness(&mut self, name: &str, generation: i64, waits_for_feeds: bool) -> Readiness {
        if let Some(Err(error)) = self.catalog.functions.get(name) {
            return Readiness::Undecodable(revision::undecodable("Function", name, error));
        }
        let function =
            self.functions.get(name).filter(|it| it.object.metadata.generation.unwrap_or(0) >= generation);
        let Some(function) = function else { return Readiness::Unseen };
        let number = |version: &str| version.parse::<u64>().ok();
        let named = number(&function.object.spec.package.package_ref.resource_version);
        let lags = named > function.package_version.as_deref().and_then(number);
        let is_blocked = function.obstacle.as_ref().is_some_and(|(it, _)| it.kind == ObstacleKind::Certain);
        if waits_for_feeds && (lags || is_blocked) {
            return Readiness::Unsettled;
        }
        let (probe, answer) = oneshot::channel();
        self.update(name, |function| {
            function.probes.push(probe);
            // The owner has asked, so it is tried now.
            function.current.failure.iter_mut().for_each(|failure| failure.retry_at = Instant::now());
        });
        Readiness::Trying(answer)
    }

    pub fn function_snapshots(&self, only: Option<&str>) -> Vec<FunctionSnapshot> {
        let chosen = self.catalog.functions.iter().filter(|(name, _)| only.is_none_or(|only| only == *name));
        let snapshots = chosen.filter_map(|(name, entry)| match entry {
            Ok(_) => self.functions.get(&**name).map(|function| self.snapshot_of(function)),
            Err(error) => {
                let problem = Some(revision::undecodable("Function", name, error));
                Some(FunctionSnapshot { name: name.clone(), problem, ..FunctionSnapshot::default() })
            }
        });
        let mut snapshots: Vec<_> = snapshots.collect();
        snapshots.sort_by(|one, other| one.name.cmp(&other.name));
        snapshots
    }

    fn snapshot_of(&self, function: &FunctionState) -> FunctionSnapshot {
        let (name, now) = (&function.queue.name, Instant::now());
        let (mut instances, mut waiting, mut durations) = (Vec::new(), 0, function.earlier_durations.clone());
        for slots in self.queues_of(name).map(|queue| queue.slots()) {
            waiting += slots.waiting();
            durations.add(&slots.durations);
            instances.extend(slots.slots.iter().map(|slot| InstanceView {
                name: slot.name.to_string(),
                state: match slot.state {
                    SlotState::Retired { .. } => InstanceState::Draining,
                    SlotState::Serving if slot.in_flight() == 0 => InstanceState::Idle,
                    _ => InstanceState::Busy,
                },
                in_flight: slot.in_flight(),
                age_seconds: slot.since.elapsed().as_secs(),
                usage: None,
            }));
        }
        instances.extend(
            function.current.loading.iter().filter_map(|it| self.snapshot(it, InstanceState::Loading)),
        );
        let leaving = self.leaving().filter(|(_, loan)| loan.function == *name);
        instances
            .extend(leaving.filter_map(|(instance, _)| self.snapshot(instance, InstanceState::Draining)));
        FunctionSnapshot {
            name: name.to_string(),
            observed_generation: function.object.metadata.generation.unwrap_or(0),
            package_resource_version: function.package_version.clone(),
            problem: self.problem_of(function),
            progress: self.progress_of(function),
            slow_load: slow_load(function, now).map(|took| symptoms::loading(&function.object, took)),
            death: function.current.health.latest_death(now),
            warnings: function.warnings.clone(),
            waiting,
            instances,
            cold_starts: function.cold_starts,
            cold_start_errors: function.cold_start_errors,
            running_seconds: durations,
        }
    }

    pub fn pool_snapshots(&self) -> Vec<PoolSnapshot> {
        let pools = self.pools.iter().map(|(name, pool)| PoolSnapshot {
            environment: name.to_string(),

            size: pool.size(),
            target: pool.target,
            warm: pool.warm.iter().filter_map(|(name, _)| self.snapshot(name, InstanceState::Warm)).collect(),
            starting: pool.starting.len(),
            warnings: pool.environment.as_ref().map(|it| self.warnings_of(it)).unwrap_or_default(),
            problem: pool.problem(),
            progress: pool.progress.lock().clone().filter(|_| !pool.starting.is_empty()),
        });
        let mut snapshots: Vec<_> = pools.collect();
        snapshots.sort_by(|one, other| one.environment.cmp(&other.environment));
        snapshots
    }
}
