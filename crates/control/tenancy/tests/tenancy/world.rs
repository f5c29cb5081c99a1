//! A resource API, a fault layer, probes and the real manager.

use std::{any::Any, borrow::Cow, sync::Arc, time::Duration};

use http::Request;
use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::{Client, Resource};
use meitner_tenancy::{Builder, Phase, Record, Settings, Tenancy, WatchScope};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    faults::Faults,
    memory_api::MemoryApi,
    probe::{Lab, PROBES, Probe},
};

pub const MANAGED: &str = "fission.io/managed";
pub const FISSION_TENANTS: &str = "/apis/fission.io/v1/fissiontenants";
const TIMEOUT: Duration = Duration::from_secs(120);

/// Makes a test for each watch scope out of functions that take one.
macro_rules! in_both_scopes {
    (paused: $paused:literal; $($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test(start_paused = $paused)]
            async fn cluster() {
                super::$test(meitner_tenancy::WatchScope::Cluster).await;
            }

            #[tokio::test(start_paused = $paused)]
            async fn namespace() {
                super::$test(meitner_tenancy::WatchScope::Namespace).await;
            }
        }
    )*};
}
pub(crate) use in_both_scopes;

/// A TimeTrigger that can be decoded only if it is hourly or daily.
#[derive(Clone, Debug, Deserialize)]
pub struct Timer {
    pub metadata: ObjectMeta,
    pub spec: TimerSpec,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(tag = "cron")]
pub enum TimerSpec {
    #[serde(rename = "@hourly")]
    Hourly,
    #[serde(rename = "@daily")]
    Daily,
}

impl Resource for Timer {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "TimeTrigger".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "fission.io".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "timetriggers".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

pub fn timer_path(namespace: &str, name: &str) -> String {
    format!("/apis/fission.io/v1/namespaces/{namespace}/timetriggers/{name}")
}

pub fn settings(watch_scope: WatchScope) -> Settings {
    Settings { watch_scope, tenants: Vec::new(), drain_deadline: TIMEOUT, ..Settings::default() }
}

pub struct World {
    /// Bypasses the faults.
    pub admin: Client,
    pub faults: Faults,
    pub lab: Arc<Lab>,
    server: Box<dyn Any>,
}

impl World {
    fn new(admin: Client, server: impl Any) -> Self {
        Self { admin, faults: Faults::default(), lab: Arc::default(), server: Box::new(server) }
    }

    pub fn on_apiserver() -> Self {
        let api = meitner_local_apiserver::LocalApiServer::temporary().unwrap();
        Self::new(api.client(), api)
    }

    pub fn in_memory() -> Self {
        let api = MemoryApi::default();
        Self::new(api.client(), api)
    }

    pub fn expire_history(&self) {
        self.server.downcast_ref::<MemoryApi>().unwrap().expire_history();
    }

    pub fn client(&self) -> Client {
        self.faults.wrap(self.admin.clone())
    }

    pub fn builder(&self, settings: Settings) -> Builder {
        let probes = PROBES.map(|(name, stage)| Probe { name, stage, lab: self.lab.clone() });
        probes.into_iter().fold(Tenancy::builder(self.client(), settings), Builder::subscriber)
    }

    /// Starts the manager, and waits until these new tenants are active.
    pub async fn start(&self, settings: Settings, tenants: &[&str]) -> Tenancy {
        self.start_with(self.builder(settings), tenants).await
    }

    pub async fn start_with(&self, builder: Builder, tenants: &[&str]) -> Tenancy {
        let tenancy = builder.start();
        for name in tenants {
            self.add_tenant(name).await;
            phase(&tenancy, name, Phase::Active).await;
        }
        tenancy
    }

    pub async fn send(&self, method: &str, path: &str, body: Value) -> Result<Value, kube::Error> {
        let media = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = Request::builder().method(method).uri(path).header("content-type", media);
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        self.admin.request(request.body(body).unwrap()).await
    }

    pub async fn get(&self, path: &str) -> Option<Value> {
        self.send("GET", path, Value::Null).await.ok()
    }

    pub async fn patch(&self, path: &str, patch: Value) {
        self.send("PATCH", path, patch).await.unwrap();
    }

    pub async fn delete(&self, path: &str) {
        self.send("DELETE", path, Value::Null).await.unwrap();
    }

    pub async fn add_namespace(&self, name: &str, labels: Value) {
        let namespace =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}});
        self.send("POST", "/api/v1/namespaces", namespace).await.unwrap();
    }

    pub async fn add_tenant(&self, name: &str) {
        self.add_namespace(name, json!({MANAGED: "true"})).await;
    }

    pub async fn delete_namespace(&self, name: &str) {
        let path = format!("/api/v1/namespaces/{name}");
        self.delete(&path).await;
        eventually(async || self.get(&path).await.is_none()).await;
    }

    pub async fn label(&self, name: &str, key: &str, on: bool) {
        let patch = json!({"metadata": {"labels": {key: on.then_some("true")}}});
        self.patch(&format!("/api/v1/namespaces/{name}"), patch).await;
    }

    pub async fn add_fission_tenant(&self, metadata: Value, namespace: &str) {
        let object = json!({"apiVersion": "fission.io/v1", "kind": "FissionTenant", "metadata": metadata, "spec": {"namespace": namespace}});
        self.send("POST", FISSION_TENANTS, object).await.unwrap();
    }

    pub async fn add_timer(&self, namespace: &str, name: &str, cron: &str) {
        let timer = json!({
            "apiVersion": "fission.io/v1",
            "kind": "TimeTrigger",
            "metadata": {"namespace": namespace, "name": name, "labels": {"name": name}},
            "spec": {"cron": cron, "functionref": {"type": "name", "name": "hello"}},
        });
        self.send("POST", timer_path(namespace, "").trim_end_matches('/'), timer).await.unwrap();
    }

    /// The stored condition of this type, or null.
    pub async fn condition(&self, path: &str, type_: &str) -> Value {
        let object = self.get(path).await.unwrap();
        let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
        conditions.find(|condition| condition["type"] == type_).cloned().unwrap_or_default()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        let violations = self.lab.notes.lock().violations.clone();
        // The scopes hold the client, which holds the API.
        let scopes = std::mem::take(&mut self.lab.notes.lock().scopes);
        drop(scopes);
        assert!(std::thread::panicking() || violations.is_empty(), "{violations:?}");
    }
}

#[track_caller]
pub fn soon<T>(future: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move { timeout(TIMEOUT, future).await.unwrap_or_else(|_| panic!("waited in vain at {caller}")) }
}

#[track_caller]
pub fn eventually(mut holds: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    soon(async move {
        let mut pause = Duration::from_millis(1);
        while !holds().await {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(100));
        }
    })
}

#[track_caller]
pub fn phase(tenancy: &Tenancy, name: &str, phase: Phase) -> impl Future<Output = Record> {
    let record =
        soon(tenancy.wait_for(name, move |record| record.is_some_and(|record| record.phase == phase)));
    async { record.await.unwrap() }
}

#[track_caller]
pub fn forgotten(tenancy: &Tenancy, name: &str) -> impl Future<Output = Option<Record>> {
    soon(tenancy.wait_for(name, |record| record.is_none()))
}

/// Only for a paused clock, where it takes no time.
pub async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}
