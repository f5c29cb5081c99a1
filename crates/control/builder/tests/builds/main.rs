//! The builder with real tenancy, the local API server and a real archive store.

#![allow(clippy::unwrap_used)]

mod fake_backend;
mod lifecycle;
mod packages;
mod sharing;
mod world;
