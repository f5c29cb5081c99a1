#![allow(clippy::unwrap_used)]

mod canaries;
mod timers;
mod watches;
mod world;
