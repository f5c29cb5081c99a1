//! The few direct requests to the resource API.

use std::time::Duration;

use http::{Method, Request, header};
use meitner_resources::{API_VERSION, Kind};
use meitner_tenancy::{BoxError, Scope};
use serde_json::Value;

const DEADLINE: Duration = Duration::from_secs(60);

pub(crate) fn path(scope: &Scope, kind: &Kind, name: &str) -> String {
    format!("/apis/{API_VERSION}/namespaces/{}/{}/{name}", scope.name(), kind.plural)
}

pub(crate) async fn get(scope: &Scope, path: &str) -> Result<Value, BoxError> {
    send(scope, Request::get(path).body(Vec::new())?).await
}

/// A merge patch, which only the leader sends.
pub(crate) async fn patch(scope: &Scope, path: &str, patch: &Value) -> Result<(), BoxError> {
    if !scope.leadership().is_leader() || scope.is_removed() {
        return Err("this replica no longer acts for the tenant".into());
    }
    let request = Request::builder().method(Method::PATCH).uri(path);
    let request = request.header(header::CONTENT_TYPE, "application/merge-patch+json");
    send(scope, request.body(patch.to_string().into_bytes())?).await.map(drop)
}

async fn send(scope: &Scope, request: Request<Vec<u8>>) -> Result<Value, BoxError> {
    let client = scope.client();
    let answer = tokio::time::timeout(DEADLINE, Box::pin(client.request_text(request))).await;
    Ok(serde_json::from_str(&answer.map_err(|_| "the API server did not answer")??)?)
}

pub(crate) fn status_of(error: &BoxError) -> Option<u16> {
    match error.downcast_ref()? {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}
