//! What functions print.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub struct LogQuery {
    pub function: String,
    /// How many of the latest lines to start with.
    pub tail: usize,
    /// Go on with new lines, also of instances that start later.
    pub follow: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogLine {
    pub time: jiff::Timestamp,
    pub instance: String,
    pub text: String,
}

impl LogLine {
    /// A line that Meitner wrote, not the function.
    pub fn note(text: &str) -> Self {
        Self {
            time: jiff::Timestamp::now(),
            instance: "meitner".to_owned(),
            text: format!("meitner: {text}"),
        }
    }
}
