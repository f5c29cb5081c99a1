//! Kubernetes watch triggers.

mod kinds;

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Method, header};
use kube::{ResourceExt, core::ApiResource};
use meitner_resources::{Function, KubernetesWatchTrigger};
use meitner_tenancy::{ApiError, Backoff, Condition, EventType, Snapshot, Watched};
use tokio::sync::{mpsc, watch};

use crate::{
    conditions::{self, DELIVERED, NotReady},
    invoke::{Call, TriggerContext},
    reporter::DeliveryReporter,
    workers::{Workers, next_term, term_ended},
};

const SUBSCRIBED: &str = "Subscribed";
const START_FAILED: &str = "WatchStartFailed";
/// While this many events wait, the watch is not read.
const QUEUE: usize = 32;

#[derive(Clone)]
pub(crate) struct Plan {
    trigger: Arc<KubernetesWatchTrigger>,
    resource: Arc<ApiResource>,
    selector: String,
    function: Result<(), NotReady>,
}

impl Plan {
    fn of(trigger: &Arc<KubernetesWatchTrigger>, functions: &Snapshot<Function>) -> Result<Self, NotReady> {
        let spec = &trigger.spec;
        conditions::require_valid(&trigger.validate())?;
        conditions::require_one_function(&spec.function_ref)?;
        let resource =
            kinds::find(&spec.type_).ok_or_else(|| NotReady::invalid("spec.type: is not a kind"))?;
        let labels: Vec<_> =
            spec.label_selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let function = conditions::require_function(functions, &spec.function_ref.name);
        Ok(Self { trigger: trigger.clone(), resource: resource.into(), selector: labels.join(","), function })
    }

    fn call(&self, Event { event_type, json }: Event) -> Call {
        let mut headers = HeaderMap::new();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert("x-kubernetes-event-type", HeaderValue::from_static(event_type.as_str()));
        if let Ok(kind) = HeaderValue::try_from(&self.resource.kind) {
            headers.insert("x-kubernetes-object-type", kind);
        }
        let function = self.trigger.spec.function_ref.name.clone();
        Call { function, method: Method::POST, path: String::new(), headers, body: json.into() }
    }
}

struct Event {
    event_type: EventType,
    json: String,
}

pub(crate) fn reconcile(
    context: &TriggerContext,
    workers: &mut Workers<Plan>,
    triggers: &Snapshot<KubernetesWatchTrigger>,
    functions: &Snapshot<Function>,
) {
    let (scope, mut wanted) = (&context.scope, Vec::new());
    conditions::report_undecodable(scope, triggers, SUBSCRIBED);
    for trigger in triggers.iter() {
        match Plan::of(trigger, functions) {
            Ok(plan) => {
                // Only an edit of what is watched starts a new watch, with its replay.
                let uid = trigger.uid().unwrap_or_default();
                wanted.push((format!("{uid} {} {}", plan.resource.kind, plan.selector), plan));
            }
            Err(not_ready) => scope.report(&**trigger, not_ready.conditions(SUBSCRIBED)),
        }
    }
    workers.reconcile(scope, wanted, |plans| {
        Worker { context: context.clone(), plans, reporter: DeliveryReporter::new() }.run()
    });
}

struct Worker {
    context: TriggerContext,
    plans: watch::Receiver<Plan>,
    reporter: DeliveryReporter<KubernetesWatchTrigger>,
}

impl Worker {
    async fn run(self) {
        let scope = &self.context.scope;
        tokio::select! {
            () = self.work() => {}
            () = self.reporter.run(|trigger, delivered| scope.report(trigger, [delivered])) => {}
        }
    }

    async fn work(&self) {
        let leadership = self.context.scope.leadership();
        while next_term(&leadership, &self.plans).await {
            let (queue, events) = mpsc::channel(QUEUE);
            let health = watch::Sender::new(None);
            let reading = async {
                tokio::select! {
                    biased;
                    () = term_ended(&leadership, &self.plans) => {}
                    () = self.read(queue, &health) => {}
                    () = self.report(health.subscribe()) => {}
                }
            };
            tokio::join!(reading, self.deliver(events));
        }
    }

    async fn read(&self, queue: mpsc::Sender<Event>, health: &watch::Sender<Option<Result<(), NotReady>>>) {
        let Plan { resource, selector, .. } = self.plans.borrow().clone();
        let (scope, plural) = (&self.context.scope, &resource.plural);
        let set_health = |state| drop(health.send_replace(Some(state)));
        let mut backoff = Backoff::default();
        loop {
            match kinds::can_exist(scope, &resource).await {
                Ok(true) => break,
                Ok(false) => {
                    let message = format!(
                        "this server runs without a cluster and has no {plural}, so this trigger will \
                        never fire; run Meitner on Kubernetes to watch them"
                    );
                    set_health(Err(NotReady::new("KindNotServed", message)));
                    return std::future::pending().await;
                }
                Err(error) => {
                    set_health(Err(NotReady::new(START_FAILED, format!("cannot look up {plural}: {error}"))));
                    backoff.wait().await;
                }
            }
        }
        let mut events = scope.watch_events(&resource, selector.as_str());
        while let Ok(permit) = queue.reserve().await {
            match events.next().await {
                Watched::Connected => set_health(Ok(())),
                Watched::Failed(error) => set_health(Err(watch_failed(plural, &error))),
                Watched::Event(event) => {
                    permit.send(Event { event_type: event.event_type, json: format!("{:#}", event.object) });
                }
            }
        }
    }

    async fn report(&self, mut health: watch::Receiver<Option<Result<(), NotReady>>>) {
        let mut plans = self.plans.clone();
        loop {
            let Plan { trigger, resource, function, .. } = plans.borrow_and_update().clone();
            let state = health.borrow_and_update().clone();
            match state {
                Some(Ok(())) => {
                    let own =
                        Condition::new(SUBSCRIBED, true, SUBSCRIBED, format!("watching {}", resource.plural));
                    let delivered = trigger.status.condition(DELIVERED);
                    let conditions = conditions::running(own, &function, &trigger.metadata, delivered);
                    self.context.scope.report(&*trigger, conditions);
                }
                Some(Err(not_ready)) => {
                    self.context.scope.report(&*trigger, not_ready.conditions(SUBSCRIBED))
                }
                None => {}
            }
            let changed = tokio::select! {
                changed = plans.changed() => changed,
                changed = health.changed() => changed,
            };
            if changed.is_err() {
                return;
            }
        }
    }

    /// Ends with the reader, after the call in flight.
    async fn deliver(&self, mut events: mpsc::Receiver<Event>) {
        let (leadership, mut plans) = (self.context.scope.leadership(), self.plans.clone());
        while let Some(event) = events.recv().await {
            // Events wait for a function that is still to be made.
            let plan = tokio::select! {
                biased;
                () = term_ended(&leadership, &self.plans) => None,
                plan = plans.wait_for(|plan| plan.function.is_ok()) => plan.ok().map(|plan| plan.clone()),
            };
            let Some(plan) = plan.filter(|_| !events.is_closed()) else { return };
            let (name, call) = (plan.trigger.name_any(), plan.call(event));
            if let Some(delivered) =
                self.context.deliver(&name, &call, term_ended(&leadership, &self.plans)).await
            {
                self.reporter.record(&plan.trigger, delivered);
            }
        }
    }
}

fn watch_failed(plural: &str, error: &ApiError) -> NotReady {
    let cure = match error.code {
        Some(401 | 403) => format!("let Meitner's service account list and watch {plural} in this namespace"),
        _ => "it is being retried".to_owned(),
    };
    NotReady::new(START_FAILED, format!("cannot watch {plural}: {error}; {cure}"))
}
