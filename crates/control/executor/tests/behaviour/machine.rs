//! A runtime whose instances, like pods, outlive the replicas that share it.

use std::{collections::HashMap, net::SocketAddr, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, ready},
    stream::BoxStream,
};
use meitner_backend::*;
use meitner_dispatch::Address;
use meitner_resources::{Archive, Environment, Function};
use meitner_tenancy::{Scope, Tenant};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub struct Machine {
    pub has_cluster: bool,
    /// Nothing listens in it; addresses only tell instances apart.
    folder: tempfile::TempDir,
    /// All that ever started.
    pub pods: Mutex<Vec<Arc<Pod>>>,
    pub start_problem: Mutex<Option<Problem>>,
    /// While false, starts wait for an image.
    pub has_image: watch::Sender<bool>,
    pub deployments: Mutex<HashMap<String, Arc<Replicas>>>,
    /// So many more discoveries can judge no instance.
    pub blind_discoveries: Mutex<u32>,
}

pub struct Pod {
    pub name: String,
    path: PathBuf,
    template: Template,
    pub claim: Mutex<Option<Claim>>,
    pub gone: CancellationToken,
    /// It is dead, and nobody has noticed.
    pub deaf: Mutex<bool>,
}

impl Pod {
    pub fn code(&self) -> String {
        self.claim.lock().as_ref().unwrap().code.sha256.clone()
    }

    pub fn image(&self) -> &str {
        &self.template.environment.spec.runtime.image
    }
}

impl Machine {
    pub fn new(has_cluster: bool) -> Self {
        Self {
            has_cluster,
            folder: tempfile::tempdir().unwrap(),
            pods: Mutex::default(),
            start_problem: Mutex::default(),
            has_image: watch::Sender::new(true),
            deployments: Mutex::default(),
            blind_discoveries: Mutex::default(),
        }
    }

    pub fn alive(&self) -> Vec<Arc<Pod>> {
        self.pods.lock().iter().filter(|pod| !pod.gone.is_cancelled()).cloned().collect()
    }

    pub fn warm(&self) -> Vec<Arc<Pod>> {
        self.alive().into_iter().filter(|pod| pod.claim.lock().is_none()).collect()
    }

    pub fn loaded(&self) -> usize {
        self.alive().iter().filter(|pod| pod.claim.lock().is_some()).count()
    }

    pub fn at(&self, address: &Address) -> Arc<Pod> {
        self.pods.lock().iter().find(|pod| pod.address() == *address).unwrap().clone()
    }

    pub fn deployment(&self, function: &str) -> Arc<Replicas> {
        self.deployments.lock().entry(function.to_owned()).or_default().clone()
    }
}

#[derive(Clone)]
pub struct Handle(pub Arc<Machine>);

#[async_trait]
impl Backend for Handle {
    async fn for_tenant(&self, _: &Scope) -> Result<Arc<dyn TenantBackend>, Problem> {
        Ok(Arc::new(self.clone()) as _)
    }

    async fn remove_all(&self, _: &str) -> Result<(), Problem> {
        self.stop_all().await
    }
}

#[async_trait]
impl TenantBackend for Handle {
    fn check(&self, environment: &Environment) -> Result<(), Problem> {
        let unknown = environment.spec.runtime.image == "unknown";
        if unknown { Err(Problem::new("UnknownRuntime".into(), "no such runtime")) } else { Ok(()) }
    }

    async fn start(&self, template: Template, progress: Progress) -> Result<Arc<dyn Instance>, Problem> {
        if !*self.0.has_image.borrow() {
            progress("pulling the image");
            self.0.has_image.subscribe().wait_for(|has| *has).await.unwrap();
        }
        self.0.start_problem.lock().clone().map_or(Ok(()), Err)?;
        let mut pods = self.0.pods.lock();
        let name = format!("pod-{}", pods.len());
        let (path, gone) = (self.0.folder.path().join(&name), CancellationToken::new());
        let pod =
            Arc::new(Pod { name, path, template, claim: Mutex::default(), gone, deaf: Mutex::default() });
        pods.push(pod.clone());
        Ok(pod as _)
    }

    fn cluster(self: Arc<Self>) -> Option<Arc<dyn Cluster>> {
        self.0.has_cluster.then_some(self)
    }

    fn logs(&self, _: LogQuery) -> BoxStream<'static, LogLine> {
        futures::stream::empty().boxed()
    }

    fn note(&self, _: &str, _: &str) {}

    async fn stop_all(&self) -> Result<(), Problem> {
        self.0.alive().iter().for_each(|pod| pod.gone.cancel());
        Ok(())
    }
}

#[async_trait]
impl Instance for Pod {
    fn name(&self) -> &str {
        &self.name
    }

    fn address(&self) -> Address {
        Address::Unix(self.path.clone())
    }

    async fn load(&self, claim: &Claim, _: Progress) -> Result<(), Problem> {
        if claim.code.sha256 == "hangs" {
            return std::future::pending().await;
        }
        if *self.deaf.lock() || self.gone.is_cancelled() || self.claim.lock().is_some() {
            Err(Problem::new(Reason::InstanceLost, "gone"))
        } else if claim.code.sha256 == "broken" {
            Err(Problem::new(Reason::LoadFailed, "Traceback: NameError"))
        } else {
            *self.claim.lock() = Some(claim.clone());
            Ok(())
        }
    }

    fn ended(&self) -> BoxFuture<'static, Problem> {
        self.gone.clone().cancelled_owned().map(|()| Problem::new(Reason::Crashed, "exit status 1")).boxed()
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        self.gone.cancel();
        ready(()).boxed()
    }
}

impl CodeStore for Handle {
    fn for_tenant(&self, _: &Tenant) -> Arc<dyn TenantCode> {
        Arc::new(self.clone())
    }
}

#[async_trait]
impl TenantCode for Handle {
    /// The text stands in for its digest, so that tests can read what an instance holds.
    async fn fetch(&self, archive: &Archive) -> Result<Code, Problem> {
        let sha256 = String::from_utf8(archive.literal.clone()).unwrap();
        Ok(Code { sha256, size: 0, path: PathBuf::new(), pin: Arc::new(()) })
    }
}

#[derive(Default)]
pub struct Replicas {
    pub state: watch::Sender<DeploymentState>,
    /// The key and the most replicas, while the Deployment exists.
    pub applied: Mutex<Option<(String, u32)>>,
    pub problem: Mutex<Option<Problem>>,
}

impl Replicas {
    pub fn set(&self, replicas: u32) {
        let problem = self.problem.lock().clone().filter(|_| replicas > 0);
        let pods = (1..=replicas as u16).map(|n| (format!("pod-{n}"), SocketAddr::from(([127, 0, 0, 1], n))));
        let ready = pods.filter(|_| problem.is_none()).collect();
        self.state.send_replace(DeploymentState { replicas, ready, problem, death: None });
    }
}

#[async_trait]
impl Cluster for Handle {
    async fn discover(&self) -> Result<Discovered, Problem> {
        let mut left = self.0.blind_discoveries.lock();
        let is_blind = *left > 0;
        *left = left.saturating_sub(1);
        let found = self.0.alive().into_iter().filter(|_| !is_blind).map(|pod| {
            let holds = pod.claim.lock().as_ref().map(|claim| RevisionId {
                function: claim.function.metadata.name.clone().unwrap(),
                function_uid: claim.function.metadata.uid.clone().unwrap(),
                claim_key: claim.key.clone(),
            });
            let environment = pod.template.environment.metadata.name.clone().unwrap();
            Found { environment, template_key: pod.template.key.clone(), holds, instance: pod }
        });
        Ok(Discovered { found: found.collect(), is_complete: !is_blind })
    }

    fn stand_by(&self, _: bool) {}

    async fn attach(&self, name: &str) -> Result<Arc<dyn Instance>, Problem> {
        let pod = self.0.alive().into_iter().find(|pod| pod.name == name);
        pod.map(|pod| pod as _).ok_or_else(|| Problem::new(Reason::InstanceLost, "gone"))
    }

    fn deployment(&self, function: &Function) -> Arc<dyn Deployment> {
        self.0.deployment(function.metadata.name.as_ref().unwrap())
    }

    async fn retain_deployments(&self, _: &[String]) -> Result<(), Problem> {
        Ok(())
    }
}

#[async_trait]
impl Deployment for Replicas {
    async fn apply(&self, workload: Workload, max_replicas: u32) -> Result<(), Problem> {
        let key = match workload {
            Workload::NewDeploy { claim, .. } => claim.key,
            Workload::Container { key, .. } => key,
        };
        if self.applied.lock().replace((key, max_replicas)).is_none() {
            self.set(1);
        }
        Ok(())
    }

    async fn scale(&self, replicas: u32) -> Result<(), Problem> {
        self.set(replicas);
        Ok(())
    }

    fn state(&self) -> watch::Receiver<DeploymentState> {
        self.state.subscribe()
    }

    async fn remove(&self) -> Result<(), Problem> {
        *self.applied.lock() = None;
        self.scale(0).await
    }
}
