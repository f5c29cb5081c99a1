use std::fmt::Display;
use std::path::{Path, PathBuf};

use http::StatusCode;
use meitner_resources::Violation;
use serde_json::{Value, json};

use crate::kinds::Kind;

const DISK_FULL_REASON: &str = "InsufficientStorage";

/// Why the data folder or the store cannot be used. Each is one line that names the cure.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {}: {reason}", .path.display())]
    Unusable { path: PathBuf, reason: String },
    #[error("another Meitner server is using {}; stop it or choose another --data-dir", .0.display())]
    InUse(PathBuf),
    #[error("{} is damaged ({reason}) and was left as it is; restore it from a backup", .path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("{} has format {found}, and this Meitner reads up to {supported}; upgrade Meitner", .path.display())]
    NewerFormat { path: PathBuf, found: u32, supported: u32 },
    #[error("cannot make the API's certificate: {0}")]
    Certificate(String),
}

impl Error {
    pub(crate) fn unusable(path: &Path, reason: impl Display) -> Self {
        Self::Unusable { path: path.to_owned(), reason: reason.to_string() }
    }

    pub(crate) fn damaged(path: &Path, reason: impl Display) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.to_string().replace('\n', " ") }
    }

    pub(crate) fn check_format(path: &Path, found: u32, supported: u32) -> Result<(), Self> {
        if found > supported {
            return Err(Self::NewerFormat { path: path.to_owned(), found, supported });
        }
        Ok(())
    }
}

/// A refused request. As an axum response it is a Kubernetes `Status`.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct StatusError {
    pub code: StatusCode,
    pub message: String,
    reason: &'static str,
    details: Option<Box<Value>>,
}

pub(crate) type ApiResult<T> = Result<T, StatusError>;

impl StatusError {
    pub(crate) fn new(code: StatusCode, reason: &'static str, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), reason, details: None }
    }

    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "BadRequest", message)
    }

    pub(crate) fn unauthorized() -> Self {
        let message = "the token is missing, unknown, expired or revoked; use the kubeconfig in the data folder, \
                       or one from `meitner tenant kubeconfig`";
        Self::new(StatusCode::UNAUTHORIZED, "Unauthorized", message)
    }

    pub(crate) fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "Forbidden", message)
    }

    pub(crate) fn not_allowed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "MethodNotAllowed", message)
    }

    pub(crate) fn unsupported_media(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "UnsupportedMediaType", message)
    }

    pub(crate) fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "RequestEntityTooLarge", message)
    }

    pub(crate) fn expired(revision: i64) -> Self {
        let message = format!("too old resource version: {revision}; list again");
        Self::new(StatusCode::GONE, "Expired", message)
    }

    pub(crate) fn internal(cause: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "InternalError", format!("the store failed: {cause}"))
    }

    pub(crate) fn disk_full() -> Self {
        Self::new(StatusCode::INSUFFICIENT_STORAGE, DISK_FULL_REASON, crate::DISK_FULL)
    }

    /// Whether SQLite failed, as opposed to a request being refused.
    pub(crate) fn is_store_failure(&self) -> bool {
        self.code.is_server_error() && self.reason != DISK_FULL_REASON
    }

    pub(crate) fn no_such_path() -> Self {
        Self::new(StatusCode::NOT_FOUND, "NotFound", "the server could not find the requested resource")
    }

    // Clients match on the wording of the next three, so it is Kubernetes' own.
    pub(crate) fn not_found(kind: &Kind, name: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NotFound", format!("{kind} {name:?} not found")).about(kind, name)
    }

    pub(crate) fn already_exists(kind: &Kind, name: &str) -> Self {
        let message = format!("{kind} {name:?} already exists");
        Self::new(StatusCode::CONFLICT, "AlreadyExists", message).about(kind, name)
    }

    pub(crate) fn conflict(kind: &Kind, name: &str, why: &str) -> Self {
        let message = format!("Operation cannot be fulfilled on {kind} {name:?}: {why}");
        Self::new(StatusCode::CONFLICT, "Conflict", message).about(kind, name)
    }

    pub(crate) fn invalid(kind: &Kind, name: &str, violations: &[Violation]) -> Self {
        let shown = violations.get(..20).unwrap_or(violations);
        let message = format!("{} {name:?} is invalid: {}", kind.name, Violation::join(shown));
        let cause =
            |v: &Violation| json!({"reason": "FieldValueInvalid", "field": v.field, "message": v.message});
        let causes: Vec<_> = shown.iter().map(cause).collect();
        let details = json!({"name": name, "group": kind.group, "kind": kind.name, "causes": causes});
        let error = Self::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", message);
        Self { details: Some(Box::new(details)), ..error }
    }

    fn about(self, kind: &Kind, name: &str) -> Self {
        Self {
            details: Some(Box::new(json!({"name": name, "group": kind.group, "kind": kind.plural}))),
            ..self
        }
    }

    pub(crate) fn status(&self) -> Value {
        let mut status = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure",
            "message": self.message, "reason": self.reason, "code": self.code.as_u16(),
        });
        if let Some(details) = &self.details {
            status["details"] = Value::clone(details);
        }
        status
    }
}

impl From<rusqlite::Error> for StatusError {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::{DiskFull, SystemIoFailure};
        if matches!(error.sqlite_error_code(), Some(DiskFull | SystemIoFailure)) {
            let message = format!("the store failed: {error}; free some space on the data folder's disk");
            return Self::new(StatusCode::INSUFFICIENT_STORAGE, "InternalError", message);
        }
        Self::internal(error)
    }
}

/// For JSON that the store itself wrote.
impl From<serde_json::Error> for StatusError {
    fn from(error: serde_json::Error) -> Self {
        Self::internal(error)
    }
}

impl axum::response::IntoResponse for StatusError {
    fn into_response(self) -> axum::response::Response {
        (self.code, axum::Json(self.status())).into_response()
    }
}
