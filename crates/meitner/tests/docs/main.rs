//! The manual: its links resolve, and its shell examples work as written. CONTRIBUTING.md has the conventions.
#![allow(clippy::unwrap_used)]

mod examples;
mod links;
mod markdown;

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
