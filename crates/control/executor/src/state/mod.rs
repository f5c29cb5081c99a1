//! What should run for a tenant. Each state machine takes events and the time, and returns actions. No I/O.

pub mod budget;
pub mod follower;
pub mod function;
pub mod health;
pub mod leader;
pub mod pool;
pub mod quota;
pub mod status_hold;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use parking_lot::Mutex;

/// The latest words of a slow step.
pub type ProgressText = Arc<Mutex<Option<String>>>;

/// Failures in a row that make a crash loop.
const CRASH_LOOP: u32 = 3;

/// Only the leader starts and stops instances and writes conditions. A follower borrows the leader's instances.
pub enum Role {
    /// It stays the leader while the API server is away, as no other replica can take over then.
    Leader(leader::Leader),
    Follower(follower::Follower),
}

impl Role {
    pub fn is_leader(&self) -> bool {
        matches!(self, Self::Leader(_))
    }
}
