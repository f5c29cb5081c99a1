//! Why a request failed, in a message of bounded length.

use std::{error::Error, fmt, time::Duration};

use serde_json::Value;

const MAX_MESSAGE_BYTES: usize = 4096;

/// Any error.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// Why a request to the resource API failed. It never quotes an object, which may be a Secret.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ApiError {
    /// The HTTP status, if the server answered.
    pub code: Option<u16>,
    /// The server's message, or what kept it from answering.
    pub message: String,
    /// The innermost cause, if the server was not reached.
    pub root_cause: Option<String>,
    /// How long the server asked to be left alone.
    pub retry_after: Duration,
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            Some(code) => f.write_str(&shorten(format!("the API server answered {code}: {}", self.message))),
            None => f.write_str(&self.message),
        }
    }
}

impl Error for ApiError {}

impl ApiError {
    pub fn other(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    pub fn malformed(what: &str) -> Self {
        Self::other(format!("the API server sent a malformed {what}"))
    }

    pub fn transport(error: &dyn Error) -> Self {
        let root_cause = Some(causes(error).last().map_or_else(|| error.to_string(), ToString::to_string));
        Self { root_cause, ..Self::other(format!("cannot reach the API server: {}", describe(error))) }
    }

    pub fn timeout(after: Duration) -> Self {
        let root_cause = Some(format!("no answer in {} s", after.as_secs()));
        Self { root_cause, ..Self::other(format!("the API server did not answer within {after:?}")) }
    }

    /// Reads a `Status` object, or the plain text that a proxy sends in its place.
    pub fn from_status(code: Option<u16>, body: &[u8]) -> Self {
        let (code, message) = match serde_json::from_slice::<Value>(body) {
            Ok(status) => (
                code.or_else(|| status["code"].as_u64()?.try_into().ok()),
                status["message"].as_str().unwrap_or_default().to_owned(),
            ),
            Err(_) => (code, shorten(String::from_utf8_lossy(body).trim().to_owned())),
        };
        Self { code, ..Self::other(if message.is_empty() { "no reason given" } else { &message }) }
    }

    pub fn is(&self, code: u16) -> bool {
        self.code == Some(code)
    }
}

/// Turns the failures with these codes into `None`.
pub fn tolerate<T, E: AsRef<ApiError>>(result: Result<T, E>, codes: &[u16]) -> Result<Option<T>, E> {
    match result {
        Err(error) if codes.iter().any(|code| error.as_ref().is(*code)) => Ok(None),
        other => other.map(Some),
    }
}

impl AsRef<Self> for ApiError {
    fn as_ref(&self) -> &Self {
        self
    }
}

fn causes(error: &dyn Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(error.source(), |&cause| cause.source()).take(8)
}

/// An error with its causes.
pub fn describe(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in causes(error) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    shorten(text)
}

/// Cuts the middle out of a long message: a traceback has its cause at the end.
pub fn shorten(text: String) -> String {
    const GAP: &str = " [...] ";
    if text.len() <= MAX_MESSAGE_BYTES {
        return text;
    }
    let half = (MAX_MESSAGE_BYTES - GAP.len()) / 2;
    let (head, tail) = (text.floor_char_boundary(half), text.ceil_char_boundary(text.len() - half));
    format!("{}{GAP}{}", &text[..head], &text[tail..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_keeps_both_ends() {
        let short = shorten(format!("start{}end", "é€".repeat(9000)));
        assert!(short.len() <= MAX_MESSAGE_BYTES);
        assert!(short.starts_with("start") && short.ends_with("end"));
    }
}
