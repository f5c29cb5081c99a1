//! Following one Function: its recipe, its gate, and the end of its instances.

use std::{sync::Arc, time::Duration};

use meitner_backend::{Code, Problem, Reason};
use meitner_dispatch::Refusal;
use meitner_resources::{ExecutorType, Function};
use meitner_tenancy::Condition;
use tokio::{sync::oneshot, time::Instant};

use super::{
    Driver, Job, ProgressText, deployments::Deployed, health::Health, leader::Ask, supply::Crashes,
    supply::Loading,
};
use crate::{
    PeerResponse,
    agenda::{Name, Topic},
    backoff::Failure,
    conditions,
    line::Line,
    recipe::{self, Obstacle, ObstacleKind, Recipe},
    seats::{Gate, Rules, Standing},
};

pub type Probe = oneshot::Sender<Result<(), Problem>>;

pub struct Tracked {
    pub object: Arc<Function>,
    pub line: Arc<Line>,
    /// It or something that it names has changed.
    pub stale: bool,
    /// The latest that could be made; its instances hold this one.
    pub recipe: Option<Arc<Recipe>>,
    /// With the time from which calls are refused for it.
    pub obstacle: Option<(Obstacle, Instant)>,
    pub package_version: Option<String>,
    pub code: Option<Code>,
    /// With whether a call is waiting for it.
    fetching: Option<(Job, bool)>,
    pub loading: Vec<Loading>,
    pub failure: Option<Failure>,
    pub crashes: Crashes,
    pub health: Health,
    /// Instances in a row that were gone by the time they were claimed.
    pub lost: u32,
    /// An instance has loaded the recipe.
    pub proved: bool,
    pub probes: Vec<Probe>,
    pub asks: Vec<Ask>,
    pub asking: Option<Job>,
    pub ask_after: Instant,
    pub deployed: Option<Box<Deployed>>,
    pub progress: ProgressText,
    /// Its own fields that have no effect.
    pub warnings: Vec<String>,
    pub environment_warnings: Vec<String>,
    pub reported: Vec<Condition>,
    pub quiet: Option<super::quiet::Quiet>,
    pub cold_starts: u64,
    pub cold_start_errors: u64,
}

impl Tracked {
    fn new(object: Arc<Function>, line: Arc<Line>, now: Instant) -> Self {
        Self {
            object,
            line,
            stale: true,
            recipe: None,
            obstacle: None,
            package_version: None,
            code: None,
            fetching: None,
            loading: Vec::new(),
            failure: None,
            crashes: Crashes::new(now),
            health: Health::default(),
            lost: 0,
            proved: false,
            probes: Vec::new(),
            asks: Vec::new(),
            asking: None,
            ask_after: now,
            deployed: None,
            progress: Arc::default(),
            warnings: Vec::new(),
            environment_warnings: Vec::new(),
            reported: Vec::new(),
            quiet: None,
            cold_starts: 0,
            cold_start_errors: 0,
        }
    }

    pub fn name(&self) -> Name {
        Arc::clone(&self.line.name)
    }

    pub fn topic(&self) -> Topic {
        Topic::Function(self.name())
    }

    /// Fails all who wait now. Later calls are looked at afresh.
    pub fn refuse(&mut self, problem: &Problem) {
        let mut seats = self.line.seats();
        seats.set_gate(Gate::Refusing(refusal(problem)));
        seats.set_gate(Gate::Open);
        for probe in self.probes.drain(..) {
            probe.send(Err(problem.clone())).ok();
        }
        for ask in self.asks.drain(..) {
            ask.reply.send(PeerResponse::Refused { problem: problem.clone() }).ok();
        }
    }

    /// Fails later calls too, until the next step.
    pub fn keep_refusing(&mut self, problem: &Problem) {
        self.refuse(problem);
        self.line.seats().set_gate(Gate::Refusing(refusal(problem)));
    }

    pub fn answer_probes(&mut self) {
        for probe in self.probes.drain(..) {
            probe.send(Ok(())).ok();
        }
    }

    pub fn fail(&mut self, problem: Problem) {
        self.cold_start_errors += 1;
        self.failure = Some(Failure::after(self.failure.as_ref(), problem, Instant::now()));
    }
}

fn refusal(problem: &Problem) -> Refusal {
    let why = problem.message.as_str().into();
    if problem.reason == Reason::OverLimit { Refusal::OverLimit { why } } else { Refusal::Failed { why } }
}

impl Driver {
    /// Lends the function beside the driver, and has it stepped afterwards.
    pub(super) fn with_function<T>(
        &mut self,
        name: &str,
        act: impl FnOnce(&mut Self, &mut Tracked) -> T,
    ) -> Option<T> {
        let mut tracked = self.functions.remove(name)?;
        let result = act(self, &mut tracked);
        self.inbox.raise(tracked.topic());
        self.functions.insert(tracked.name(), tracked);
        Some(result)
    }

    pub(super) fn step_function(&mut self, name: &Name, now: Instant) {
        let entry = self.catalog.functions.get(name).cloned();
        let uid = entry.as_ref().and_then(|entry| entry.as_ref().ok()).map(|object| &object.metadata.uid);
        let mut tracked = self.functions.remove(name);
        if let Some(gone) = tracked.take_if(|tracked| Some(&tracked.object.metadata.uid) != uid) {
            self.forget(gone, entry.is_none(), now);
        }
        self.room.needy.remove(name);
        let Some(Ok(object)) = entry else {
            self.adopt(name, None, now);
            if let Some(line) = self.undecodable.remove(name) {
                line.seats().set_gate(Gate::Absent);
            }
            if let Some(Err(error)) = entry {
                let (line, problem) =
                    (self.workloads.lines.get(name), recipe::undecodable("Function", name, &error));
                line.seats().set_gate(Gate::Refusing(refusal(&problem)));
                self.undecodable.insert(Arc::clone(name), line);
            }
            return;
        };
        let line = || self.workloads.lines.get(name);
        let mut tracked = tracked.unwrap_or_else(|| Box::new(Tracked::new(Arc::clone(&object), line(), now)));
        self.undecodable.remove(name);
        if std::mem::take(&mut tracked.stale) || !Arc::ptr_eq(&tracked.object, &object) {
            self.replan(&mut tracked, object, now);
        }
        self.tend(&mut tracked, now);
        self.judge(&mut tracked, now);
        self.report_function(&mut tracked, now);
        self.functions.insert(Arc::clone(name), tracked);
    }

    fn forget(&mut self, mut tracked: Box<Tracked>, deleted: bool, now: Instant) {
        self.start_over(&mut tracked, now);
        self.drop_deployment(&mut tracked);
        self.await_from_pool(&tracked, 0, false);
        let mut seats = tracked.line.seats();
        if deleted {
            seats.set_gate(Gate::Refusing(Refusal::Gone));
        }
        seats.set_gate(Gate::Absent);
        seats.durations = Default::default();
        seats.forget_calls();
        drop(seats);
        self.finish_draining(Arc::clone(&tracked.line));
    }

    /// The calls in flight of a function that is gone finish too.
    fn finish_draining(&mut self, line: Arc<Line>) {
        if self.remove_drained(&line, Instant::now()).is_some() {
            let pause = tokio::time::sleep(Duration::from_millis(250));
            self.chore(pause, |driver, ()| driver.finish_draining(line));
        }
    }

    fn replan(&mut self, tracked: &mut Tracked, object: Arc<Function>, now: Instant) {
        if tracked.object.environment_name() != object.environment_name() {
            self.await_from_pool(tracked, 0, false);
        }
        let has_cluster = self.cluster().is_some();
        let deployed = has_cluster && object.executor_type() != ExecutorType::PoolMgr;
        let once_only = object.spec.once_only && object.executor_type() == ExecutorType::PoolMgr;
        if tracked.object.executor_type() != object.executor_type() && has_cluster {
            self.start_over(tracked, now);
            self.drop_deployment(tracked);
        } else if once_only && !tracked.line.seats().rules.once_only {
            self.start_over(tracked, now);
        }
        tracked.warnings = conditions::warnings(object.warnings(), self.runtime.ignored_in_function(&object));
        let environment = recipe::find("Environment", object.environment_name(), &self.catalog.environments);
        let ignored = environment.map(|it| self.runtime.ignored_in_environment(it)).unwrap_or_default();
        tracked.environment_warnings =
            ignored.iter().map(|it| format!("Environment {:?}: {it}", object.environment_name())).collect();
        tracked.follow_deadline(&object);
        tracked.package_version = recipe::find("Package", object.package_name(), &self.catalog.packages)
            .ok()
            .and_then(|package| package.metadata.resource_version.clone());
        tracked.reported.clear();

        self.refresh_pool(object.environment_name(), now);
        let template = self.pools.get(object.environment_name()).map(|pool| &pool.template);
        match recipe::resolve(&object, &self.catalog, template, has_cluster, tracked.recipe.as_deref()) {
            Ok(recipe) => {
                if let Some(earlier) = tracked.recipe.clone().filter(|earlier| earlier.key != recipe.key) {
                    // A Deployment rolls its own pods.
                    if !deployed {
                        self.start_over(tracked, now);
                    }
                    if !earlier.has_code_of(&recipe) {
                        (tracked.code, tracked.fetching) = (None, None);
                    }
                    (tracked.failure, tracked.proved, tracked.lost) = (None, false, 0);
                    tracked.judge_afresh();
                }
                (tracked.recipe, tracked.obstacle) = (Some(Arc::new(recipe)), None);
            }
            Err(obstacle) => {
                let from = now + obstacle.kind.grace();
                let earlier = tracked.obstacle.take().filter(|(earlier, _)| *earlier == obstacle);
                tracked.obstacle = earlier.or(Some((obstacle, from)));
            }
        }
        let mut seats = tracked.line.seats();
        seats.rules = Rules {
            calls_each: match object.executor_type() {
                _ if deployed => usize::MAX,
                ExecutorType::PoolMgr if !once_only => object.requests_per_pod(),
                _ => 1,
            },
            once_only,
            deployed,
            call_timeout: object.timeout(),
            start_timeout: object.specialization_timeout(),
        };
        drop(seats);
        tracked.object = object;
    }

    /// No instance that the function has, or is about to have, takes another call.
    fn start_over(&mut self, tracked: &mut Tracked, now: Instant) {
        tracked.line.seats().retire_all(now);
        for loading in std::mem::take(&mut tracked.loading) {
            self.stop(loading.held);
        }
        (tracked.asking, tracked.proved, tracked.ask_after) = (None, false, now);
        tracked.asks.clear();
    }

    fn tend(&mut self, tracked: &mut Tracked, now: Instant) {
        tracked.probes.retain(|probe| !probe.is_closed());
        tracked.asks.retain(|ask| !ask.reply.is_closed());
        tracked.line.set_paced(false);
        let name = tracked.name();
        match (tracked.obstacle.clone(), tracked.recipe.clone()) {
            (Some((_, from)), _) if now < from => {
                tracked.line.seats().set_gate(Gate::Open);
                self.alarms.set(tracked.topic(), from);
            }
            (Some((obstacle, _)), _) => {
                tracked.keep_refusing(&obstacle.problem);
                self.await_from_pool(tracked, 0, false);
                if obstacle.kind != ObstacleKind::NotListed {
                    self.start_over(tracked, now);
                    self.adopt(&name, None, now);
                    self.halt_deployment(tracked, now);
                }
            }
            (None, Some(recipe)) => {
                tracked.line.seats().set_gate(Gate::Open);
                self.adopt(&name, Some((tracked, &recipe)), now);
                let deployed = tracked.line.seats().rules.deployed;
                if deployed {
                    self.tend_deployment(tracked, &recipe, now);
                } else {
                    self.supply(tracked, &recipe, now);
                }
            }
            (None, None) => {}
        }
        let pause_ends = tracked.line.seats().end_pauses(now);
        for time in [pause_ends, self.remove_drained(&tracked.line, now)].into_iter().flatten() {
            self.alarms.set(tracked.topic(), time);
        }
    }

    /// Returns when the next of those that still drain runs out of time.
    pub(super) fn remove_drained(&mut self, line: &Line, now: Instant) -> Option<Instant> {
        let mut seats = line.seats();
        let limit = self.common.settings.drain_timeout.max(seats.rules.call_timeout);
        let (drained, next) = seats.remove_drained(limit, now);
        drop(seats);
        for seat in drained {
            let faulty = matches!(seat.standing, Standing::Retired { faulty: true, .. });
            if seat.broke {
                self.let_go_once_explained(seat.name, faulty, now + limit);
            } else {
                self.let_go(&seat.name, faulty, now + limit);
            }
        }
        next
    }

    /// The code, if it is here. Otherwise it is fetched: at once for a call, else in the background if cheap.
    pub(super) fn code_for(&mut self, tracked: &mut Tracked, recipe: &Recipe, urgent: bool) -> Option<Code> {
        let package = Arc::clone(&recipe.program.as_ref()?.package);
        let cheap = !package.spec.deployment.literal.is_empty() && tracked.failure.is_none();
        let under_way = tracked.fetching.as_ref().is_some_and(|(_, was_urgent)| *was_urgent || !urgent);
        if tracked.code.is_some() || under_way || !(urgent || cheap) {
            return tracked.code.clone();
        }
        let (store, name, turns) = (Arc::clone(&self.code), tracked.name(), Arc::clone(&self.fetching_ahead));
        let fetch = async move {
            let _turn = if urgent { None } else { turns.acquire().await.ok() };
            store.fetch(&package.spec.deployment).await
        };
        let job = self.job(fetch, move |driver, fetched| {
            driver.with_function(&name, |_, tracked| {
                tracked.fetching = None;
                match fetched {
                    Ok(code) => (tracked.code, tracked.failure) = (Some(code), None),
                    Err(problem) => tracked.fail(problem),
                }
            });
        });
        tracked.fetching = Some((job, urgent));
        None
    }
}
