//! Tenants' credentials on one machine.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CredentialView {
    pub name: String,
    /// `None` for one that version 0.1 issued.
    pub created: Option<Timestamp>,
    /// `None` for never.
    pub expires: Option<Timestamp>,
    /// By the server's clock.
    pub expired: bool,
}

/// Has no `Debug`, which would show the token.
#[derive(Serialize, Deserialize)]
pub struct IssuedCredential {
    pub credential: CredentialView,
    pub kubeconfig: String,
}
