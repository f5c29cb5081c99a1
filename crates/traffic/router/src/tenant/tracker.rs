//! Admits one tenant's requests, and drains or aborts those in flight.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use meitner_limits::{Admission, TenantLimits};
use meitner_tenancy::Scope;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::{
    sync::{CancellationToken, WaitForCancellationFuture},
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::{
    Core, InvokeError, Reason, SpanSink,
    metrics::Counters,
    proxy::Transfer,
    share::{Reservation, Share},
};

/// Each holds a connection to an instance, and no caller's connection bounds them.
const MAX_TRACKED_HANG_UPS: usize = 512;

pub(crate) struct RequestTracker {
    pub scope: Scope,
    pub limits: Arc<TenantLimits>,
    pub counters: Arc<Counters>,
    pub spans: Option<Arc<dyn SpanSink>>,
    pub body_memory: Arc<Share>,
    connections: Arc<Share>,
    in_flight: TaskTracker,
    abort: CancellationToken,
    hang_ups: Arc<Semaphore>,
    transfers: Mutex<HashMap<usize, Weak<Transfer>>>,
}

/// One request in flight.
pub(crate) struct RequestPermit {
    _connection: Option<Reservation>,
    _admission: Admission,
    _token: TaskTrackerToken,
}

pub(crate) fn removed() -> InvokeError {
    Reason::TenantUnavailable.because("the tenant is being removed, or the server is stopping")
}

impl RequestTracker {
    pub fn new(scope: Scope, core: &Core, counters: Arc<Counters>) -> Self {
        let settings = &core.settings;
        Self {
            limits: TenantLimits::of(&scope, &settings.default_limits),
            scope,
            counters,
            spans: settings.spans.clone(),
            body_memory: Share::new(&core.body_memory),
            connections: Share::new(&core.connections),
            in_flight: TaskTracker::new(),
            abort: CancellationToken::new(),
            hang_ups: Arc::new(Semaphore::new(MAX_TRACKED_HANG_UPS)),
            transfers: Mutex::default(),
        }
    }

    /// `is_public` if it came over a connection to the public listener.
    pub fn admit(&self, is_public: bool) -> Result<RequestPermit, InvokeError> {
        // The token comes first: a drain then either waits for this request or has refused it.
        let token = self.in_flight.token();
        if self.in_flight.is_closed() {
            return Err(removed().with_retry_after());
        }
        let over_share = || {
            Reason::TooManyConnections.because(
                "the tenant's calls hold half of the connections that others leave; end some, or add a replica",
            )
        };
        let connection = is_public.then(|| self.connections.take(1).ok_or_else(over_share)).transpose()?;
        Ok(RequestPermit { _connection: connection, _admission: self.limits.admit()?, _token: token })
    }

    /// A call whose caller has left still takes a file descriptor, so it counts as a connection.
    pub fn hang_up_permit(&self) -> Option<(OwnedSemaphorePermit, Reservation)> {
        let permit =
            Arc::clone(&self.hang_ups).try_acquire_owned().ok().filter(|_| !self.abort.is_cancelled())?;
        Some((permit, self.connections.take(1)?))
    }

    /// Admits no more, and waits for those in flight.
    pub async fn drain(&self) {
        self.in_flight.close();
        self.in_flight.wait().await;
    }

    /// Ends the requests in flight.
    pub fn abort(&self) {
        self.in_flight.close();
        self.abort.cancel();
        let transfers = std::mem::take(&mut *self.transfers.lock());
        transfers.values().filter_map(Weak::upgrade).for_each(|transfer| transfer.abort());
    }

    pub fn aborted(&self) -> WaitForCancellationFuture<'_> {
        self.abort.cancelled()
    }

    /// Returns the key for [`Self::remove_transfer`].
    pub fn add_transfer(&self, transfer: &Arc<Transfer>) -> usize {
        let key = Arc::as_ptr(transfer).addr();
        self.transfers.lock().insert(key, Arc::downgrade(transfer));
        if self.abort.is_cancelled() {
            transfer.abort();
        }
        key
    }

    pub fn remove_transfer(&self, key: usize) {
        self.transfers.lock().remove(&key);
    }
}
