//! The executor with real tenancy on the local API server, over a runtime in memory.
#![allow(clippy::unwrap_used)]

mod calls;
mod changes;
mod deployments;
mod health;
mod limits;
mod machine;
mod replicas;
mod world;
