//! Time triggers, Kubernetes watch triggers and canary rollouts. Only the leader acts on them.
//!
//! Each tenant has one task that follows its objects, and one more for each trigger that can run.

mod canary;
mod conditions;
pub mod cron;
mod invoke;
mod reporter;
mod timer;
mod watch;
mod workers;

use std::sync::Arc;

pub use canary::{FollowerCalls, RolloutPeers};
use meitner_api_client::ApiClient;
use meitner_dispatch::Invoker;
use meitner_resources::{
    CanaryConfig, Function, HttpTrigger, KubernetesWatchTrigger, MessageQueueTrigger, TimeTrigger,
};
use meitner_tenancy::{BoxError, Feed, Scope, Snapshot, Stage, Subscriber};
use tokio_util::task::TaskTracker;

use crate::{conditions::NotReady, invoke::TriggerContext, workers::Workers};

/// The tenancy subscriber that runs the triggers.
#[derive(Clone)]
pub struct Triggers {
    pub invoker: Arc<dyn Invoker>,
    /// `None` where there are no other replicas.
    pub peers: Option<Arc<dyn RolloutPeers>>,
}

impl Subscriber for Triggers {
    /// The calls in flight.
    type State = TaskTracker;

    fn name(&self) -> &'static str {
        "triggers"
    }

    fn stage(&self) -> Stage {
        Stage::Routes
    }

    async fn onboard(&self, scope: Scope) -> Result<TaskTracker, BoxError> {
        // All are asked for first, so that they are listed concurrently.
        let feeds = (scope.feed(), scope.feed(), scope.feed(), scope.feed(), scope.feed(), scope.feed());
        // Boxed, as each future around it would hold a copy of its size for as long as the tenant lasts.
        let objects = Box::new(Objects {
            functions: Cached::start(feeds.0).await?,
            routes: Cached::start(feeds.1).await?,
            timers: Cached::start(feeds.2).await?,
            watches: Cached::start(feeds.3).await?,
            canaries: Cached::start(feeds.4).await?,
            queues: Cached::start(feeds.5).await?,
        });
        let in_flight = TaskTracker::new();
        let Self { invoker, peers } = self.clone();
        let context = TriggerContext { scope: scope.clone(), invoker, peers, in_flight: in_flight.clone() };
        scope.spawn(async move {
            tokio::select! {
                biased;
                () = context.scope.removed() => {}
                () = objects.reconcile(&context) => {}
            }
        });
        Ok(in_flight)
    }

    /// No call begins once the tenant is removed. Those in flight may finish, like any request.
    async fn offboard(&self, in_flight: &TaskTracker) {
        in_flight.close();
        in_flight.wait().await;
    }
}

struct Cached<K> {
    feed: Feed<K>,
    now: Arc<Snapshot<K>>,
}

impl<K: Send + Sync + 'static> Cached<K> {
    async fn start(mut feed: Feed<K>) -> Result<Self, BoxError> {
        Ok(Self { now: feed.next_or_error().await?, feed })
    }

    /// Returns the state before the change. Cancel-safe.
    async fn changed(&mut self) -> Arc<Snapshot<K>> {
        let next = self.feed.next().await;
        std::mem::replace(&mut self.now, next)
    }
}

struct Objects {
    functions: Cached<Function>,
    routes: Cached<HttpTrigger>,
    timers: Cached<TimeTrigger>,
    watches: Cached<KubernetesWatchTrigger>,
    canaries: Cached<CanaryConfig>,
    queues: Cached<MessageQueueTrigger>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stale {
    All,
    Timers,
    Watches,
    Canaries,
    Queues,
}

impl Objects {
    async fn reconcile(mut self: Box<Self>, context: &TriggerContext) {
        let (mut timers, mut watches, mut canaries) = (Workers::new(), Workers::new(), Workers::new());
        let mut stale = Stale::All;
        loop {
            let is_stale = |kind| stale == kind || stale == Stale::All;
            let functions = &self.functions.now;
            if is_stale(Stale::Timers) {
                timer::reconcile(context, &mut timers, &self.timers.now, functions);
            }
            if is_stale(Stale::Watches) {
                watch::reconcile(context, &mut watches, &self.watches.now, functions);
            }
            if is_stale(Stale::Canaries) {
                canary::reconcile(context, &mut canaries, &self.canaries.now, &self.routes.now, functions);
            }
            if is_stale(Stale::Queues) {
                report_queues(&context.scope, &self.queues.now);
            }
            stale = self.next_change().await;
        }
    }

    async fn next_change(&mut self) -> Stale {
        fn names(functions: &Snapshot<Function>) -> impl Iterator<Item = &Option<String>> {
            functions.iter().map(|function| &function.metadata.name)
        }
        loop {
            tokio::select! {
                // Only which functions exist matters here.
                before = self.functions.changed() => if names(&before).ne(names(&self.functions.now)) {
                    return Stale::All;
                },
                _ = self.routes.changed() => return Stale::Canaries,
                _ = self.timers.changed() => return Stale::Timers,
                _ = self.watches.changed() => return Stale::Watches,
                _ = self.canaries.changed() => return Stale::Canaries,
                _ = self.queues.changed() => return Stale::Queues,
            }
        }
    }
}

fn report_queues(scope: &Scope, triggers: &Snapshot<MessageQueueTrigger>) {
    const BINDING_READY: &str = "BindingReady";
    conditions::report_undecodable(scope, triggers, BINDING_READY);
    let message = "Meitner stores message-queue triggers but reads no queue, so this never fires; \
        run a consumer that calls the function through an HTTP trigger";
    for trigger in triggers.iter() {
        scope.report(&**trigger, NotReady::new("NotActedOn", message).conditions(BINDING_READY));
    }
}

fn api(scope: &Scope) -> ApiClient {
    ApiClient::new(scope.client(), std::time::Duration::from_secs(60))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_task_of_an_idle_tenant_is_small() {
        fn size<F>(_: impl Fn(Box<Objects>, &'static TriggerContext) -> F) -> usize {
            size_of::<F>()
        }
        let bytes = size(Objects::reconcile);
        assert!(bytes < 2048, "{bytes}");
    }
}
