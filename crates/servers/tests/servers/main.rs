//! Drives the real servers and build scripts over Unix sockets.
#![allow(clippy::unwrap_used)]

mod compiled;
mod contract;
mod harness;
mod node;
mod python;
