#![allow(clippy::unwrap_used)]

mod election;
mod faults;
mod feeds;
mod lifecycle;
mod memory_api;
mod model;
mod probe;
mod scale;
mod status;
mod trouble;
mod world;
