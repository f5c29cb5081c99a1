//! Pool instances: pods that Meitner makes itself.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::BoxStream};
use meitner_agent::{
    Mode, RUNTIME_PORT,
    wire::{Holder, Phase},
};
use meitner_backend::{
    Backend, Claim, Cluster, Deployment, Discovered, Found, Instance, LogLine, LogQuery, Problem, Progress,
    Reason, RevisionId, Template, TenantBackend,
};
use meitner_dispatch::Address;
use meitner_env_servers::specialize::SpecializeError;
use meitner_resources::{Environment, Function};
use meitner_tenancy::Scope;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Pods,
    api::{DEADLINE, POD},
    deployments,
    launch::{NewPod, agent_address, pod_trouble, random_suffix},
    link::{Connection, Link, Loading},
    logs,
    manifests::{self, FUNCTION_WORKLOADS, KEY, LOADING, WORKLOAD},
    observed::{Meta, Pod, deleted},
    site::{Site, Watched, persist, remove_workloads},
};

pub(crate) const LISTENING: Duration = Duration::from_secs(120);
/// Keeps the write of a claimed pod's labels from competing with its first request.
const LABEL_DELAY: Duration = Duration::from_millis(500);
/// How long a found pod may stay unreachable, starting or loading before it is removed.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(120);

impl Backend for Pods {
    fn for_tenant(&self, scope: &Scope) -> BoxFuture<'static, Result<Arc<dyn TenantBackend>, Problem>> {
        let scope = scope.clone();
        Box::pin(async move {
            let site = Site::of(&scope).await?;
            let (own, rights) = (scope.clone(), site.scope.clone());
            scope.spawn(async move {
                rights.cancelled().await;
                if !own.is_cancelled() {
                    own.fail("the tenant's rights are being granted again");
                }
            });
            let (doubted, standing_by) = Default::default();
            Ok(Arc::new(TenantPods { site, doubted, standing_by }) as _)
        })
    }

    fn remove_all<'a>(&'a self, namespace: &'a str) -> BoxFuture<'a, Result<(), Problem>> {
        Box::pin(async move {
            if self.leadership.is_leader() {
                remove_workloads(&self.api(namespace), WORKLOAD).await?;
            }
            Ok(())
        })
    }
}

struct TenantPods {
    site: Arc<Site>,
    /// The pods that surveys could not judge, each since when.
    doubted: Mutex<HashMap<String, Instant>>,
    standing_by: Mutex<Option<Arc<Watched<Pod>>>>,
}

enum Verdict {
    Fit(Found),
    Unfit,
    Unclear,
}

impl TenantBackend for TenantPods {
    fn check(&self, environment: &Environment) -> Result<(), Problem> {
        self.site
            .manifest(|context| manifests::pod::runtime_spec(context, environment, Mode::Pool, None))
            .map(drop)
    }

    fn start(
        &self,
        template: Template,
        progress: Progress,
    ) -> BoxFuture<'_, Result<Arc<dyn Instance>, Problem>> {
        Box::pin(async move {
            let site = &self.site;
            let manifest =
                site.manifest(|context| manifests::pod::pool(context, &template, &random_suffix()))?;
            let (pod, ip, connection) = NewPod::launch(site, manifest, &progress).await?;
            let loading = Loading::of(&template.environment);
            let instance = PodInstance::new(site, &pod.name, ip, loading, connection);
            let mut state = instance.link.state();
            let listening = timeout(LISTENING, state.wait_for(|state| state.phase != Phase::Starting));
            tokio::select! {
                result = listening.map(|result| result.map(|state| state.is_ok())) => match result {
                    Ok(true) => Ok(()),
                    Ok(false) => Err(agent_gone(&pod.name)),
                    Err(_) => Err(not_listening()),
                },
                problem = pod.trouble() => Err(problem),
            }?;
            pod.keep();
            Ok(instance as _)
        })
    }

    fn cluster(self: Arc<Self>) -> Option<Arc<dyn Cluster>> {
        Some(self)
    }

    fn logs(&self, query: LogQuery) -> BoxStream<'static, LogLine> {
        logs::stream(Arc::clone(&self.site), query)
    }

    fn note(&self, function: &str, text: &str) {
        self.site.logs.note(function, text);
    }

    fn stop_all(&self) -> BoxFuture<'_, Result<(), Problem>> {
        Box::pin(async move {
            if self.site.is_leader() {
                remove_workloads(&self.site.api, FUNCTION_WORKLOADS).await?;
            }
            Ok(())
        })
    }
}

impl Cluster for TenantPods {
    fn discover(&self) -> BoxFuture<'_, Result<Discovered, Problem>> {
        Box::pin(async move {
            let selector = format!("{WORKLOAD} in (pool,builder)");
            let mut pods: Vec<Pod> = self.site.api.list(POD, ("labelSelector", &selector)).await?;
            pods.retain(|pod| !self.site.occupied.lock().contains(pod.metadata.name()));
            self.doubted.lock().retain(|name, _| pods.iter().any(|pod| pod.metadata.name() == name));
            let _one_watch_for_all = (!pods.is_empty()).then(|| self.site.pods());
            let examined =
                futures::stream::iter(pods).map(|pod| self.adopt_or_remove(pod)).buffer_unordered(32);
            let examined: Vec<_> = examined.collect().await;
            let found = examined.into_iter().filter_map(Result::transpose).collect::<Result<_, _>>()?;
            Ok(Discovered { found, is_complete: self.doubted.lock().is_empty() })
        })
    }

    fn stand_by(&self, on: bool) {
        *self.standing_by.lock() = on.then(|| self.site.pods());
    }

    fn attach<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Arc<dyn Instance>, Problem>> {
        Box::pin(async move { Ok(self.connect(name).await? as _) })
    }

    fn deployment(&self, function: &Function) -> Arc<dyn Deployment> {
        deployments::open(Arc::clone(&self.site), function)
    }

    fn retain_deployments<'a>(&'a self, uids: &'a [String]) -> BoxFuture<'a, Result<(), Problem>> {
        Box::pin(deployments::retain(&self.site, uids))
    }
}

impl TenantPods {
    /// Fails with `InstanceLost` if the pod is at fault, `AgentUnreachable` if it may be, and otherwise if the watch is.
    async fn connect(&self, name: &str) -> Result<Arc<PodInstance>, Problem> {
        let pods = self.site.pods();
        let mut view = pods.view();
        // The watch may lag behind whoever told us of the pod.
        let shown = view.wait_for(|view| view.objects.get(name).is_some_and(|pod| pod.ip().is_some()));
        let _ = timeout(Duration::from_secs(5), shown).await.map(drop);
        let pod = {
            let view = view.borrow();
            let slow =
                || Problem::new(Reason::ApiFailed, "The API server is slow to list the tenant's pods.");
            let missing =
                || view.error.clone().unwrap_or_else(|| if view.listed { deleted(name) } else { slow() });
            view.objects.get(name).cloned().ok_or_else(missing)?
        };
        let lost = |why: &str| Problem::new(Reason::InstanceLost, format!("Pod {name} cannot serve: {why}"));
        if let Some(problem) = pod.trouble() {
            return Err(lost(&problem.message));
        }
        let loading = serde_json::from_str(pod.metadata.annotation(LOADING));
        let (Ok(loading), Some(ip)) = (loading, pod.ip()) else {
            return Err(lost("it is not a running pool pod."));
        };
        let connection = self.site.dialer.dial(agent_address(ip)).await;
        let connection = connection.map_err(|error| {
            Problem::new(
                Reason::AgentUnreachable,
                format!("The agent of pod {name} does not answer: {error}."),
            )
        })?;
        Ok(PodInstance::new(&self.site, name, ip, loading, connection))
    }

    /// The leader removes a pod that is neither warm nor loaded, since nobody else will.
    async fn adopt_or_remove(&self, pod: Pod) -> Result<Option<Found>, Problem> {
        let metadata = &pod.metadata;
        let verdict = if metadata.label(WORKLOAD) != Mode::Pool.as_str() || pod.is_over() {
            Verdict::Unfit
        } else if pod.ip().is_some() {
            self.examine(&pod).await?
        } else if pod.may_run_unreported() {
            Verdict::Unclear
        } else {
            Verdict::Unfit
        };
        let since = self.doubted.lock().remove(metadata.name()).unwrap_or_else(Instant::now);
        match verdict {
            Verdict::Fit(found) => return Ok(Some(found)),
            Verdict::Unclear if since.elapsed() < BENEFIT_OF_DOUBT => {
                self.doubted.lock().insert(metadata.name().to_owned(), since);
                return Ok(None);
            }
            Verdict::Unclear | Verdict::Unfit => {}
        }
        if self.site.is_leader() && metadata.deletion_timestamp.is_none() {
            self.site.api.delete(POD, metadata.name()).await?;
        }
        Ok(None)
    }

    async fn examine(&self, pod: &Pod) -> Result<Verdict, Problem> {
        match self.connect(pod.metadata.name()).await {
            Ok(instance) => Ok(judge(pod, instance).await),
            Err(problem) if problem.reason == Reason::InstanceLost => Ok(Verdict::Unfit),
            Err(problem) if problem.reason == Reason::AgentUnreachable => Ok(Verdict::Unclear),
            Err(problem) => Err(problem),
        }
    }
}

async fn judge(pod: &Pod, instance: Arc<PodInstance>) -> Verdict {
    let mut states = instance.link.state();
    let settled = states.wait_for(|state| !matches!(state.phase, Phase::Starting | Phase::Loading));
    let settled = settled.map(|state| state.map(|state| state.clone()));
    let Ok(Ok(state)) = timeout(Duration::from_secs(3), settled).await else { return Verdict::Unclear };
    if !matches!(state.phase, Phase::Warm | Phase::Loaded) {
        return Verdict::Unfit;
    }
    let holds = state.holder.map(|Holder { function, function_uid, claim_key, .. }| {
        if pod.metadata.label("functionUid").is_empty() && instance.site.is_leader() {
            instance.label(&function, &function_uid, None);
        }
        RevisionId { function, function_uid, claim_key }
    });
    let (environment, template_key) = (pod.metadata.label("environmentName"), pod.metadata.annotation(KEY));
    Verdict::Fit(Found {
        instance,
        environment: environment.to_owned(),
        template_key: template_key.to_owned(),
        holds,
    })
}

pub(crate) fn not_listening() -> Problem {
    let message = format!(
        "The runtime did not listen on port {RUNTIME_PORT} within {} s. Check that the image is an environment's.",
        LISTENING.as_secs()
    );
    Problem::new(Reason::NotListening, message)
}

fn agent_gone(pod: &str) -> Problem {
    Problem::new(Reason::InstanceLost, format!("The agent of pod {pod} stopped, or cannot be reached."))
}

struct PodInstance {
    site: Arc<Site>,
    pods: Arc<Watched<Pod>>,
    name: String,
    address: SocketAddr,
    loading: Loading,
    link: Link,
}

impl PodInstance {
    fn new(site: &Arc<Site>, name: &str, ip: IpAddr, loading: Loading, connection: Connection) -> Arc<Self> {
        Arc::new(Self {
            site: Arc::clone(site),
            pods: site.pods(),
            name: name.to_owned(),
            address: (ip, RUNTIME_PORT).into(),
            loading,
            link: Link::new(site.dialer.clone(), agent_address(ip), connection),
        })
    }

    /// The agent only sees a runtime break off a load. The kubelet knows why.
    async fn explain(&self, problem: Problem) -> Problem {
        if !problem.message.starts_with(&SpecializeError::Broken(String::new()).to_string()) {
            return problem;
        }
        timeout(self.ending_lag(), self.ended()).await.map_or(problem, Problem::while_loading)
    }

    /// Gives the pod Fission's labels, in the background.
    fn label(&self, function: &str, uid: &str, generation: Option<i64>) {
        let labels = json!({
            "managed": "false",
            "functionName": function,
            "functionNamespace": self.site.api.namespace,
            "functionUid": uid,
            "fission.io/served": "true",
            "fission.io/function-generation": generation.map(|number| number.to_string()),
        });
        let patch = json!({"metadata": {"labels": labels, "annotations": {"svcHost": self.address}}});
        let (api, name) = (self.site.api.clone(), self.name.clone());
        self.site.scope.spawn(async move {
            sleep(LABEL_DELAY).await;
            persist(|| api.merge(POD, &name, &patch)).await;
        });
    }
}

impl Instance for PodInstance {
    fn name(&self) -> &str {
        &self.name
    }

    fn address(&self) -> Address {
        Address::Tcp(self.address)
    }

    fn load<'a>(&'a self, claim: &'a Claim, _progress: Progress) -> BoxFuture<'a, Result<(), Problem>> {
        Box::pin(async move {
            let function = &claim.function.metadata;
            let result = self.link.claim(self.loading, claim).await;
            // What a failed load printed is the function's log too.
            if !result.as_ref().is_err_and(|problem| problem.reason == Reason::InstanceLost) {
                self.site.logs.note_claim(&self.name, function.name());
            }
            if let Err(problem) = result {
                return Err(self.explain(problem).await);
            }
            self.label(function.name(), function.uid(), function.generation);
            Ok(())
        })
    }

    fn ended(&self) -> BoxFuture<'static, Problem> {
        let (name, view, mut state) = (self.name.clone(), self.pods.view(), self.link.state());
        Box::pin(async move {
            tokio::select! {
                biased;
                problem = pod_trouble(view, &name) => problem,
                () = state.wait_for(|_| false).map(drop) => agent_gone(&name),
            }
        })
    }

    fn ending_lag(&self) -> Duration {
        logs::REPORT_DELAY
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        let (site, name, mut view) = (Arc::clone(&self.site), self.name.clone(), self.pods.view());
        let claimed = self.link.state().borrow().holder.as_ref().map(|holder| holder.function.clone());
        let pod = view.borrow().objects.get(&name).cloned();
        // In a task, so that it also happens if the caller stops waiting, or the API server is away just now.
        self.site.scope.spawn(async move {
            if let (Some(function), Some(pod)) = (claimed, pod) {
                logs::keep(&site, &function, &pod).await;
            }
            persist(|| site.api.delete(POD, &name)).await;
        });
        Box::pin(async move {
            let _ = timeout(DEADLINE * 3, view.wait_for(|view| view.objects.get(&self.name).is_none())).await;
        })
    }
}

impl Drop for PodInstance {
    fn drop(&mut self) {
        self.site.logs.forget_claim(&self.name);
    }
}
