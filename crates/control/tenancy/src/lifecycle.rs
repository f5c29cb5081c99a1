//! Brings one namespace to its desired state: onboards, offboards and cleans up.

use std::sync::Arc;

use futures::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tokio::sync::watch;
use tokio_util::task::{AbortOnDropHandle, task_tracker::TaskTrackerToken};

use crate::{
    RemovalStrategy, Stage, Tenant,
    registry::{DesiredState, Entry, Registry},
    runner::Runner,
};

/// Each round retries until the offboard deadline. What is left then waits for the next sweep.
const CLEAN_UP_ROUNDS: usize = 10;

pub(crate) async fn reconcile(
    registry: Arc<Registry>,
    entry: Arc<Entry>,
    mut startup: Option<TaskTrackerToken>,
) {
    let mut updates = entry.desired.subscribe();
    let runner = |index| Runner { registry: registry.clone(), entry: entry.clone(), index };
    while !registry.retire(&entry) {
        // Taken before the desired state is read, so that a sweep asked for from now on is not lost.
        let mut sweep = false;
        entry.desired.send_if_modified(|desired| {
            sweep = std::mem::take(&mut desired.sweep);
            false
        });
        let desired = updates.borrow_and_update().clone();
        let startup = startup.take();
        let unclean = if let Some(namespace) = desired.wanted() {
            let tenant = Tenant::new(registry.context.clone(), namespace.clone());
            registry.open_record(&entry, tenant.clone(), desired.sources.clone());
            run_tenant(&registry, &entry, tenant, desired, &mut updates, startup).await
        } else if sweep {
            drop(startup);
            tracing::info!(namespace = entry.name, "sweeping a namespace that is not a tenant");
            (0..registry.subscribers.len()).map(runner).collect()
        } else {
            continue;
        };
        registry.context.tasks.stop.run_until_cancelled(Box::pin(clean_up(&entry, unclean))).await;
        registry.close_record(&entry);
    }
}

/// Serves a tenant from onboarding to removal. Returns the subscribers that may have left something behind.
async fn run_tenant(
    registry: &Arc<Registry>,
    entry: &Arc<Entry>,
    tenant: Tenant,
    desired: DesiredState,
    updates: &mut watch::Receiver<DesiredState>,
    startup: Option<TaskTrackerToken>,
) -> Vec<Runner> {
    let current_stage = watch::Sender::new(None);
    let mut runners = Vec::with_capacity(registry.subscribers.len());
    for index in 0..registry.subscribers.len() {
        let runner = Runner { registry: registry.clone(), entry: entry.clone(), index };
        let startup = startup.clone().filter(|_| runner.stage() == Stage::Routes);
        let task = tokio::spawn(runner.clone().run(tenant.clone(), current_stage.subscribe(), startup));
        runners.push((runner, AbortOnDropHandle::new(task), registry.context.tasks.running.hold()));
    }
    drop(startup);
    if runners.is_empty() {
        registry.update(entry, |_| {});
    }

    let following = follow(registry, entry, &tenant, desired, updates);
    if registry.context.tasks.stop.run_until_cancelled(following).await.is_some() {
        tenant.begin_removal();
        registry.update(entry, |record| record.sources.clone_from(&entry.desired.borrow().sources));
    }
    let mut unclean = Vec::new();
    for stage in Stage::IN_ORDER {
        current_stage.send_replace(Some(stage));
        for (runner, task, _) in runners.iter_mut().filter(|(runner, ..)| runner.stage() == stage) {
            if !task.await.unwrap_or(false) {
                unclean.push(runner.clone());
            }
        }
    }
    tenant.end().await;
    unclean
}

/// Keeps the tenant and its record up to date. Returns when it has to go.
async fn follow(
    registry: &Registry,
    entry: &Entry,
    tenant: &Tenant,
    mut desired: DesiredState,
    updates: &mut watch::Receiver<DesiredState>,
) {
    let track_only = registry.context.settings.removal_strategy == RemovalStrategy::TrackOnly;
    let is_same = |namespace: &&Arc<ObjectMeta>| namespace.uid.as_deref().unwrap_or_default() == tenant.uid();
    while updates.changed().await.is_ok() {
        let before = std::mem::replace(&mut desired, updates.borrow_and_update().clone());
        let Some(namespace) = desired.namespace.as_ref().filter(is_same) else { return };
        if desired.sources.is_empty() && !track_only {
            return;
        }
        if desired.namespace != before.namespace {
            tenant.0.metadata.send_replace(namespace.clone());
        }
        if desired.sources != before.sources {
            registry.update(entry, |record| record.sources.clone_from(&desired.sources));
        }
    }
}

/// Cleans up in stage order, until all is clean or the namespace is wanted again.
async fn clean_up(entry: &Entry, mut unclean: Vec<Runner>) {
    for _ in 0..CLEAN_UP_ROUNDS {
        if unclean.is_empty() {
            return;
        }
        if entry.desired.borrow().wanted().is_some() {
            // If the tenant is removed before it is onboarded again, a sweep finishes the job.
            return entry.desired.send_modify(|desired| desired.sweep = true);
        }
        let mut failed = Vec::new();
        for stage in Stage::IN_ORDER {
            let runners: Vec<_> = unclean.extract_if(.., |runner| runner.stage() == stage).collect();
            let results = join_all(runners.iter().map(Runner::clean_up)).await;
            failed.extend(
                runners.into_iter().zip(results).filter(|(_, clean)| !clean).map(|(runner, _)| runner),
            );
        }
        unclean = failed;
    }
    for runner in unclean {
        tracing::error!(
            tenant = entry.name,
            subscriber = runner.name(),
            "giving up a clean-up until the next start"
        );
    }
}
