//! Carries out the wishes for one namespace, one after another.

use std::sync::Arc;

use futures::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tokio::sync::watch;
use tokio_util::task::{AbortOnDropHandle, task_tracker::TaskTrackerToken};

use crate::{
    RemovalStrategy, Stage, Tenant,
    registry::{Cell, Registry, Wish},
    runner::Runner,
};

/// Each round retries until the offboard deadline. What is left then waits for the next sweep.
const CLEAN_UP_ROUNDS: usize = 10;

pub(crate) async fn drive(registry: Arc<Registry>, cell: Arc<Cell>, mut startup: Option<TaskTrackerToken>) {
    let mut wishes = cell.wish.subscribe();
    let runner = |index| Runner { registry: registry.clone(), cell: cell.clone(), index };
    while !registry.retire(&cell) {
        // Taken before the wish is read, so that a sweep asked for from now on is not lost.
        let mut sweep = false;
        cell.wish.send_if_modified(|wish| {
            sweep = std::mem::take(&mut wish.sweep);
            false
        });
        let wish = wishes.borrow_and_update().clone();
        let startup = startup.take();
        let unclean = if let Some(namespace) = wish.wanted() {
            let tenant = Tenant::new(registry.context.clone(), namespace.clone());
            registry.open_record(&cell, tenant.clone(), wish.sources.clone());
            live(&registry, &cell, tenant, wish, &mut wishes, startup).await
        } else if sweep {
            drop(startup);
            tracing::info!(namespace = cell.name, "sweeping a namespace that is not a tenant");
            (0..registry.subscribers.len()).map(runner).collect()
        } else {
            continue;
        };
        registry.context.tasks.stop.run_until_cancelled(Box::pin(clean_up(&cell, unclean))).await;
        registry.close_record(&cell);
    }
}

/// One life of a tenant. Returns the subscribers that may have left something behind.
async fn live(
    registry: &Arc<Registry>,
    cell: &Arc<Cell>,
    tenant: Tenant,
    wish: Wish,
    wishes: &mut watch::Receiver<Wish>,
    startup: Option<TaskTrackerToken>,
) -> Vec<Runner> {
    let turn = watch::Sender::new(None);
    let mut runners = Vec::with_capacity(registry.subscribers.len());
    for index in 0..registry.subscribers.len() {
        let runner = Runner { registry: registry.clone(), cell: cell.clone(), index };
        let startup = startup.clone().filter(|_| runner.stage() == Stage::Routes);
        let task = tokio::spawn(runner.clone().run(tenant.clone(), turn.subscribe(), startup));
        runners.push((runner, AbortOnDropHandle::new(task), registry.context.tasks.running.hold()));
    }
    drop(startup);
    if runners.is_empty() {
        registry.update(cell, |_| {});
    }

    let following = follow(registry, cell, &tenant, wish, wishes);
    if registry.context.tasks.stop.run_until_cancelled(following).await.is_some() {
        tenant.begin_removal();
        registry.update(cell, |record| record.sources.clone_from(&cell.wish.borrow().sources));
    }
    let mut unclean = Vec::new();
    for stage in Stage::IN_ORDER {
        turn.send_replace(Some(stage));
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
    cell: &Cell,
    tenant: &Tenant,
    mut wish: Wish,
    wishes: &mut watch::Receiver<Wish>,
) {
    let track_only = registry.context.settings.removal_strategy == RemovalStrategy::TrackOnly;
    let is_same = |namespace: &&Arc<ObjectMeta>| namespace.uid.as_deref().unwrap_or_default() == tenant.uid();
    while wishes.changed().await.is_ok() {
        let before = std::mem::replace(&mut wish, wishes.borrow_and_update().clone());
        let Some(namespace) = wish.namespace.as_ref().filter(is_same) else { return };
        if wish.sources.is_empty() && !track_only {
            return;
        }
        if wish.namespace != before.namespace {
            tenant.0.metadata.send_replace(namespace.clone());
        }
        if wish.sources != before.sources {
            registry.update(cell, |record| record.sources.clone_from(&wish.sources));
        }
    }
}

/// Cleans up in stage order, until all is clean or the namespace is wanted again.
async fn clean_up(cell: &Cell, mut unclean: Vec<Runner>) {
    for _ in 0..CLEAN_UP_ROUNDS {
        if unclean.is_empty() {
            return;
        }
        if cell.wish.borrow().wanted().is_some() {
            // Should that wish be withdrawn before a new life begins, a sweep finishes the job.
            return cell.wish.send_modify(|wish| wish.sweep = true);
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
            tenant = cell.name,
            subscriber = runner.name(),
            "giving up a clean-up until the next start"
        );
    }
}
