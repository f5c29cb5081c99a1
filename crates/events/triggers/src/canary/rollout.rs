//! Moves the weights of one rollout. The route's weights and the status are all that it stores.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use meitner_api_client::{ApiError, object_path};
use meitner_dispatch::{Invoker, Totals};
use meitner_resources::{API_VERSION, CanaryConfig, HttpTrigger, LONGEST_DURATION, condition};
use meitner_tenancy::{Backoff, BoxError, Condition, Scope};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{
    PROGRESSING,
    decide::{Decision, Weights, decide, since, sum},
    ended,
    followers::{self, FollowerCalls},
};
use crate::{
    api,
    conditions::{NotReady, READY},
    invoke::TriggerContext,
    workers::stopped,
};

/// Each step reads from the API server, which a `duration` of 1ns would flood.
const MIN_STEP: Duration = Duration::from_secs(1);

pub(super) async fn run(context: TriggerContext, configs: watch::Receiver<Arc<CanaryConfig>>) {
    let (leadership, config) = (context.scope.leadership(), configs.borrow().clone());
    let running = async {
        loop {
            tokio::select! {
                biased;
                () = leadership.acquired() => {}
                () = followers::send_to_leader(&context, &config) => {}
            }
            let (scope, invoker) = (&context.scope, &*context.invoker);
            let rollout = Rollout { scope, invoker, config: &config, window: None, final_state: None };
            tokio::select! {
                biased;
                () = leadership.lost() => {}
                () = rollout.run() => {}
            }
        }
    };
    tokio::select! {
        biased;
        () = stopped(&configs) => {}
        _ = running => {}
    }
}

struct Rollout<'a> {
    scope: &'a Scope,
    invoker: &'a dyn Invoker,
    config: &'a CanaryConfig,
    /// The weights that are being evaluated, and the counts when they began.
    window: Option<(Weights, Totals)>,
    /// Kept until it is written, so that a write that fails cannot change the decision.
    final_state: Option<FinalState>,
}

struct FinalState {
    weights: Weights,
    status: &'static str,
    message: String,
}

impl Rollout<'_> {
    async fn run(mut self) {
        let interval = self.config.interval().unwrap_or(LONGEST_DURATION);
        let mut backoff = Backoff::default();
        loop {
            let Err(error) = Box::pin(self.step()).await else {
                backoff.reset();
                tokio::time::sleep(interval.max(MIN_STEP)).await;
                continue;
            };
            if !error.downcast_ref::<ApiError>().is_some_and(|error| error.is(409)) {
                let message = format!("cannot move the rollout on: {error}; it is being retried");
                self.scope
                    .report(self.config, NotReady::new("UpdateFailed", message).conditions(PROGRESSING));
            }
            backoff.wait().await;
        }
    }

    async fn step(&mut self) -> Result<(), BoxError> {
        // Feeds lag behind our own writes, and acting on an old state would restart a failed rollout.
        let Some(stored) = self.read_if_pending().await? else { return Ok(()) };
        if stored.status.status.is_empty() {
            self.write_status(&stored, json!({"status": "pending"})).await?;
        }
        let spec = &self.config.spec;
        let route: HttpTrigger = serde_json::from_value(api(self.scope).get(&self.route_path()).await?)?;
        let weights = Weights::of(&route, spec).ok_or("the trigger has no weights for these functions")?;
        let window = self.window.filter(|(counted, _)| *counted == weights);
        let seen = window.map(|(_, before)| self.calls_since(before)).unwrap_or_default();
        let (new, old) = (&spec.new_function, &spec.old_function);
        let final_state = match (self.final_state.take(), decide(spec, weights, seen)) {
            (Some(final_state), _) => final_state,
            (None, Decision::Wait) => {
                self.start_window(weights, "the next step needs calls to it");
                return Ok(());
            }
            (None, Decision::Step(next)) => {
                self.write_weights(&route, next).await?;
                self.start_window(next, "its calls are being counted");
                return Ok(());
            }
            (None, Decision::Succeed) => {
                let message = format!("{new:?} has weight 100");
                FinalState { weights: Weights::ALL_NEW, status: "succeeded", message }
            }
            (None, Decision::Fail) => {
                let (Totals { calls, errors }, limit) = (seen, spec.failure_threshold);
                let message = format!(
                    "{errors} of {calls} calls to {new:?} failed, over the threshold of {limit}%; \
                    {old:?} has weight 100 again"
                );
                FinalState { weights: Weights::ALL_OLD, status: "failed", message }
            }
        };
        let written = self.end(&route, &final_state).await;
        self.final_state = written.is_err().then_some(final_state);
        written
    }

    /// Starts counting at these weights.
    fn start_window(&mut self, weights: Weights, note: &str) {
        self.window = Some((weights, self.totals()));
        FollowerCalls::of(self.scope).restart(self.config.uid().unwrap_or_default());
        let message = format!("{:?} has weight {}; {note}", self.config.spec.new_function, weights.new);
        let conditions = [(PROGRESSING, true), (READY, false)];
        let conditions =
            conditions.map(|(type_, holds)| Condition::new(type_, holds, "InProgress", &message));
        self.scope.report(self.config, conditions);
    }

    /// Weights first: a status that says "failed" must never leave traffic on the new function.
    async fn end(&self, route: &HttpTrigger, final_state: &FinalState) -> Result<(), BoxError> {
        self.write_weights(route, final_state.weights).await?;
        let Some(stored) = self.read_if_pending().await? else { return Ok(()) };
        let own = ended(final_state.status, &final_state.message);
        let mut all = stored.status.conditions.clone();
        all.retain(|other| own.iter().all(|it| it.type_ != other.type_));
        all.extend(own.iter().map(|it| meitner_resources::StoredCondition {
            observed_generation: stored.metadata.generation,
            ..condition(&it.type_, it.status == Some(true), &it.reason, &it.message)
        }));
        // Or the conditions that were reported earlier would be written back.
        self.scope.report(&stored, own);
        self.write_status(&stored, json!({"status": final_state.status, "conditions": all})).await
    }

    fn calls_since(&self, before: Totals) -> Totals {
        let others = FollowerCalls::of(self.scope).get(&self.config.uid().unwrap_or_default());
        sum(since(before, self.totals()), others)
    }

    fn totals(&self) -> Totals {
        self.invoker.totals(self.scope, &self.config.spec.trigger, &self.config.spec.new_function)
    }

    fn own_path(&self) -> String {
        object_path(API_VERSION, CanaryConfig::KIND.plural, self.scope.name(), &self.config.name_any())
    }

    fn route_path(&self) -> String {
        object_path(API_VERSION, HttpTrigger::KIND.plural, self.scope.name(), &self.config.spec.trigger)
    }

    async fn read_if_pending(&self) -> Result<Option<CanaryConfig>, BoxError> {
        let stored: CanaryConfig = match api(self.scope).get(&self.own_path()).await {
            Err(error) if error.is(404) => return Ok(None),
            answer => serde_json::from_value(answer?)?,
        };
        let (now, known) = (&stored.metadata, &self.config.metadata);
        Ok((now.uid == known.uid && now.generation == known.generation && stored.is_pending())
            .then_some(stored))
    }

    async fn patch(&self, path: &str, patch: &Value) -> Result<(), BoxError> {
        if !self.scope.leadership().is_leader() || self.scope.is_removed() {
            return Err("this replica no longer acts for the tenant".into());
        }
        api(self.scope).send(http::Method::PATCH, path, Some(patch)).await?;
        Ok(())
    }

    async fn write_status(&self, stored: &CanaryConfig, status: Value) -> Result<(), BoxError> {
        let patch = json!({"metadata": {"resourceVersion": stored.resource_version()}, "status": status});
        self.patch(&format!("{}/status", self.own_path()), &patch).await
    }

    async fn write_weights(&self, route: &HttpTrigger, weights: Weights) -> Result<(), BoxError> {
        let spec = &self.config.spec;
        let weights = json!({&spec.old_function: weights.old, &spec.new_function: weights.new});
        let patch = json!({
            "metadata": {"resourceVersion": route.resource_version()},
            "spec": {"functionref": {"functionweights": weights}},
        });
        self.patch(&self.route_path(), &patch).await
    }
}
