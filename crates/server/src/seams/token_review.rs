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

use super::Principal;

/// The ServiceAccount, in Meitner's namespace, whose tokens may read all metrics.
const MONITOR_ACCOUNT: &str = "meitner-metrics";
const CACHE_TTL: Duration = Duration::from_secs(10);
const MAX_CACHED: usize = 1024;
/// So that a flood of made-up tokens does not become a flood of reviews.
const MAX_CONCURRENT_REVIEWS: usize = 8;

pub struct TokenReviewer {
    client: ApiClient,
    own_namespace: String,
    /// By the token's digest.
    known: Mutex<HashMap<Vec<u8>, (Principal, Instant)>>,
    reviews: Semaphore,
}

impl TokenReviewer {
    pub fn new(client: ApiClient, own_namespace: &str) -> Self {
        Self {
            client,
            own_namespace: own_namespace.to_owned(),
            known: Mutex::default(),
            reviews: Semaphore::new(MAX_CONCURRENT_REVIEWS),
        }
    }

    pub async fn identify(&self, headers: &HeaderMap) -> Result<Option<Principal>> {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let (token, audiences) = match (header(TOKEN_HEADER), header(AUTHORIZATION.as_str())) {
            (Some(token), _) => (token, vec![TOKEN_AUDIENCE]),
            // Prometheus reads its token from a Secret, and such a token has the API server as its audience.
            (None, Some(bearer)) => (bearer.trim_start_matches("Bearer "), Vec::new()),
            (None, None) => return Ok(None),
        };
        let digest = ring::digest::digest(&ring::digest::SHA256, token.as_bytes()).as_ref().to_vec();
        if let Some((principal, _)) =
            self.known.lock().get(&digest).filter(|(_, at)| at.elapsed() < CACHE_TTL)
        {
            return Ok(Some(principal.clone()));
        }
        let _guard = self.reviews.acquire().await;
        let review = json!({"spec": {"token": token, "audiences": audiences}});
        let path = "/apis/authentication.k8s.io/v1/tokenreviews";
        let review = self.client.send(Method::POST, path, Some(&review)).await?;
        let user = review["status"]["user"]["username"]
            .as_str()
            .filter(|_| review["status"]["authenticated"] == true);
        let principal = user
            .and_then(|user| self.principal(user))
            .filter(|principal| !audiences.is_empty() || *principal == Principal::Monitor);
        let mut known = self.known.lock();
        known.retain(|_, (_, at)| at.elapsed() < CACHE_TTL);
        if let Some(principal) = principal.clone().filter(|_| known.len() < MAX_CACHED) {
            known.insert(digest, (principal, Instant::now()));
        }
        Ok(principal)
    }

    fn principal(&self, user: &str) -> Option<Principal> {
        let (namespace, account) = user.strip_prefix("system:serviceaccount:")?.split_once(':')?;
        match (namespace == self.own_namespace, account) {
            (true, OPERATOR_ACCOUNT) => Some(Principal::Operator),
            (true, MONITOR_ACCOUNT) => Some(Principal::Monitor),
            (false, TENANT_ACCOUNT) => Some(Principal::Tenant(namespace.to_owned())),
            _ => None,
        }
    }
}
