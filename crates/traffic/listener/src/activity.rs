//! What one connection is waiting for. The connection writes it; the listener's sweep reads it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use futures::task::AtomicWaker;
use tokio::time::Instant;

/// A request body that comes more slowly than this, 16 kB a second, falls behind.
const STEADY_BYTES_PER_MILLISECOND: u64 = 16;

/// What the caller owes the connection. Ordered by how little is lost by closing it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wait {
    Request,
    Headers,
    Transfer,
}

/// The moment a wait began, in milliseconds of the connection's life plus one; zero while there is none.
#[derive(Default)]
pub(crate) struct Mark(AtomicU64);

impl Mark {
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
    holds: AtomicU32,
    idle: Mark,
    pub headers: Mark,
    pub request_body: Mark,
    /// By how many milliseconds the request body has fallen behind a steady one.
    arrears: AtomicU64,
    pub write: Mark,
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
            holds: AtomicU32::new(0),
            idle: Mark(AtomicU64::new(1)),
            headers: Mark::default(),
            request_body: Mark::default(),
            arrears: AtomicU64::new(0),
            write: Mark::default(),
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
    pub fn begin(&self, mark: &Mark) -> bool {
        let fresh = mark.get().is_none();
        if fresh {
            mark.0.store(self.stamp(Instant::now()), Relaxed);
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

    /// Ends the wait for more of a request body. The bytes make up for only as much of it as they are worth.
    pub fn received(&self, bytes: usize) {
        let waited = match self.request_body.get() {
            Some(since) => self.stamp(Instant::now()).saturating_sub(since),
            None if self.arrears.load(Relaxed) == 0 => return,
            None => 0,
        };
        let earned = bytes as u64 / STEADY_BYTES_PER_MILLISECOND;
        self.arrears.store(self.arrears.load(Relaxed).saturating_add(waited).saturating_sub(earned), Relaxed);
        self.request_body.clear();
    }

    pub fn end_request_body(&self) {
        self.request_body.clear();
        self.arrears.store(0, Relaxed);
    }

    pub fn arrears(&self) -> Duration {
        Duration::from_millis(self.arrears.load(Relaxed))
    }

    pub fn between_requests(&self) -> bool {
        self.holds.load(Acquire) == 0 && !self.upgraded.load(Relaxed)
    }

    /// What the connection has been waiting for and how long; `None` while the next move is the server's.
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
pub(crate) struct Hold(Arc<Activity>);

impl Hold {
    pub fn new(activity: &Arc<Activity>) -> Self {
        activity.holds.fetch_add(1, Relaxed);
        Self(activity.clone())
    }
}

impl std::ops::Deref for Hold {
    type Target = Activity;

    fn deref(&self) -> &Activity {
        &self.0
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.restart_idle();
        self.0.holds.fetch_sub(1, Release);
    }
}
