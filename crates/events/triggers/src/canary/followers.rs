//! Brings the calls that other replicas route to the leader, which may route none itself.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use kube::ResourceExt;
use meitner_dispatch::Totals;
use meitner_resources::CanaryConfig;
use meitner_tenancy::{BoxError, Tenant};
use parking_lot::Mutex;

use super::decide::{since, sum};
use crate::invoke::TriggerContext;

const SEND_INTERVAL: Duration = Duration::from_secs(1);

/// How a follower reaches the leader.
#[async_trait]
pub trait RolloutPeers: Send + Sync + 'static {
    /// Has the leader call [`FollowerCalls::add`]. It must end by itself if there is no answer.
    async fn send_calls(&self, tenant: &str, rollout: &str, calls: Totals) -> Result<(), BoxError>;
}

/// What followers have sent in each running rollout's present step, by the rollout's UID.
#[derive(Default)]
pub struct FollowerCalls(Mutex<HashMap<String, Totals>>);

impl FollowerCalls {
    pub fn of(tenant: &Tenant) -> Arc<Self> {
        tenant.shared(Self::default)
    }

    /// Calls for a rollout that is not being counted here are dropped.
    pub fn add(&self, rollout: &str, calls: Totals) {
        if let Some(totals) = self.0.lock().get_mut(rollout) {
            *totals = sum(*totals, calls);
        }
    }

    pub(super) fn restart(&self, rollout: String) {
        self.0.lock().insert(rollout, Totals::default());
    }

    pub(super) fn get(&self, rollout: &str) -> Totals {
        self.0.lock().get(rollout).copied().unwrap_or_default()
    }

    pub(super) fn retain(&self, is_running: impl Fn(&str) -> bool) {
        self.0.lock().retain(|rollout, _| is_running(rollout));
    }
}

/// Never ends. Calls that cannot be sent are dropped: later they would count for the wrong step.
pub(super) async fn send_to_leader(context: &TriggerContext, config: &CanaryConfig) {
    let Some(peers) = &context.peers else { return std::future::pending().await };
    let (tenant, rollout) = (&context.scope, config.uid().unwrap_or_default());
    let totals = || context.invoker.totals(tenant, &config.spec.trigger, &config.spec.new_function);
    let mut before = totals();
    loop {
        tokio::time::sleep(SEND_INTERVAL).await;
        let now = totals();
        let calls = since(std::mem::replace(&mut before, now), now);
        if calls.calls > 0
            && let Err(error) = peers.send_calls(tenant.name(), &rollout, calls).await
        {
            tracing::debug!(tenant = tenant.name(), %error, "cannot send a rollout's calls to the leader");
        }
    }
}
