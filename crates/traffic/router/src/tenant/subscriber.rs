//! How the router onboards and offboards a tenant.

use std::sync::Arc;

use meitner_resources::{Function, HttpTrigger};
use meitner_tenancy::{BoxError, Scope, Snapshot, Stage, Subscriber};

use super::{Gate, Table, TenantRouter};
use crate::Router;

/// The router's state for one tenant. Dropping it removes the routes and aborts the requests in flight.
pub struct Serving(Attempt);

#[derive(Clone)]
struct Attempt {
    router: Arc<TenantRouter>,
    gate: Arc<Gate>,
}

impl Attempt {
    fn owns(&self, table: &Table) -> bool {
        Arc::ptr_eq(&table.gate, &self.gate)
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
        self.0.gate.cut();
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

        let gate = Arc::new(Gate::new(scope.clone(), &self.0.settings, Arc::clone(&router.counters)));
        let mut limit_changes = gate.limits.changes();
        let mut table = Table::new(Arc::clone(&self.0), Arc::clone(&gate));
        let member = Arc::clone(&table.member);
        // In-process callers must never see a table that does not know the functions yet.
        let complete = table.apply(&triggers, &functions);
        *router.table.lock() = Some(table);
        router.onboarded.notify_waiters();
        let attempt = Attempt { router, gate };
        let serving = Serving(attempt.clone());
        if !complete {
            attempt.apply(&triggers, &functions).await;
        }
        scope.spawn(async move {
            loop {
                tokio::select! {
                    next = trigger_feed.next() => triggers = next,
                    next = function_feed.next() => functions = next,
                    _ = limit_changes.next() => {}
                    () = member.standing_changed.notified() => {}
                }
                attempt.apply(&triggers, &functions).await;
            }
        });
        Ok(serving)
    }

    async fn offboard(&self, Serving(attempt): &Serving) {
        attempt.withdraw();
        // Tenancy ends this wait at the drain deadline, and then drops the state.
        attempt.gate.drain().await;
    }
}
