//! Keeps callers that send a body slowly from holding a function's instances.
//!
//! A body is buffered before its call takes a lease. But a full-duplex caller waits for the response, and looks
//! the same as a slow one. So each function has a few permits for calls that keep an instance waiting.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, Sleep, sleep_until},
};

use crate::{
    share::Share,
    upstream::{ExchangeError, Upload},
};

/// For the buffered bodies of all tenants.
pub(crate) const BUFFER_POOL_BYTES: u64 = 128 << 20;
const MAX_BUFFERED_BYTES: usize = 1 << 20;
/// A call must have sent more to go ahead of its body, unless it looks like a stream.
const SMALL_BODY_BYTES: u64 = 8 * 1024;
/// Slow calls may fill so many of a function's instances.
const SLOW_INSTANCES: usize = 2;
/// A permit is a part of these, so that the number of permits can follow the function's edits.
const UNITS: u32 = 1 << 24;
const MIN_BYTES_PER_SECOND: u64 = 16_000;
/// How far a caller can get ahead of that rate, and so how long it can pause.
const MAX_CREDIT: Duration = Duration::from_secs(10);

/// One function's permits.
pub(crate) struct SlowCalls(Semaphore);

impl Default for SlowCalls {
    fn default() -> Self {
        Self(Semaphore::new(UNITS as usize))
    }
}

/// Follows one call's body until it has all come or the function answers.
pub(super) struct Pace<'a> {
    slow_calls: &'a SlowCalls,
    units: u32,
    permit: Option<SemaphorePermit<'a>>,
    /// How much longer the caller may keep the instance waiting without a permit.
    credit: Duration,
    credited_bytes: u64,
    waiting_since: Option<Instant>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl<'a> Pace<'a> {
    pub fn new(slow_calls: &'a SlowCalls, calls_per_instance: usize) -> Self {
        let permits = u32::try_from(calls_per_instance.saturating_mul(SLOW_INSTANCES)).unwrap_or(UNITS);
        Self {
            slow_calls,
            units: UNITS / permits.clamp(1, UNITS),
            permit: None,
            credit: Duration::ZERO,
            credited_bytes: 0,
            waiting_since: None,
            timer: None,
        }
    }

    /// Waits until the call may take a lease: its body has come, it has a permit, or its buffer is full.
    pub async fn buffer(
        &mut self,
        upload: &mut Upload,
        memory: &Arc<Share>,
        is_streaming: bool,
    ) -> Result<(), ExchangeError> {
        let slow_calls = self.slow_calls;
        let mut permit = pin!(slow_calls.0.acquire_many(self.units));
        let is_stream = upload.remaining().is_none_or(|length| is_streaming && length > SMALL_BODY_BYTES);
        poll_fn(|cx| {
            loop {
                upload.fill(cx)?;
                if upload.has_whole_body() {
                    return Poll::Ready(Ok(()));
                }
                if (is_stream || upload.received() > SMALL_BODY_BYTES)
                    && let Poll::Ready(permit) = permit.as_mut().poll(cx)
                {
                    self.permit = permit.ok();
                    return Poll::Ready(Ok(()));
                }
                if !upload.is_full() {
                    return Poll::Pending;
                }
                if !upload.grow(memory, MAX_BUFFERED_BYTES) {
                    return Poll::Ready(Ok(()));
                }
            }
        })
        .await
    }

    /// Ready if the caller has fallen behind and there is no permit for it. Call it after each advance.
    pub fn poll_too_slow(&mut self, cx: &mut Context<'_>, upload: &Upload) -> Poll<()> {
        if upload.has_whole_body() {
            self.permit = None;
            return Poll::Pending;
        }
        let (now, bytes) = (Instant::now(), upload.received() - self.credited_bytes);
        let earned = Duration::from_micros(bytes.saturating_mul(1_000_000) / MIN_BYTES_PER_SECOND);
        let waited = self.waiting_since.map_or(Duration::ZERO, |since| now - since);
        self.credit = (self.credit + earned).saturating_sub(waited).min(MAX_CREDIT);
        self.credited_bytes = upload.received();
        // Time that the instance takes to read is not held against the caller.
        self.waiting_since = upload.awaits_caller().then_some(now);
        if self.credit == MAX_CREDIT && upload.received() >= MAX_BUFFERED_BYTES as u64 {
            self.permit = None;
        }
        if self.permit.is_some() || self.waiting_since.is_none() {
            return Poll::Pending;
        }
        if !self.credit.is_zero() {
            let due = now + self.credit;
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(due)));
            timer.as_mut().reset(due);
            ready!(timer.as_mut().poll(cx));
        }
        self.permit = self.slow_calls.0.try_acquire_many(self.units).ok();
        if self.permit.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }
}
