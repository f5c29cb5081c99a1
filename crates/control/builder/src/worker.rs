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
    Site,
    build::Build,
    decide::{Activity, Facts, Step, decide},
};

enum Next {
    Look,
    Wait,
    Start(Arc<Package>, Arc<Environment>),
    Discard,
    Leave,
}

pub async fn settle(site: &Site, name: &str, changed: &Notify) {
    let mut build: Option<Build<'_>> = None;
    let mut backoff = Backoff::default();
    loop {
        let activity = match &mut build {
            Some(build) => Some(build.activity().await),
            None => None,
        };
        match beside(&mut build, take_step(site, name, activity)).await {
            Ok(Next::Look) => {}
            Ok(Next::Start(package, environment)) => build = Some(Build::new(site, package, environment)),
            Ok(Next::Discard) => build = None,
            Ok(Next::Leave) => return,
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
                    tracing::warn!(tenant = site.scope.name(), package = name, error = ?error.to_string(), "retrying a Package");
                }
                beside(&mut build, backoff.wait()).await;
            }
        }
    }
}

/// A slow API must not hold up the build.
async fn beside<T>(build: &mut Option<Build<'_>>, other: impl Future<Output = T>) -> T {
    let Some(build) = build else { return other.await };
    tokio::select! {
        never = build.advance() => match never {},
        done = other => done,
    }
}

async fn take_step(site: &Site, name: &str, build: Option<Activity>) -> Result<Next, ApiError> {
    let Some(subject) = site.api.package(name).await? else { return Ok(Next::Leave) };
    let package = &subject.package;
    let mut facts = Facts {
        build,
        max_builds: site.limits.get(Limit::Builds),
        is_at_limit: !site.seats.has_room(),
        ..Facts::default()
    };
    if !package.spec.source.is_empty() {
        facts.environment = site.api.environment(&package.spec.environment.name).await?.map(Arc::new);
    }
    let mut step = decide(&subject, &facts);
    if let Step::Restore(last_good) = &step
        && is_lost(site, last_good).await
    {
        facts.last_good_is_lost = true;
        step = decide(&subject, &facts);
    }
    Ok(match step {
        Step::Rest => Next::Wait,
        Step::Start(environment) => Next::Start(package.clone(), environment),
        Step::Discard => Next::Discard,
        Step::Deploy(archive) | Step::Restore(archive) => {
            site.api.set_deployment(package, &archive).await?;
            Next::Look
        }
        Step::Report(status) => {
            site.api.set_status(package, &status).await?;
            if matches!(&*status.build_status, "pending" | "running") { Next::Wait } else { Next::Leave }
        }
    })
}

/// The pruner may have taken it while no spec named it.
async fn is_lost(site: &Site, archive: &Archive) -> bool {
    let Some(id) = ArchiveId::in_url(&archive.url) else { return false };
    matches!(site.archives.shelf(&site.scope).read(&id).await, Err(ArchiveError::NotFound(_)))
}
