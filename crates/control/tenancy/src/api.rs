//! Raw requests to the resource API. Unlike kube's typed calls they have deadlines and never log a body.

use std::{error::Error, time::Duration};

use bytes::Bytes;
use http::{Method, Request, header};
use http_body_util::{BodyExt, Limited};
use kube::{Client, Config, client::Body, core::ApiResource};
use serde_json::Value;
use tower::ServiceExt;

const REQUEST_DEADLINE: Duration = Duration::from_secs(60);
const MAX_ANSWER_BYTES: usize = 1 << 30;
const MAX_REFUSAL_BYTES: usize = 64 << 10;
const MAX_RETRY_AFTER_SECONDS: u64 = 60;
const MAX_MESSAGE_BYTES: usize = 4096;

/// Builds a client on [`crate::transport()`].
pub fn client(config: Config) -> Result<Client, kube::Error> {
    let service = crate::transport(&config)?.map_request(|request: Request<Body>| {
        request.map(|body| body.map_err(std::io::Error::other).boxed_unsync())
    });
    Ok(Client::new(service, config.default_namespace))
}

/// Why a request to the resource API failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// The HTTP status, if the server answered.
    pub code: Option<u16>,
    /// The server's words, or what kept it from answering.
    pub message: String,
    pub(crate) retry_after: Duration,
}

impl ApiError {
    pub(crate) fn other(message: impl Into<String>) -> Self {
        Self { code: None, message: message.into(), retry_after: Duration::ZERO }
    }

    pub(crate) fn transport(error: &dyn Error) -> Self {
        Self::other(format!("cannot reach the API server: {}", describe(error)))
    }

    /// Reads a `Status` object.
    pub(crate) fn from_status(code: Option<u16>, body: &[u8]) -> Self {
        let status: Value = serde_json::from_slice(body).unwrap_or_default();
        let code = code.or_else(|| status["code"].as_u64()?.try_into().ok());
        let words = status["message"].as_str().unwrap_or("no reason given");
        let message = format!("the API server answered {}: {words}", code.unwrap_or_default());
        Self { code, ..Self::other(shorten(message)) }
    }

    pub(crate) fn is(&self, code: u16) -> bool {
        self.code == Some(code)
    }
}

/// An error with its causes.
pub(crate) fn describe(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()).take(8) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    shorten(text)
}

/// Cuts the middle out of a long message: a traceback has its cause at the end.
pub(crate) fn shorten(text: String) -> String {
    const GAP: &str = " [...] ";
    if text.len() <= MAX_MESSAGE_BYTES {
        return text;
    }
    let half = (MAX_MESSAGE_BYTES - GAP.len()) / 2;
    let (head, tail) = (text.floor_char_boundary(half), text.ceil_char_boundary(text.len() - half));
    format!("{}{GAP}{}", &text[..head], &text[tail..])
}

/// The current time as Kubernetes writes it.
pub(crate) fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}

/// The path of a kind's objects in one namespace, or in all.
pub(crate) fn collection_path(resource: &ApiResource, namespace: Option<&str>) -> String {
    let root = if resource.group.is_empty() { "api" } else { "apis" };
    let within = namespace.map(|name| format!("namespaces/{name}/")).unwrap_or_default();
    format!("/{root}/{}/{within}{}", resource.api_version, resource.plural)
}

/// Sends a request and returns the body of a successful answer, unread. A `PATCH` is a merge patch.
pub(crate) async fn open(
    client: &Client,
    method: Method,
    path: &str,
    body: Option<&Value>,
) -> Result<Body, ApiError> {
    let media = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(header::ACCEPT, "application/json")
        .header(header::CONTENT_TYPE, media)
        .body(Body::from(body.map(|body| body.to_string().into_bytes()).unwrap_or_default()))
        .map_err(|error| ApiError::other(format!("cannot request {path:?}: {error}")))?;
    within_deadline(async {
        let response = client.send(request).await.map_err(|error| ApiError::transport(&error))?;
        let (head, body) = response.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let seconds =
            head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let status = read(body, MAX_REFUSAL_BYTES).await.unwrap_or_default();
        Err(ApiError {
            retry_after: Duration::from_secs(seconds.unwrap_or(0).min(MAX_RETRY_AFTER_SECONDS)),
            ..ApiError::from_status(Some(head.status.as_u16()), &status)
        })
    })
    .await
}

/// Like [`open`], and reads the answer.
pub(crate) async fn call(
    client: &Client,
    method: Method,
    path: &str,
    body: Option<&Value>,
) -> Result<Bytes, ApiError> {
    within_deadline(async { read(open(client, method, path, body).await?, MAX_ANSWER_BYTES).await }).await
}

async fn read(body: Body, limit: usize) -> Result<Bytes, ApiError> {
    let collected = Limited::new(body, limit).collect().await;
    collected.map(|body| body.to_bytes()).map_err(|error| ApiError::transport(&*error))
}

async fn within_deadline<T>(request: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    let late = |_| ApiError::other(format!("the API server did not answer within {REQUEST_DEADLINE:?}"));
    tokio::time::timeout(REQUEST_DEADLINE, request).await.map_err(late)?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_keeps_both_ends() {
        let short = shorten(format!("start{}end", "é€".repeat(9000)));
        assert!(short.len() <= MAX_MESSAGE_BYTES);
        assert!(short.starts_with("start") && short.ends_with("end"));
    }
}
