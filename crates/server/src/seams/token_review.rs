//! Asking the API server whose token a caller holds.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use axum::http::{HeaderMap, Method, header::AUTHORIZATION};
use meitner_api_client::ApiClient;
use meitner_control_api::{OPERATOR_ACCOUNT, TOKEN_AUDIENCE, TOKEN_HEADER};
use meitner_resources::TENANT_ACCOUNT;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Semaphore;

use super::Caller;

/// The ServiceAccount, in Meitner's namespace, whose tokens may read all metrics.
const MONITOR_ACCOUNT: &str = "meitner-metrics";
const REMEMBERED_FOR: Duration = Duration::from_secs(10);
const MOST_REMEMBERED: usize = 1024;
/// So that a flood of made-up tokens does not become a flood of reviews.
const REVIEWS_AT_ONCE: usize = 8;

pub struct Reviewer {
    client: ApiClient,
    own_namespace: String,
    /// By the token's digest.
    known: Mutex<HashMap<Vec<u8>, (Caller, Instant)>>,
    reviews: Semaphore,
}

impl Reviewer {
    pub fn new(client: ApiClient, own_namespace: &str) -> Self {
        Self {
            client,
            own_namespace: own_namespace.to_owned(),
            known: Mutex::default(),
            reviews: Semaphore::new(REVIEWS_AT_ONCE),
        }
    }

    pub async fn identify(&self, headers: &HeaderMap) -> Result<Option<Caller>> {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let (token, audiences) = match (header(TOKEN_HEADER), header(AUTHORIZATION.as_str())) {
            (Some(token), _) => (token, vec![TOKEN_AUDIENCE]),
            // Prometheus reads its token from a Secret, and such a token has the API server as its audience.
            (None, Some(bearer)) => (bearer.trim_start_matches("Bearer "), Vec::new()),
            (None, None) => return Ok(None),
        };
        let digest = ring::digest::digest(&ring::digest::SHA256, token.as_bytes()).as_ref().to_vec();
        if let Some((caller, _)) =
            self.known.lock().get(&digest).filter(|(_, at)| at.elapsed() < REMEMBERED_FOR)
        {
            return Ok(Some(caller.clone()));
        }
        let _turn = self.reviews.acquire().await;
        let review = json!({"spec": {"token": token, "audiences": audiences}});
        let path = "/apis/authentication.k8s.io/v1/tokenreviews";
        let review = self.client.send(Method::POST, path, Some(&review)).await?;
        let user = review["status"]["user"]["username"]
            .as_str()
            .filter(|_| review["status"]["authenticated"] == true);
        let caller = user
            .and_then(|user| self.caller(user))
            .filter(|caller| !audiences.is_empty() || *caller == Caller::Monitor);
        let mut known = self.known.lock();
        known.retain(|_, (_, at)| at.elapsed() < REMEMBERED_FOR);
        if let Some(caller) = caller.clone().filter(|_| known.len() < MOST_REMEMBERED) {
            known.insert(digest, (caller, Instant::now()));
        }
        Ok(caller)
    }

    fn caller(&self, user: &str) -> Option<Caller> {
        let (namespace, account) = user.strip_prefix("system:serviceaccount:")?.split_once(':')?;
        match (namespace == self.own_namespace, account) {
            (true, OPERATOR_ACCOUNT) => Some(Caller::Operator),
            (true, MONITOR_ACCOUNT) => Some(Caller::Monitor),
            (false, TENANT_ACCOUNT) => Some(Caller::Tenant(namespace.to_owned())),
            _ => None,
        }
    }
}
