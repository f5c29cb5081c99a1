//! Writing a function's Deployment, Service and HorizontalPodAutoscaler.

use std::sync::Arc;

use futures::future::{BoxFuture, try_join_all};
use meitner_api_client::tolerate;
use meitner_backend::{Deployment, DeploymentState, Problem, Reason, Workload};
use meitner_resources::Function;
use serde_json::json;
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::DropGuard;

use crate::{
    api::{AUTOSCALER, DEADLINE, DEPLOYMENT, SERVICE},
    link::Loading,
    manifests::{
        WORKLOAD,
        deployment::{self, APPLIED, Objects},
    },
    observed::{self, Meta},
    replicas::{self, Wish},
    site::{Site, Watched},
};

/// Pods of earlier revisions may still start while a rollout is under way, or stuck.
const CLAIMS_KEPT: usize = 4;

pub(crate) fn open(site: Arc<Site>, function: &Function) -> Arc<dyn Deployment> {
    let uid = function.metadata.uid().to_owned();
    let name = deployment::name(function, function.executor_type());
    let wish = watch::Sender::new(Wish { name, objects: None, claims: Vec::new() });
    let (publish, state) = watch::channel(DeploymentState::default());
    let follow = replicas::follow(Arc::clone(&site), uid.clone(), wish.subscribe(), publish);
    let stop = site.spawn_guarded(follow);
    Arc::new(FunctionDeployment { deployments: site.deployments(), site, uid, wish, state, _stop: stop })
}

pub(crate) async fn retain(site: &Site, function_uids: &[String]) -> Result<(), Problem> {
    let all: Vec<observed::Deployment> = site.api.list(DEPLOYMENT, ("labelSelector", WORKLOAD)).await?;
    for metadata in all.iter().map(|deployment| &deployment.metadata) {
        if !function_uids.iter().any(|uid| uid == metadata.label("functionUid")) {
            remove(site, metadata.name()).await?;
        }
    }
    Ok(())
}

/// The Deployment goes last, since it is how the others are found.
async fn remove(site: &Site, name: &str) -> Result<(), Problem> {
    try_join_all([AUTOSCALER, SERVICE].map(|kind| site.api.delete(kind, name))).await?;
    Ok(site.api.delete(DEPLOYMENT, name).await?)
}

struct FunctionDeployment {
    site: Arc<Site>,
    uid: String,
    deployments: Arc<Watched<observed::Deployment>>,
    wish: watch::Sender<Wish>,
    state: watch::Receiver<DeploymentState>,
    _stop: DropGuard,
}

impl FunctionDeployment {
    /// The function's Deployments: two if its executor type has changed.
    async fn existing(&self) -> Result<Vec<Arc<observed::Deployment>>, Problem> {
        let mut view = self.deployments.view();
        let _ = timeout(DEADLINE, view.wait_for(|view| view.listed || view.error.is_some())).await.map(drop);
        let view = view.borrow();
        if !view.listed {
            let slow = || {
                Problem::new(Reason::ApiFailed, "The API server is slow to list the tenant's Deployments.")
            };
            return Err(view.error.clone().unwrap_or_else(slow));
        }
        Ok(view.objects.iter().filter(|it| it.metadata.label("functionUid") == self.uid).cloned().collect())
    }

    async fn write(&self, objects: &Objects) -> Result<(), Problem> {
        let api = &self.site.api;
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
        Ok(tolerate(self.site.api.merge(DEPLOYMENT, &format!("{name}/scale"), &patch).await, &[404])?
            .is_some())
    }
}

impl Deployment for FunctionDeployment {
    fn apply(&self, workload: Workload, max_replicas: u32) -> BoxFuture<'_, Result<(), Problem>> {
        Box::pin(async move {
            let objects =
                Arc::new(self.site.manifest(|it| deployment::objects(it, &workload, max_replicas))?);
            let mut previous = None;
            self.wish.send_modify(|wish| {
                wish.name.clone_from(&objects.name);
                previous = wish.objects.replace(Arc::clone(&objects));
                if let Workload::NewDeploy { template, claim } = workload {
                    wish.claims.retain(|(_, known)| known.key != claim.key);
                    wish.claims.insert(0, (Loading::of(&template.environment), claim));
                    wish.claims.truncate(CLAIMS_KEPT);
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
                remove(&self.site, other.metadata.name()).await?;
            }
            Ok(())
        })
    }

    fn scale(&self, replicas: u32) -> BoxFuture<'_, Result<(), Problem>> {
        Box::pin(async move {
            let Wish { name, objects, .. } = self.wish.borrow().clone();
            if self.set_replicas(&name, replicas.into()).await? || replicas == 0 {
                return Ok(());
            }
            // Someone deleted it.
            let missing = || Problem::new(Reason::NotFound, format!("Deployment {name} does not exist yet."));
            self.write(&*objects.ok_or_else(missing)?).await?;
            self.set_replicas(&name, replicas.into()).await?.then_some(()).ok_or_else(missing)
        })
    }

    fn state(&self) -> watch::Receiver<DeploymentState> {
        self.state.clone()
    }

    fn remove(&self) -> BoxFuture<'_, Result<(), Problem>> {
        Box::pin(async move {
            self.wish.send_modify(|wish| (wish.objects, wish.claims) = (None, Vec::new()));
            let name = self.wish.borrow().name.clone();
            remove(&self.site, &name).await
        })
    }
}
