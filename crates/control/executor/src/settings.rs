//! What the operator can tune.

use std::time::Duration;

use meitner_limits::Limits;

#[derive(Clone, Debug)]
pub struct Settings {
    /// The limits of tenants that set none.
    pub default_limits: Limits,
    /// Pool instances over all tenants. No tenant gets more than half of what the others leave.
    pub max_instances: usize,
    /// Instances that may be starting at one time. No tenant gets more than half of what the others leave.
    pub concurrent_starts: usize,
    /// Calls that may wait for one function.
    pub queue_length: usize,
    /// How long a call waits for a busy instance.
    pub queue_timeout: Duration,
    /// How long a replaced instance may go on with its calls, if `functionTimeout` is shorter.
    pub drain_timeout: Duration,
    /// How long a new pool's first instance starts alone, as a call may be waiting for it.
    pub pool_head_start: Duration,
    /// How long after its last cold start a pool that grew shrinks back.
    pub pool_shrink_after: Duration,
    /// How often a follower tells the leader what it uses.
    pub report_interval: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            default_limits: Limits::default(),
            max_instances: 2000,
            concurrent_starts: 8,
            queue_length: 4096,
            queue_timeout: Duration::from_secs(60),
            drain_timeout: Duration::from_secs(360),
            pool_head_start: Duration::from_secs(2),
            pool_shrink_after: Duration::from_secs(60),
            report_interval: Duration::from_secs(2),
        }
    }
}
