//! Fission's login: one user, and HS256 tokens.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use futures::FutureExt;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use ring::hmac;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Body, RequestBody, response};

// As Fission has them by default.
pub(super) const LOGIN_PATH: &[u8] = b"/auth/login";
const ISSUER: &str = "fission";
const TOKEN_SECONDS: i64 = 120;

const MAX_LOGIN_BYTES: usize = 16 * 1024;

/// With it, every public request but the login and the health checks needs a token.
#[derive(Clone)]
pub struct Authentication {
    key: hmac::Key,
    /// A tag can be compared in constant time, and keeps the password out of memory.
    credentials: hmac::Tag,
}

#[derive(Deserialize)]
struct Login {
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Password")]
    password: String,
}

impl Login {
    async fn read(content: RequestBody) -> Option<Self> {
        let text = Limited::new(content, MAX_LOGIN_BYTES).collect().boxed();
        serde_json::from_slice(&text.await.ok()?.to_bytes()).ok()
    }
}

#[derive(Deserialize)]
struct Claims {
    exp: Option<f64>,
    nbf: Option<f64>,
}

fn credentials(username: &str, password: &str) -> Vec<u8> {
    json!([username, password]).to_string().into()
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

impl Authentication {
    pub fn new(username: &str, password: &str, signing_key: &[u8]) -> Result<Self, &'static str> {
        if username.is_empty() || password.is_empty() || signing_key.is_empty() {
            return Err("authentication needs a user name, a password and a signing key, none of them empty");
        }
        let key = hmac::Key::new(hmac::HMAC_SHA256, signing_key);
        Ok(Self { credentials: hmac::sign(&key, &credentials(username, password)), key })
    }

    pub(super) async fn log_in(&self, method: &Method, content: Option<RequestBody>) -> Response<Body> {
        if method != Method::POST {
            return response::text(StatusCode::METHOD_NOT_ALLOWED, "log in with POST\n");
        }
        let Some(login) = Login::read(content.unwrap_or_default()).await else {
            return response::text(StatusCode::BAD_REQUEST, "send JSON with a username and a password\n");
        };
        let given = credentials(&login.username, &login.password);
        if hmac::verify(&self.key, &given, self.credentials.as_ref()).is_err() {
            return response::text(StatusCode::UNAUTHORIZED, "wrong username or password\n");
        }
        response::json(StatusCode::CREATED, &json!({"accesstoken": self.issue(now()), "tokentype": "Bearer"}))
    }

    fn issue(&self, now: i64) -> String {
        let expires = now.saturating_add(TOKEN_SECONDS);
        self.sign(&json!({"alg": "HS256", "typ": "JWT"}), &json!({"exp": expires, "nbf": now, "iss": ISSUER}))
    }

    fn sign(&self, header: &Value, claims: &Value) -> String {
        let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(hmac::sign(&self.key, signed.as_bytes())))
    }

    /// The 401 for a request without a valid token.
    pub(super) fn refusal(&self, headers: &HeaderMap) -> Option<Response<Body>> {
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let why = match given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) {
            Some((_, token)) => self.check(token.trim(), now()).err()?,
            None => "send a token as Authorization: Bearer; `meitner token create` gets one\n",
        };
        let mut response = response::text(StatusCode::UNAUTHORIZED, why);
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        Some(response)
    }

    fn check(&self, token: &str, now: i64) -> Result<(), &'static str> {
        let claims = self.verified_claims(token).ok_or("the token is not valid\n")?;
        // Another replica, with a clock a little ahead, may have issued it.
        if claims.nbf.is_some_and(|start| now as f64 + 5.0 < start) {
            return Err("the token is not valid yet\n");
        }
        if claims.exp.is_some_and(|end| now as f64 >= end) { Err("the token has expired\n") } else { Ok(()) }
    }

    fn verified_claims(&self, token: &str) -> Option<Claims> {
        let decode = |part: &str| URL_SAFE_NO_PAD.decode(part).ok();
        let (signed, signature) = token.rsplit_once('.')?;
        hmac::verify(&self.key, signed.as_bytes(), &decode(signature)?).ok()?;
        let (header, claims) = signed.split_once('.')?;
        let header: Value = serde_json::from_slice(&decode(header)?).ok()?;
        serde_json::from_slice(&decode(claims)?).ok().filter(|_| header["alg"] == "HS256")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_holds_only_in_its_time_and_with_our_key() {
        let auth = Authentication::new("admin", "secret", b"key").unwrap();
        let token = auth.issue(1000);
        assert_eq!(
            [900, 1000, 1119, 1120].map(|now| auth.check(&token, now).is_ok()),
            [false, true, true, false]
        );
        let foreign = Authentication::new("admin", "secret", b"other").unwrap().issue(1000);
        let unsigned = format!("{}.", token.rsplit_once('.').unwrap().0);
        let other_algorithm = auth.sign(&json!({"alg": "none"}), &json!({}));
        for token in [&foreign, &unsigned, &other_algorithm, "", "a.b.c"] {
            assert_eq!(auth.check(token, 1000), Err("the token is not valid\n"));
        }
        assert!(Authentication::new("admin", "secret", b"").is_err());
    }

    #[test]
    fn a_token_from_another_library_is_read() {
        let token = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9.\
                     eyJzdWIiOiIxMjM0NTY3ODkwIiwibmFtZSI6IkpvaG4gRG9lIiwiaWF0IjoxNTE2MjM5MDIyfQ.\
                     SflKxwRJSMeKKF2QT4fwpMeJf36POk6yJV_adQssw5c";
        assert_eq!(Authentication::new("a", "b", b"your-256-bit-secret").unwrap().check(token, 0), Ok(()));
    }
}
