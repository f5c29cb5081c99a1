//! Keeps other web pages, and the machine's other users, away from the user's rights.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header, uri::Authority};
use ring::digest::{SHA256, digest};

use super::relay::ConsoleError;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Refuses a name that merely resolves to this machine. Any port will do, for the sake of SSH tunnels.
pub async fn confine(request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_local = host.is_some_and(|host| {
        ["127.0.0.1", "localhost", "[::1]"].iter().any(|local| host.host().eq_ignore_ascii_case(local))
    });
    let mut response = if is_local {
        next.run(request).await
    } else {
        ConsoleError::new(StatusCode::FORBIDDEN, "the console answers only at 127.0.0.1 and localhost")
            .into_response()
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

pub fn bears(headers: &HeaderMap, secret: &str) -> bool {
    let given = headers.get(header::AUTHORIZATION).map(HeaderValue::as_bytes);
    let given = given.and_then(|given| given.strip_prefix(b"Bearer ")).unwrap_or_default();
    // The time that it takes to compare digests says nothing of the secret.
    digest(&SHA256, given).as_ref() == digest(&SHA256, secret.as_bytes()).as_ref()
}

pub async fn require_token(State(token): State<Arc<str>>, request: Request, next: Next) -> Response {
    if bears(request.headers(), &token) {
        return next.run(request).await;
    }
    ConsoleError::new(StatusCode::UNAUTHORIZED, "the token is missing or wrong; `meitner console` prints it")
        .into_response()
}
