//! Reading a request: its address, query and body.

use std::time::Duration;

use axum::body::Body;
use http::Method;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::Deserialize;
use serde_json::Value;

use super::protobuf;
use crate::error::{ApiResult, StatusError};
use crate::kinds::{self, Category, Kind};
use crate::objects::{FieldValidation, Patch, Preconditions};
use crate::selector::Selector;
use crate::shape::{DELETE_OPTIONS, Shape};
use crate::store::Key;

const MAX_BODY_BYTES: usize = 3 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(120);

/// What a path names: an object, or a collection if the key's name is empty.
pub(super) struct Target {
    pub key: Key,
    pub status: bool,
}

impl Target {
    pub fn parse(segments: &[&str]) -> Option<Self> {
        let (group, rest) = match segments {
            ["api", "v1", rest @ ..] => ("", rest),
            ["apis", group, "v1", rest @ ..] => (*group, rest),
            _ => return None,
        };
        let (namespace, plural, rest) = match rest {
            ["namespaces", namespace, plural, rest @ ..] => (*namespace, plural, rest),
            [plural, rest @ ..] => ("", plural, rest),
            [] => return None,
        };
        let kind = kinds::find(group, plural)?;
        let (name, status) = match rest {
            [] => ("", false),
            [name] => (*name, false),
            [name, "status"] if kind.is_fission() => (*name, true),
            _ => return None,
        };
        let in_scope =
            if kind.namespaced { !namespace.is_empty() || name.is_empty() } else { namespace.is_empty() };
        in_scope.then(|| Self { key: Key::new(kind, namespace, name), status })
    }

    pub fn verb(&self, method: &Method, query: &Query) -> ApiResult<&'static str> {
        let Key { kind, namespace, name } = &self.key;
        let placed = !kind.namespaced || !namespace.is_empty();
        Ok(match (method.as_str(), name.is_empty()) {
            ("GET", true) if query.flag("watch") => "watch",
            ("GET", true) => "list",
            ("GET", false) => "get",
            _ if matches!(kind.category, Category::Absent) => {
                return Err(StatusError::not_allowed(format!(
                    "{kind} need a cluster, and this server runs without one"
                )));
            }
            ("POST", true) if placed => "create",
            ("PUT", false) => "update",
            ("PATCH", false) => "patch",
            ("DELETE", false) if !self.status => "delete",
            ("DELETE", true) if placed && **kind != kinds::NAMESPACES => "deletecollection",
            _ => return Err(StatusError::not_allowed(format!("{method} is not allowed at this address"))),
        })
    }
}

pub(super) struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(parts: &Parts) -> Self {
        Self(form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    /// Empty if absent.
    pub fn text(&self, name: &str) -> &str {
        self.0.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value)
    }

    pub fn flag(&self, name: &str) -> bool {
        !matches!(self.text(name).to_ascii_lowercase().as_str(), "" | "0" | "false")
    }

    /// Zero if absent.
    pub fn number(&self, name: &str) -> ApiResult<i64> {
        let text = self.text(name);
        let number = if text.is_empty() { Some(0) } else { text.parse().ok().filter(|number| *number >= 0) };
        number.ok_or_else(|| StatusError::bad_request(format!("{name} must be a whole number, not {text:?}")))
    }

    pub fn selector(&self, kind: &Kind) -> ApiResult<Selector> {
        Selector::parse(kind, self.text("labelSelector"), self.text("fieldSelector"))
    }

    pub fn dry_run(&self) -> ApiResult<bool> {
        is_dry_run(self.text("dryRun"))
    }

    pub fn field_validation(&self) -> ApiResult<FieldValidation> {
        match self.text("fieldValidation") {
            "Ignore" => Ok(FieldValidation::Ignore),
            "" | "Warn" => Ok(FieldValidation::Warn),
            "Strict" => Ok(FieldValidation::Strict),
            _ => Err(StatusError::bad_request("fieldValidation must be Ignore, Warn or Strict")),
        }
    }
}

fn is_dry_run(value: &str) -> ApiResult<bool> {
    match value {
        "" | "All" => Ok(value == "All"),
        _ => Err(StatusError::bad_request("dryRun must be All, or left out")),
    }
}

pub(super) struct Payload {
    media_type: String,
    bytes: bytes::Bytes,
}

impl Payload {
    pub async fn read(parts: &Parts, body: Body) -> ApiResult<Self> {
        let collected =
            tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, MAX_BODY_BYTES).collect()).await;
        let bytes = match collected.map_err(|_| StatusError::bad_request("the request body took too long"))? {
            Ok(collected) => collected.to_bytes(),
            Err(error) if error.is::<LengthLimitError>() => {
                return Err(StatusError::too_large(format!(
                    "a request body may have at most {MAX_BODY_BYTES} bytes"
                )));
            }
            Err(error) => {
                return Err(StatusError::bad_request(format!("cannot read the request body: {error}")));
            }
        };
        let content_type = parts.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let media_type = content_type.and_then(|value| value.split(';').next()).unwrap_or_default();
        Ok(Self { media_type: media_type.trim().to_ascii_lowercase(), bytes })
    }

    fn json(&self) -> ApiResult<Value> {
        let bytes = self.bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&self.bytes);
        serde_json::from_slice(bytes)
            .map_err(|error| StatusError::bad_request(format!("the body is not JSON: {error}")))
    }

    /// Protobuf is read only where there is a `shape` for it.
    pub fn decode(&self, shape: Option<Shape>) -> ApiResult<Value> {
        match (self.media_type.as_str(), shape) {
            ("" | "application/json", _) => self.json(),
            ("application/vnd.kubernetes.protobuf", Some(shape)) => protobuf::decode(&self.bytes, shape)
                .ok_or_else(|| StatusError::bad_request("the body is not valid Kubernetes protobuf")),
            (other, _) => {
                Err(StatusError::unsupported_media(format!("cannot read {other:?}; send application/json")))
            }
        }
    }

    pub fn object(&self, kind: &Kind) -> ApiResult<Value> {
        self.decode(if let Category::Core(shape) = kind.category { Some(shape) } else { None })
    }

    pub fn patch(&self, kind: &Kind) -> ApiResult<Patch> {
        let refusal = match self.media_type.as_str() {
            "application/merge-patch+json" => return self.json().map(Patch::Merge),
            "application/json-patch+json" => return self.json().map(Patch::Json),
            "application/strategic-merge-patch+json" if !kind.is_fission() => {
                return self.json().map(Patch::Strategic);
            }
            "application/apply-patch+yaml" => {
                "server-side apply needs a cluster; apply without --server-side"
            }
            _ => {
                "send application/merge-patch+json or application/json-patch+json (kubectl patch --type merge)"
            }
        };
        Err(StatusError::unsupported_media(refusal))
    }

    /// The preconditions, and whether it is a dry run.
    pub fn delete_options(&self) -> ApiResult<(Preconditions, bool)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct DeleteOptions {
            preconditions: Option<Preconditions>,
            dry_run: Option<Vec<String>>,
        }
        if self.bytes.is_empty() {
            return Ok(Default::default());
        }
        let options: DeleteOptions = serde_json::from_value(self.decode(Some(DELETE_OPTIONS))?)
            .map_err(|error| StatusError::bad_request(format!("cannot read the DeleteOptions: {error}")))?;
        let dry_run = is_dry_run(&options.dry_run.unwrap_or_default().concat())?;
        Ok((options.preconditions.unwrap_or_default(), dry_run))
    }
}
