//! Pool instances: pods that Meitner makes itself.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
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
    agent_client::{AgentClient, Connection, LoadMode},
    api::{API_TIMEOUT, POD},
    deployments,
    launch::{NewPod, agent_address, random_suffix, wait_for_problem},
    logs,
    manifests::{self, FUNCTION_WORKLOADS, KEY, LOAD_MODE, WORKLOAD},
    observed::{Meta, Pod, deleted},
    tenant::{TenantState, Watched, remove_workloads, retry_write},
};

pub(crate) const LISTEN_TIMEOUT: Duration = Duration::from_secs(120);
/// Keeps the write of a claimed pod's labels from competing with its first request.
const LABEL_DELAY: Duration = Duration::from_millis(500);
/// How long a found pod may stay unreachable, starting or loading before it is removed.
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(120);

#[async_trait]
impl Backend for Pods {
    async fn for_tenant(&self, scope: &Scope) -> Result<Arc<dyn TenantBackend>, Problem> {
        let tenant = TenantState::of(scope).await?;
        let (own, rights) = (scope.clone(), tenant.scope.clone());
        scope.spawn(async move {
            rights.cancelled().await;
            if !own.is_cancelled() {
                own.fail("the tenant's rights are being granted again");
            }
        });
        let (unresolved, standby_watch) = Default::default();
        Ok(Arc::new(TenantPods { tenant, unresolved, standby_watch }) as _)
    }

    async fn remove_all(&self, namespace: &str) -> Result<(), Problem> {
        if self.leadership.is_leader() {
            remove_workloads(&self.api(namespace), WORKLOAD).await?;
        }
        Ok(())
    }
}

struct TenantPods {
    tenant: Arc<TenantState>,
    /// The pods that discovery must retry, with the time of the first attempt.
    unresolved: Mutex<HashMap<String, Instant>>,
    standby_watch: Mutex<Option<Arc<Watched<Pod>>>>,
}

enum Adoption {
    Adopt(Found),
    Remove,
    Retry,
}

#[async_trait]
impl TenantBackend for TenantPods {
    fn check(&self, environment: &Environment) -> Result<(), Problem> {
        self.tenant
            .manifest(|context| manifests::pod::runtime_spec(context, environment, Mode::Pool, None))
            .map(drop)
    }

    async fn start(&self, template: Template, progress: Progress) -> Result<Arc<dyn Instance>, Problem> {
        let tenant = &self.tenant;
        let manifest =
            tenant.manifest(|context| manifests::pod::pool(context, &template, &random_suffix()))?;
        let (pod, ip, connection) = NewPod::launch(tenant, manifest, &progress).await?;
        let load_mode = LoadMode::of(&template.environment);
        let instance = PodInstance::new(tenant, &pod.name, ip, load_mode, connection);
        let mut state = instance.client.state();
        let listening = timeout(LISTEN_TIMEOUT, state.wait_for(|state| state.phase != Phase::Starting));
        tokio::select! {
            result = listening.map(|result| result.map(|state| state.is_ok())) => match result {
                Ok(true) => Ok(()),
                Ok(false) => Err(agent_gone(&pod.name)),
                Err(_) => Err(not_listening()),
            },
            problem = pod.failed() => Err(problem),
        }?;
        pod.keep();
        Ok(instance as _)
    }

    fn cluster(self: Arc<Self>) -> Option<Arc<dyn Cluster>> {
        Some(self)
    }

    fn logs(&self, query: LogQuery) -> BoxStream<'static, LogLine> {
        logs::stream(Arc::clone(&self.tenant), query)
    }

    fn note(&self, function: &str, text: &str) {
        self.tenant.logs.note(function, text);
    }

    async fn stop_all(&self) -> Result<(), Problem> {
        if self.tenant.is_leader() {
            remove_workloads(&self.tenant.api, FUNCTION_WORKLOADS).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Cluster for TenantPods {
    async fn discover(&self) -> Result<Discovered, Problem> {
        let selector = format!("{WORKLOAD} in (pool,builder)");
        let mut pods: Vec<Pod> = self.tenant.api.list(POD, ("labelSelector", &selector)).await?;
        pods.retain(|pod| !self.tenant.in_use.lock().contains(pod.metadata.name()));
        self.unresolved.lock().retain(|name, _| pods.iter().any(|pod| pod.metadata.name() == name));
        let _one_watch_for_all = (!pods.is_empty()).then(|| self.tenant.pods());
        let inspected = futures::stream::iter(pods).map(|pod| self.adopt_or_remove(pod)).buffer_unordered(32);
        let inspected: Vec<_> = inspected.collect().await;
        let found = inspected.into_iter().filter_map(Result::transpose).collect::<Result<_, _>>()?;
        Ok(Discovered { found, is_complete: self.unresolved.lock().is_empty() })
    }

    fn stand_by(&self, on: bool) {
        *self.standby_watch.lock() = on.then(|| self.tenant.pods());
    }

    async fn attach(&self, name: &str) -> Result<Arc<dyn Instance>, Problem> {
        Ok(self.connect(name).await? as _)
    }

    fn deployment(&self, function: &Function) -> Arc<dyn Deployment> {
        deployments::open(Arc::clone(&self.tenant), function)
    }

    async fn retain_deployments(&self, uids: &[String]) -> Result<(), Problem> {
        deployments::retain(&self.tenant, uids).await
    }
}

impl TenantPods {
    /// Fails with `InstanceLost` if the pod is at fault, `AgentUnreachable` if it may be, and otherwise if the watch is.
    async fn connect(&self, name: &str) -> Result<Arc<PodInstance>, Problem> {
        let pods = self.tenant.pods();
        let mut view = pods.view();
        // The watch may lag behind whoever told us of the pod.
        let shown = view.wait_for(|view| view.objects.get(name).is_some_and(|pod| pod.ip().is_some()));
        let _ = timeout(Duration::from_secs(5), shown).await.map(drop);
        let pod = {
            let view = view.borrow();
            view.objects.get(name).cloned().ok_or_else(|| view.problem("pods").unwrap_or(deleted(name)))?
        };
        let lost = |why: &str| Problem::new(Reason::InstanceLost, format!("Pod {name} cannot serve: {why}"));
        if let Some(problem) = pod.problem() {
            return Err(lost(&problem.message));
        }
        let load_mode = serde_json::from_str(pod.metadata.annotation(LOAD_MODE));
        let (Ok(load_mode), Some(ip)) = (load_mode, pod.ip()) else {
            return Err(lost("it is not a running pool pod."));
        };
        let connection = self.tenant.dialer.dial(agent_address(ip)).await;
        let connection = connection.map_err(|error| {
            Problem::new(
                Reason::AgentUnreachable,
                format!("The agent of pod {name} does not answer: {error}."),
            )
        })?;
        Ok(PodInstance::new(&self.tenant, name, ip, load_mode, connection))
    }

    /// The leader removes a pod that is neither warm nor loaded, since nobody else will.
    async fn adopt_or_remove(&self, pod: Pod) -> Result<Option<Found>, Problem> {
        let metadata = &pod.metadata;
        let adoption = if metadata.label(WORKLOAD) != Mode::Pool.as_str() || pod.is_terminal() {
            Adoption::Remove
        } else if pod.ip().is_some() {
            self.inspect(&pod).await?
        } else if pod.may_run_unreported() {
            Adoption::Retry
        } else {
            Adoption::Remove
        };
        let since = self.unresolved.lock().remove(metadata.name()).unwrap_or_else(Instant::now);
        match adoption {
            Adoption::Adopt(found) => return Ok(Some(found)),
            Adoption::Retry if since.elapsed() < ADOPTION_TIMEOUT => {
                self.unresolved.lock().insert(metadata.name().to_owned(), since);
                return Ok(None);
            }
            Adoption::Retry | Adoption::Remove => {}
        }
        if self.tenant.is_leader() && metadata.deletion_timestamp.is_none() {
            self.tenant.api.delete(POD, metadata.name()).await?;
        }
        Ok(None)
    }

    async fn inspect(&self, pod: &Pod) -> Result<Adoption, Problem> {
        match self.connect(pod.metadata.name()).await {
            Ok(instance) => Ok(inspect_agent(pod, instance).await),
            Err(problem) if problem.reason == Reason::InstanceLost => Ok(Adoption::Remove),
            Err(problem) if problem.reason == Reason::AgentUnreachable => Ok(Adoption::Retry),
            Err(problem) => Err(problem),
        }
    }
}

async fn inspect_agent(pod: &Pod, instance: Arc<PodInstance>) -> Adoption {
    let mut states = instance.client.state();
    let settled = states.wait_for(|state| !matches!(state.phase, Phase::Starting | Phase::Loading));
    let settled = settled.map(|state| state.map(|state| state.clone()));
    let Ok(Ok(state)) = timeout(Duration::from_secs(3), settled).await else { return Adoption::Retry };
    if !matches!(state.phase, Phase::Warm | Phase::Loaded) {
        return Adoption::Remove;
    }
    let holds = state.holder.map(|Holder { function, function_uid, claim_key, .. }| {
        if pod.metadata.label("functionUid").is_empty() && instance.tenant.is_leader() {
            instance.label(&function, &function_uid, None);
        }
        RevisionId { function, function_uid, claim_key }
    });
    let (environment, template_key) = (pod.metadata.label("environmentName"), pod.metadata.annotation(KEY));
    Adoption::Adopt(Found {
        instance,
        environment: environment.to_owned(),
        template_key: template_key.to_owned(),
        holds,
    })
}

pub(crate) fn not_listening() -> Problem {
    let message = format!(
        "The runtime did not listen on port {RUNTIME_PORT} within {} s. Check that the image is an environment's.",
        LISTEN_TIMEOUT.as_secs()
    );
    Problem::new(Reason::NotListening, message)
}

fn agent_gone(pod: &str) -> Problem {
    Problem::new(Reason::InstanceLost, format!("The agent of pod {pod} stopped, or cannot be reached."))
}

struct PodInstance {
    tenant: Arc<TenantState>,
    pods: Arc<Watched<Pod>>,
    name: String,
    address: SocketAddr,
    load_mode: LoadMode,
    client: AgentClient,
}

impl PodInstance {
    fn new(
        tenant: &Arc<TenantState>,
        name: &str,
        ip: IpAddr,
        load_mode: LoadMode,
        connection: Connection,
    ) -> Arc<Self> {
        Arc::new(Self {
            tenant: Arc::clone(tenant),
            pods: tenant.pods(),
            name: name.to_owned(),
            address: (ip, RUNTIME_PORT).into(),
            load_mode,
            client: AgentClient::new(tenant.dialer.clone(), agent_address(ip), connection),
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
            "functionNamespace": self.tenant.api.namespace,
            "functionUid": uid,
            "fission.io/served": "true",
            "fission.io/function-generation": generation.map(|number| number.to_string()),
        });
        let patch = json!({"metadata": {"labels": labels, "annotations": {"svcHost": self.address}}});
        let (api, name) = (self.tenant.api.clone(), self.name.clone());
        self.tenant.scope.spawn(async move {
            sleep(LABEL_DELAY).await;
            retry_write(|| api.merge(POD, &name, &patch)).await;
        });
    }
}

#[async_trait]
impl Instance for PodInstance {
    fn name(&self) -> &str {
        &self.name
    }

    fn address(&self) -> Address {
        Address::Tcp(self.address)
    }

    async fn load(&self, claim: &Claim, _progress: Progress) -> Result<(), Problem> {
        let function = &claim.function.metadata;
        let result = self.client.claim(self.load_mode, claim).await;
        // What a failed load printed is the function's log too.
        if !result.as_ref().is_err_and(|problem| problem.reason == Reason::InstanceLost) {
            self.tenant.logs.note_claim(&self.name, function.name());
        }
        if let Err(problem) = result {
            return Err(self.explain(problem).await);
        }
        self.label(function.name(), function.uid(), function.generation);
        Ok(())
    }

    fn ended(&self) -> BoxFuture<'static, Problem> {
        let (name, view, mut state) = (self.name.clone(), self.pods.view(), self.client.state());
        Box::pin(async move {
            tokio::select! {
                biased;
                problem = wait_for_problem(view, &name) => problem,
                () = state.wait_for(|_| false).map(drop) => agent_gone(&name),
            }
        })
    }

    fn ending_lag(&self) -> Duration {
        logs::REPORT_DELAY
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        let (tenant, name, mut view) = (Arc::clone(&self.tenant), self.name.clone(), self.pods.view());
        let claimed = self.client.state().borrow().holder.as_ref().map(|holder| holder.function.clone());
        let pod = view.borrow().objects.get(&name).cloned();
        // In a task, so that it also happens if the caller stops waiting, or the API server is away just now.
        self.tenant.scope.spawn(async move {
            if let (Some(function), Some(pod)) = (claimed, pod) {
                logs::keep(&tenant, &function, &pod).await;
            }
            retry_write(|| tenant.api.delete(POD, &name)).await;
        });
        Box::pin(async move {
            let _ =
                timeout(API_TIMEOUT * 3, view.wait_for(|view| view.objects.get(&self.name).is_none())).await;
        })
    }
}

impl Drop for PodInstance {
    fn drop(&mut self) {
        self.tenant.logs.forget_claim(&self.name);
    }
}
