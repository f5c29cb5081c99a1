//! The control API: what the CLI and the console ask of a server beyond the resource API.
//!
//! | Route, under [`base_path`] | Answer |
//! |---|---|
//! | `GET /version` | [`Version`] |
//! | `GET /problems` | Texts: what is wrong with the server itself, each with its cure |
//! | `GET /tenants` | [`TenantView`]s that the caller may see |
//! | `GET /explain?method=&url=` | [`Explanation`] |
//! | `GET /tenants/T` | [`TenantView`] |
//! | `GET /tenants/T/activity` | [`Activity`] |
//! | `GET /tenants/T/credentials` | [`CredentialView`]s |
//! | `POST /tenants/T/credentials?name=&expires=` | A kubeconfig. With `format=json`, [`IssuedCredential`] |
//! | `DELETE /tenants/T/credentials/NAME` | Revokes it. Without `/NAME`, all of them |
//! | `POST /tenants/T/functions/F/prepare?generation=` | [`Prepared`], once its code has loaded or failed to |
//! | `POST /tenants/T/functions/F/invoke` | The body of the answer; see [`Call`] and [`Answer`] |
//! | `GET /tenants/T/functions/F/logs?tail=&follow=` | [`LogEntry`] lines |
//! | `GET /tenants/T/functions/F/diagnosis` | [`Link`]s |
//! | `GET /tenants/T/packages/P/log` | The running build's output until it ends; 404 if none runs |
//! | `GET`, `POST /tenants/T/archives` | [`StoredArchive`]s; stores the body |
//! | `GET`, `DELETE /tenants/T/archives/ID` | Its bytes; deletes it |
//! | `GET`, `POST`, `DELETE /orphans?namespace=&force=` | [`Orphans`]; attaches them; purges them. Operator only |
//!
//! Failures are [`ErrorBody`] documents.

mod credentials;
mod invoke;
mod views;

pub use credentials::{CredentialView, IssuedCredential};
pub use invoke::{ANSWER_HEADER, Answer, CALL_HEADER, Call, decode_header, encode_header};
use serde::{Deserialize, Serialize};
pub use views::*;

/// The namespace that the chart is usually installed in.
pub const DEFAULT_NAMESPACE: &str = "meitner";
/// Carries a ServiceAccount token, because the API server's proxy drops `Authorization`.
pub const TOKEN_HEADER: &str = "x-meitner-token";
pub const TOKEN_AUDIENCE: &str = "meitner";
/// Whoever may get a token of this ServiceAccount in Meitner's namespace may act for all tenants.
pub const OPERATOR_ACCOUNT: &str = "meitner-operator";

/// The source of a tenant that the server's `--tenant` flag lists.
pub const SOURCE_FLAG: &str = "--tenant";

/// Where the resource API serves the control API: its service proxy, on one machine too.
pub fn base_path(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/services/https:meitner:control/proxy/v1")
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}

pub fn not_a_tenant(namespace: &str) -> String {
    format!(
        "namespace {namespace} is not a tenant, so nothing in it runs. The operator can make it one: meitner tenant enable {namespace}"
    )
}
