//! Fetches, loads and drains for each [`FunctionState`].

use std::sync::Arc;

use meitner_backend::{Code, Problem, Reason};
use meitner_resources::Function;
use tokio::time::{Instant, timeout};

use super::{Driver, io::Job};
use crate::{
    conditions,
    queue::Gate,
    revision::{self, Revision},
    state::{
        Role,
        function::{Action, CodeState, FunctionState, Source, refusal},
        health,
        quota::{Admission, Need},
    },
    symptoms,
    work_queue::{Name, Work},
};

impl Driver {
    pub(super) fn step_function(&mut self, name: &Name, now: Instant) {
        let entry = self.catalog.functions.get(name).cloned();
        let uid = entry.as_ref().and_then(|entry| entry.as_ref().ok()).map(|object| &object.metadata.uid);
        if let Some(gone) = self.functions.get_mut(name).filter(|it| Some(&it.object.metadata.uid) != uid) {
            let actions = gone.remove(entry.is_none(), now);
            self.act_for_function(name, actions, now);
            self.functions.remove(name);
        }
        self.quota.starved.remove(name);
        let was_undecodable = self.undecodable.remove(name);
        match entry {
            Some(Ok(object)) => self.update_function(name, object, now),
            Some(Err(error)) => {
                let (queue, problem) =
                    (self.io.workloads.queues.get(name), revision::undecodable("Function", name, &error));
                queue.current().slots().set_gate(Gate::Refusing(refusal(&problem)));
                self.undecodable.insert(Arc::clone(name), queue);
            }
            None => was_undecodable.iter().for_each(|queue| queue.current().slots().set_gate(Gate::Absent)),
        }
        self.adopt(name, now);
        let source = self.lend_to_followers(name, now);
        let actions = self.functions.get_mut(name).map(|function| function.step(source, now));
        self.act_for_function(name, actions.unwrap_or_default(), now);
        self.release_drained(name, now);
        self.judge(name, now);
    }

    fn update_function(&mut self, name: &Name, object: Arc<Function>, now: Instant) {
        let new = || Box::new(FunctionState::new(Arc::clone(&object), self.io.workloads.queues.get(name)));
        let function = self.functions.entry(Arc::clone(name)).or_insert_with(new);
        if !function.is_stale && Arc::ptr_eq(&function.object, &object) {
            return;
        }
        let environment: Name = object.environment_name().into();
        if function.object.environment_name() != &*environment {
            self.wait_for_pool(name, 0, false, now);
        }
        self.refresh_pool(&environment, now);
        let Some(function) = self.functions.get_mut(name) else { return };
        function.is_stale = false;
        function.warnings =
            conditions::warnings(object.warnings(), self.io.backend.ignored_in_function(&object));
        let found = revision::find("Environment", &environment, &self.catalog.environments);
        let ignored = found.map(|it| self.io.backend.ignored_in_environment(it)).unwrap_or_default();
        function.environment_warnings =
            ignored.iter().map(|it| format!("Environment {environment:?}: {it}")).collect();
        let package = revision::find("Package", object.package_name(), &self.catalog.packages);
        function.package_version = package.ok().and_then(|it| it.metadata.resource_version.clone());

        let (template, has_cluster) =
            (self.pools.get(&environment).map(|it| &it.template), self.io.cluster.is_some());
        let earlier = function.current.revision.as_deref();
        let revision = revision::resolve(&object, &self.catalog, template, has_cluster, earlier);
        let actions = function.update(object, revision, has_cluster, now);
        self.act_for_function(name, actions, now);
    }

    fn act_for_function(&mut self, name: &Name, actions: Vec<Action>, now: Instant) {
        for action in actions {
            match action {
                Action::Grow(count, need) => {
                    let can_grow = self.grow(name, count, need, now);
                    if let Some(function) = self.functions.get_mut(name) {
                        function.grew(can_grow, now);
                    }
                }
                Action::Deploy => self.reconcile_deployment(name, now),
                Action::Halt => self.halt_deployment(name, now),
                Action::RemoveDeployment => self.remove_deployment(name),
                Action::Stop(instance) => self.stop(&instance),
                Action::Drain(queue) => self.draining.entry(Arc::clone(name)).or_default().push(queue),
                Action::CancelAsk => self.io.cancel(&Job::AskLeader(Arc::clone(name))),
                Action::CancelFetch => self.io.cancel(&Job::Fetch(Arc::clone(name))),
                Action::WakeAt(time) => self.io.timers.set(Work::Function(Arc::clone(name)), time),
            }
        }
    }

    fn judge(&mut self, name: &Name, now: Instant) {
        let of_pods = self.pods_problem(name);
        let Some(function) = self.functions.get_mut(name) else { return };
        let is_leader = self.role.is_leader();
        if is_leader {
            health::recall(function, now);
        }
        if let Some(time) = health::judge(function, of_pods, now) {
            self.io.timers.set(function.work(), time);
        }
        if is_leader {
            self.report_function(name, now);
        }
    }

    /// Answers followers' requests, and says where this replica's own instances come from.
    fn lend_to_followers(&mut self, name: &Name, now: Instant) -> Source {
        let has_asks =
            self.functions.get(name).is_some_and(|it| !it.current.asks.is_empty() && it.obstacle.is_none());
        let is_full = has_asks && self.quota.is_full(self.loaded_count());
        let Role::Leader(leader) = &mut self.role else { return Source::Leader };
        if let Some(function) = self.functions.get_mut(name).filter(|_| has_asks) {
            leader.answer_asks(function, is_full, now);
        }
        Source::Pool {
            lent: leader.leaving().filter(|(_, it)| it.is_exclusive && it.function == *name).count(),
        }
    }

    /// Works towards `count` more instances. False if something stands in the way.
    fn grow(&mut self, name: &Name, count: usize, need: Need, now: Instant) -> bool {
        if count > 0 && !self.role.is_leader() {
            self.ask_for_instance(name, count, now);
        }
        let count = if self.may_start() { count } else { 0 };
        let Some((revision, code)) = self.code_for(name, count > 0).filter(|_| count > 0) else {
            self.wait_for_pool(name, 0, false, now);
            return true;
        };
        let environment: Name = revision.function.environment_name().into();
        self.io.work.push(Work::Pool(Arc::clone(&environment)));
        let mut claimed = 0;
        while claimed < count
            && let Some(warm) = self.pools.get_mut(&environment).and_then(|pool| pool.claim(now))
        {
            self.load(name, warm, &revision, code.clone());
            claimed += 1;
        }
        let need = if claimed > 0 { Need::More } else { need };
        let (mut coming, problem) = self.start_for(name, &environment, count - claimed, need, now);
        if let Some((problem, function)) = problem.as_ref().zip(self.functions.get_mut(name))
            && need == Need::First
            && (coming == 0 || problem.reason != Reason::OverLimit)
        {
            function.cold_start_errors += 1;
            function.refuse(problem);
            coming = 0;
        }
        self.wait_for_pool(name, coming, claimed > 0, now);
        problem.is_none()
    }

    /// Has the pool start up to `count` instances. Gives how many are coming, and why no more can.
    fn start_for(
        &mut self,
        name: &Name,
        environment: &Name,
        count: usize,
        need: Need,
        now: Instant,
    ) -> (usize, Option<Problem>) {
        let Some(pool) = self.pools.get(environment) else { return (0, None) };
        let mut coming = pool.starting_free_for(name).min(count);
        if let Some(failure) = pool.failure.as_ref().filter(|failure| failure.holds(now) && count > 0) {
            self.io.timers.set(Work::Function(Arc::clone(name)), failure.retry_at);
            return (coming, Some(revision::of_environment(environment, &failure.problem)));
        }
        while coming < count {
            match self.admit(name, environment, if coming > 0 { Need::More } else { need }, now) {
                Admission::Granted => self.start(environment),
                Admission::Refused(problem) => return (coming, Some(problem)),
                _ => break,
            }
            coming += 1;
        }
        (coming, None)
    }

    fn wait_for_pool(&mut self, name: &Name, count: usize, was_served: bool, now: Instant) {
        let Some(environment) = self.functions.get(name).map(|it| it.object.environment_name()) else {
            return;
        };
        if self.pools.get_mut(environment).is_some_and(|pool| pool.wait(name, count, was_served, now)) {
            self.io.work.push(Work::Pool(environment.into()));
        }
    }

    fn load(&mut self, name: &Name, warm: Name, revision: &Revision, code: Code) {
        let Some((function, running)) = self.functions.get_mut(name).zip(self.instances.get(&warm)) else {
            return;
        };
        let (instance, claim) = (Arc::clone(&running.instance), revision.claim(code));
        let progress = self.io.progress(function.work(), &function.progress);
        let load = async move {
            let loaded =
                timeout(claim.function.specialization_timeout(), instance.load(&claim, progress)).await;
            loaded
                .unwrap_or_else(|_| Err(symptoms::load_timed_out(&claim.function)))
                .map(|()| instance.address())
        };
        function.current.loading.push(Arc::clone(&warm));
        let name = Arc::clone(name);
        self.io.spawn(Job::Instance(Arc::clone(&warm)), load, move |driver, result| {
            let has_loaded = result.is_ok();
            driver.update(&name, |function| function.loaded(&warm, result, Instant::now()));
            if has_loaded { driver.watch_loaded(warm, &name) } else { driver.stop(&warm) }
        });
    }

    /// Changes a function's state, and has it stepped.
    pub(super) fn update(&mut self, name: &str, change: impl FnOnce(&mut FunctionState)) {
        if let Some(function) = self.functions.get_mut(name) {
            change(function);
            self.io.work.push(function.work());
        }
    }

    /// The code, if it is here. Otherwise it is fetched: at once for a call, else in the background if cheap.
    pub(super) fn code_for(&mut self, name: &Name, is_urgent: bool) -> Option<(Arc<Revision>, Code)> {
        let current = &mut self.functions.get_mut(name).filter(|it| it.obstacle.is_none())?.current;
        let revision = current.revision.clone()?;
        let package = Arc::clone(&revision.program.as_ref()?.package);
        let is_cheap = !package.spec.deployment.literal.is_empty() && current.failure.is_none();
        match &current.code {
            CodeState::Fetched(code) => return Some((revision, code.clone())),
            CodeState::Fetching { is_urgent: false } if is_urgent => {}
            CodeState::Absent if is_urgent || is_cheap => {}
            _ => return None,
        }
        current.code = CodeState::Fetching { is_urgent };
        let (store, turn, name) =
            (Arc::clone(&self.io.code), Arc::clone(&self.io.prefetch_turn), Arc::clone(name));
        let fetch = async move {
            let _turn = if is_urgent { None } else { turn.acquire().await.ok() };
            store.fetch(&package.spec.deployment).await
        };
        self.io.spawn(Job::Fetch(Arc::clone(&name)), fetch, move |driver, fetched| {
            driver.update(&name, |function| function.fetched(fetched, Instant::now()));
        });
        None
    }
}
