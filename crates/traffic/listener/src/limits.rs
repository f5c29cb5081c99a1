use std::time::Duration;

use rustix::process::{Resource, getrlimit};

/// What one listener grants its callers.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Open connections, upgraded ones included. When full, the longest-idle one is evicted, or else one
    /// whose caller stalls or trickles a body; else one is closed after its next response. Default 10,000.
    pub max_connections: usize,
    /// It is also full once it holds one in this many of the file descriptors that the process may have.
    /// Default 3, as a proxied call needs a second connection and the rest of the server needs some too.
    pub descriptor_share: u64,
    /// For the TLS handshake, and from the first byte of a request to the end of its headers. Default 10 s.
    pub header_timeout: Duration,
    /// Between requests. Default 120 s, longer than clients keep theirs, so that they close first.
    pub idle_timeout: Duration,
    /// How long a caller may send nothing of a body that is being read, or take nothing of a response.
    /// Default 60 s.
    pub stall_timeout: Duration,
    /// The idle timeout during shutdown: a connection used this recently may have a request on its way.
    /// Default 500 ms.
    pub drain_linger: Duration,
    /// How long shutdown waits for requests in flight. Default 30 s.
    pub drain_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_connections: 10_000,
            descriptor_share: 3,
            header_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(120),
            stall_timeout: Duration::from_secs(60),
            drain_linger: Duration::from_millis(500),
            drain_timeout: Duration::from_secs(30),
        }
    }
}

impl Limits {
    /// How many connections fit. Asks the system each time, because `prlimit` can change the limit of a running process.
    pub fn capacity(&self) -> usize {
        let share =
            getrlimit(Resource::Nofile).current.and_then(|all| all.checked_div(self.descriptor_share));
        let share = share.and_then(|share| usize::try_from(share).ok()).unwrap_or(usize::MAX);
        self.max_connections.min(share.max(1))
    }

    /// Often enough that no timeout is overrun by more than a quarter.
    pub(crate) fn sweep_period(&self) -> Duration {
        let shortest = self.header_timeout.min(self.idle_timeout).min(self.stall_timeout);
        (shortest / 4).clamp(Duration::from_millis(5), Duration::from_secs(1))
    }
}
