//! The local API server, tenancy, the router and the triggers, with one listener in the place of all functions.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use axum::{Json, body::Body, extract::Request, response::IntoResponse};
use bytes::Bytes;
use futures::future::BoxFuture;
use http::{HeaderMap, StatusCode, request::Parts};
use http_body_util::Empty;
use meitner_dispatch::{
    Address, Endpoint, Functions, Instances, Lease, Lender, Outcome, Provider, Refusal, Totals,
};
use meitner_listener::TowerToHyperService;
use meitner_local_apiserver::LocalApiServer;
use meitner_router::{Public, Router, Serving};
use meitner_tenancy::{BoxError, Leadership, Scope, Stage, Subscriber, Tenancy, Tenant};
use meitner_triggers::{FollowerCalls, RolloutPeers, Triggers};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

pub const TENANT: &str = "shop";

pub async fn until<T>(what: &str, mut found: impl AsyncFnMut() -> Option<T>) -> T {
    let polling = async {
        loop {
            if let Some(found) = found().await {
                return found;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), polling).await.unwrap_or_else(|_| panic!("no {what}"))
}

#[derive(Clone)]
pub struct Received {
    pub method: String,
    pub uri: String,
    headers: HeaderMap,
    pub body: Bytes,
}

impl Received {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}

struct Instance {
    endpoint: Endpoint,
    refuse_once: AtomicBool,
    is_fixed: Arc<AtomicBool>,
}

impl Lender for Instance {
    fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    fn release(self: Arc<Self>, _: Outcome) {}
}

#[derive(Clone)]
struct OneInstance(Arc<Instance>);

impl Provider for OneInstance {
    fn functions(&self, _: &Tenant) -> Arc<dyn Functions> {
        Arc::new(self.clone())
    }
}

impl Functions for OneInstance {
    fn instances(&self, _: &str) -> Arc<dyn Instances> {
        Arc::new(self.clone())
    }
}

impl Instances for OneInstance {
    fn try_lease(&self) -> Option<Lease> {
        None
    }

    fn lease(&self) -> BoxFuture<'_, Result<Lease, Refusal>> {
        Box::pin(async {
            if self.0.refuse_once.swap(false, SeqCst) {
                return Err(Refusal::Failed { why: "no room".into() });
            }
            Ok(Lease::warm(self.0.clone()))
        })
    }
}

struct Leader(Tenancy);

#[async_trait]
impl RolloutPeers for Leader {
    async fn send_calls(&self, tenant: &str, rollout: &str, calls: Totals) -> Result<(), BoxError> {
        FollowerCalls::of(&self.0.tenant(tenant).ok_or("no such tenant")?).add(rollout, calls);
        Ok(())
    }
}

struct DelayedRouter(Router, CancellationToken);

impl Subscriber for DelayedRouter {
    type State = Serving;

    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn stage(&self) -> Stage {
        self.0.stage()
    }

    async fn onboard(&self, scope: Scope) -> Result<Serving, BoxError> {
        self.1.cancelled().await;
        self.0.onboard(scope).await
    }
}

pub struct World {
    pub api: LocalApiServer,
    instance: OneInstance,
    received: Arc<Mutex<Vec<Received>>>,
    listeners: JoinSet<()>,
}

pub struct Server {
    pub tenancy: Tenancy,
    router: Router,
}

impl World {
    /// The function `bad` answers 500 until it is fixed, and all others 200.
    pub async fn new(functions: &[&str]) -> Self {
        let listener = meitner_listener::bind(([127, 0, 0, 1], 0).into(), "the functions").unwrap();
        let endpoint = Endpoint::new(Address::Tcp(listener.local_addr()));
        let received = Arc::new(Mutex::new(Vec::new()));
        let is_fixed = Arc::new(AtomicBool::new(false));
        let (log, fixed) = (received.clone(), is_fixed.clone());
        let service = axum::Router::new().fallback(
            async move |Parts { method, uri, headers, .. }: Parts, body: Bytes| {
                let is_bad = headers["x-fission-function-name"] == "bad" && !fixed.load(SeqCst);
                log.lock().push(Received { method: method.to_string(), uri: uri.to_string(), headers, body });
                if is_bad { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
            },
        );
        let mut listeners = JoinSet::new();
        listeners.spawn(
            listener.serve(move |_| TowerToHyperService::new(service.clone()), std::future::pending()),
        );
        let instance = OneInstance(Arc::new(Instance { endpoint, refuse_once: false.into(), is_fixed }));
        let world = Self { api: LocalApiServer::temporary().unwrap(), instance, received, listeners };
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": TENANT}});
        world.send("POST", "/api/v1/namespaces", namespace).await;
        world.set_tenant(true).await;
        for name in functions {
            world.function(name).await;
        }
        world
    }

    pub fn refuse_next_lease(&self) {
        self.instance.0.refuse_once.store(true, SeqCst);
    }

    pub fn fix(&self) {
        self.instance.0.is_fixed.store(true, SeqCst);
    }

    /// The router onboards no tenant until `go` is cancelled.
    pub fn serve_with_a_late_router(&self, go: CancellationToken) -> Server {
        let router = Router::new(Default::default(), Arc::new(self.instance.clone()));
        let builder = Tenancy::builder(self.api.client(), Default::default());
        Server {
            tenancy: builder
                .subscriber(DelayedRouter(router.clone(), go))
                .subscriber(Triggers { invoker: Arc::new(router.clone()), peers: None })
                .start(),
            router,
        }
    }

    pub fn follow(&self, leader: &Server, leadership: Leadership) -> Server {
        self.serve_with(self.api.client(), leadership, Some(Arc::new(Leader(leader.tenancy.clone()))))
    }

    pub fn serve(&self, leadership: Leadership) -> Server {
        self.serve_with(self.api.client(), leadership, None)
    }

    /// Against an API that shows its ConfigMaps as Pods, and forbids Services.
    pub fn serve_as_on_a_cluster(&self) -> Server {
        let api = self.api.admin_router();
        let service = axum::Router::new().fallback(async move |mut request: Request| {
            let uri = request.uri().to_string();
            if uri == "/api/v1" {
                let kinds =
                    ["pods", "services"].map(|name| json!({"name": name, "verbs": ["create", "watch"]}));
                return Json(json!({"resources": kinds})).into_response();
            }
            if uri.contains("/services") {
                let status = json!({"kind": "Status", "code": 403, "message": "services is forbidden"});
                return (StatusCode::FORBIDDEN, Json(status)).into_response();
            }
            *request.uri_mut() = uri.replace("/pods", "/configmaps").parse().unwrap();
            api.clone().oneshot(request).await.unwrap_or_else(|never: Infallible| match never {})
        });
        self.serve_with(kube::Client::new(service, "default"), Leadership::always(), None)
    }

    fn serve_with(
        &self,
        client: kube::Client,
        leadership: Leadership,
        peers: Option<Arc<dyn RolloutPeers>>,
    ) -> Server {
        let router = Router::new(Default::default(), Arc::new(self.instance.clone()));
        let builder = Tenancy::builder(client, Default::default()).leadership(leadership);
        let triggers = Triggers { invoker: Arc::new(router.clone()), peers };
        Server { tenancy: builder.subscriber(router.clone()).subscriber(triggers).start(), router }
    }

    /// Opens the server's public listener, and returns what sends a GET to it.
    pub fn http_client(&mut self, server: &Server) -> impl AsyncFn(&str) + use<> {
        let listener = meitner_listener::bind(([127, 0, 0, 1], 0).into(), "the public port").unwrap();
        let (address, public) = (listener.local_addr(), Public::new(server.router.clone()));
        self.listeners.spawn(listener.serve(move |peer| public.service(peer), std::future::pending()));
        let builder = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new());
        let client = builder.build_http::<Empty<Bytes>>();
        async move |path| {
            let answer = client.get(format!("http://{address}{path}").parse().unwrap()).await.unwrap();
            // The function `bad` fails without a body, unlike the platform. A server that starts has no route yet.
            let is_of_bad = answer.status() == 500 && answer.headers()["content-length"] == "0";
            assert!(is_of_bad || matches!(answer.status().as_u16(), 200 | 404), "{answer:?}");
        }
    }

    pub async fn send(&self, method: &str, path: &str, body: Value) -> Value {
        let content_type =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        let response = self.api.admin_router().oneshot(request.body(Body::from(body.to_string())).unwrap());
        let (head, body) = response.await.unwrap().into_parts();
        let body: Value =
            serde_json::from_slice(&axum::body::to_bytes(body, 1 << 20).await.unwrap()).unwrap();
        assert!(head.status.is_success(), "{method} {path}: {body}");
        body
    }

    pub async fn set_tenant(&self, managed: bool) {
        let patch = json!({"metadata": {"labels": {"fission.io/managed": managed.to_string()}}});
        self.send("PATCH", &format!("/api/v1/namespaces/{TENANT}"), patch).await;
    }

    pub async fn function(&self, name: &str) {
        let reference = json!({"name": "it", "namespace": TENANT});
        let strategy = json!({"ExecutionStrategy": {"ExecutorType": "poolmgr"}, "StrategyType": "execution"});
        let spec = json!({"environment": reference, "package": {"packageref": reference}, "InvokeStrategy": strategy});
        self.create("Function", name, spec).await;
    }

    pub async fn create(&self, kind: &str, name: &str, spec: Value) {
        let object =
            json!({"apiVersion": "fission.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        self.send("POST", &collection(kind), object).await;
    }

    pub async fn edit(&self, kind: &str, name: &str, spec: Value) {
        self.send("PATCH", &format!("{}/{name}", collection(kind)), json!({"spec": spec})).await;
    }

    pub async fn get(&self, kind: &str, name: &str) -> Value {
        self.send("GET", &format!("{}/{name}", collection(kind)), json!({})).await
    }

    /// Waits for a condition such as `Ready=False/InvalidCron` of this generation, and returns its message.
    pub async fn condition(&self, kind: &str, name: &str, wanted: &str) -> String {
        until(&format!("{wanted} on {name}"), async || {
            let object = self.get(kind, name).await;
            object["status"]["conditions"].as_array()?.iter().find_map(|it| {
                let text = |key: &str| it[key].as_str().unwrap();
                let is_current = it["observedGeneration"] == object["metadata"]["generation"];
                let found = format!("{}={}/{}", text("type"), text("status"), text("reason"));
                (is_current && found == wanted).then(|| text("message").to_owned())
            })
        })
        .await
    }

    pub fn received(&self) -> Vec<Received> {
        self.received.lock().clone()
    }

    /// Waits until the functions have had this many calls in all.
    pub async fn calls(&self, count: usize) -> Vec<Received> {
        until("call", async || Some(self.received()).filter(|calls| calls.len() >= count)).await
    }
}

fn collection(kind: &str) -> String {
    format!("/apis/fission.io/v1/namespaces/{TENANT}/{}s", kind.to_lowercase())
}

pub fn by_name(function: &str) -> Value {
    json!({"type": "name", "name": function})
}
