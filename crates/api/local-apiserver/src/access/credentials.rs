//! What an operator chooses for a tenant's credential: its name and its lifetime.

use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use serde::Deserialize;

use crate::error::{ApiResult, StatusError};

const DEFAULT_LIFETIME: &str = "90d";
const MAX_NAME_BYTES: usize = 128;

/// A credential to issue.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct NewCredential {
    /// Unique in its namespace. By default it is made from the token's hash.
    pub name: Option<String>,
    /// A lifetime such as `12h` or `30d`, or `never`. By default 90 days.
    pub expires: Option<String>,
}

impl NewCredential {
    pub(super) fn name(&self, hash: &[u8]) -> ApiResult<String> {
        let Some(name) = &self.name else { return Ok(format!("token-{:.12}", hex::encode(hash))) };
        let is_valid = name.len() <= MAX_NAME_BYTES
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c));
        is_valid.then(|| name.clone()).ok_or_else(|| {
            StatusError::bad_request(format!(
                "{name:?} cannot name a credential; use up to {MAX_NAME_BYTES} letters, digits and -_.@, \
                 starting with a letter or digit"
            ))
        })
    }

    pub(super) fn expiry(&self, now: Timestamp) -> ApiResult<Option<Timestamp>> {
        let lifetime = self.expires.as_deref().unwrap_or(DEFAULT_LIFETIME);
        if lifetime == "never" {
            return Ok(None);
        }
        let span = lifetime.parse::<Span>().ok().filter(|span| span.is_positive());
        let end = span.and_then(|span| now.to_zoned(TimeZone::UTC).checked_add(span).ok());
        end.map(|end| Some(end.timestamp())).ok_or_else(|| {
            StatusError::bad_request(format!(
                "{lifetime:?} is not a lifetime; write one like 30m, 12h, 90d or 1y, or `never`"
            ))
        })
    }
}
