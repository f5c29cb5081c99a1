//! The resource API, on plain JSON so that fields we do not know pass through.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::{Method, Request, header::CONTENT_TYPE};
use meitner_resources::{API_VERSION, Kind};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;

const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Api {
    pub client: kube::Client,
    server: String,
}

/// The server's own refusal.
#[derive(Debug)]
pub struct Refused {
    pub code: u16,
    pub message: String,
}

impl std::fmt::Display for Refused {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&crate::output::printable(&self.message))
    }
}

impl std::error::Error for Refused {}

pub fn refusal_code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Refused>().map(|refused| refused.code)
}

/// Turns "not found" into `None`.
pub fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if refusal_code(&error) == Some(404) => Ok(None),
        other => other.map(Some),
    }
}

/// A name as one segment of a path.
pub fn segment(name: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
    utf8_percent_encode(name, RESERVED).to_string()
}

/// The path of a kind's objects in one namespace, or with `""` in all.
pub fn collection(kind: &Kind, namespace: &str) -> String {
    match namespace {
        "" => format!("/apis/{API_VERSION}/{}", kind.plural),
        _ => format!("/apis/{API_VERSION}/namespaces/{}/{}", segment(namespace), kind.plural),
    }
}

pub fn object(kind: &Kind, namespace: &str, name: &str) -> String {
    format!("{}/{}", collection(kind, namespace), segment(name))
}

impl Api {
    pub fn new(config: &kube::Config) -> Result<Self> {
        let client = meitner_tenancy::client(config.clone()).context("cannot use the kubeconfig")?;
        Ok(Self { client, server: config.cluster_url.to_string() })
    }

    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        if crate::output::verbosity() > 1 {
            progress!("{method} {path}");
        }
        let content_type =
            if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        let request =
            Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type).body(body)?;
        match tokio::time::timeout(DEADLINE, self.client.request::<Value>(request)).await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(kube::Error::Api(status))) => {
                Err(Refused { code: status.code, message: status.message }.into())
            }
            Ok(Err(error)) => Err(self.unreachable(error.into())),
            Err(_) => Err(self.unreachable(anyhow!("no answer in {} s", DEADLINE.as_secs()))),
        }
    }

    pub fn unreachable(&self, cause: anyhow::Error) -> anyhow::Error {
        anyhow!(
            "cannot reach {}: {}. Is the server running? `meitner serve` starts one; --kubeconfig names another",
            self.server,
            cause.root_cause()
        )
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        Ok(serde_json::from_value(self.send(Method::GET, path, None).await?)?)
    }

    /// Leaves out, with a warning, an object that cannot be read as `T`.
    pub async fn list<T: DeserializeOwned>(&self, kind: &Kind, namespace: &str) -> Result<Vec<T>> {
        let list: Value = self.get(&collection(kind, namespace)).await?;
        let read = |item: &Value| {
            let unreadable =
                |error: &_| warn!("{} {} cannot be read: {error}", kind.kind, item["metadata"]["name"]);
            T::deserialize(item).inspect_err(unreadable).ok()
        };
        Ok(list["items"].as_array().into_iter().flatten().filter_map(read).collect())
    }

    pub async fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.send(Method::PATCH, path, Some(patch)).await
    }

    pub async fn delete(&self, path: &str) -> Result<()> {
        self.send(Method::DELETE, path, None).await.map(drop)
    }
}
