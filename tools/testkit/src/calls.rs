//! Calls to functions.

use std::fmt::Debug;

use http::{HeaderMap, Method, StatusCode};
use reqwest::RequestBuilder;

use crate::{check, eventually};

#[derive(Clone, Debug)]
pub struct Answer {
    /// 0 if no whole answer came; the body then says why.
    pub status: u16,
    pub body: String,
    pub headers: HeaderMap,
}

impl Answer {
    pub async fn of(request: RequestBuilder) -> Self {
        let exchange = async {
            let response = request.send().await?;
            let (status, headers) = (response.status(), response.headers().clone());
            Ok::<_, reqwest::Error>(Self::new(status, headers, &response.bytes().await?))
        };
        exchange.await.unwrap_or_else(Self::none)
    }

    pub(crate) fn new(status: StatusCode, headers: HeaderMap, body: &[u8]) -> Self {
        Self { status: status.as_u16(), body: String::from_utf8_lossy(body).into_owned(), headers }
    }

    pub(crate) fn none(cause: impl Debug) -> Self {
        Self { status: 0, body: format!("{cause:?}"), headers: HeaderMap::new() }
    }

    pub fn is_ok(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// The body of an answer that must be a success.
    #[track_caller]
    pub fn ok(self) -> String {
        assert!(self.is_ok(), "{self:?}");
        self.body
    }

    /// For polls: fails the test at once, unless this is a success or has one of the `statuses`.
    #[track_caller]
    pub fn ok_or_status(self, statuses: &[u16]) -> Self {
        assert!(
            self.is_ok() || statuses.contains(&self.status),
            "neither a success nor {statuses:?}: {self:?}"
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        let parsed = serde_json::from_str(&self.body);
        assert!(parsed.is_ok(), "not JSON: {self:?}");
        parsed.unwrap()
    }

    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }
}

/// The public listener, with a pool of connections to it.
#[derive(Clone)]
pub struct Router {
    /// Such as `http://127.0.0.1:4711`.
    pub url: String,
    client: reqwest::Client,
}

impl Router {
    pub fn new(url: &str) -> Self {
        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .redirect(reqwest::redirect::Policy::none())
            .timeout(crate::default_timeout() * 2);
        Self { url: url.trim_end_matches('/').to_owned(), client: client.build().unwrap() }
    }

    pub fn request(&self, method: &str, host: &str, path: &str) -> RequestBuilder {
        let method = Method::from_bytes(method.as_bytes()).unwrap();
        self.client.request(method, format!("{}{path}", self.url)).header("host", host)
    }

    pub async fn get(&self, host: &str, path: &str) -> Answer {
        Answer::of(self.request("GET", host, path)).await
    }

    /// See [`crate::Tenant::until_routed`].
    pub async fn until_routed(&self, host: &str, path: &str, is_routed: bool) {
        let wanted = if is_routed { 405 } else { 404 };
        eventually(&format!("{host}{path} to answer {wanted}"), async || {
            let answer = Answer::of(self.request("DELETE", host, path)).await;
            assert!(matches!(answer.status, 404 | 405), "{host}{path}: {answer:?}");
            check(answer, |answer| answer.status == wanted)
        })
        .await;
    }
}
