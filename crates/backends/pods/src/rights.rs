//! Granting Meitner its rights in a tenant's namespace, and taking them back.

use std::{sync::Arc, time::Duration};

use futures::future::try_join_all;
use meitner_api_client::tolerate;
use meitner_backend::Problem;
use meitner_limits::Egress;
use meitner_resources::TENANT_ACCOUNT;
use meitner_tenancy::{Backoff, BoxError, Scope, Stage, Subscriber};
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    Pods,
    agent_client::poll_delay,
    api::{Api, FailedAction, NETWORK_POLICY, ROLE_BINDING, SECRET, SERVICE_ACCOUNT},
    authority::{agent_name, secret_text},
    egress,
    manifests::{
        WORKLOAD,
        network_policy::{self, POLICY},
        rights::{self, AGENT_SECRET, ISSUED_TO, TENANT_ROLE},
    },
    tenant::{TenantState, remove_workloads},
};

/// Every replica grants, which is idempotent; only the leader takes back.
pub struct Rights(pub Pods);

impl Subscriber for Rights {
    /// The namespace.
    type State = String;

    fn name(&self) -> &'static str {
        "rights"
    }

    fn stage(&self) -> Stage {
        Stage::Rights
    }

    async fn onboard(&self, scope: Scope) -> Result<String, BoxError> {
        let limits = self.0.limits(&scope);
        let changes = limits.changes();
        self.grant(&self.0.api(scope.name()), scope.uid(), &limits.current().egress).await?;
        let state = Arc::new(TenantState::new(&self.0, scope.clone()));
        let (following, tenant) =
            (egress::follow(self.0.clone(), Arc::clone(&state), changes), scope.clone());
        // It ends before offboarding deletes the policy.
        scope.spawn(async move {
            tokio::select! { () = following => (), () = tenant.removed() => () }
        });
        scope.provide(state);
        Ok(scope.name().to_owned())
    }

    async fn offboard(&self, namespace: &String) {
        let mut backoff = Backoff::default();
        while let Err(error) = self.clean_up(namespace).await {
            tracing::warn!(tenant = namespace, %error, "cannot take back the tenant's rights yet");
            backoff.wait().await;
        }
    }

    async fn clean_up(&self, namespace: &str) -> Result<(), BoxError> {
        if self.0.leadership.is_leader() {
            revoke(&self.0.api(namespace)).await?;
        }
        Ok(())
    }

    async fn leftovers(&self) -> Result<Vec<String>, BoxError> {
        Ok(granted(&self.0.api(""), &self.0.settings.namespace).await?)
    }
}

/// The namespaces in which Meitner has its rights.
pub(crate) async fn granted(everywhere: &Api, own_namespace: &str) -> Result<Vec<String>, Problem> {
    // Selecting by name is what lets a role that is limited to this name list them.
    let selector = format!("metadata.name={TENANT_ROLE}");
    let bindings = everywhere.list::<Value>(ROLE_BINDING, ("fieldSelector", &selector)).await?;
    let ours = bindings.iter().filter(|it| it["subjects"][0]["namespace"] == own_namespace);
    Ok(ours.filter_map(|it| Some(it["metadata"]["namespace"].as_str()?.to_owned())).collect())
}

impl Rights {
    async fn grant(&self, api: &Api, namespace_uid: &str, egress: &Egress) -> Result<(), Problem> {
        api.apply(ROLE_BINDING, &rights::role_binding(&self.0.settings.namespace)).await?;
        let (policy, account) = (network_policy::object(&self.0.settings, egress), rights::cli_account());
        let apply = async |kind, object| Ok(retry_forbidden(|| api.apply(kind, object)).await?);
        let certificate = self.certify(api, namespace_uid);
        tokio::try_join!(certificate, apply(NETWORK_POLICY, &policy), apply(SERVICE_ACCOUNT, &account))?;
        Ok(())
    }

    /// Keeps a certificate that is still good, so that a restart writes nothing.
    async fn certify(&self, api: &Api, namespace_uid: &str) -> Result<(), Problem> {
        let (authority, name) = (self.0.authority(), agent_name(namespace_uid));
        let existing = tolerate(retry_forbidden(|| api.get::<Value>(SECRET, AGENT_SECRET)).await, &[404])?;
        if existing.is_some_and(|secret| {
            secret["metadata"]["annotations"][ISSUED_TO] == *name
                && secret_text(&secret, "ca.crt").is_some_and(|pem| pem == authority.certificate())
        }) {
            return Ok(());
        }
        let secret = rights::agent_secret(authority.certificate(), &name, &authority.issue_server(&name)?);
        retry_forbidden(|| api.apply(SECRET, &secret)).await?;
        Ok(())
    }
}

/// Waits out the moment that a new RoleBinding takes to reach every API server.
async fn retry_forbidden<T, F>(call: impl Fn() -> F) -> Result<T, FailedAction>
where
    F: Future<Output = Result<T, FailedAction>>,
{
    let start = Instant::now();
    loop {
        match call().await {
            Err(error) if error.cause.is(403) && start.elapsed() < Duration::from_secs(2) => {}
            result => return result,
        }
        poll_delay(start).await;
    }
}

pub(crate) async fn revoke(api: &Api) -> Result<(), Problem> {
    // Usually gone by now, but nothing could remove them afterwards.
    remove_workloads(api, WORKLOAD).await?;
    let objects = [(SECRET, AGENT_SECRET), (NETWORK_POLICY, POLICY), (SERVICE_ACCOUNT, TENANT_ACCOUNT)];
    try_join_all(objects.map(|(kind, name)| async move { tolerate(api.delete(kind, name).await, &[403]) }))
        .await?;
    // Last, because it is also the record by which unfinished removals are found.
    tolerate(api.delete(ROLE_BINDING, TENANT_ROLE).await, &[403])?;
    Ok(())
}
