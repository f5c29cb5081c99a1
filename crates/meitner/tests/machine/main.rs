//! What holds for a server on one machine.
#![allow(clippy::unwrap_used)]

mod builds;
mod calls;
mod examples;
mod first_calls;
mod hang_ups;
mod private_indexes;
mod serving;
mod tenants;

const HELLO: &str = "def main(): return 'hello'";
/// The same for the binary environment, whose instances start fastest.
const HELLO_SCRIPT: &str = "printf hello";
