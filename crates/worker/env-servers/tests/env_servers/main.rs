//! Drives the real servers and build scripts over Unix sockets.
#![allow(clippy::unwrap_used)]

mod compiled;
mod contract;
mod forwarded;
mod hang_ups;
mod harness;
mod node;
mod node_results;
mod python;
mod python_imports;
mod python_threads;
mod relaying;
mod websockets;
