//! A blocking client of the Kubernetes API.

use std::{net::IpAddr, path::Path, pin::pin, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures::{AsyncBufReadExt, StreamExt};
use http::{Method, Request, header::CONTENT_TYPE};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::wait::TIMEOUT;

pub const NAMESPACES: &str = "/api/v1/namespaces";

pub struct Api {
    client: kube::Client,
    runtime: Runtime,
}

impl Api {
    pub fn connect(kubeconfig: &Path) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let client = runtime.block_on(async {
            let file = Kubeconfig::read_from(kubeconfig)?;
            let mut config =
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
            let host = config.cluster_url.host().unwrap_or_default();
            ensure!(
                host.parse().is_ok_and(|address: IpAddr| address.is_loopback()),
                "its server is {host}; the benchmark loads only a test cluster, whose API is on loopback"
            );
            config.proxy_url = None;
            config.connect_timeout = Some(Duration::from_secs(10));
            Ok(kube::Client::try_from(config)?)
        });
        Ok(Self { client: client.with_context(|| format!("cannot use {}", kubeconfig.display()))?, runtime })
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.send(Method::GET, path, None)
    }

    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        match self.get(path)?["items"].take() {
            Value::Array(items) => Ok(items),
            _ => bail!("{path} is no list"),
        }
    }

    pub fn create(&self, collection: &str, object: &Value) -> Result<Value> {
        self.send(Method::POST, collection, Some(object))
    }

    pub fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.send(Method::PATCH, path, Some(patch))
    }

    pub fn delete(&self, path: &str) -> Result<Value> {
        self.send(Method::DELETE, path, None)
    }

    /// Watches one object, calls `on_open` once its present state has come, and returns its first state that `fits`.
    pub fn watch(
        &self,
        collection: &str,
        name: &str,
        on_open: impl FnOnce(),
        fits: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        // Without a version, an API server whose etcd reports no progress waits for its cache and gives up.
        let path = format!("{collection}?watch=true&resourceVersion=0&fieldSelector=metadata.name%3D{name}");
        let watching = async {
            let mut lines =
                pin!(self.client.request_stream(Request::get(&path).body(Vec::new())?).await?.lines());
            let mut on_open = Some(on_open);
            while let Some(line) = lines.next().await {
                let object = serde_json::from_str::<Value>(&line?)?["object"].take();
                if fits(&object) {
                    return Ok(object);
                }
                if let Some(on_open) = on_open.take() {
                    on_open();
                }
            }
            bail!("it ended early")
        };
        self.with_timeout(watching).with_context(|| format!("watching {collection}/{name}"))
    }

    fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let format =
            if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        let request = Request::builder().method(&method).uri(path).header(CONTENT_TYPE, format).body(body)?;
        self.with_timeout(async { Ok(serde_json::from_str(&self.client.request_text(request).await?)?) })
            .with_context(|| format!("{method} {path}"))
    }

    fn with_timeout(&self, work: impl Future<Output = Result<Value>>) -> Result<Value> {
        self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, work).await? })
    }
}
