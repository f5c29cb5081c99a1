use std::path::PathBuf;
use std::pin::Pin;
use std::time::Duration;

use futures::{AsyncBufReadExt, Stream, StreamExt};
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use meitner_listener::TowerToHyperService;
use meitner_local_apiserver::{DataDir, KUBECONFIG, LocalApiServer};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const NAMESPACES: &str = "/api/v1/namespaces";
pub const JSON: &str = "application/json";
pub const MERGE: &str = "application/merge-patch+json";
pub const JSON_PATCH: &str = "application/json-patch+json";
pub const STRATEGIC: &str = "application/strategic-merge-patch+json";

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(TIMEOUT, poll).await.unwrap_or_else(|_| panic!("timed out waiting until {what}"));
}

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Reply {
    #[track_caller]
    pub fn ok(self) -> Value {
        assert!((200..300).contains(&self.code), "{self:?}");
        self.body
    }

    /// Returns the message.
    #[track_caller]
    pub fn refused(self, code: u16, reason: &str) -> String {
        assert_eq!((self.code, self.body["reason"].as_str()), (code, Some(reason)), "{self:?}");
        self.body["message"].as_str().unwrap().to_owned()
    }
}

/// Speaks the protocol without a typed client in between.
#[derive(Clone)]
pub struct Api(pub Client);

impl Api {
    pub fn temporary() -> Self {
        Self(LocalApiServer::temporary().unwrap().client())
    }

    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    pub async fn connect(kubeconfig: &str) -> Self {
        _ = rustls::crypto::ring::default_provider().install_default();
        let kubeconfig = Kubeconfig::from_yaml(kubeconfig).unwrap();
        let mut config =
            Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await.unwrap();
        (config.proxy_url, config.default_retry) = (None, false);
        Self(Client::try_from(config).unwrap())
    }

    pub async fn send(&self, request: http::request::Builder, body: Vec<u8>) -> Reply {
        let (parts, body) = self.0.send(request.body(body.into()).unwrap()).await.unwrap().into_parts();
        let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
        Reply { code: parts.status.as_u16(), headers: parts.headers, body }
    }

    pub async fn call(&self, method: &str, path: &str, media: &str, body: &Value) -> Reply {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        self.send(Request::builder().method(method).uri(path).header("content-type", media), body).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.call("GET", path, JSON, &Value::Null).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Reply {
        self.call("POST", path, JSON, body).await
    }

    pub async fn put(&self, path: &str, body: &Value) -> Reply {
        self.call("PUT", path, JSON, body).await
    }

    pub async fn merge(&self, path: &str, body: Value) -> Reply {
        self.call("PATCH", path, MERGE, &body).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        self.call("DELETE", path, JSON, &Value::Null).await
    }

    pub async fn names(&self, path: &str) -> Vec<String> {
        let list = self.get(path).await.ok();
        list["items"].as_array().unwrap().iter().map(|item| meta(item, "name").to_owned()).collect()
    }

    pub async fn watch(&self, collection: &str, query: &str) -> Events {
        let request = Request::get(format!("{collection}?watch=true&{query}")).body(Vec::new()).unwrap();
        Events(Box::pin(self.0.request_stream(request).await.unwrap().lines()))
    }
}

pub struct Events(Pin<Box<dyn Stream<Item = std::io::Result<String>>>>);

impl Events {
    pub async fn next(&mut self) -> Option<Value> {
        let line = tokio::time::timeout(TIMEOUT, self.0.next()).await.expect("the watch stayed silent")?;
        Some(serde_json::from_str(&line.unwrap()).unwrap())
    }

    /// Returns the event's object.
    pub async fn expect(&mut self, what: &str, name: &str) -> Value {
        let mut event = self.next().await.unwrap();
        assert_eq!(
            (event["type"].as_str().unwrap(), meta(&event["object"], "name")),
            (what, name),
            "{event}"
        );
        event["object"].take()
    }
}

pub fn meta<'a>(object: &'a Value, field: &str) -> &'a str {
    object["metadata"][field].as_str().unwrap_or_default()
}

pub fn named(name: &str) -> Value {
    json!({"metadata": {"name": name}})
}

pub fn environment(name: &str) -> Value {
    json!({
        "apiVersion": "fission.io/v1", "kind": "Environment", "metadata": {"name": name},
        "spec": {"version": 3, "runtime": {"image": "python-env"}},
    })
}

/// A namespace of its own, on the server under test.
pub struct Sandbox {
    pub api: Api,
    pub name: String,
    pub path: String,
    pub maps: String,
    pub secrets: String,
    pub environments: String,
}

impl Sandbox {
    pub async fn new() -> Self {
        let api = match std::env::var_os("MEITNER_TEST_KUBECONFIG") {
            Some(path) => real_server(&std::fs::read_to_string(path).unwrap()).await,
            None => Api::temporary(),
        };
        let created = api.post(NAMESPACES, &json!({"metadata": {"generateName": "contract-"}})).await.ok();
        let name = meta(&created, "name").to_owned();
        let path = format!("{NAMESPACES}/{name}");
        let environments = format!("/apis/fission.io/v1/namespaces/{name}/environments");
        Self {
            api,
            maps: format!("{path}/configmaps"),
            secrets: format!("{path}/secrets"),
            environments,
            name,
            path,
        }
    }

    pub async fn finish(self) {
        self.api.delete(&self.path).await.ok();
    }
}

async fn real_server(kubeconfig: &str) -> Api {
    let api = Api::connect(kubeconfig).await;
    for crd in meitner_resources::crds() {
        let reply = api.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &crd).await;
        assert!(matches!(reply.code, 201 | 409), "{reply:?}");
    }
    let served = async || api.get("/apis/fission.io/v1/environments").await.code == 200;
    eventually("the CRDs are served", served).await;
    api
}

/// The local API server on a TLS port.
pub struct Server {
    pub apiserver: LocalApiServer,
    pub admin: Api,
    pub kubeconfig: PathBuf,
    _listener: AbortOnDropHandle<()>,
}

impl Server {
    pub fn start() -> Self {
        let folder = DataDir::temporary().unwrap();
        let apiserver = LocalApiServer::open(&folder).unwrap();
        let listener = meitner_listener::bind(([127, 0, 0, 1], 0).into(), "the API").unwrap();
        let (tls, router) = (apiserver.publish(listener.local_addr()).unwrap(), apiserver.router());
        let serve = listener
            .with_tls(tls)
            .serve(move |_| TowerToHyperService::new(router.clone()), std::future::pending());
        let (admin, kubeconfig) = (Api(apiserver.client()), folder.path().join(KUBECONFIG));
        Self { apiserver, admin, kubeconfig, _listener: AbortOnDropHandle::new(tokio::spawn(serve)) }
    }

    /// Makes the namespace, and a kubeconfig for it.
    pub async fn tenant(&self, name: &str) -> String {
        self.admin.post(NAMESPACES, &named(name)).await.ok();
        issue(&self.apiserver, name).await
    }
}

pub async fn issue(apiserver: &LocalApiServer, namespace: &str) -> String {
    apiserver.issue(namespace, &Default::default()).await.unwrap().kubeconfig
}

pub fn token(kubeconfig: &str) -> &str {
    kubeconfig.split_once("token: ").unwrap().1.trim().trim_matches('"')
}

pub fn bearer(kubeconfig: &str) -> HeaderMap {
    HeaderMap::from_iter([(
        http::header::AUTHORIZATION,
        format!("Bearer {}", token(kubeconfig)).parse().unwrap(),
    )])
}
