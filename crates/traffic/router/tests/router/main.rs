#![allow(clippy::unwrap_used)]

mod claims;
mod faults;
mod forwarding;
mod own_paths;
mod precedence;
mod streams;
mod tenants;
mod wire;
mod world;
