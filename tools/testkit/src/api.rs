//! The resource API and the control API.

use std::path::Path;

use http::{Request, Response};
use http_body_util::BodyExt;
use kube::{
    client::Body,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::Value;
use tokio::time::timeout;

use crate::{Answer, default_timeout};

pub(crate) const CONTROL: &str = "/api/v1/namespaces/meitner/services/https:meitner:control/proxy/v1";

/// Whether an object of any kind has the condition `Ready`.
pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == "Ready" && it["status"] == "True")
}

/// The path of `functions`, `secrets/token` or the like in a namespace.
pub fn path(namespace: &str, resource: &str) -> String {
    let group = match resource.split(['/', '?']).next().unwrap_or_default() {
        "configmaps" | "events" | "pods" | "resourcequotas" | "secrets" | "serviceaccounts" | "services" => {
            "api/v1"
        }
        "deployments" | "replicasets" => "apis/apps/v1",
        "horizontalpodautoscalers" => "apis/autoscaling/v2",
        "ingresses" | "networkpolicies" => "apis/networking.k8s.io/v1",
        "leases" => "apis/coordination.k8s.io/v1",
        "rolebindings" | "roles" => "apis/rbac.authorization.k8s.io/v1",
        _ => "apis/fission.io/v1",
    };
    format!("/{group}/namespaces/{namespace}/{resource}")
}

#[derive(Clone)]
pub struct Api {
    pub client: kube::Client,
    /// So that a test sees a 429.
    no_retries: kube::Client,
}

impl Api {
    pub async fn connect(kubeconfig: &Path) -> Self {
        let file = Kubeconfig::read_from(kubeconfig).unwrap();
        let mut config =
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
        config.proxy_url = None;
        let client = config.clone().try_into().unwrap();
        config.default_retry = false;
        Self { client, no_retries: config.try_into().unwrap() }
    }

    /// Any answer, good or bad. `Value::Null` sends no body; PATCH is a merge patch.
    pub async fn send(&self, method: &str, path: &str, body: &Value) -> Answer {
        let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = Request::builder().method(method).uri(path).header("content-type", kind);
        let exchange = exchange(&self.client, request.body(body.into()).unwrap());
        timeout(default_timeout(), exchange).await.unwrap_or_else(Answer::none)
    }

    /// Any answer from `/tenants` or another route of the control API, on one machine.
    pub async fn control(&self, method: &str, route: &str, body: &[u8]) -> Answer {
        let request = Request::builder().method(method).uri(format!("{CONTROL}{route}"));
        let exchange = exchange(&self.no_retries, request.body(body.to_vec().into()).unwrap());
        timeout(default_timeout(), exchange).await.expect("the answer did not end")
    }

    /// The head of an answer whose body may never end.
    pub async fn open(&self, request: Request<Vec<u8>>) -> Result<Response<Body>, String> {
        let sent = timeout(default_timeout(), self.no_retries.send(request.map(Body::from))).await;
        sent.map_err(|late| late.to_string())?.map_err(|error| format!("{error:?}"))
    }

    async fn succeed(&self, method: &str, path: &str, body: &Value) -> Value {
        let answer = self.send(method, path, body).await;
        assert!(answer.is_ok(), "{method} {path}: {answer:?}");
        answer.json()
    }

    pub async fn get(&self, path: &str) -> Value {
        self.succeed("GET", path, &Value::Null).await
    }

    /// `None` on 404.
    pub async fn find(&self, path: &str) -> Option<Value> {
        let answer = self.send("GET", path, &Value::Null).await;
        assert!(answer.is_ok() || answer.status == 404, "GET {path}: {answer:?}");
        answer.is_ok().then(|| answer.json())
    }

    pub async fn list(&self, path: &str) -> Vec<Value> {
        self.get(path).await["items"].as_array().cloned().unwrap_or_default()
    }

    pub async fn create(&self, path: &str, object: Value) -> Value {
        self.succeed("POST", path, &object).await
    }

    pub async fn patch(&self, path: &str, merge: Value) -> Value {
        self.succeed("PATCH", path, &merge).await
    }

    pub async fn delete(&self, path: &str) {
        self.succeed("DELETE", path, &Value::Null).await;
    }
}

async fn exchange(client: &kube::Client, request: Request<Body>) -> Answer {
    let response = async {
        let (head, body) = client.send(request).await?.into_parts();
        Ok::<_, kube::Error>(Answer::new(head.status, head.headers, &body.collect().await?.to_bytes()))
    };
    response.await.unwrap_or_else(Answer::none)
}
