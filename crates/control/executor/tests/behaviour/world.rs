//! One tenant, "shop", and the replicas that serve it.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use k8s_openapi::ByteString;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use meitner_dispatch::{Functions, Lease, Refusal};
use meitner_executor::{Executor, PeerRequest, PeerResponse, Peers, Settings, Workloads};
use meitner_local_apiserver::LocalApiServer;
use meitner_tenancy::{LeaderSwitch, Leadership, Tenancy};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::machine::{Handle, Machine, Pod};

pub const LONG: Duration = Duration::from_secs(60);

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(LONG, poll).await.unwrap_or_else(|_| panic!("waited in vain until {what}"));
}

pub fn bytes(text: &str) -> Value {
    json!(ByteString(text.into()))
}

pub fn newdeploy(min: u32, max: u32) -> Value {
    json!({"InvokeStrategy": {"StrategyType": "execution", "ExecutionStrategy": {
        "ExecutorType": "newdeploy", "MinScale": min, "MaxScale": max,
    }}})
}

/// Carries requests, as JSON, to the replica that it points at, and counts the reports of faults that it lost.
#[derive(Default)]
pub struct Wire(pub Mutex<Option<(Executor, Tenancy)>>, pub Mutex<usize>);

#[async_trait]
impl Peers for Wire {
    async fn ask_leader(&self, tenant: &str, request: PeerRequest) -> Result<PeerResponse, String> {
        let Some((executor, tenancy)) = self.0.lock().clone() else {
            *self.1.lock() +=
                usize::from(matches!(request, PeerRequest::Report(it) if !it.faulty.is_empty()));
            return Err("no leader".into());
        };
        let tenant = tenancy.tenant_even_if_leaving(tenant).ok_or("no such tenant")?;
        let response = executor.handle_peer(&tenant, serde_json::from_value(json!(request)).unwrap()).await;
        Ok(serde_json::from_value(json!(response)).unwrap())
    }
}

pub struct World {
    api: LocalApiServer,
    pub machine: Arc<Machine>,
}

pub struct Replica {
    pub executor: Executor,
    pub tenancy: Tenancy,
    pub switch: LeaderSwitch,
}

impl World {
    pub async fn new(pool_size: u32) -> Self {
        Self::on(Machine::new(false), pool_size).await
    }

    pub async fn on(machine: Machine, pool_size: u32) -> Self {
        let world = Self { api: LocalApiServer::temporary().unwrap(), machine: Arc::new(machine) };
        world
            .create("Namespace", "shop", json!({"metadata": {"labels": {"fission.io/managed": "true"}}}))
            .await;
        let spec = json!({"version": 3, "runtime": {"image": "python-env"}, "poolsize": pool_size});
        world.create("Environment", "env", json!({"spec": spec})).await;
        world
    }

    pub async fn serve(&self) -> Replica {
        self.replica(true, None, Settings::default()).await
    }

    pub async fn replica(&self, leads: bool, wire: Option<Arc<Wire>>, settings: Settings) -> Replica {
        let handle = Arc::new(Handle(self.machine.clone()));
        let executor = Executor::new(handle.clone(), handle, wire.map(|wire| wire as _), settings);
        let (leadership, switch) = Leadership::manual(leads);
        let tenants = meitner_tenancy::Settings { tenants: Vec::new(), ..Default::default() };
        let tenancy = Tenancy::builder(self.api.client(), tenants)
            .subscriber(executor.clone())
            .leadership(leadership)
            .start();
        until("shop is a tenant", async || tenancy.tenant("shop").is_some()).await;
        Replica { executor, tenancy, switch }
    }

    fn api(&self, kind: &str) -> (Api<DynamicObject>, ApiResource) {
        let group = if ["Namespace", "Secret", "ConfigMap"].contains(&kind) { "" } else { "fission.io" };
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let api = match kind {
            "Namespace" => Api::all_with(self.api.client(), &resource),
            _ => Api::namespaced_with(self.api.client(), "shop", &resource),
        };
        (api, resource)
    }

    pub async fn create(&self, kind: &str, name: &str, mut object: Value) {
        let (api, resource) = self.api(kind);
        (object["apiVersion"], object["kind"]) = (json!(resource.api_version), json!(kind));
        object["metadata"]["name"] = json!(name);
        api.create(&Default::default(), &serde_json::from_value(object).unwrap()).await.unwrap();
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) {
        self.api(kind).0.patch(name, &Default::default(), &Patch::Merge(patch)).await.unwrap();
    }

    pub async fn delete(&self, kind: &str, name: &str) {
        self.api(kind).0.delete(name, &Default::default()).await.unwrap();
    }

    pub async fn annotate(&self, key: &str, value: &str) {
        self.patch("Namespace", "shop", json!({"metadata": {"annotations": {key: value}}})).await;
    }

    /// A function and its Package, of the same name.
    pub async fn function(&self, name: &str, code: &str, mut spec: Value) {
        let environment = json!({"name": "env", "namespace": "shop"});
        let package =
            json!({"environment": environment, "deployment": {"type": "literal", "literal": bytes(code)}});
        self.create("Package", name, json!({"spec": package})).await;
        let pooled = json!({"StrategyType": "execution", "ExecutionStrategy": {"ExecutorType": "poolmgr"}});
        let fields = spec.as_object_mut().unwrap();
        fields.entry("InvokeStrategy").or_insert(pooled);
        fields.entry("environment").or_insert(environment);
        fields.entry("package").or_insert(json!({"packageref": {"name": name, "namespace": "shop"}}));
        self.create("Function", name, json!({"spec": spec})).await;
    }

    pub async fn set_code(&self, name: &str, code: &str) {
        self.patch("Package", name, json!({"spec": {"deployment": {"literal": bytes(code)}}})).await;
    }

    /// Waits for the condition to have this reason, and returns it.
    pub async fn condition(&self, kind: &str, name: &str, type_: &str, reason: &str) -> Value {
        let mut found = None;
        until(&format!("{kind} {name} has {type_} for {reason}"), async || {
            let object = self.api(kind).0.get(name).await.unwrap();
            let mut conditions = object.data["status"]["conditions"].as_array().into_iter().flatten();
            let current = |it: &&Value| it["observedGeneration"].as_i64() == object.metadata.generation;
            found =
                conditions.find(|it| it["type"] == type_ && it["reason"] == reason).filter(current).cloned();
            found.is_some()
        })
        .await;
        found.unwrap()
    }

    pub fn pod(&self, lease: &Lease) -> Arc<Pod> {
        self.machine.at(lease.endpoint().address())
    }
}

impl Replica {
    pub fn workloads(&self) -> Arc<Workloads> {
        self.executor.workloads(&self.tenancy.tenant("shop").unwrap())
    }

    /// Waits until the executor has heard of the function, so that a slow feed cannot fail a test.
    pub async fn try_call(&self, function: &str) -> Result<Lease, Refusal> {
        let workloads = self.workloads();
        until("the function is known", async || workloads.function(function).await.is_some()).await;
        let instances = workloads.instances(function);
        tokio::time::timeout(LONG, instances.lease()).await.unwrap()
    }

    pub async fn call(&self, function: &str) -> Lease {
        self.try_call(function).await.unwrap()
    }

    pub async fn until_waiting(&self, function: &str, count: usize) {
        let waiting =
            async || self.workloads().function(function).await.is_some_and(|it| it.waiting == count);
        until("the calls are queued", waiting).await;
    }
}
