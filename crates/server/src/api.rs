//! The few calls that the server itself makes to the resource API.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::http::{Method, Request, header::CONTENT_TYPE};
use meitner_resources::{API_VERSION, Kind, is_subdomain};
use serde_json::Value;

const DEADLINE: Duration = Duration::from_secs(20);

/// `None` stands for "not found" to a `GET`, and "exists already" to a `POST`.
async fn send(client: &kube::Client, method: Method, path: &str, body: Vec<u8>) -> Result<Option<Value>> {
    let expected = if method == Method::GET { 404 } else { 409 };
    let request =
        Request::builder().method(method).uri(path).header(CONTENT_TYPE, "application/json").body(body)?;
    match tokio::time::timeout(DEADLINE, client.request(request))
        .await
        .context("the resource API does not answer")?
    {
        Ok(value) => Ok(Some(value)),
        Err(kube::Error::Api(status)) if status.code == expected => Ok(None),
        Err(kube::Error::Api(status)) => Err(anyhow!(status.message)),
        Err(error) => Err(anyhow!(error).context("cannot reach the resource API")),
    }
}

pub async fn get(client: &kube::Client, path: &str) -> Result<Option<Value>> {
    send(client, Method::GET, path, Vec::new()).await
}

pub async fn create(client: &kube::Client, path: &str, object: &Value) -> Result<Option<Value>> {
    send(client, Method::POST, path, object.to_string().into_bytes()).await
}

pub async fn get_object(
    client: &kube::Client,
    kind: &Kind,
    namespace: &str,
    name: &str,
) -> Result<Option<Value>> {
    if !is_subdomain(name) {
        return Ok(None);
    }
    get(client, &format!("/apis/{API_VERSION}/namespaces/{namespace}/{}/{name}", kind.plural)).await
}
