//! Keeping a tenant's NetworkPolicy in step with its grants.

use std::sync::Arc;

use meitner_backend::Problem;
use meitner_limits::{EGRESS_ANNOTATION, Grant, LimitChanges};
use meitner_tenancy::{Backoff, Tenant};

use crate::{Pods, api::NETWORK_POLICY, manifests::network_policy, tenant::TenantState};

/// Every replica writes each change, so the last write is of the newest grants.
pub(crate) async fn follow(cluster: Pods, tenant: Arc<TenantState>, mut changes: LimitChanges) {
    loop {
        let mut limits = changes.next().await;
        let mut backoff = Backoff::default();
        loop {
            let policy = network_policy::object(&cluster.settings, &limits.egress);
            // Boxed, so that an idle tenant's task stays small.
            let failure = Box::pin(tenant.api.apply(NETWORK_POLICY, &policy)).await.err().map(Problem::from);
            let is_written = failure.is_none();
            *tenant.policy_failure.lock() = failure;
            if is_written {
                break;
            }
            tokio::select! {
                newer = changes.next() => limits = newer,
                () = backoff.wait() => {}
            }
        }
    }
}

impl Pods {
    /// Why the tenant's network is not as its grants say.
    pub fn egress_problems(&self, tenant: &Tenant) -> Vec<String> {
        let limits = self.limits(tenant).current();
        // Where the network is open, a name that is granted is reachable anyway.
        let matters = |grant: &&Grant| limits.egress.closed || !matches!(grant, Grant::Host(..));
        let unmet = limits.egress.grants.iter().filter(|grant| network_policy::rule(grant).is_none());
        let unmet = unmet.filter(matters).map(|grant| {
            format!(
                "{EGRESS_ANNOTATION}: {grant} is not opened, because a NetworkPolicy takes only plain addresses. \
                 Grant its IP:PORT or CIDR, or open it with a NetworkPolicy of your own."
            )
        });
        let failure = tenant.get::<TenantState>().and_then(|state| state.policy_failure.lock().clone());
        unmet
            .chain(failure.map(|problem| format!("{EGRESS_ANNOTATION} is not in force yet. {problem}")))
            .collect()
    }
}
