//! Carries out the steps for one Package until it is at rest. It reads the API and not the feeds, which
//! may not yet show its own last write, or an Environment made a moment ago.

use std::sync::Arc;

use meitner_api_client::ApiError;
use meitner_archives::{ArchiveError, ArchiveId};
use meitner_limits::Limit;
use meitner_resources::{Archive, Environment, Package};
use meitner_tenancy::Backoff;
use tokio::sync::Notify;

use crate::{
    TenantContext,
    build::Build,
    decide::{BuildProgress, Observed, Step, decide},
};

enum Next {
    Requeue,
    Wait,
    Start(Arc<Package>, Arc<Environment>),
    Discard,
    Done,
}

pub async fn reconcile(context: &TenantContext, name: &str, changed: &Notify) {
    let mut build: Option<Build<'_>> = None;
    let mut backoff = Backoff::default();
    loop {
        let activity = match &mut build {
            Some(build) => Some(build.activity().await),
            None => None,
        };
        match while_building(&mut build, take_step(context, name, activity)).await {
            Ok(Next::Requeue) => {}
            Ok(Next::Start(package, environment)) => build = Some(Build::new(context, package, environment)),
            Ok(Next::Discard) => build = None,
            Ok(Next::Done) => return,
            Ok(Next::Wait) => {
                let Some(build) = &mut build else { return };
                backoff.reset();
                tokio::select! {
                    () = build.advance_a_phase() => {}
                    () = changed.notified() => {}
                }
            }
            Err(error) => {
                // Those two mean that the Package changed meanwhile.
                if !matches!(error.code, Some(404 | 409)) {
                    tracing::warn!(tenant = context.scope.name(), package = name, error = ?error.to_string(), "retrying a Package");
                }
                while_building(&mut build, backoff.wait()).await;
            }
        }
    }
}

/// A slow API must not hold up the build.
async fn while_building<T>(build: &mut Option<Build<'_>>, other: impl Future<Output = T>) -> T {
    let Some(build) = build else { return other.await };
    tokio::select! {
        never = build.advance() => match never {},
        done = other => done,
    }
}

async fn take_step(
    context: &TenantContext,
    name: &str,
    build: Option<BuildProgress>,
) -> Result<Next, ApiError> {
    let Some(stored_package) = context.api.package(name).await? else { return Ok(Next::Done) };
    let package = &stored_package.package;
    claim_uploads(context, package).await;
    let mut observed = Observed {
        build,
        max_builds: context.limits.get(Limit::Builds),
        is_at_limit: !context.slots.is_under_limit(),
        ..Observed::default()
    };
    if !package.spec.source.is_empty() {
        observed.environment = context.api.environment(&package.spec.environment.name).await?.map(Arc::new);
    }
    let mut step = decide(&stored_package, &observed);
    if let Step::Restore(last_good) = &step
        && is_lost(context, last_good).await
    {
        observed.last_good_is_lost = true;
        step = decide(&stored_package, &observed);
    }
    Ok(match step {
        Step::Idle => Next::Wait,
        Step::Start(environment) => Next::Start(package.clone(), environment),
        Step::Discard => Next::Discard,
        Step::Deploy(archive) | Step::Restore(archive) => {
            context.api.set_deployment(package, &archive).await?;
            Next::Requeue
        }
        Step::Report(status) => {
            context.api.set_status(package, &status).await?;
            if matches!(&*status.build_status, "pending" | "running") { Next::Wait } else { Next::Done }
        }
    })
}

/// At once and not at the first call, so that no other namespace can name them first.
async fn claim_uploads(context: &TenantContext, package: &Package) {
    for archive in [&package.spec.source, &package.spec.deployment] {
        if let Some(id) = ArchiveId::in_url(&archive.url) {
            // The fetch tries again, and reports what is wrong.
            let _ = context.archives.store(&context.scope).claim(&id).await;
        }
    }
}

/// The pruner may have taken it while no spec named it.
async fn is_lost(context: &TenantContext, archive: &Archive) -> bool {
    let Some(id) = ArchiveId::in_url(&archive.url) else { return false };
    matches!(context.archives.store(&context.scope).read(&id).await, Err(ArchiveError::NotFound(_)))
}
