//! A function's files: packing, unpacking, placing them for an instance, and the command that builds them.

pub mod build_command;
pub mod enclosing;
pub mod files;
pub mod meter;
pub mod pack;
pub mod place;
pub mod source;
pub mod unpack;
