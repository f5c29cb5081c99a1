//! The resource API, the servers that come and go over it, and a user's view of one namespace.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{extract::Request, middleware::Next, response::IntoResponse};
use futures::TryStreamExt;
use http::{Method, StatusCode};
use meitner_archives::{ArchiveId, Archives};
use meitner_builder::{Builder, Settings};
use meitner_local_apiserver::LocalApiServer;
use meitner_resources::{Archive, Package};
use meitner_tenancy::{Leadership, Tenancy};
use serde_json::{Value, json};

use crate::fake_backend::{FakeBackend, Runtime};

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(60), poll).await;
    waited.unwrap_or_else(|_| panic!("waited in vain until {what}"));
}

pub fn literal(text: &str) -> Value {
    json!(Archive::from_literal(text.into()))
}

/// What happens between the server and the API.
#[derive(Default)]
pub struct ApiFaults {
    pub refuses_writes: AtomicBool,
    pub refused: AtomicUsize,
    /// Serves the literal `!!!!`, which is not base64, in place of `AAAA`.
    pub garbles: AtomicBool,
}

impl ApiFaults {
    async fn carry(&self, request: Request, next: Next) -> axum::response::Response {
        if request.method() == Method::PATCH && self.refuses_writes.load(SeqCst) {
            self.refused.fetch_add(1, SeqCst);
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        let mut response = next.run(request).await;
        if !self.garbles.load(SeqCst) {
            return response;
        }
        let garble =
            |chunk: axum::body::Bytes| String::from_utf8_lossy(&chunk).replace("\"AAAA\"", "\"!!!!\"");
        response.headers_mut().remove("content-length");
        response.map(|body| axum::body::Body::from_stream(body.into_data_stream().map_ok(garble)))
    }
}

pub struct World {
    api: LocalApiServer,
    pub archives: Archives,
    pub fake_backend: Arc<FakeBackend>,
    pub wire: Arc<ApiFaults>,
    pub folder: tempfile::TempDir,
}

impl World {
    pub fn new() -> Self {
        let (api, folder) = (LocalApiServer::temporary().unwrap(), tempfile::tempdir().unwrap());
        // The tests' own servers are there.
        let mut default_limits = meitner_limits::Limits::default();
        default_limits.egress = meitner_limits::Egress::parse("127.0.0.1/32").unwrap();
        let archives = Archives::open(meitner_archives::Settings {
            folder: folder.path().join("archives"),
            scratch: folder.path().join("scratch"),
            s3: None,
            default_limits,
            guard: Default::default(),
            client: api.client(),
        });
        let (fake_backend, wire) = Default::default();
        Self { api, archives: archives.unwrap(), fake_backend, wire, folder }
    }

    pub fn serve(&self) -> Tenancy {
        self.serve_with(Settings::default(), Leadership::always())
    }

    pub fn serve_with(&self, settings: Settings, leadership: Leadership) -> Tenancy {
        let wire = self.wire.clone();
        let carry = move |request: Request, next: Next| {
            let wire = wire.clone();
            async move { wire.carry(request, next).await }
        };
        let client =
            kube::Client::new(self.api.admin_router().layer(axum::middleware::from_fn(carry)), "default");
        let builder =
            Builder::new(Arc::new(Runtime(self.fake_backend.clone())), self.archives.clone(), settings);
        let tenants = meitner_tenancy::Settings { tenants: Vec::new(), ..Default::default() };
        Tenancy::builder(client, tenants).subscriber(builder).leadership(leadership).start()
    }

    /// A tenant with the Environment `env`, which has a builder.
    pub async fn tenant(&self, name: &'static str) -> TestNamespace<'_> {
        let metadata = json!({"name": name, "labels": {"fission.io/managed": "true"}});
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
        self.call(Method::POST, "/api/v1/namespaces", namespace).await.unwrap();
        let space = TestNamespace { world: self, name };
        space.environment("env", json!({"image": "python-builder"})).await;
        space
    }

    pub async fn call(&self, method: Method, path: &str, body: Value) -> kube::Result<Value> {
        let content_type =
            if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        self.api.client().request(request.body(body).unwrap()).await
    }

    pub async fn saw(&self, event: &str) {
        until(event, async || self.fake_backend.has_seen(event)).await;
    }
}

pub struct TestNamespace<'a> {
    world: &'a World,
    name: &'static str,
}

impl TestNamespace<'_> {
    pub async fn call(&self, method: Method, path: &str, body: Value) -> Value {
        let path = format!("/apis/fission.io/v1/namespaces/{}/{path}", self.name);
        self.world.call(method, &path, body).await.unwrap()
    }

    async fn create(&self, kind: &str, name: &str, spec: Value) {
        let object =
            json!({"apiVersion": "fission.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        self.call(Method::POST, &format!("{}s", kind.to_lowercase()), object).await;
    }

    pub async fn environment(&self, name: &str, builder: Value) {
        let spec = json!({"version": 3, "runtime": {"image": "python-env"}, "builder": builder});
        self.create("Environment", name, spec).await;
    }

    pub async fn package(&self, name: &str, mut spec: Value) {
        let environment = json!({"name": "env", "namespace": self.name});
        spec.as_object_mut().unwrap().entry("environment").or_insert(environment);
        self.create("Package", name, spec).await;
    }

    pub async fn source_package(&self, name: &str, source: &str) {
        self.package(name, json!({"source": literal(source)})).await;
    }

    pub async fn edit(&self, name: &str, spec: Value) {
        self.call(Method::PATCH, &format!("packages/{name}"), json!({"spec": spec})).await;
    }

    pub async fn set_status(&self, name: &str, status: Value) {
        self.call(Method::PATCH, &format!("packages/{name}/status"), json!({"status": status})).await;
    }

    pub async fn edit_namespace(&self, metadata: Value) {
        let path = format!("/api/v1/namespaces/{}", self.name);
        self.world.call(Method::PATCH, &path, json!({"metadata": metadata})).await.unwrap();
    }

    pub async fn set_managed(&self, is_managed: bool) {
        self.edit_namespace(json!({"labels": {"fission.io/managed": is_managed.then_some("true")}})).await;
    }

    pub async fn get(&self, name: &str) -> Package {
        Package::from_json(self.call(Method::GET, &format!("packages/{name}"), Value::Null).await).unwrap()
    }

    /// Waits, as the CLI does, for this state and for `Ready` of the present generation.
    pub async fn reaches(&self, name: &str, state: &str, reason: &str) -> Package {
        let mut package = Package::default();
        until(&format!("{name} is {state} for {reason}"), async || {
            package = self.get(name).await;
            let ready = package.status.condition("Ready");
            let ready = ready.filter(|ready| ready.observed_generation == package.metadata.generation);
            package.status.build_status == state && ready.is_some_and(|ready| ready.reason == reason)
        })
        .await;
        let expected = if ["succeeded", "none"].contains(&state) { "True" } else { "False" };
        for type_ in ["Ready", "BuildSucceeded"] {
            assert_eq!(package.status.condition(type_).unwrap().status, expected);
        }
        package
    }

    /// Waits for a good build, and returns what it made.
    pub async fn built(&self, name: &str) -> String {
        self.deployed(&self.reaches(name, "succeeded", "BuildSucceeded").await).await
    }

    pub async fn deployed(&self, package: &Package) -> String {
        let store = self.world.archives.namespace_store(self.name).await.unwrap();
        let chunks = store.read(&ArchiveId::in_url(&package.spec.deployment.url).unwrap()).await.unwrap();
        String::from_utf8(chunks.map_ok(Vec::from).try_concat().await.unwrap()).unwrap()
    }

    /// Builds a Package of its own, to show that the builder is at work and has seen what came before.
    pub async fn probe(&self, name: &str) {
        self.source_package(name, name).await;
        self.built(name).await;
    }
}
