//! The driver's ways to the outside: the backend, timers, and jobs that run on its task.

use std::{collections::HashMap, sync::Arc};

use futures::{
    FutureExt, StreamExt,
    future::{AbortHandle, BoxFuture, abortable},
    stream::FuturesUnordered,
};
use meitner_backend::{Cluster, Progress, TenantBackend, TenantCode};
use meitner_limits::{Limit, TenantLimits};
use meitner_tenancy::Scope;
use tokio::sync::Semaphore;

use super::{Command, Driver};
use crate::{
    Workloads,
    executor::Common,
    state::ProgressText,
    work_queue::{Name, Timers, Work, WorkQueue},
};

/// At most one job of each key runs.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Job {
    Start(u64),
    /// Loads this instance, or waits for its end.
    Instance(Name),
    Fetch(Name),
    AskLeader(Name),
    WatchDeployment(Name),
    WriteDeployment(Name),
    Discover,
    Report,
}

pub struct Io {
    pub scope: Scope,
    pub common: Arc<Common>,
    pub workloads: Arc<Workloads>,
    pub backend: Arc<dyn TenantBackend>,
    pub cluster: Option<Arc<dyn Cluster>>,
    pub code: Arc<dyn TenantCode>,
    pub limits: Arc<TenantLimits>,
    pub work: Arc<WorkQueue>,
    pub timers: Timers,
    /// Keeps fetching ahead to one archive at a time.
    pub prefetch_turn: Arc<Semaphore>,
    pub starts: u64,
    published_count: usize,
    jobs: FuturesUnordered<BoxFuture<'static, Option<Command>>>,
    handles: HashMap<Job, AbortHandle>,
}

impl Io {
    pub fn new(
        scope: Scope,
        common: Arc<Common>,
        workloads: Arc<Workloads>,
        backend: Arc<dyn TenantBackend>,
    ) -> Self {
        Self {
            cluster: Arc::clone(&backend).cluster(),
            code: common.code.for_tenant(&scope),
            limits: TenantLimits::of(&scope, &common.settings.default_limits),
            work: Arc::clone(&workloads.queues.work),
            timers: Timers::default(),
            prefetch_turn: Arc::new(Semaphore::new(1)),
            starts: 0,
            published_count: 0,
            jobs: FuturesUnordered::new(),
            handles: HashMap::new(),
            scope,
            common,
            workloads,
            backend,
        }
    }

    /// Replaces the job of that key.
    pub fn spawn<T: Send + 'static>(
        &mut self,
        key: Job,
        work: impl Future<Output = T> + Send + 'static,
        then: impl FnOnce(&mut Driver, T) + Send + 'static,
    ) {
        self.cancel(&key);
        let finished = key.clone();
        let (work, handle) = abortable(followed_by(work, move |driver, result| {
            driver.io.handles.remove(&finished);
            then(driver, result);
        }));
        self.jobs.push(work.map(Result::ok).boxed());
        self.handles.insert(key, handle);
    }

    /// A job that ends only by itself, or with the driver.
    pub fn spawn_detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
        then: impl FnOnce(&mut Driver, T) + Send + 'static,
    ) {
        self.jobs.push(followed_by(work, then).map(Some).boxed());
    }

    /// Its result is never seen.
    pub fn cancel(&mut self, key: &Job) {
        self.handles.remove(key).iter().for_each(AbortHandle::abort);
    }

    pub fn is_running(&self, key: &Job) -> bool {
        self.handles.contains_key(key)
    }

    /// `Some(None)` for a cancelled job.
    pub async fn next_result(&mut self) -> Option<Option<Command>> {
        self.jobs.next().await
    }

    pub fn progress(&self, work: Work, text: &ProgressText) -> Progress {
        let (queue, text) = (Arc::clone(&self.work), Arc::clone(text));
        Arc::new(move |words| {
            *text.lock() = Some(words.to_owned());
            queue.push(work.clone());
        })
    }

    pub fn publish_count(&mut self, instances: usize) {
        if std::mem::replace(&mut self.published_count, instances) != instances {
            self.limits.set_used(Limit::Instances, instances as u64);
            self.work.push(Work::Quota);
        }
    }
}

fn followed_by<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
    then: impl FnOnce(&mut Driver, T) + Send + 'static,
) -> BoxFuture<'static, Command> {
    work.map(|result| Box::new(move |driver: &mut Driver| then(driver, result)) as Command).boxed()
}
