//! One task per tenant. It owns the pools and instances, decides in synchronous steps, and leaves
//! all waiting to jobs, whose results come back as further steps. It sleeps while nothing is due.

mod adoption;
mod deployments;
mod feeds;
mod follower;
mod functions;
mod health;
mod instances;
mod leader;
mod pools;
mod quiet;
mod room;
mod status;
mod supply;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::{
    FutureExt, StreamExt,
    future::{AbortHandle, BoxFuture, abortable},
    stream::FuturesUnordered,
};
use meitner_backend::{Progress, TenantBackend, TenantCode};
use meitner_dispatch::Refusal;
use meitner_limits::{Limit, TenantLimits};
use meitner_tenancy::Scope;
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, mpsc},
    time::{Instant, sleep_until},
};

pub use self::{feeds::Feeds, status::Readiness};
use crate::{
    Workloads,
    agenda::{Alarms, Inbox, Name, Topic},
    budget::Budget,
    catalog::Catalog,
    executor::Common,
    line::Line,
    seats::Gate,
};

/// Steps taken before other tenants get the thread.
const STEPS_PER_TURN: usize = 32;

/// Something to do with the driver, on its task.
pub type Errand = Box<dyn FnOnce(&mut Driver) + Send>;

pub struct Driver {
    pub runtime: Arc<dyn TenantBackend>,
    scope: Scope,
    common: Arc<Common>,
    workloads: Arc<Workloads>,
    code: Arc<dyn TenantCode>,
    limits: Arc<TenantLimits>,
    budget: Budget,
    /// Stays true while the API server is away, as no other replica can take over then.
    leads: bool,
    inbox: Arc<Inbox>,
    alarms: Alarms,
    jobs: FuturesUnordered<BoxFuture<'static, Option<Errand>>>,
    ids: u64,
    /// Keeps fetching ahead to one archive at a time.
    fetching_ahead: Arc<Semaphore>,
    /// Half of the server's turns, so that slow starts of this tenant leave the rest to others.
    own_starts: Arc<Semaphore>,
    catalog: Catalog,
    functions: HashMap<Name, Box<functions::Tracked>>,
    undecodable: HashMap<Name, Arc<Line>>,
    pools: HashMap<Name, Box<pools::Pool>>,
    running: HashMap<Name, instances::Running>,
    /// Those of `running` that only another replica still uses.
    leaving: HashSet<Name>,
    room: room::Room,
    survey: adoption::Survey,
    reports: follower::Reports,
}

/// Dropping it cancels the job, whose result is then never seen.
struct Job(AbortHandle);

impl Drop for Job {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The latest words of a slow step.
type ProgressText = Arc<Mutex<Option<String>>>;

impl Driver {
    pub fn new(
        scope: Scope,
        common: Arc<Common>,
        workloads: Arc<Workloads>,
        runtime: Arc<dyn TenantBackend>,
    ) -> Self {
        Self {
            runtime,
            code: common.code.for_tenant(&scope),
            limits: TenantLimits::of(&scope, &common.settings.default_limits),
            budget: Budget::new(common.settings.max_instances, Arc::clone(&common.instances)),
            leads: scope.leadership().may_serve_cold(),
            inbox: Arc::clone(&workloads.lines.inbox),
            alarms: Alarms::default(),
            jobs: FuturesUnordered::new(),
            ids: 0,
            fetching_ahead: Arc::new(Semaphore::new(1)),
            own_starts: Arc::new(Semaphore::new(common.settings.concurrent_starts.div_ceil(2).max(1))),
            catalog: Catalog::default(),
            functions: HashMap::new(),
            undecodable: HashMap::new(),
            pools: HashMap::new(),
            running: HashMap::new(),
            leaving: HashSet::new(),
            room: room::Room::default(),
            survey: adoption::Survey::default(),
            reports: follower::Reports::default(),
            scope,
            common,
            workloads,
        }
    }

    pub async fn run(mut self: Box<Self>, mut feeds: Box<Feeds>, mut errands: mpsc::Receiver<Errand>) {
        let (inbox, leadership) = (Arc::clone(&self.inbox), self.scope.leadership());
        let mut namespace = self.scope.namespace();
        self.workloads.lines.mark_complete();
        self.begin_survey();
        loop {
            let (alarm, leads) = (self.alarms.next(), self.leads);
            tokio::select! {
                Some(result) = self.jobs.next() => result.into_iter().for_each(|then| then(&mut self)),
                Some(errand) = errands.recv() => errand(&mut self),
                update = feeds.next() => self.take_update(update, &mut feeds),
                Ok(()) = namespace.changed() => self.raise_all(),
                () = async { if leads { leadership.superseded().await } else { leadership.acquired().await } } => {
                    self.change_role(!leads);
                }
                () = inbox.not_empty() => {}
                () = sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {}
            }
            if self.take_steps() == STEPS_PER_TURN {
                tokio::task::yield_now().await;
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn take_steps(&mut self) -> usize {
        while let Some(topic) = self.alarms.pop_due(Instant::now()) {
            self.inbox.raise(topic);
        }
        let mut steps = 0;
        while steps < STEPS_PER_TURN
            && let Some(topic) = self.inbox.pop()
        {
            steps += 1;
            self.alarms.clear(&topic);
            let now = Instant::now();
            match topic {
                Topic::Function(name) => self.step_function(&name, now),
                Topic::Pool(name) => self.step_pool(&name, now),
                Topic::Room => self.step_room(now),
                Topic::Leaving => self.step_leaving(now),
                Topic::Survey => self.step_survey(),
                Topic::Report => self.step_report(now),
            }
        }
        self.notice_count();
        if steps > 0 {
            self.workloads.changed.send_replace(());
        }
        steps
    }

    fn raise_all(&self) {
        self.inbox.raise(Topic::Room);
        self.functions.keys().for_each(|name| self.inbox.raise(Topic::Function(Arc::clone(name))));
        self.undecodable.keys().for_each(|name| self.inbox.raise(Topic::Function(Arc::clone(name))));
        self.pools.keys().for_each(|name| self.inbox.raise(Topic::Pool(Arc::clone(name))));
    }

    #[must_use]
    fn job<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) -> Job {
        let (work, handle) = abortable(followed_by(work, then));
        self.jobs.push(work.map(Result::ok).boxed());
        Job(handle)
    }

    /// A job that ends only by itself, or with the driver.
    fn chore<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
        then: impl FnOnce(&mut Self, T) + Send + 'static,
    ) {
        self.jobs.push(followed_by(work, then).map(Some).boxed());
    }

    fn progress(&self, topic: Topic, text: &ProgressText) -> Progress {
        let (inbox, text) = (Arc::clone(&self.inbox), Arc::clone(text));
        Arc::new(move |words| {
            *text.lock() = Some(words.to_owned());
            inbox.raise(topic.clone());
        })
    }
}

fn followed_by<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
    then: impl FnOnce(&mut Driver, T) + Send + 'static,
) -> BoxFuture<'static, Errand> {
    work.map(|result| Box::new(move |driver: &mut Driver| then(driver, result)) as Errand).boxed()
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.workloads.lines.purge(&Gate::Refusing(Refusal::Gone));
        self.limits.set_used(Limit::Instances, 0);
    }
}
