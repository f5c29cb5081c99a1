//! Keeping an Ingress or HTTPRoute for each trigger that asks for one, if the router allows it.

use std::collections::{BTreeMap, BTreeSet};

use meitner_api_client::tolerate;
use meitner_backend::{Problem, Reason};
use meitner_dispatch::{ExposureVerdict, ExposureVerdicts};
use meitner_resources::HttpTrigger;
use meitner_tenancy::{Backoff, BoxError, Condition, Scope, Snapshot, Stage, Subscriber};
use serde_json::Value;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Pods,
    api::{Api, FailedAction, HTTP_ROUTE, INGRESS, Kind},
    manifests::route::{self, TENANT},
};

const EXPOSED: &str = "Exposed";
pub(crate) const MANAGED_BY: &str = "app.kubernetes.io/managed-by=meitner";

/// Acts on the leader only.
pub struct Exposure(pub Pods);

pub struct ExposureTask {
    namespace: String,
    stop: CancellationToken,
    task: TaskTracker,
}

/// By name and plural: the object as last written, or `Null` if it was only found.
type Written = BTreeMap<(String, &'static str), (Kind, Value)>;

impl Subscriber for Exposure {
    type State = ExposureTask;

    fn name(&self) -> &'static str {
        "exposure"
    }

    fn stage(&self) -> Stage {
        Stage::Routes
    }

    async fn onboard(&self, scope: Scope) -> Result<ExposureTask, BoxError> {
        let state = ExposureTask {
            namespace: scope.name().into(),
            stop: scope.child_token(),
            task: TaskTracker::new(),
        };
        let (exposure, own) = (Self(self.0.clone()), scope.clone());
        let stop = state.stop.clone();
        scope.spawn(state.task.track_future(async move {
            stop.run_until_cancelled(own.leadership().while_leading(|| exposure.lead(&own))).await;
        }));
        state.task.close();
        Ok(state)
    }

    async fn offboard(&self, state: &ExposureTask) {
        state.stop.cancel();
        state.task.wait().await;
        let mut backoff = Backoff::default();
        while let Err(error) = self.clean_up(&state.namespace).await {
            tracing::warn!(tenant = state.namespace, %error, "cannot remove the tenant's Ingresses yet");
            backoff.wait().await;
        }
    }

    async fn clean_up(&self, namespace: &str) -> Result<(), BoxError> {
        if self.0.leadership.is_leader() {
            let (api, selector) = (self.api(), format!("{MANAGED_BY},{TENANT}={namespace}"));
            let delete = async |kind| tolerate(api.delete_labelled(kind, &selector).await, &[403]);
            tokio::try_join!(delete(INGRESS), delete(HTTP_ROUTE)).map_err(Problem::from)?;
        }
        Ok(())
    }

    async fn leftovers(&self) -> Result<Vec<String>, BoxError> {
        let found = self.list(MANAGED_BY).await?;
        let tenants = found.iter().filter_map(|(_, object)| object["metadata"]["labels"][TENANT].as_str());
        Ok(tenants.collect::<BTreeSet<_>>().into_iter().map(str::to_owned).collect())
    }
}

impl Exposure {
    fn api(&self) -> Api {
        self.0.api(&self.0.settings.namespace)
    }

    async fn list(&self, selector: &str) -> Result<Vec<(Kind, Value)>, Problem> {
        let mut found = Vec::new();
        for kind in [INGRESS, HTTP_ROUTE] {
            // Many clusters have no Gateway API.
            let objects = tolerate(self.api().list(kind, ("labelSelector", selector)).await, &[404])?;
            found.extend(objects.into_iter().flatten().map(|object| (kind, object)));
        }
        Ok(found)
    }

    async fn lead(&self, scope: &Scope) {
        let mut feed = scope.feed::<HttpTrigger>();
        let mut triggers = feed.next().await;
        let mut backoff = Backoff::default();
        let mut written = loop {
            // Requests are boxed, so that an idle tenant's task stays small.
            match Box::pin(self.list(&format!("{MANAGED_BY},{TENANT}={}", scope.name()))).await {
                Ok(found) => {
                    break found.iter().map(|(kind, it)| (key(*kind, it), (*kind, Value::Null))).collect();
                }
                Err(problem) => {
                    for trigger in
                        triggers.iter().filter(|it| route::object(&self.0.settings, it, "").is_some())
                    {
                        scope.report(&**trigger, [problem.condition(EXPOSED)]);
                    }
                    backoff.wait().await;
                }
            }
        };
        let router = ExposureVerdicts::of(scope);
        let mut changes = router.0.subscribe();
        loop {
            let verdicts = changes.borrow_and_update().clone();
            let settled = Box::pin(self.reconcile(scope, &triggers, &verdicts, &mut written)).await;
            if settled {
                backoff.reset();
            }
            tokio::select! {
                next = feed.next() => triggers = next,
                _ = changes.changed() => {}
                () = backoff.wait(), if !settled => {}
            }
        }
    }

    /// False if something is worth another try.
    async fn reconcile(
        &self,
        scope: &Scope,
        triggers: &Snapshot<HttpTrigger>,
        verdicts: &BTreeMap<String, ExposureVerdict>,
        written: &mut Written,
    ) -> bool {
        let (api, mut wanted, mut settled) = (self.api(), BTreeSet::new(), true);
        for trigger in triggers.iter() {
            let metadata = &trigger.metadata;
            let verdict = metadata.name.as_ref().and_then(|name| verdicts.get(name));
            let verdict = verdict.filter(|it| it.uid == metadata.uid && it.generation == metadata.generation);
            let host = verdict.map(|it| it.default_host.as_deref());
            let object = route::object(&self.0.settings, trigger, host.flatten().unwrap_or_default());
            let result = match (object, host) {
                (None, _) if trigger.status.condition(EXPOSED).is_none() => continue,
                (None, _) => {
                    Err(Problem::new(Reason::NotRequested, "The trigger asks for no Ingress or HTTPRoute."))
                }
                (Some(Err(why)), _) => Err(Problem::new(Reason::InvalidIngressConfig, why)),
                // The router has not checked this edit yet, so what it allowed before stays.
                (Some(Ok((kind, object))), None) => {
                    wanted.insert(key(kind, &object));
                    continue;
                }
                (Some(Ok(_)), Some(None)) => {
                    Err(Problem::new(Reason::RouteNotAdmitted, "See the condition RouteAdmitted."))
                }
                (Some(Ok((kind, object))), Some(Some(_))) => {
                    let key = key(kind, &object);
                    wanted.insert(key.clone());
                    let message = format!("{} {}/{} leads to the router.", kind.kind, api.namespace, key.0);
                    let known = &mut written.entry(key).or_insert((kind, Value::Null)).1;
                    let result =
                        if *known == object { Ok(()) } else { api.apply(kind, &object).await.map(drop) };
                    settled &= result.is_ok();
                    *known = if result.is_ok() { object } else { Value::Null };
                    result.map(|()| message).map_err(Problem::from)
                }
            };
            let condition = result
                .map_or_else(|it| it.condition(EXPOSED), |it| Condition::new(EXPOSED, true, EXPOSED, it));
            scope.report(&**trigger, [condition]);
        }
        let stale =
            written.iter().filter(|(key, _)| !wanted.contains(key)).map(|(key, it)| (key.clone(), it.0));
        for (key, kind) in stale.collect::<Vec<_>>() {
            match api.delete(kind, &key.0).await {
                Ok(()) => drop(written.remove(&key)),
                Err(FailedAction { action, cause }) => {
                    tracing::warn!(tenant = scope.name(), action, error = cause.message, "will retry");
                    settled = false;
                }
            }
        }
        settled
    }
}

fn key(kind: Kind, object: &Value) -> (String, &'static str) {
    (object["metadata"]["name"].as_str().unwrap_or_default().to_owned(), kind.plural)
}
