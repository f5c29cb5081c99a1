//! Keeps a trigger's `Delivered` condition without a write for each call.

use std::{sync::Arc, time::Duration};

use kube::Resource;
use meitner_tenancy::Condition;
use tokio::{sync::watch, time::Instant};

/// A failure is reported no sooner than this after the call before it was, and not if a success follows by then.
const DEBOUNCE: Duration = Duration::from_secs(10);

/// The last call, and the trigger as it was then.
pub(crate) struct DeliveryReporter<K>(watch::Sender<Option<(Arc<K>, Condition)>>);

impl<K: Resource> DeliveryReporter<K> {
    pub fn new() -> Self {
        Self(watch::Sender::new(None))
    }

    pub fn record(&self, trigger: &Arc<K>, delivered: Condition) {
        self.0.send_replace(Some((trigger.clone(), delivered)));
    }

    /// Never ends. Only a change is written, so there are at most two writes in each [`DEBOUNCE`].
    pub async fn run(&self, report: impl Fn(&K, Condition)) {
        let (mut calls, mut generation, mut debounce_until) = (self.0.subscribe(), None, Instant::now());
        calls.mark_changed();
        while calls.changed().await.is_ok() {
            let is_urgent = calls.wait_for(|call| {
                call.as_ref().is_none_or(|(trigger, delivered)| {
                    delivered.status == Some(true) || trigger.meta().generation != generation
                })
            });
            drop(tokio::time::timeout_at(debounce_until, is_urgent).await);
            let Some((trigger, delivered)) = calls.borrow_and_update().clone() else { continue };
            (generation, debounce_until) = (trigger.meta().generation, Instant::now() + DEBOUNCE);
            report(&trigger, delivered);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use meitner_resources::TimeTrigger;

    use super::*;

    /// The changes that are reported for one call a second, each with its second. `x` fails, with a new message.
    async fn changes(calls: &str) -> Vec<(u64, bool)> {
        let (reporter, trigger) = (DeliveryReporter::new(), Arc::new(TimeTrigger::default()));
        let (start, reports) = (Instant::now(), RefCell::new(Vec::new()));
        let calling = async {
            for (number, call) in calls.chars().enumerate() {
                let message = if call == 'x' { number.to_string() } else { String::new() };
                reporter.record(&trigger, Condition::new("Delivered", call != 'x', "", message));
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            tokio::time::sleep(DEBOUNCE * 2).await;
        };
        tokio::select! {
            () = calling => {}
            () = reporter.run(|_, it| reports.borrow_mut().push((start.elapsed().as_secs(), it))) => {}
        }
        let mut reports = reports.take();
        reports.dedup_by(|a, b| a.1 == b.1);
        reports.into_iter().map(|(second, it)| (second, it.status == Some(true))).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn lasting_failures_are_reported_and_no_pattern_costs_a_write_per_call() {
        assert_eq!(changes(&".x.".repeat(20)).await, [(0, true)]);
        assert_eq!(changes("..x").await, [(0, true), (11, false)]);
        assert_eq!(changes(&"x".repeat(15)).await, [(0, false), (10, false), (20, false)]);
        assert_eq!(changes("xxx.").await, [(0, false), (3, true)]);
    }
}
