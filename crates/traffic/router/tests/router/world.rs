//! A router with real tenancy, the local API server and a listener. Only the instances are the tests' own.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use meitner_api_client::ApiClient;
use meitner_dispatch::{
    Address, Endpoint, Functions, Instances, Invocation, Invoker, Lease, Lender, Outcome, Provider, Refusal,
    Totals,
};
use meitner_local_apiserver::LocalApiServer;
use meitner_resources::{Function, HttpTrigger};
use meitner_router::{Public, RouteStatus, Router, Settings, TenantRouter};
use meitner_tenancy::{Leadership, Tenancy, Tenant};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::wire::{CHUNKED, Message, Wire, soon, until};

/// One function's instances. The first is lent until it turns out broken and there is another.
#[derive(Default)]
pub struct Pool {
    endpoints: Mutex<VecDeque<Arc<Endpoint>>>,
    pub refusal: Mutex<Option<Refusal>>,
    lent: Mutex<usize>,
    outcomes: Mutex<Vec<Outcome>>,
}

struct Loan(Arc<Pool>, Arc<Endpoint>);
struct Lending(Arc<Pool>);

impl Pool {
    pub fn add(&self, address: Address) {
        self.endpoints.lock().push_back(Arc::new(Endpoint::new(address)));
    }

    pub fn lent(&self) -> usize {
        *self.lent.lock()
    }

    pub fn released(&self) -> usize {
        self.outcomes.lock().len()
    }

    pub async fn outcomes(&self, count: usize) -> Vec<Outcome> {
        until(async || self.released() >= count).await;
        self.outcomes.lock().clone()
    }
}

impl Lender for Loan {
    fn endpoint(&self) -> &Endpoint {
        &self.1
    }

    fn release(self: Arc<Self>, outcome: Outcome) {
        let mut endpoints = self.0.endpoints.lock();
        if outcome == Outcome::Broken && endpoints.len() > 1 {
            endpoints.pop_front();
        }
        self.0.outcomes.lock().push(outcome);
    }
}

impl Instances for Lending {
    fn try_lease(&self) -> Option<Lease> {
        let endpoint = self.0.endpoints.lock().front().cloned()?;
        *self.0.lent.lock() += 1;
        Some(Lease::warm(Arc::new(Loan(self.0.clone(), endpoint))))
    }

    fn lease(&self) -> BoxFuture<'_, Result<Lease, Refusal>> {
        Box::pin(async {
            self.try_lease().ok_or_else(|| self.0.refusal.lock().clone().unwrap_or(Refusal::Gone))
        })
    }
}

/// Pools by function name, whatever the tenant, and the tenant whose onboarding fails.
#[derive(Clone, Default)]
struct Pools(Arc<Mutex<HashMap<String, Arc<Pool>>>>, Arc<Mutex<Option<&'static str>>>);

impl Provider for Pools {
    fn functions(&self, tenant: &Tenant) -> Arc<dyn Functions> {
        assert_ne!(*self.1.lock(), Some(tenant.name()), "this onboarding is meant to fail");
        Arc::new(self.clone())
    }
}

impl Functions for Pools {
    fn instances(&self, function: &str) -> Arc<dyn Instances> {
        Arc::new(Lending(self.0.lock().entry(function.into()).or_default().clone()))
    }
}

pub struct Instance {
    listener: TcpListener,
    pub pool: Arc<Pool>,
}

impl Instance {
    pub async fn accept(&self) -> Wire {
        Wire::new(soon(self.listener.accept()).await.unwrap().0)
    }
}

pub struct World {
    apiserver: LocalApiServer,
    pools: Pools,
    address: SocketAddr,
    /// Shared with its replicas.
    tasks: Arc<Mutex<JoinSet<()>>>,
    pub tenancy: Tenancy,
    pub router: Router,
}

impl World {
    pub async fn new() -> Self {
        Self::with(Settings::default(), Duration::from_secs(600), |_| ()).await
    }

    /// Tenant `shop` is there from the start.
    pub async fn with(
        settings: Settings,
        drain_deadline: Duration,
        adjust: impl FnOnce(&mut Public),
    ) -> Self {
        let shared = (LocalApiServer::temporary().unwrap(), Pools::default(), Arc::default());
        let world = Self::start_on(shared, settings, drain_deadline, Leadership::always(), adjust).await;
        world.add_tenant("shop").await;
        world
    }

    async fn start_on(
        (apiserver, pools, tasks): (LocalApiServer, Pools, Arc<Mutex<JoinSet<()>>>),
        settings: Settings,
        drain_deadline: Duration,
        leadership: Leadership,
        adjust: impl FnOnce(&mut Public),
    ) -> Self {
        let router = Router::new(settings, Arc::new(pools.clone()));
        let settings = meitner_tenancy::Settings {
            drain_deadline,
            ready_deadline: Duration::from_secs(60),
            event_source: None,
            ..Default::default()
        };
        let builder = Tenancy::builder(apiserver.client(), settings).leadership(leadership);
        let tenancy = builder.subscriber(router.clone()).start();
        tenancy.ready().await;
        router.mark_started();
        let mut public = Public::new(router.clone());
        adjust(&mut public);
        let listener = meitner_listener::bind(([127, 0, 0, 1], 0).into(), "a test").unwrap();
        let address = listener.local_addr();
        tasks.lock().spawn(listener.serve(move |peer| public.service(peer), std::future::pending()));
        Self { apiserver, pools, address, tasks, tenancy, router }
    }

    /// Another server on the same resources, with default settings.
    pub async fn replica(&self, leadership: Leadership) -> Self {
        let shared = (self.apiserver.clone(), self.pools.clone(), self.tasks.clone());
        Self::start_on(shared, Settings::default(), Duration::from_secs(600), leadership, |_| ()).await
    }

    pub async fn until_claims_are_stored(&self) {
        for tenant in self.tenancy.tenants() {
            TenantRouter::of(&tenant).flush_claims().await;
        }
    }

    pub async fn restart(self) -> Self {
        self.until_claims_are_stored().await;
        self.tenancy.shutdown().await;
        self.replica(Leadership::always()).await
    }

    pub fn fail_onboarding_of(&self, tenant: Option<&'static str>) {
        *self.pools.1.lock() = tenant;
    }

    /// Waits until each of the tenant's routes is served or refused.
    pub async fn until_loaded(&self, tenant: &str) {
        let count = self.triggers(tenant).list(&Default::default()).await.unwrap().items.len();
        until(async || self.of(tenant).routes().len() == count).await;
    }

    pub fn api(&self) -> ApiClient {
        ApiClient::new(self.apiserver.client(), Duration::from_secs(60))
    }

    fn namespaces(&self) -> Api<DynamicObject> {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Namespace"));
        Api::all_with(self.apiserver.client(), &kind)
    }

    pub fn triggers(&self, tenant: &str) -> Api<HttpTrigger> {
        Api::namespaced(self.apiserver.client(), tenant)
    }

    pub async fn add_tenant(&self, name: &str) {
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        self.namespaces()
            .create(&Default::default(), &serde_json::from_value(namespace).unwrap())
            .await
            .unwrap();
        self.set_managed(name, true).await;
    }

    pub async fn set_managed(&self, name: &str, managed: bool) {
        self.patch_namespace(name, json!({"labels": {"fission.io/managed": managed.then_some("true")}}))
            .await;
        until(async || self.tenancy.tenant(name).is_some() == managed).await;
    }

    pub async fn annotate(&self, name: &str, key: &str, value: &str) {
        self.patch_namespace(name, json!({"annotations": {key: value}})).await;
        let namespace = self.tenancy.tenant(name).unwrap().namespace();
        until(async || namespace.borrow().annotations.iter().flatten().any(|(k, v)| k == key && v == value))
            .await;
    }

    async fn patch_namespace(&self, name: &str, metadata: Value) {
        let patch = Patch::Merge(json!({"metadata": metadata}));
        self.namespaces().patch(name, &Default::default(), &patch).await.unwrap();
    }

    pub fn of(&self, tenant: &str) -> Arc<TenantRouter> {
        TenantRouter::of(&self.tenancy.tenant(tenant).unwrap())
    }

    /// A function without instances.
    pub async fn function(&self, tenant: &str, name: &str, mut spec: Value) -> Arc<Pool> {
        spec["environment"] = json!({"name": "python", "namespace": tenant});
        spec["package"] = json!({"packageref": {"name": name, "namespace": tenant}});
        spec["InvokeStrategy"] =
            json!({"StrategyType": "execution", "ExecutionStrategy": {"ExecutorType": "poolmgr"}});
        let object = json!({"apiVersion": "fission.io/v1", "kind": "Function", "metadata": {"name": name}, "spec": spec});
        let api = Api::<Function>::namespaced(self.apiserver.client(), tenant);
        api.create(&Default::default(), &serde_json::from_value(object).unwrap()).await.unwrap();
        until(async || self.of(tenant).has_function(name)).await;
        self.pools.0.lock()[name].clone()
    }

    /// A trigger for GET and POST, and for the function of its own name, unless `spec` says otherwise.
    pub async fn route(&self, tenant: &str, name: &str, spec: Value) -> RouteStatus {
        let mut full = json!({"methods": ["GET", "POST"], "functionref": {"type": "name", "name": name}});
        full.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
        let object = json!({"apiVersion": "fission.io/v1", "kind": "HTTPTrigger", "metadata": {"name": name}, "spec": full});
        self.triggers(tenant)
            .create(&Default::default(), &serde_json::from_value(object).unwrap())
            .await
            .unwrap();
        self.route_status(tenant, name, 1).await
    }

    /// Waits until this generation of the trigger is served or refused.
    pub async fn route_status(&self, tenant: &str, name: &str, generation: i64) -> RouteStatus {
        let find =
            || self.of(tenant).routes().into_iter().find(|it| it.name == name && it.generation >= generation);
        until(async || find().is_some()).await;
        find().unwrap()
    }

    pub fn totals(&self, trigger: &str, function: &str) -> Totals {
        self.router.totals(&self.tenancy.tenant("shop").unwrap(), trigger, function)
    }

    /// An in-process GET.
    pub async fn invoke(&self, tenant: &Tenant, function: &str) -> Invocation {
        self.router.invoke(tenant, function, "/", http::Request::default()).await
    }

    /// An in-process call of `f` in `shop`, whose instance has sent the head of a chunked response.
    pub async fn open_stream(&self, instance: &Instance) -> (http::Response<meitner_dispatch::Body>, Wire) {
        let answer = async {
            let mut function = instance.accept().await;
            function.message().await;
            function.send(CHUNKED).await;
            function
        };
        let shop = self.tenancy.tenant("shop").unwrap();
        let (invocation, function) = tokio::join!(self.invoke(&shop, "f"), answer);
        (invocation.response, function)
    }

    /// A function and a route in `shop`, with an instance that the test plays.
    pub async fn instance(&self, name: &str, function: Value, route: Value) -> Instance {
        let (pool, listener) = (self.function("shop", name, function).await, listen().await);
        pool.add(Address::Tcp(listener.local_addr().unwrap()));
        assert!(self.route("shop", name, route).await.admitted);
        Instance { listener, pool }
    }

    /// A function that answers with the request that it got.
    pub async fn echo(&self, tenant: &str, name: &str) {
        let (pool, listener) = (self.function(tenant, name, json!({})).await, listen().await);
        pool.add(Address::Tcp(listener.local_addr().unwrap()));
        self.tasks.lock().spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let mut wire = Wire::new(listener.accept().await.unwrap().0);
                connections.spawn(async move {
                    while let Some(Message { head, body }) = wire.try_message().await {
                        let length = head.len() + body.len();
                        wire.send(&format!(
                            "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n{head}{body}"
                        ))
                        .await;
                    }
                });
            }
        });
    }

    /// Sends `METHOD [host]/path` with more header lines, and the start of a body.
    pub async fn start(&self, request: &str, fields: &[&str], body: &str) -> Wire {
        let (method, url) = request.split_once(' ').unwrap();
        let (host, path) = url.split_at(url.find('/').unwrap());
        let host = if host.is_empty() { "localhost:8888" } else { host };
        let fields: String = fields.iter().map(|field| format!("{field}\r\n")).collect();
        let mut wire = Wire::new(TcpStream::connect(self.address).await.unwrap());
        wire.send(&format!("{method} {path} HTTP/1.1\r\nHost: {host}\r\n{fields}\r\n{body}")).await;
        wire
    }

    pub async fn ask(&self, request: &str, fields: &[&str]) -> Message {
        self.start(request, fields, "").await.message().await
    }

    /// What an [`echo`](Self::echo) function got.
    pub async fn echoed(&self, request: &str, fields: &[&str]) -> Message {
        let response = self.ask(request, fields).await;
        assert_eq!(response.status(), 200, "{request}: {response:?}");
        Message { head: response.body, body: String::new() }
    }

    /// The name of the [`echo`](Self::echo) function that answers, or else the status.
    pub async fn who(&self, request: &str) -> String {
        match self.ask(request, &[]).await {
            response if response.status() != 200 => response.status().to_string(),
            Message { body, .. } => {
                Message { head: body, body: String::new() }.field("x-fission-function-name")
            }
        }
    }

    /// Waits until [`Self::who`] changes from `before` to `after`. Nothing else may come between.
    pub async fn until_who(&self, request: &str, before: &str, after: &str) {
        until(async || {
            let who = self.who(request).await;
            assert!(who == before || who == after, "{request}: {who}");
            who == after
        })
        .await;
    }
}

async fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}
