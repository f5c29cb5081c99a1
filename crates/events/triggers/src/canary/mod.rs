//! Canary rollouts: which of them can run, and the conditions of the others.

mod decide;
mod followers;
mod rollout;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use decide::Weights;
pub use followers::{FollowerCalls, RolloutPeers};
use kube::ResourceExt;
use meitner_resources::{CanaryConfig, Function, HttpTrigger, find_condition};
use meitner_tenancy::{Condition, Snapshot};

use crate::{
    conditions::{self, NotReady, READY},
    invoke::TriggerContext,
    workers::Workers,
};

const PROGRESSING: &str = "Progressing";

pub(crate) fn reconcile(
    context: &TriggerContext,
    workers: &mut Workers<Arc<CanaryConfig>>,
    configs: &Snapshot<CanaryConfig>,
    routes: &Snapshot<HttpTrigger>,
    functions: &Snapshot<Function>,
) {
    let scope = &context.scope;
    conditions::report_undecodable(scope, configs, PROGRESSING);
    let mut oldest_first: Vec<_> = configs.iter().collect();
    oldest_first.sort_by_key(|config| config.metadata.creation_timestamp.as_ref().map(|time| time.0));
    let (mut wanted, mut owners) = (Vec::new(), HashMap::new());
    for config in oldest_first {
        if !config.is_pending() {
            scope.report(&**config, as_stored(config));
        } else if let Err(not_ready) = check(config, routes, functions) {
            scope.report(&**config, not_ready.conditions(PROGRESSING));
        } else if let Some(owner) = owners.get(&config.spec.trigger) {
            let message =
                format!("rollout {owner:?} is moving this trigger's weights; wait for it, or delete it");
            scope.report(&**config, NotReady::new("TriggerInUse", message).conditions(PROGRESSING));
        } else {
            owners.insert(&config.spec.trigger, config.name_any());
            let key = format!("{:?} {:?}", config.metadata.uid, config.metadata.generation);
            wanted.push((key, config.clone()));
        }
    }
    let running: HashSet<_> =
        wanted.iter().filter_map(|(_, config)| config.metadata.uid.as_deref()).collect();
    FollowerCalls::of(scope).retain(|rollout| running.contains(rollout));
    workers.reconcile(scope, wanted, |configs| rollout::run(context.clone(), configs));
}

fn check(
    config: &CanaryConfig,
    routes: &Snapshot<HttpTrigger>,
    functions: &Snapshot<Function>,
) -> Result<(), NotReady> {
    let (spec, name) = (&config.spec, &config.spec.trigger);
    conditions::require_valid(&config.validate())?;
    let route = routes.get(name).ok_or_else(|| {
        let message =
            format!("there is no HTTP trigger {name:?} in this namespace; create it, or name another");
        NotReady::new("TriggerNotFound", message)
    })?;
    if Weights::of(route, spec).is_none() {
        let (old, new) = (&spec.old_function, &spec.new_function);
        let message = format!("HTTP trigger {name:?} needs function weights; give {old:?} 100 and {new:?} 0");
        return Err(NotReady::new("TriggerNotWeighted", message));
    }
    conditions::require_function(functions, &spec.old_function)?;
    conditions::require_function(functions, &spec.new_function)
}

/// The conditions of a rollout that has ended. Its final message is kept.
fn as_stored(config: &CanaryConfig) -> [Condition; 2] {
    let status = &config.status.status;
    let ready = find_condition(&config.status.conditions, READY);
    let message = ready.filter(|ready| ready.reason == reason(status)).map(|ready| ready.message.clone());
    ended(status, &message.unwrap_or_else(|| format!("the rollout's status is {status:?}")))
}

fn ended(status: &str, message: &str) -> [Condition; 2] {
    [(PROGRESSING, false), (READY, status == "succeeded")]
        .map(|(type_, holds)| Condition::new(type_, holds, reason(status), message))
}

fn reason(status: &str) -> &'static str {
    match status {
        "succeeded" => "Succeeded",
        "failed" => "Failed",
        "aborted" => "Aborted",
        _ => "Unknown",
    }
}
