//! What a user and an operator can see: `fn describe`, logs, metrics and traces.
#![allow(clippy::unwrap_used)]

mod describe;
mod health;
mod logs;
mod metrics;
mod traces;

const HELLO: &str = "def main(): return 'hello'";
