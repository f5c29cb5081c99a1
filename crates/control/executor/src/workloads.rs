//! One tenant's functions, as the router and the control API reach them.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::stream::BoxStream;
use meitner_backend::{Instance, LogLine, LogQuery, Problem, Reason, Usage};
use meitner_control_api::UsageView;
use meitner_dispatch::{Functions, Instances};
use meitner_tenancy::Tenant;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, timeout},
};

use crate::{
    FunctionSnapshot, PoolSnapshot, Settings,
    driver::{Command, Driver, Readiness},
    queue::{FEED_LAG, Queues},
};

/// How long a function that was just written may take to reach the executor.
const ARRIVAL: Duration = Duration::from_secs(30);
/// Beyond any start and load.
const LONGEST_TRY: Duration = Duration::from_secs(1800);

/// Found with `tenant.get::<Workloads>()`.
pub struct Workloads {
    tenant: String,
    pub(crate) queues: Arc<Queues>,
    pub(crate) commands: watch::Sender<Option<mpsc::Sender<Command>>>,
    /// Ticks after each turn of the driver.
    pub(crate) changed: watch::Sender<()>,
}

impl Workloads {
    pub(crate) fn of(tenant: &Tenant, settings: &Arc<Settings>) -> Arc<Self> {
        tenant.shared(|| Self {
            tenant: tenant.name().to_owned(),
            queues: Arc::new(Queues::new(Arc::clone(settings))),
            commands: watch::Sender::default(),
            changed: watch::Sender::default(),
        })
    }

    /// `None` while the executor does not serve the tenant.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Driver) -> T + Send + 'static,
    ) -> Option<T> {
        let commands = self.commands.borrow().clone()?;
        let (reply, answer) = oneshot::channel();
        commands.send(Box::new(|driver| drop(reply.send(question(driver))))).await.ok()?;
        answer.await.ok()
    }

    /// Sorted by name.
    pub async fn functions(&self) -> Vec<FunctionSnapshot> {
        self.ask(|driver| driver.function_snapshots(None)).await.unwrap_or_default()
    }

    pub async fn function(&self, name: &str) -> Option<FunctionSnapshot> {
        let name = name.to_owned();
        self.ask(move |driver| driver.function_snapshots(Some(&name)).pop()).await?
    }

    /// Sorted by name. Only the leader has warm instances.
    pub async fn pools(&self) -> Vec<PoolSnapshot> {
        self.ask(|driver| driver.pool_snapshots()).await.unwrap_or_default()
    }

    /// By instance name. Snapshots leave it out, since it reads files for each instance.
    pub async fn usage(&self) -> HashMap<String, UsageView> {
        let instances = self.ask(|driver| driver.all_instances()).await.unwrap_or_default();
        let of = |instance: Arc<dyn Instance>| {
            let Usage { memory_bytes, cpu_time } = instance.usage()?;
            Some((
                instance.name().to_owned(),
                UsageView { memory_bytes, cpu_seconds: Some(cpu_time.as_secs_f64()), cpu_cores: None },
            ))
        };
        tokio::task::spawn_blocking(move || instances.into_iter().filter_map(of).collect())
            .await
            .unwrap_or_default()
    }

    pub async fn logs(&self, query: LogQuery) -> Result<BoxStream<'static, LogLine>, Problem> {
        self.ask(|driver| driver.io.backend.logs(query)).await.ok_or_else(|| self.not_served())
    }

    /// Resolves once that generation or a later one is known and an instance has loaded its code.
    /// The instance stays for the first call. A pending build is an error with reason `BuildPending`.
    pub async fn prepare(&self, function: &str, generation: i64) -> Result<(), Problem> {
        let (began, mut changed) = (Instant::now(), self.changed.subscribe());
        let mut seen = None;
        loop {
            let (name, waits_for_feeds) =
                (function.to_owned(), seen.is_none_or(|seen: Instant| seen.elapsed() < FEED_LAG));
            changed.mark_unchanged();
            match self.ask(move |driver| driver.readiness(&name, generation, waits_for_feeds)).await {
                Some(Readiness::Trying(answer)) => {
                    let slow =
                        Problem::new(Reason::NotReady, format!("Function {function:?} is still not ready"));
                    let gone = Problem::new(
                        Reason::FunctionNotFound,
                        format!("Function {function:?} has been removed"),
                    );
                    return timeout(LONGEST_TRY, answer).await.map_err(|_| slow)?.map_err(|_| gone)?;
                }
                Some(Readiness::Unsettled) => seen = seen.or(Some(Instant::now())),
                Some(Readiness::Undecodable(problem)) if began.elapsed() >= FEED_LAG => return Err(problem),
                Some(Readiness::Unseen) if began.elapsed() >= ARRIVAL => {
                    let message =
                        format!("generation {generation} of Function {function:?} has not been seen");
                    return Err(Problem::new(Reason::FunctionNotFound, message));
                }
                None if began.elapsed() >= ARRIVAL => return Err(self.not_served()),
                _ => {}
            }
            timeout(FEED_LAG / 4, changed.changed()).await.ok();
        }
    }

    fn not_served(&self) -> Problem {
        let problem =
            Problem::new(Reason::TenantNotActive, "the executor does not serve this tenant. See why");
        problem.cured_by(format!("meitner tenant status {}", self.tenant))
    }
}

impl Functions for Workloads {
    fn instances(&self, function: &str) -> Arc<dyn Instances> {
        self.queues.get(function)
    }
}
