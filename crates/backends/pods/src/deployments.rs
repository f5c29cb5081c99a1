//! Writing a function's Deployment, Service and HorizontalPodAutoscaler.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::try_join_all;
use meitner_api_client::tolerate;
use meitner_backend::{Deployment, DeploymentState, Problem, Reason, Workload};
use meitner_resources::Function;
use serde_json::json;
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::DropGuard;

use crate::{
    agent_client::LoadMode,
    api::{API_TIMEOUT, AUTOSCALER, DEPLOYMENT, SERVICE},
    manifests::{
        WORKLOAD,
        deployment::{self, APPLIED, Objects},
    },
    observed::{self, Meta},
    replicas::{self, DesiredState},
    tenant::{TenantState, Watched},
};

/// Pods of earlier revisions may still start while a rollout is under way, or stuck.
const CLAIMS_KEPT: usize = 4;

pub(crate) fn open(tenant: Arc<TenantState>, function: &Function) -> Arc<dyn Deployment> {
    let uid = function.metadata.uid().to_owned();
    let name = deployment::name(function, function.executor_type());
    let desired = watch::Sender::new(DesiredState { name, objects: None, claims: Vec::new() });
    let (publish, state) = watch::channel(DeploymentState::default());
    let follow = replicas::follow(Arc::clone(&tenant), uid.clone(), desired.subscribe(), publish);
    let stop = tenant.scope.spawn_guarded(follow);
    Arc::new(FunctionDeployment {
        deployments: tenant.deployments(),
        tenant,
        uid,
        desired,
        state,
        _stop: stop,
    })
}

pub(crate) async fn retain(tenant: &TenantState, function_uids: &[String]) -> Result<(), Problem> {
    let all: Vec<observed::Deployment> = tenant.api.list(DEPLOYMENT, ("labelSelector", WORKLOAD)).await?;
    for metadata in all.iter().map(|deployment| &deployment.metadata) {
        if !function_uids.iter().any(|uid| uid == metadata.label("functionUid")) {
            remove(tenant, metadata.name()).await?;
        }
    }
    Ok(())
}

/// The Deployment goes last, since it is how the others are found.
async fn remove(tenant: &TenantState, name: &str) -> Result<(), Problem> {
    try_join_all([AUTOSCALER, SERVICE].map(|kind| tenant.api.delete(kind, name))).await?;
    Ok(tenant.api.delete(DEPLOYMENT, name).await?)
}

struct FunctionDeployment {
    tenant: Arc<TenantState>,
    uid: String,
    deployments: Arc<Watched<observed::Deployment>>,
    desired: watch::Sender<DesiredState>,
    state: watch::Receiver<DeploymentState>,
    _stop: DropGuard,
}

impl FunctionDeployment {
    /// The function's Deployments: two if its executor type has changed.
    async fn existing(&self) -> Result<Vec<Arc<observed::Deployment>>, Problem> {
        let mut view = self.deployments.view();
        let _ =
            timeout(API_TIMEOUT, view.wait_for(|view| view.listed || view.error.is_some())).await.map(drop);
        let view = view.borrow();
        if let Some(problem) = view.problem("Deployments").filter(|_| !view.listed) {
            return Err(problem);
        }
        Ok(view.objects.iter().filter(|it| it.metadata.label("functionUid") == self.uid).cloned().collect())
    }

    async fn write(&self, objects: &Objects) -> Result<(), Problem> {
        let api = &self.tenant.api;
        tokio::try_join!(api.apply(SERVICE, &objects.service), api.apply(AUTOSCALER, &objects.autoscaler))?;
        // Last, because its annotation says that all three are written.
        let written = api.apply(DEPLOYMENT, &objects.deployment).await?;
        let replicas = written["spec"]["replicas"].as_u64().unwrap_or_default();
        let floor = if written["metadata"]["generation"] == 1 { objects.min_replicas } else { 0 };
        let wanted = replicas.max(floor.into()).min(objects.max_replicas.into());
        if wanted != replicas {
            self.set_replicas(&objects.name, wanted).await?;
        }
        Ok(())
    }

    /// False if there is no such Deployment.
    async fn set_replicas(&self, name: &str, replicas: u64) -> Result<bool, Problem> {
        let patch = json!({"spec": {"replicas": replicas}});
        Ok(tolerate(self.tenant.api.merge(DEPLOYMENT, &format!("{name}/scale"), &patch).await, &[404])?
            .is_some())
    }
}

#[async_trait]
impl Deployment for FunctionDeployment {
    async fn apply(&self, workload: Workload, max_replicas: u32) -> Result<(), Problem> {
        let objects = Arc::new(self.tenant.manifest(|it| deployment::objects(it, &workload, max_replicas))?);
        let mut previous = None;
        self.desired.send_modify(|desired| {
            desired.name.clone_from(&objects.name);
            previous = desired.objects.replace(Arc::clone(&objects));
            if let Workload::NewDeploy { template, claim } = workload {
                desired.claims.retain(|(_, known)| known.key != claim.key);
                desired.claims.insert(0, (LoadMode::of(&template.environment), claim));
                desired.claims.truncate(CLAIMS_KEPT);
            }
        });
        let existing = self.existing().await?;
        // The watch may not yet show our last write, so both must agree.
        let is_current = existing.iter().any(|it| it.metadata.annotation(APPLIED) == objects.digest)
            && previous.is_none_or(|previous| previous.digest == objects.digest);
        if !is_current {
            self.write(&objects).await?;
        }
        for other in existing.iter().filter(|it| it.metadata.name() != objects.name) {
            remove(&self.tenant, other.metadata.name()).await?;
        }
        Ok(())
    }

    async fn scale(&self, replicas: u32) -> Result<(), Problem> {
        let DesiredState { name, objects, .. } = self.desired.borrow().clone();
        if self.set_replicas(&name, replicas.into()).await? || replicas == 0 {
            return Ok(());
        }
        // Someone deleted it.
        let missing = || Problem::new(Reason::NotFound, format!("Deployment {name} does not exist yet."));
        self.write(&*objects.ok_or_else(missing)?).await?;
        self.set_replicas(&name, replicas.into()).await?.then_some(()).ok_or_else(missing)
    }

    fn state(&self) -> watch::Receiver<DeploymentState> {
        self.state.clone()
    }

    async fn remove(&self) -> Result<(), Problem> {
        self.desired.send_modify(|desired| (desired.objects, desired.claims) = (None, Vec::new()));
        let name = self.desired.borrow().name.clone();
        remove(&self.tenant, &name).await
    }
}
