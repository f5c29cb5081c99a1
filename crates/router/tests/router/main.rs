#![allow(clippy::unwrap_used)]

mod faults;
mod forwarding;
mod own_paths;
mod streams;
mod tenants;
mod wire;
mod world;
