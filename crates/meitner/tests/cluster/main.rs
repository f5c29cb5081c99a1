//! The chart on a real cluster: `cargo xtask cluster test`, or see "Test it" in docs/kubernetes.md.
//!
//! Each test can run alone, and in any order. Tests start in the order of their names, which are chosen so that
//! the watch scope changes only twice, and the test that leaves 200 namespaces to delete comes last.
#![allow(clippy::unwrap_used)]

mod access;
mod builds;
mod chart;
mod faults;
mod lifecycle;
mod restarts;
mod strangers;
mod support;
mod urls;
mod watches;
