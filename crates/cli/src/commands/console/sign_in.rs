//! The code that a browser is started with. Other users can read a command line, so the token is never on one.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use axum::{Json, Router, routing::post};
use http::{HeaderMap, StatusCode};
use serde_json::json;
use tokio::time::Instant;

use super::{guard::bears, relay::ConsoleError};

const CODE_LIFETIME: Duration = Duration::from_secs(60);

struct Code {
    text: String,
    expires: Instant,
    is_used: AtomicBool,
}

impl Code {
    fn new(text: String) -> Self {
        Self { text, expires: Instant::now() + CODE_LIFETIME, is_used: AtomicBool::new(false) }
    }

    fn redeem(&self, headers: &HeaderMap) -> Result<(), &'static str> {
        if !bears(headers, &self.text) {
            Err("This address is from an earlier run of the console.")
        } else if Instant::now() >= self.expires {
            Err("This address has expired.")
        } else if self.is_used.swap(true, Ordering::Relaxed) {
            Err("This address works once, and has been used. If that was not you, end the console now.")
        } else {
            Ok(())
        }
    }
}

/// Gives the token to the first caller who has the code.
pub fn routes(code: String, token: Arc<str>) -> Router {
    let code = Arc::new(Code::new(code));
    let sign_in = async move |headers: HeaderMap| match code.redeem(&headers) {
        Ok(()) => Ok(Json(json!({"token": &*token}))),
        Err(why) => Err(ConsoleError::new(StatusCode::UNAUTHORIZED, why)),
    };
    Router::new().route("/api/sign-in", post(sign_in))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unused_code_expires() {
        let headers = HeaderMap::from_iter([(http::header::AUTHORIZATION, "Bearer abc".parse().unwrap())]);
        let late = Code { expires: Instant::now(), ..Code::new("abc".into()) };
        assert!(late.redeem(&headers).unwrap_err().contains("expired"));
        assert_eq!(Code::new("abc".into()).redeem(&headers), Ok(()));
    }
}
