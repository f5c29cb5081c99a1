//! One subscriber's work for one tenant: onboard, retry, offboard, clean up.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{
    Backoff, Scope, Stage, SubscriberState, Tenant,
    registry::{Entry, Registry},
    subscriber::{AnyState, Registered},
    tasks::{catch, catch_error, discard},
};

/// After serving this long, a failure is retried quickly again.
const STABLE_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Runner {
    pub registry: Arc<Registry>,
    pub entry: Arc<Entry>,
    pub index: usize,
}

/// Kept outside the futures that use it, so that it can be ended in order when they are dropped.
#[derive(Default)]
struct Held {
    scope: Option<Scope>,
    state: Option<AnyState>,
}

impl Held {
    async fn end(&mut self) {
        if let Some(scope) = &self.scope {
            scope.close().await;
        }
        discard(std::mem::take(self));
    }
}

impl Runner {
    fn subscriber(&self) -> &Registered {
        &self.registry.subscribers[self.index]
    }

    pub fn name(&self) -> &'static str {
        self.subscriber().name
    }

    pub fn stage(&self) -> Stage {
        self.subscriber().stage
    }

    /// Serves the tenant until it is removed, and lets it go when `current_stage` reaches this stage.
    /// Returns whether nothing is left behind.
    pub async fn run(
        self,
        tenant: Tenant,
        current_stage: watch::Receiver<Option<Stage>>,
        startup: Option<TaskTrackerToken>,
    ) -> bool {
        let mut held = Held::default();
        let work = async {
            tokio::select! {
                biased;
                () = tenant.removed() => {}
                () = self.serve(&tenant, &mut held, startup) => {}
            }
            Box::pin(self.leave(&mut held, current_stage)).await
        };
        let clean = tokio::select! {
            biased;
            () = self.registry.context.tasks.stop.cancelled() => true,
            clean = work => clean,
        };
        Box::pin(held.end()).await;
        clean
    }

    async fn serve(&self, tenant: &Tenant, held: &mut Held, mut startup: Option<TaskTrackerToken>) {
        let mut backoff = Backoff::default();
        loop {
            let scope = held.scope.insert(Scope::new(tenant.clone(), self.name()));
            let onboarded = tokio::select! {
                biased;
                failure = scope.failure() => Err(failure),
                result = catch_error(self.subscriber().code.onboard(scope.clone())) => result,
            };
            let error = match onboarded {
                Ok(state) => {
                    held.state = Some(state);
                    self.set_state(SubscriberState::Active);
                    drop(startup.take());
                    let since = Instant::now();
                    let failure = scope.failure().await;
                    if since.elapsed() >= STABLE_AFTER {
                        backoff.reset();
                    }
                    failure
                }
                Err(error) => error,
            };
            self.registry.set_failed(&self.entry, self.index, error);
            drop(startup.take());
            Box::pin(held.end()).await;
            backoff.wait().await;
        }
    }

    async fn leave(&self, held: &mut Held, mut current_stage: watch::Receiver<Option<Stage>>) -> bool {
        if held.state.is_none() || held.scope.as_ref().is_some_and(Scope::is_cancelled) {
            held.end().await;
        }
        drop(current_stage.wait_for(|stage| *stage >= Some(self.stage())).await);
        self.set_state(SubscriberState::Offboarding);
        let offboarded = match &held.state {
            Some(state) => self.offboard(state).await,
            None => false,
        };
        held.end().await;
        if offboarded {
            self.set_state(SubscriberState::Removed);
        }
        offboarded || self.clean_up().await
    }

    async fn offboard(&self, state: &AnyState) -> bool {
        let settings = &self.registry.context.settings;
        let deadline =
            if self.stage() == Stage::Routes { settings.drain_deadline } else { settings.offboard_deadline };
        let error = match timeout(deadline, catch(self.subscriber().code.offboard(state))).await {
            Ok(Ok(())) => return true,
            Ok(Err(panic)) => panic,
            Err(_) => format!("offboarding did not finish within {deadline:?}"),
        };
        self.registry.set_failed(&self.entry, self.index, error);
        false
    }

    /// Tries until it works, the offboard deadline passes, or the namespace is wanted again.
    pub async fn clean_up(&self) -> bool {
        let allowed = self.registry.context.settings.offboard_deadline.min(Duration::from_secs(86_400));
        let deadline = Instant::now() + allowed;
        let (mut backoff, mut updates) = (Backoff::default(), self.entry.desired.subscribe());
        loop {
            let cleaned =
                timeout_at(deadline, catch_error(self.subscriber().code.clean_up(&self.entry.name))).await;
            let Err(error) =
                cleaned.unwrap_or_else(|_| Err(format!("cleaning up did not finish within {allowed:?}")))
            else {
                self.set_state(SubscriberState::Removed);
                return true;
            };
            self.registry.set_failed(&self.entry, self.index, error);
            let pause = backoff.next_delay();
            let wanted_again =
                timeout(pause, updates.wait_for(|desired| desired.wanted().is_some())).await.is_ok();
            if wanted_again || Instant::now() >= deadline {
                return false;
            }
        }
    }

    fn set_state(&self, state: SubscriberState) {
        self.registry.update(&self.entry, |record| record.subscribers[self.index].state = state);
    }
}
