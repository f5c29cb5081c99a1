//! Status conditions.

use serde::Deserialize;
use serde_json::Value;

/// What a status condition says. Its time and generation are filled in when it is written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Value")]
pub struct Condition {
    /// Such as `Ready`.
    pub type_: String,
    /// `None` is `Unknown`.
    pub status: Option<bool>,
    /// One word in CamelCase.
    pub reason: String,
    /// For people. Beyond 4 KiB the middle is cut out.
    pub message: String,
}

impl Condition {
    /// A condition that is `True` or `False`.
    pub fn new(
        type_: impl Into<String>,
        status: bool,
        reason: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        Self { status: Some(status), ..Self::unknown(type_, reason, message) }
    }

    /// A condition that is `Unknown`.
    pub fn unknown(type_: impl Into<String>, reason: impl Into<String>, message: impl Into<String>) -> Self {
        Self { type_: type_.into(), status: None, reason: reason.into(), message: message.into() }
    }

    pub fn is_true(&self) -> bool {
        self.status == Some(true)
    }

    /// The status as it is stored.
    pub fn status_text(&self) -> &'static str {
        match self.status {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        }
    }
}

/// Reads a stored condition. A missing or malformed field is empty, or `Unknown`.
impl From<Value> for Condition {
    fn from(stored: Value) -> Self {
        let text = |key| stored[key].as_str().unwrap_or_default();
        let status = match text("status") {
            "True" => Some(true),
            "False" => Some(false),
            _ => None,
        };
        Self { status, ..Self::unknown(text("type"), text("reason"), text("message")) }
    }
}
