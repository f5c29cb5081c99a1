//! Groups of tasks that end together, and the counts that show that they did.

use std::{
    any::Any,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use meitner_api_client::{BoxError, describe, shorten};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// A task stops at its next await, so only one that blocks its thread takes this long.
const END_TIMEOUT: Duration = Duration::from_secs(10);

/// A number that clones share.
#[derive(Clone, Default)]
pub(crate) struct Counter(Arc<AtomicU64>);

/// Counts as one until it is dropped.
pub(crate) struct Counted(Counter);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn increment(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn hold(&self) -> Counted {
        self.increment();
        Counted(self.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

/// Owns tasks. Stopping a group stops the groups made from it.
#[derive(Clone, Default)]
pub(crate) struct Tasks {
    pub stop: CancellationToken,
    pub running: Counter,
    tracker: TaskTracker,
}

impl Tasks {
    pub fn child(&self) -> Self {
        Self { stop: self.stop.child_token(), running: self.running.clone(), tracker: TaskTracker::new() }
    }

    /// Runs `task` until it ends or the group stops.
    pub fn spawn(&self, task: BoxFuture<'static, ()>) {
        if self.stop.is_cancelled() {
            return;
        }
        let stop = self.stop.clone();
        self.spawn_graceful(Box::pin(async move {
            tokio::select! {
                biased;
                () = stop.cancelled() => {}
                () = task => {}
            }
        }));
    }

    /// Runs a task that watches `stop` itself, because it has children to wait for.
    pub fn spawn_graceful(&self, task: BoxFuture<'static, ()>) {
        let counted = self.running.hold();
        self.tracker.spawn(async move {
            task.await;
            drop(counted);
        });
    }

    /// Stops the tasks and waits until they are gone.
    pub async fn end(&self) {
        self.stop.cancel();
        self.tracker.close();
        if tokio::time::timeout(END_TIMEOUT, self.tracker.wait()).await.is_err() {
            tracing::warn!(tasks = self.tracker.len(), "tasks block their threads and have not stopped yet");
        }
    }
}

/// Turns a panic into an error message.
pub(crate) async fn catch<T>(future: impl Future<Output = T>) -> Result<T, String> {
    AssertUnwindSafe(future).catch_unwind().await.map_err(|panic| panic_message(&*panic))
}

/// Turns an error or a panic into a message.
pub(crate) async fn catch_error<T>(future: impl Future<Output = Result<T, BoxError>>) -> Result<T, String> {
    catch(future).await?.map_err(|error| describe(&*error))
}

fn panic_message(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<&str>().copied().or_else(|| Some(panic.downcast_ref::<String>()?));
    shorten(format!("panicked: {}", text.unwrap_or("no message")))
}

/// Drops a subscriber's value, whose `Drop` may panic.
pub(crate) fn discard<T>(value: T) {
    if let Err(panic) = std::panic::catch_unwind(AssertUnwindSafe(|| drop(value))) {
        tracing::error!(error = ?panic_message(&*panic), "dropping a tenant's state failed");
    }
}
