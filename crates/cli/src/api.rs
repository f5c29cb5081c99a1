//! The resource API as a command uses it: requests shown on demand, and errors worded for the terminal.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::Method;
pub use meitner_api_client::segment;
use meitner_api_client::{ApiClient, ApiError, collection_path, object_path};
use meitner_resources::{API_VERSION, Kind};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Api {
    pub client: ApiClient,
    pub server: String,
}

/// The server's own refusal.
#[derive(Debug, thiserror::Error)]
#[error("{}", crate::output::printable(.message))]
pub struct ServerError {
    pub code: u16,
    pub message: String,
}

pub fn status_code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<ServerError>().map(|refused| refused.code)
}

/// Turns "not found" into `None`.
pub fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if status_code(&error) == Some(404) => Ok(None),
        other => other.map(Some),
    }
}

/// The path of a kind's objects in one namespace, or with `""` in all.
pub fn collection(kind: &Kind, namespace: &str) -> String {
    collection_path(API_VERSION, kind.plural, namespace)
}

pub fn object(kind: &Kind, namespace: &str, name: &str) -> String {
    object_path(API_VERSION, kind.plural, namespace, name)
}

impl Api {
    pub fn new(config: &kube::Config) -> Result<Self> {
        let client = meitner_api_client::client(config.clone()).context("cannot use the kubeconfig")?;
        Ok(Self { client: ApiClient::new(client, REQUEST_TIMEOUT), server: config.cluster_url.to_string() })
    }

    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        if crate::output::verbosity() > 1 {
            progress!("{method} {path}");
        }
        self.client.send(method, path, body).await.map_err(|error| self.explain(error))
    }

    pub fn explain(&self, error: ApiError) -> anyhow::Error {
        match error.code {
            Some(code) => ServerError { code, message: error.message }.into(),
            None => anyhow!(
                "cannot reach {}: {}. Is the server running? `meitner serve` starts one; --kubeconfig names another",
                self.server,
                error.root_cause.unwrap_or(error.message)
            ),
        }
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
