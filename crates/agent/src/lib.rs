//! What happens inside an instance, be it a process or a pod: placing code and files, loading, building.

pub mod build_command;
pub mod enclosing;
pub mod pack;
pub mod place;
pub mod sandbox;

pub mod sidecar;
pub mod source;
pub mod specialize;
pub mod stderr;
pub mod unpack;
