//! Who is calling, and what they may do.

mod authority;
mod credentials;
mod grants;

use std::sync::Arc;

pub(crate) use authority::Authority;
pub use credentials::NewCredential;
pub(crate) use grants::{Grant, Grants};
use http::HeaderMap;
use ring::rand::{SystemRandom, generate};
use tokio_util::sync::CancellationToken;

use crate::error::{ApiResult, StatusError};
use crate::kinds::{Kind, NAMESPACES};

/// Whose token a request carries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    Admin,
    /// Has rights in the namespace of this name alone.
    Tenant(String),
}

#[derive(Clone)]
pub(crate) struct Principal {
    /// `None` for the admin.
    pub grant: Option<Arc<Grant>>,
    /// Ends this caller's watches at shutdown.
    pub closing: CancellationToken,
}

impl Principal {
    pub fn admin(closing: CancellationToken) -> Self {
        Self { grant: None, closing }
    }

    pub fn identity(&self) -> Identity {
        self.grant.as_ref().map_or(Identity::Admin, |grant| Identity::Tenant(grant.namespace.clone()))
    }

    /// The one rule of access, for requests and for access reviews.
    pub fn may(&self, verb: &str, kind: &Kind, namespace: &str, name: &str) -> bool {
        let Some(grant) = &self.grant else { return true };
        if *kind == NAMESPACES {
            return name == grant.namespace && matches!(verb, "get" | "list" | "watch");
        }
        kind.namespaced && namespace == grant.namespace
    }

    pub fn ensure_not_revoked(&self) -> ApiResult<()> {
        let revoked = self.grant.as_ref().is_some_and(|grant| grant.has_ended());
        if revoked { Err(StatusError::unauthorized()) } else { Ok(()) }
    }

    /// Expiry counts too.
    pub async fn revoked(&self) {
        match &self.grant {
            Some(grant) => grant.ended().await,
            None => std::future::pending().await,
        }
    }
}

pub(crate) fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(http::header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

pub(crate) fn random_bytes<const N: usize>() -> ApiResult<[u8; N]> {
    let random = generate::<[u8; N]>(&SystemRandom::new());
    Ok(random.map_err(|_| StatusError::internal("the system gives no random bytes"))?.expose())
}

fn new_token() -> ApiResult<String> {
    random_bytes::<32>().map(hex::encode)
}

/// Tokens are compared by hash, so timing says nothing about them.
fn hash(token: &str) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, token.as_bytes()).as_ref().to_vec()
}
