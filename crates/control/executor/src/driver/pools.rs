//! Starts and stops warm instances, as each [`Pool`] says.

use std::{sync::Arc, time::Duration};

use meitner_backend::{Instance, Problem, Reason, Template};
use tokio::time::{Instant, timeout};

use super::{Driver, io::Job};
use crate::{
    catalog,
    retry::Retry,
    revision,
    state::{
        budget::Reservation,
        pool::{Action, Pool},
        quota::SERVER_FULL_RETRY,
    },
    work_queue::{Name, Work},
};

/// A start that takes longer is waiting for something, and gives its turn to the next.
const LONGEST_TURN: Duration = Duration::from_secs(3);
const START_TIMEOUT: Duration = Duration::from_secs(900);

impl Driver {
    /// Brings the pool in line with the Environment as last seen.
    pub(super) fn refresh_pool(&mut self, name: &Name, now: Instant) {
        let (entry, pool) = (self.catalog.environments.get(name).cloned(), self.pools.get_mut(name));
        let Some(entry) = entry else { return self.replace_pool(name, None, now) };
        let earlier = pool.as_ref().and_then(|pool| pool.refused.as_ref());
        let is_same = pool.as_ref().is_some_and(|pool| catalog::same(&pool.environment, &entry));
        if is_same && earlier.is_none_or(|refused| refused.holds(now)) {
            return;
        }
        let mut refused = None;
        let template = entry.as_ref().map_err(|error| revision::undecodable("Environment", name, error));
        let template = template.and_then(|environment| {
            revision::valid(&environment.validate())?;
            let checked = self.io.backend.check(environment);
            checked.inspect_err(|problem| refused = Some(Retry::after(earlier, problem.clone(), now)))?;
            Ok(revision::template(environment))
        });
        let key = |template: &Result<Template, Problem>| template.clone().map(|template| template.key);
        if let Some(pool) = pool.filter(|pool| key(&pool.template) == key(&template)) {
            pool.update(entry, template);
            pool.refused = refused;
        } else {
            let mut pool = Pool::new(entry, template, &self.io.common.settings, now);
            pool.refused = refused;
            self.mark_stale(|function| function.environment_name() == &**name);
            self.replace_pool(name, Some(pool), now);
        }
        self.io.work.push(Work::Pool(Arc::clone(name)));
    }

    fn replace_pool(&mut self, name: &Name, pool: Option<Pool>, now: Instant) {
        let actions = self.pools.remove(name).map(|mut earlier| earlier.clear()).unwrap_or_default();
        self.pools.extend(pool.map(|pool| (Arc::clone(name), Box::new(pool))));
        self.act_for_pool(name, actions, now);
    }

    pub(super) fn step_pool(&mut self, name: &Name, now: Instant) {
        self.refresh_pool(name, now);
        let namespace = Arc::clone(&self.io.scope.namespace().borrow());
        let Some(pool) = self.pools.get_mut(name) else { return };
        let actions = pool.step(&namespace, now);
        self.act_for_pool(name, actions, now);
        if self.role.is_leader() {
            self.report_pool(name, &namespace);
        }
    }

    pub(super) fn act_for_pool(
        &mut self,
        name: &Name,
        actions: impl IntoIterator<Item = Action>,
        now: Instant,
    ) {
        let work = || Work::Pool(Arc::clone(name));
        for action in actions {
            match action {
                Action::Refill if !self.may_start() => {}
                Action::Refill if self.quota.admit_refill(name) => self.start(name),
                Action::Refill if self.quota.budget.server_has_room(false) => {}
                Action::Refill => self.io.timers.set(work(), now + SERVER_FULL_RETRY),
                Action::CancelStart(id) => self.io.cancel(&Job::Start(id)),
                Action::Stop(instance) => self.stop(&instance),
                Action::WakeAt(time) => self.io.timers.set(work(), time),
            }
        }
    }

    /// Starting instances before discovery has answered would double what runs.
    pub(super) fn may_start(&self) -> bool {
        self.role.is_leader() && !self.discovery.is_pending
    }

    /// The quota has admitted it.
    pub(super) fn start(&mut self, environment: &Name) {
        let Some(pool) = self.pools.get_mut(environment) else { return };
        self.io.starts += 1;
        let (id, name) = (self.io.starts, Arc::clone(environment));
        pool.starting.push((id, self.quota.budget.take()));
        let (turns, tenant) = (self.io.common.starts.clone(), self.io.scope.name().to_owned());
        let turn = async move { turns.acquire(&tenant).await };
        self.io.spawn(Job::Start(id), turn, move |driver, turn| driver.start_in_turn(name, id, turn));
    }

    fn start_in_turn(&mut self, name: Name, id: u64, turn: impl Send + 'static) {
        let Some(pool) = self.pools.get_mut(&name) else { return };
        let Some(template) = pool.begin(id) else { return };
        let backend = Arc::clone(&self.io.backend);
        let progress = self.io.progress(Work::Pool(Arc::clone(&name)), &pool.progress);
        let start = async move {
            let mut start = backend.start(template, progress);
            if let Ok(started) = timeout(LONGEST_TURN, &mut start).await {
                return started;
            }
            drop(turn);
            let message = format!("an instance did not start within {} s", START_TIMEOUT.as_secs());
            timeout(START_TIMEOUT, start).await.map_err(|_| Problem::new(Reason::StartTimedOut, message))?
        };
        self.io.spawn(Job::Start(id), start, move |driver, result| driver.started(&name, id, result));
    }

    fn started(&mut self, name: &Name, id: u64, result: Result<Arc<dyn Instance>, Problem>) {
        let Some(pool) = self.pools.get_mut(name) else { return };
        let changes_conditions = pool.failure.is_some() || result.is_err();
        let reservation = pool.end_start(id, result.as_ref().err().cloned(), Instant::now());
        pool.waiters().for_each(|function| self.io.work.push(Work::Function(Arc::clone(function))));
        // Discovery may have found it while it was starting.
        if let Some((instance, reservation)) = result.ok().zip(reservation)
            && !self.instances.contains_key(instance.name())
        {
            self.add_warm(name, instance, reservation);
        }
        if changes_conditions {
            self.step_functions_soon(name);
        }
        self.io.work.push(Work::Pool(Arc::clone(name)));
    }

    pub(super) fn step_functions_soon(&self, environment: &str) {
        let users = self.functions.values().filter(|it| it.object.environment_name() == environment);
        users.for_each(|function| self.io.work.push(function.work()));
    }

    pub(super) fn add_warm(
        &mut self,
        environment: &Name,
        instance: Arc<dyn Instance>,
        reservation: Reservation,
    ) {
        let (ended, environment) = (instance.ended(), Arc::clone(environment));
        let name = self.register(instance, reservation);
        if let Some(pool) = self.pools.get_mut(&environment) {
            pool.add(Arc::clone(&name), Instant::now());
        }
        self.io.spawn(Job::Instance(Arc::clone(&name)), ended, move |driver, cause| {
            if let Some(pool) = driver.pools.get_mut(&environment) {
                pool.warm_ended(&name, cause.message, Instant::now());
            }
            driver.stop(&name);
            driver.io.work.push(Work::Pool(environment));
        });
    }
}
