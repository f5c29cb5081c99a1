//! One task for each trigger, kept through the edits that it can take while it runs.

use std::collections::HashMap;

use meitner_tenancy::{Leadership, Scope};
use tokio::sync::watch;

/// A worker reads its latest plan from a channel, and must end when that closes.
pub(crate) struct Workers<P>(HashMap<String, watch::Sender<P>>);

impl<P> Workers<P> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// Starts a worker for each new key, hands the others their plan, and stops the rest.
    pub fn reconcile<F>(
        &mut self,
        scope: &Scope,
        wanted: Vec<(String, P)>,
        work: impl Fn(watch::Receiver<P>) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut before = std::mem::take(&mut self.0);
        for (key, plan) in wanted {
            let sender = if let Some(sender) = before.remove(&key) {
                sender.send_replace(plan);
                sender
            } else {
                let (sender, plans) = watch::channel(plan);
                scope.spawn(work(plans));
                sender
            };
            self.0.insert(key, sender);
        }
    }
}

/// Waits until this replica leads. False if the worker is stopped first.
pub(crate) async fn next_term<P>(leadership: &Leadership, plans: &watch::Receiver<P>) -> bool {
    tokio::select! {
        biased;
        () = stopped(plans) => false,
        () = leadership.acquired() => plans.has_changed().is_ok(),
    }
}

/// Waits until this replica no longer leads, or the worker is stopped.
pub(crate) async fn term_ended<P>(leadership: &Leadership, plans: &watch::Receiver<P>) {
    tokio::select! { () = stopped(plans) => (), () = leadership.lost() => () }
}

pub(crate) async fn stopped<P>(plans: &watch::Receiver<P>) {
    let mut plans = plans.clone();
    while plans.changed().await.is_ok() {}
}
