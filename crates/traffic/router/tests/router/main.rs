#![allow(clippy::unwrap_used)]

mod claims;
mod faults;
mod forwarding;
mod own_paths;
mod precedence;
mod slow_bodies;
mod streams;
mod tenants;
mod wire;
mod world;
