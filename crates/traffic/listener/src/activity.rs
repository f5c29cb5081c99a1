//! What one connection is waiting for. The connection writes it; the listener's sweep reads it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use futures::task::AtomicWaker;
use tokio::time::Instant;

/// A request body that comes more slowly than this, 16 kB a second, falls behind.
const MIN_BYTES_PER_MILLISECOND: u64 = 16;

/// What the connection awaits from its caller. Ordered by how little is lost by closing it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wait {
    Request,
    Headers,
    Transfer,
}

/// The moment a wait began, in milliseconds since the connection opened, plus one; zero while there is none.
#[derive(Default)]
pub(crate) struct WaitStart(AtomicU64);

impl WaitStart {
    fn get(&self) -> Option<u64> {
        Some(self.0.load(Relaxed)).filter(|since| *since != 0)
    }

    pub fn clear(&self) {
        self.0.store(0, Relaxed);
    }
}

pub(crate) struct Activity {
    opened: Instant,
    /// Unfinished responses and request bodies.
    guards: AtomicU32,
    idle: WaitStart,
    pub headers: WaitStart,
    pub request_body: WaitStart,
    /// By how many milliseconds the request body has fallen behind the minimum rate.
    lag: AtomicU64,
    pub write: WaitStart,
    /// Whether the head being read has a Content-Length line.
    pub declares_length: AtomicBool,
    pub upgraded: AtomicBool,
    pub draining: AtomicBool,
    pub closed: AtomicBool,
    /// Who to tell of `closed` once an upgrade has moved the socket to other tasks.
    pub reader: AtomicWaker,
    pub writer: AtomicWaker,
}

impl Activity {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            opened: Instant::now(),
            guards: AtomicU32::new(0),
            idle: WaitStart(AtomicU64::new(1)),
            headers: WaitStart::default(),
            request_body: WaitStart::default(),
            lag: AtomicU64::new(0),
            write: WaitStart::default(),
            declares_length: AtomicBool::new(false),
            upgraded: AtomicBool::new(false),
            draining: AtomicBool::new(false),
            closed: AtomicBool::new(false),
            reader: AtomicWaker::new(),
            writer: AtomicWaker::new(),
        })
    }

    fn stamp(&self, now: Instant) -> u64 {
        u64::try_from(now.duration_since(self.opened).as_millis()).unwrap_or(u64::MAX).saturating_add(1)
    }

    /// Starts a wait unless it has begun already; says whether this call started it.
    pub fn begin(&self, start: &WaitStart) -> bool {
        let fresh = start.get().is_none();
        if fresh {
            start.0.store(self.stamp(Instant::now()), Relaxed);
        }
        fresh
    }

    fn restart_idle(&self) {
        self.idle.0.store(self.stamp(Instant::now()), Relaxed);
    }

    /// A response may still sit in the write buffer after its body was dropped, so this restarts idle time.
    pub fn wrote(&self) {
        if self.write.get().is_some() {
            self.restart_idle();
            self.write.clear();
        }
    }

    /// Ends the wait for more of a request body. The bytes reduce the lag by their time at the minimum rate.
    pub fn received(&self, bytes: usize) {
        let waited = match self.request_body.get() {
            Some(since) => self.stamp(Instant::now()).saturating_sub(since),
            None if self.lag.load(Relaxed) == 0 => return,
            None => 0,
        };
        let earned = bytes as u64 / MIN_BYTES_PER_MILLISECOND;
        self.lag.store(self.lag.load(Relaxed).saturating_add(waited).saturating_sub(earned), Relaxed);
        self.request_body.clear();
    }

    pub fn end_request_body(&self) {
        self.request_body.clear();
        self.lag.store(0, Relaxed);
    }

    pub fn lag(&self) -> Duration {
        Duration::from_millis(self.lag.load(Relaxed))
    }

    pub fn between_requests(&self) -> bool {
        self.guards.load(Acquire) == 0 && !self.upgraded.load(Relaxed)
    }

    /// What the connection has been waiting for and how long; `None` while it waits for the server.
    pub fn waiting(&self, now: Instant) -> Option<(Wait, Duration)> {
        let (wait, since) = if let Some(since) = self.write.get().or(self.request_body.get()) {
            (Wait::Transfer, since)
        } else if !self.between_requests() {
            return None;
        } else if let Some(since) = self.headers.get() {
            (Wait::Headers, since)
        } else {
            (Wait::Request, self.idle.get()?)
        };
        Some((wait, Duration::from_millis(self.stamp(now).saturating_sub(since))))
    }

    pub fn close(&self) {
        self.closed.store(true, Release);
        self.reader.wake();
        self.writer.wake();
    }
}

/// Keeps a connection from counting as idle.
pub(crate) struct BusyGuard(Arc<Activity>);

impl BusyGuard {
    pub fn new(activity: &Arc<Activity>) -> Self {
        activity.guards.fetch_add(1, Relaxed);
        Self(activity.clone())
    }
}

impl std::ops::Deref for BusyGuard {
    type Target = Activity;

    fn deref(&self) -> &Activity {
        &self.0
    }
}

impl Drop for BusyGuard {
    fn drop(&mut self) {
        self.0.restart_idle();
        self.0.guards.fetch_sub(1, Release);
    }
}
