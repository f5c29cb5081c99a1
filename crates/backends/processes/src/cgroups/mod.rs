//! The cgroups below the server's own, which share out memory, processor and processes.
//!
//! ```text
//! all tenants ─┬─ a tenant ─┬─ its supervisors and zygote
//!              │            ├─ an instance
//!              │            └─ a build
//!              └─ another
//! ```
//!
//! A tenant has a group only while it has processes. All but [`Tree::wake`] and the drops may block.

mod group;
mod latency;
mod own;
mod program;
mod shares;
mod systemd;
mod tenant;
mod tree;

pub use program::{ProgramGroup, ProgramLimits, Shortage};
pub use tenant::{TenantGroup, TenantShare};
pub use tree::Tree;
