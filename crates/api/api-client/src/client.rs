//! Requests, and the paths that they take.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, header};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::ApiError;

const MAX_RESPONSE_BYTES: usize = 1 << 30;
const MAX_ERROR_BYTES: usize = 1 << 20;
const MAX_RETRY_AFTER_SECONDS: u64 = 60;

/// A name as one segment of a path.
pub fn segment(name: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
    utf8_percent_encode(name, RESERVED).to_string()
}

/// The path of a kind's objects in one namespace, or with `""` in all.
pub fn collection_path(api_version: &str, plural: &str, namespace: &str) -> String {
    let root = if api_version.contains('/') { "apis" } else { "api" };
    match namespace {
        "" => format!("/{root}/{api_version}/{plural}"),
        _ => format!("/{root}/{api_version}/namespaces/{}/{plural}", segment(namespace)),
    }
}

pub fn object_path(api_version: &str, plural: &str, namespace: &str, name: &str) -> String {
    format!("{}/{}", collection_path(api_version, plural, namespace), segment(name))
}

#[derive(Clone)]
pub struct ApiClient {
    client: kube::Client,
    timeout: Duration,
}

impl ApiClient {
    /// `timeout` holds for each request, up to the last byte that is read here.
    pub fn new(client: kube::Client, timeout: Duration) -> Self {
        Self { client, timeout }
    }

    pub fn kube(&self) -> &kube::Client {
        &self.client
    }

    pub async fn get(&self, path: &str) -> Result<Value, ApiError> {
        self.send(Method::GET, path, None).await
    }

    /// A `PATCH` is a merge patch.
    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        decode(&self.send_raw(method, path, body).await?)
    }

    /// Like [`send`](Self::send), for a caller that decodes the response itself.
    pub async fn send_raw(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Bytes, ApiError> {
        let media = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        self.fetch(method, path, body.map(|body| (media, body))).await
    }

    /// Server-side apply. `path` names the field manager in its query.
    pub async fn apply(&self, path: &str, object: &Value) -> Result<Value, ApiError> {
        decode(&self.fetch(Method::PATCH, path, Some(("application/apply-patch+yaml", object))).await?)
    }

    /// The unread body of a `GET`, such as a watch.
    pub async fn stream(&self, path: &str) -> Result<Body, ApiError> {
        self.with_timeout(self.open(Method::GET, path, None)).await
    }

    async fn fetch(
        &self,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<Bytes, ApiError> {
        self.with_timeout(async { read(self.open(method, path, body).await?, MAX_RESPONSE_BYTES).await })
            .await
    }

    async fn open(&self, method: Method, path: &str, body: Option<(&str, &Value)>) -> Result<Body, ApiError> {
        let request = Request::builder().method(method).uri(path).header(header::ACCEPT, "application/json");
        let request = match body {
            Some((media, json)) => {
                request.header(header::CONTENT_TYPE, media).body(json.to_string().into_bytes().into())
            }
            None => request.body(Body::empty()),
        };
        let request =
            request.map_err(|error| ApiError::other(format!("cannot request {path:?}: {error}")))?;
        let response = self.client.send(request).await.map_err(|error| ApiError::transport(&error))?;
        let (head, body) = response.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let seconds =
            head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let status = read(body, MAX_ERROR_BYTES).await.unwrap_or_default();
        Err(ApiError {
            retry_after: Duration::from_secs(seconds.unwrap_or(0).min(MAX_RETRY_AFTER_SECONDS)),
            ..ApiError::from_status(Some(head.status.as_u16()), &status)
        })
    }

    /// Boxes the request, which would otherwise enlarge the future of every caller.
    fn with_timeout<T>(
        &self,
        request: impl Future<Output = Result<T, ApiError>>,
    ) -> impl Future<Output = Result<T, ApiError>> {
        let (request, timeout) = (Box::pin(request), self.timeout);
        async move { tokio::time::timeout(timeout, request).await.map_err(|_| ApiError::timeout(timeout))? }
    }
}

async fn read(body: Body, limit: usize) -> Result<Bytes, ApiError> {
    let collected = Limited::new(body, limit).collect().await;
    collected.map(|body| body.to_bytes()).map_err(|error| ApiError::transport(&*error))
}

/// Only an object, since callers index the result.
fn decode(body: &[u8]) -> Result<Value, ApiError> {
    serde_json::from_slice(body).map(Value::Object).map_err(|_| ApiError::malformed("response"))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    /// A server that gives every request this response, after a second.
    async fn error_of(status: u16, body: &'static str, timeout: Duration) -> ApiError {
        let server = tower::service_fn(move |_: Request<Body>| async move {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let response = http::Response::builder().status(status).header(header::RETRY_AFTER, "900");
            Ok::<_, Infallible>(response.body(Body::from(body.as_bytes().to_vec())).unwrap())
        });
        ApiClient::new(kube::Client::new(server, "default"), timeout).get("/api").await.unwrap_err()
    }

    #[tokio::test(start_paused = true)]
    async fn errors_say_what_happened_but_never_quote_an_object() {
        let timeout = Duration::from_secs(2);
        let busy = error_of(429, r#"{"message": "slow down"}"#, timeout).await;
        assert_eq!(busy.to_string(), "the API server answered 429: slow down");
        assert_eq!((busy.code, busy.retry_after.as_secs()), (Some(429), MAX_RETRY_AFTER_SECONDS));
        assert_eq!(error_of(404, "no such page\n", timeout).await.message, "no such page");
        assert!(!format!("{:?}", error_of(200, r#"{"data": "hunter2"#, timeout).await).contains("hunter2"));
        assert_eq!(error_of(200, "{}", timeout / 4).await, ApiError::timeout(timeout / 4));
    }

    #[test]
    fn a_name_cannot_leave_its_segment() {
        assert_eq!(
            object_path("v1", "secrets", "a/b", "../c?d"),
            "/api/v1/namespaces/a%2Fb/secrets/..%2Fc%3Fd"
        );
        assert_eq!(collection_path("apps/v1", "deployments", ""), "/apis/apps/v1/deployments");
    }
}
