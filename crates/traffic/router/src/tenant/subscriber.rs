//! How the router onboards and offboards a tenant.

use std::sync::Arc;

use futures::future::OptionFuture;
use meitner_resources::{Function, HttpTrigger};
use meitner_tenancy::{BoxError, Scope, Snapshot, Stage, Subscriber};

use super::{RequestTracker, Table, TenantRouter};
use crate::{
    Router,
    claims::{ClaimSet, ClaimWriter},
};

/// The router's state for one tenant. Dropping it removes the routes and aborts the requests in flight.
pub struct Serving(TableHandle);

#[derive(Clone)]
struct TableHandle {
    router: Arc<TenantRouter>,
    tracker: Arc<RequestTracker>,
    claim_writer: Option<ClaimWriter>,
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

    /// Returns whether the routes go by them.
    fn set_stored_claims(&self, stored: Arc<ClaimSet>) -> bool {
        let mut table = self.router.table.lock();
        table.as_mut().filter(|table| self.owns(table)).is_some_and(|table| {
            table.claims.set_stored(stored);
            table.claims.follows_record()
        })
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
        let settings = &self.0.settings;
        let (claim_writer, mut claim_feed) =
            settings.shared_table.then(|| ClaimWriter::start(&scope, &self.0)).unzip();
        let tracker = Arc::new(RequestTracker::new(scope.clone(), &self.0, Arc::clone(&router.counters)));
        self.0.loading.begin(&scope, tracker.limits.current().hosts.to_vec());
        let stored = match &mut claim_feed {
            Some(feed) => feed.next_or_error().await.map_err(|error| {
                format!("cannot read the ConfigMaps in namespace {}: {error}", settings.claims_namespace)
            })?,
            None => Arc::default(),
        };
        self.0.loading.set_claims(scope.name(), &stored);
        let (mut triggers, mut functions) =
            (trigger_feed.next_or_error().await?, function_feed.next_or_error().await?);

        let mut limit_changes = tracker.limits.changes();
        let mut table = Table::new(Arc::clone(&self.0), Arc::clone(&tracker), stored, claim_writer.clone());
        let tenant = Arc::clone(&table.tenant);
        // In-process callers must never see a table that does not know the functions yet.
        let complete = table.apply(&triggers, &functions);
        *router.table.lock() = Some(table);
        router.onboarded.notify_waiters();
        let handle = TableHandle { router, tracker, claim_writer };
        let serving = Serving(handle.clone());
        if !complete {
            handle.apply(&triggers, &functions).await;
        }
        self.0.loading.end(scope.name());
        scope.spawn(async move {
            loop {
                tokio::select! {
                    next = trigger_feed.next() => triggers = next,
                    next = function_feed.next() => functions = next,
                    Some(stored) = OptionFuture::from(claim_feed.as_mut().map(|feed| feed.next())) => {
                        if !handle.set_stored_claims(stored) {
                            continue;
                        }
                    }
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
        let claims = OptionFuture::from(handle.claim_writer.as_ref().map(ClaimWriter::finish));
        tokio::join!(handle.tracker.drain(), claims);
    }
}
