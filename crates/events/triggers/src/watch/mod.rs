//! Kubernetes watch triggers.

mod kinds;

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Method, header};
use kube::{ResourceExt, core::ApiResource};
use meitner_resources::{Function, KubernetesWatchTrigger};
use meitner_tenancy::{ApiError, Backoff, Condition, EventType, Snapshot, Watched};
use tokio::sync::{mpsc, watch};

use crate::{
    conditions::{self, DELIVERED, Fault},
    deliveries::Deliveries,
    invoke::{Call, Caller},
    workers::{Workers, dismissed, is_dismissed},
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
    function: Result<(), Fault>,
}

impl Plan {
    fn of(trigger: &Arc<KubernetesWatchTrigger>, functions: &Snapshot<Function>) -> Result<Self, Fault> {
        let spec = &trigger.spec;
        conditions::require_valid(&trigger.validate())?;
        conditions::require_one_function(&spec.function_ref)?;
        let resource = kinds::find(&spec.type_).ok_or_else(|| Fault::invalid("spec.type: is not a kind"))?;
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
    caller: &Caller,
    workers: &mut Workers<Plan>,
    triggers: &Snapshot<KubernetesWatchTrigger>,
    functions: &Snapshot<Function>,
) {
    let (scope, mut wanted) = (&caller.scope, Vec::new());
    conditions::report_undecodable(scope, triggers, SUBSCRIBED);
    for trigger in triggers.iter() {
        match Plan::of(trigger, functions) {
            Ok(plan) => {
                // Only an edit of what is watched starts a new watch, with its replay.
                let uid = trigger.uid().unwrap_or_default();
                wanted.push((format!("{uid} {} {}", plan.resource.kind, plan.selector), plan));
            }
            Err(fault) => scope.report(&**trigger, fault.conditions(SUBSCRIBED)),
        }
    }
    workers.keep(scope, wanted, |plans| {
        Worker { caller: caller.clone(), plans, deliveries: Deliveries::new() }.run()
    });
}

struct Worker {
    caller: Caller,
    plans: watch::Receiver<Plan>,
    deliveries: Deliveries<KubernetesWatchTrigger>,
}

impl Worker {
    async fn run(self) {
        let scope = &self.caller.scope;
        tokio::select! {
            () = self.work() => {}
            () = self.deliveries.keep_reported(|trigger, delivered| scope.report(trigger, [delivered])) => {}
        }
    }

    async fn work(&self) {
        let leadership = self.caller.scope.leadership();
        while !is_dismissed(&self.plans) {
            tokio::select! {
                biased;
                () = dismissed(&self.plans) => return,
                () = leadership.acquired() => {}
            }
            let (queue, events) = mpsc::channel(QUEUE);
            let health = watch::Sender::new(None);
            let reading = async {
                tokio::select! {
                    biased;
                    () = self.term_ended() => {}
                    () = self.read(queue, &health) => {}
                    () = self.report(health.subscribe()) => {}
                }
            };
            tokio::join!(reading, self.deliver(events));
        }
    }

    async fn term_ended(&self) {
        let leadership = self.caller.scope.leadership();
        tokio::select! {
            () = dismissed(&self.plans) => {}
            () = leadership.lost() => {}
        }
    }

    async fn read(&self, queue: mpsc::Sender<Event>, health: &watch::Sender<Option<Result<(), Fault>>>) {
        let Plan { resource, selector, .. } = self.plans.borrow().clone();
        let (scope, plural) = (&self.caller.scope, &resource.plural);
        let tell = |news| drop(health.send_replace(Some(news)));
        let mut backoff = Backoff::default();
        loop {
            match kinds::can_exist(scope, &resource).await {
                Ok(true) => break,
                Ok(false) => {
                    let message = format!(
                        "this server runs without a cluster and has no {plural}, so this trigger will \
                        never fire; run Meitner on Kubernetes to watch them"
                    );
                    tell(Err(Fault::new("KindNotServed", message)));
                    return std::future::pending().await;
                }
                Err(error) => {
                    tell(Err(Fault::new(START_FAILED, format!("cannot look up {plural}: {error}"))));
                    backoff.wait().await;
                }
            }
        }
        let mut events = scope.watch_events(&resource, selector);
        while let Ok(place) = queue.reserve().await {
            match events.next().await {
                Watched::Connected => tell(Ok(())),
                Watched::Failed(error) => tell(Err(broken(plural, &error))),
                Watched::Event(event) => {
                    place.send(Event { event_type: event.event_type, json: format!("{:#}", event.object) });
                }
            }
        }
    }

    async fn report(&self, mut health: watch::Receiver<Option<Result<(), Fault>>>) {
        let mut plans = self.plans.clone();
        loop {
            let Plan { trigger, resource, function, .. } = plans.borrow_and_update().clone();
            let news = health.borrow_and_update().clone();
            match news {
                Some(Ok(())) => {
                    let own =
                        Condition::new(SUBSCRIBED, true, SUBSCRIBED, format!("watching {}", resource.plural));
                    let delivered = trigger.status.condition(DELIVERED);
                    let conditions = conditions::running(own, &function, &trigger.metadata, delivered);
                    self.caller.scope.report(&*trigger, conditions);
                }
                Some(Err(fault)) => self.caller.scope.report(&*trigger, fault.conditions(SUBSCRIBED)),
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
        let mut plans = self.plans.clone();
        while let Some(event) = events.recv().await {
            // Events wait for a function that is still to be made.
            let plan = tokio::select! {
                biased;
                () = self.term_ended() => None,
                plan = plans.wait_for(|plan| plan.function.is_ok()) => plan.ok().map(|plan| plan.clone()),
            };
            let Some(plan) = plan.filter(|_| !events.is_closed()) else { return };
            let (name, call) = (plan.trigger.name_any(), plan.call(event));
            if let Some(delivered) = self.caller.deliver(&name, &call, self.term_ended()).await {
                self.deliveries.note(&plan.trigger, delivered);
            }
        }
    }
}

fn broken(plural: &str, error: &ApiError) -> Fault {
    let cure = match error.code {
        Some(401 | 403) => format!("let Meitner's service account list and watch {plural} in this namespace"),
        _ => "it is being retried".to_owned(),
    };
    Fault::new(START_FAILED, format!("cannot watch {plural}: {error}; {cure}"))
}
