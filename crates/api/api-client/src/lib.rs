//! The client of the resource API, on plain JSON so that unknown fields pass through.
//! Unlike kube's typed calls, each request has a timeout, and no response body is ever logged.

mod client;
mod condition;
mod error;
mod transport;

pub use client::{ApiClient, collection_path, object_path, segment};
pub use condition::Condition;
pub use error::{ApiError, BoxError, describe, shorten, tolerate};
pub use transport::{Transport, client, is_loopback, transport};
