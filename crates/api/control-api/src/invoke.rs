//! A call and its answer travel in headers of their own, since the API server's proxy
//! drops some headers and rewrites HTML.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub const CALL_HEADER: &str = "x-meitner-call";
pub const ANSWER_HEADER: &str = "x-meitner-answer";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Call {
    pub method: String,
    /// The path that the function sees, with the query.
    pub path: String,
    #[serde(default)]
    pub headers: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    /// Why the platform, not the function, answered.
    pub cause: Option<String>,
}

/// JSON in base64.
pub fn encode_header(value: &impl Serialize) -> String {
    BASE64_STANDARD.encode(serde_json::to_vec(value).unwrap_or_default())
}

pub fn decode_header<T: DeserializeOwned>(header: &[u8]) -> Option<T> {
    serde_json::from_slice(&BASE64_STANDARD.decode(header).ok()?).ok()
}
