//! One build: wait for a slot, fetch the source, run the command, store the result.

use std::{convert::Infallible, sync::Arc};

use futures::future::BoxFuture;
use meitner_archives::ArchiveError;
use meitner_backend::{BuildJob, Problem, Progress, Reason};
use meitner_resources::{Archive, Environment, Package};
use tokio::sync::watch;

use crate::{
    TenantContext,
    decide::{BuildProgress, Phase},
    log::Log,
    record,
};

/// It advances only while it is polled, and dropping it ends it at once.
pub struct Build<'a> {
    activity: watch::Receiver<BuildProgress>,
    work: BoxFuture<'a, Infallible>,
}

impl<'a> Build<'a> {
    pub fn new(context: &'a TenantContext, package: Arc<Package>, environment: Arc<Environment>) -> Self {
        let (package_uid, input) = (package.metadata.uid.clone(), record::input(&package));
        let (progress, activity) = watch::channel(BuildProgress { package_uid, input, phase: Phase::Queued });
        let work = async move {
            let (tenant, name) = (context.scope.name(), package.name());
            let log = Log::open(&context.logs, name);
            let slot = context.slots.take(tenant).await;
            progress.send_modify(|activity| activity.phase = Phase::Running);
            tracing::info!(tenant, package = name, "build started");
            let run = Box::pin(run(context, &package, environment, log.writer()));
            let result =
                tokio::time::timeout(context.deadline, run).await.unwrap_or_else(|_| Err(timed_out(context)));
            drop(slot);
            match &result {
                Ok(_) => tracing::info!(tenant, package = name, "build succeeded"),
                Err(problem) => {
                    tracing::info!(tenant, package = name, reason = problem.reason.as_str(), "build failed");
                    log.writer()(&problem.message);
                }
            }
            let finished = Phase::Finished { result: Arc::new(result), log: log.tail().into() };
            progress.send_modify(|activity| activity.phase = finished);
            // The log stays open until the status is written, so that a follower finds the result there.
            std::future::pending().await
        };
        Self { activity, work: Box::pin(work) }
    }

    /// Advances it as far as it can go now, and tells how far that is.
    pub async fn activity(&mut self) -> BuildProgress {
        let _ = futures::poll!(&mut self.work);
        self.activity.borrow_and_update().clone()
    }

    pub async fn advance(&mut self) -> Infallible {
        (&mut self.work).await
    }

    /// Advances it until [`Self::activity`] changes.
    pub async fn advance_a_phase(&mut self) {
        tokio::select! {
            never = &mut self.work => match never {},
            _ = self.activity.changed() => {}
        }
    }
}

fn timed_out(context: &TenantContext) -> Problem {
    let message = format!(
        "the build was stopped at its deadline of {} s; make it quicker, or have the deadline raised",
        context.deadline.as_secs()
    );
    Problem::new(Reason::BuildTimedOut, message)
}

async fn run(
    context: &TenantContext,
    package: &Package,
    environment: Arc<Environment>,
    log: Progress,
) -> Result<Archive, Problem> {
    let source = context.archives.fetch_afresh(&context.scope, &package.spec.source).await?;
    let _source_stays = source.pin.clone();
    let folder = tempfile::tempdir_in(context.archives.scratch()).map_err(ArchiveError::Io)?;
    let output = folder.path().join("result");
    let commands = [&package.spec.build_command, &environment.spec.builder.command];
    let command = commands.iter().map(|it| it.trim()).find(|it| !it.is_empty()).unwrap_or("build").to_owned();
    let package = package.metadata.name.clone().unwrap_or_default();
    context
        .builders
        .build(BuildJob { environment, package, source, command, output: output.clone(), log })
        .await?;
    let output = tempfile::TempPath::try_from_path(output).map_err(ArchiveError::Io)?;
    let stored = context.archives.store(&context.scope).put_file(output).await?;
    Ok(Archive::from_url(stored.id.url(), &stored.sha256))
}
