//! The builder with real tenancy, the embedded API and a real archive store.

#![allow(clippy::unwrap_used)]

mod lifecycle;
mod packages;
mod sharing;
mod workshop;
mod world;
