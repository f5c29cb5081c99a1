//! How the router onboards and offboards a tenant.

use std::sync::Arc;

use meitner_resources::{Function, HttpTrigger};
use meitner_tenancy::{BoxError, Scope, Snapshot, Stage, Subscriber};

use super::{RequestTracker, Table, TenantRouter};
use crate::Router;

/// The router's state for one tenant. Dropping it removes the routes and aborts the requests in flight.
pub struct Serving(TableHandle);

#[derive(Clone)]
struct TableHandle {
    router: Arc<TenantRouter>,
    tracker: Arc<RequestTracker>,
}

impl TableHandle {
    fn owns(&self, table: &Table) -> bool {
        Arc::ptr_eq(&table.tracker, &self.tracker)
    }

    /// Does nothing once the table has been withdrawn.
    async fn apply(&self, triggers: &Snapshot<HttpTrigger>, functions: &Snapshot<Function>) {
        let pass = || {
            let mut table = self.router.table.lock();
            table
                .as_mut()
                .filter(|table| self.owns(table))
                .is_none_or(|table| table.apply(triggers, functions))
        };
        while !pass() {
            tokio::task::yield_now().await;
        }
    }

    fn withdraw(&self) {
        let table = self.router.table.lock().take_if(|table| self.owns(table));
        // Outside the lock.
        drop(table);
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.withdraw();
        self.0.tracker.abort();
    }
}

impl Subscriber for Router {
    type State = Serving;

    fn name(&self) -> &'static str {
        "router"
    }

    fn stage(&self) -> Stage {
        Stage::Routes
    }

    async fn onboard(&self, scope: Scope) -> Result<Serving, BoxError> {
        let router = TenantRouter::of(&scope);
        let (mut trigger_feed, mut function_feed) = (scope.feed::<HttpTrigger>(), scope.feed::<Function>());
        let (mut triggers, mut functions) =
            (trigger_feed.next_or_error().await?, function_feed.next_or_error().await?);

        let tracker =
            Arc::new(RequestTracker::new(scope.clone(), &self.0.settings, Arc::clone(&router.counters)));
        let mut limit_changes = tracker.limits.changes();
        let mut table = Table::new(Arc::clone(&self.0), Arc::clone(&tracker));
        let tenant = Arc::clone(&table.tenant);
        // In-process callers must never see a table that does not know the functions yet.
        let complete = table.apply(&triggers, &functions);
        *router.table.lock() = Some(table);
        router.onboarded.notify_waiters();
        let handle = TableHandle { router, tracker };
        let serving = Serving(handle.clone());
        if !complete {
            handle.apply(&triggers, &functions).await;
        }
        scope.spawn(async move {
            loop {
                tokio::select! {
                    next = trigger_feed.next() => triggers = next,
                    next = function_feed.next() => functions = next,
                    _ = limit_changes.next() => {}
                    () = tenant.status_changed.notified() => {}
                }
                handle.apply(&triggers, &functions).await;
            }
        });
        Ok(serving)
    }

    async fn offboard(&self, Serving(handle): &Serving) {
        handle.withdraw();
        // Tenancy ends this wait at the drain deadline, and then drops the state.
        handle.tracker.drain().await;
    }
}
