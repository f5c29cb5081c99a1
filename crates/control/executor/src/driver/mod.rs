//! One task per tenant. It steps the state machines and carries out their actions. All waiting is left to
//! jobs, whose results come back as commands. It sleeps while nothing is due.

mod deployments;
mod discovery;
mod feeds;
mod follower;
mod functions;
mod instances;
mod io;
mod leader;
mod pools;
mod quota;
mod status;

use std::{collections::HashMap, sync::Arc};

use meitner_dispatch::Refusal;
use meitner_limits::Limit;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

pub use self::{feeds::Feeds, io::Io, status::Readiness};
use crate::{
    catalog::Catalog,
    executor::Common,
    queue::{FunctionQueue, Gate, RevisionQueue},
    state::{Role, budget::Budget, function::FunctionState, leader::Leader, pool::Pool, quota::Quota},
    work_queue::{Name, Work},
};

/// Steps taken before other tenants get the thread.
const STEPS_PER_TURN: usize = 32;

/// Runs on the driver's task.
pub type Command = Box<dyn FnOnce(&mut Driver) + Send>;

pub struct Driver {
    pub io: Io,
    pub role: Role,
    catalog: Catalog,
    functions: HashMap<Name, Box<FunctionState>>,
    pools: HashMap<Name, Box<Pool>>,
    quota: Quota,
    /// Warm, loading and loaded pool instances, by name.
    instances: HashMap<Name, instances::Running>,
    deployments: HashMap<Name, Box<deployments::Deployed>>,
    /// By function, the queues of replaced revisions that still have calls.
    draining: HashMap<Name, Vec<Arc<RevisionQueue>>>,
    /// Held so that they go on refusing calls.
    undecodable: HashMap<Name, Arc<FunctionQueue>>,
    discovery: discovery::Discovery,
}

impl Driver {
    pub fn new(io: Io) -> Self {
        let budget = Budget::new(io.common.settings.max_instances, Arc::clone(&io.common.instances));
        Self {
            role: role(io.scope.leadership().may_serve_cold(), &io.common),
            io,
            catalog: Catalog::default(),
            functions: HashMap::new(),
            pools: HashMap::new(),
            quota: Quota::new(budget),
            instances: HashMap::new(),
            deployments: HashMap::new(),
            draining: HashMap::new(),
            undecodable: HashMap::new(),
            discovery: discovery::Discovery::default(),
        }
    }

    pub async fn run(mut self: Box<Self>, mut feeds: Box<Feeds>, mut commands: mpsc::Receiver<Command>) {
        let (work, leadership) = (Arc::clone(&self.io.work), self.io.scope.leadership());
        let mut namespace = self.io.scope.namespace();
        self.io.workloads.queues.mark_complete();
        self.begin_discovery();
        loop {
            let (timer, is_leader) = (self.io.timers.next(), self.role.is_leader());
            tokio::select! {
                Some(result) = self.io.next_result() => result.into_iter().for_each(|then| then(&mut self)),
                Some(command) = commands.recv() => command(&mut self),
                update = feeds.next() => self.take_update(update, &mut feeds),
                Ok(()) = namespace.changed() => self.take_new_limits(),
                () = async { if is_leader { leadership.superseded().await } else { leadership.acquired().await } } => {
                    self.change_role(role(!is_leader, &self.io.common));
                }
                () = work.not_empty() => {}
                () = sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {}
            }
            if self.take_steps() == STEPS_PER_TURN {
                tokio::task::yield_now().await;
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn take_steps(&mut self) -> usize {
        while let Some(work) = self.io.timers.pop_due(Instant::now()) {
            self.io.work.push(work);
        }
        let limit = self.io.limits.get(Limit::Instances);
        self.quota.limit = limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
        let mut steps = 0;
        while steps < STEPS_PER_TURN
            && let Some(work) = self.io.work.pop()
        {
            steps += 1;
            self.io.timers.clear(&work);
            let now = Instant::now();
            match work {
                Work::Function(name) => self.step_function(&name, now),
                Work::Pool(name) => self.step_pool(&name, now),
                Work::Quota => self.step_quota(now),
                Work::Discover => self.discover(),
                Work::Peers if self.role.is_leader() => self.stop_returned(now),
                Work::Peers => self.report_to_leader(now),
            }
        }
        self.io.publish_count(self.quota.used());
        if steps > 0 {
            self.io.workloads.changed.send_replace(());
        }
        steps
    }

    /// A start that the backend refused at a limit need not wait out its backoff.
    fn take_new_limits(&mut self) {
        let failures = self.pools.values_mut().filter_map(|pool| pool.failure.as_mut());
        for failure in failures.filter(|it| it.problem.reason == meitner_backend::Reason::OverLimit) {
            failure.retry_at = Instant::now();
        }
        self.step_all_soon();
    }

    fn step_all_soon(&self) {
        let functions = self.functions.keys().chain(self.undecodable.keys()).cloned().map(Work::Function);
        let all =
            [Work::Quota].into_iter().chain(functions).chain(self.pools.keys().cloned().map(Work::Pool));
        all.for_each(|work| self.io.work.push(work));
    }
}

fn role(is_leader: bool, common: &Common) -> Role {
    match is_leader {
        true => Role::Leader(Leader::new(common.settings.report_interval)),
        false => Role::Follower(Default::default()),
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.io.workloads.queues.purge(&Gate::Refusing(Refusal::Gone));
        self.io.limits.set_used(Limit::Instances, 0);
    }
}
