//! Time triggers.

mod ticks;

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, Method, uri::PathAndQuery};
use jiff::Timestamp;
use kube::ResourceExt;
use meitner_resources::{Function, TimeTrigger};
use meitner_tenancy::{Condition, Snapshot};
use ticks::Ticks;
use tokio::sync::watch;

use crate::{
    conditions::{self, DELIVERED, NotReady},
    cron::Schedule,
    invoke::{Call, TriggerContext},
    reporter::DeliveryReporter,
    workers::{Workers, next_term, term_ended},
};

const SCHEDULED: &str = "Scheduled";
/// Retries end this long before the next tick, which would otherwise be skipped.
const RETRY_MARGIN: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct Plan {
    trigger: Arc<TimeTrigger>,
    schedule: Schedule,
    method: Method,
}

impl Plan {
    fn of(trigger: &Arc<TimeTrigger>) -> Result<Self, NotReady> {
        let cron = &trigger.spec.cron;
        let invalid = |message| NotReady::new("InvalidCron", message);
        let schedule = Schedule::parse(cron).map_err(|error| invalid(error.to_string()))?;
        if schedule.next_after(Timestamp::now()).is_none() {
            return Err(invalid(format!("{cron:?} never fires; check its day and month")));
        }
        conditions::require_valid(&trigger.validate())?;
        conditions::require_one_function(&trigger.spec.function_ref)?;
        let method = trigger.method().to_ascii_uppercase().parse();
        let method = method.map_err(|_| NotReady::invalid("spec.method: must be a method such as POST"))?;
        if format!("/{}", trigger.subpath()).parse::<PathAndQuery>().is_err() {
            return Err(NotReady::invalid(
                "spec.subpath: must be a URL path; percent-encode spaces and the like",
            ));
        }
        Ok(Self { trigger: trigger.clone(), schedule, method })
    }

    fn call(&self, due: Timestamp) -> Call {
        let fields = [
            ("x-fission-timer-name", self.trigger.name_any()),
            ("x-meitner-scheduled-time", format!("{due:.0}")),
        ];
        let mut headers = HeaderMap::new();
        for (name, text) in fields {
            if let Ok(value) = HeaderValue::try_from(text) {
                headers.insert(name, value);
            }
        }
        let (function, path) = (self.trigger.spec.function_ref.name.clone(), self.trigger.subpath().into());
        Call { function, method: self.method.clone(), path, headers, ..Call::default() }
    }
}

pub(crate) fn reconcile(
    context: &TriggerContext,
    workers: &mut Workers<Plan>,
    triggers: &Snapshot<TimeTrigger>,
    functions: &Snapshot<Function>,
) {
    let (scope, mut wanted) = (&context.scope, Vec::new());
    conditions::report_undecodable(scope, triggers, SCHEDULED);
    for trigger in triggers.iter() {
        match Plan::of(trigger) {
            Ok(plan) => {
                let message = format!("fires at {:?}", trigger.spec.cron);
                let scheduled = Condition::new(SCHEDULED, true, "CronRegistered", message);
                let function = conditions::require_function(functions, &trigger.spec.function_ref.name);
                let delivered = trigger.status.condition(DELIVERED);
                scope.report(
                    &**trigger,
                    conditions::running(scheduled, &function, &trigger.metadata, delivered),
                );
                wanted.push((trigger.uid().unwrap_or_default(), plan));
            }
            Err(not_ready) => scope.report(&**trigger, not_ready.conditions(SCHEDULED)),
        }
    }
    workers.reconcile(scope, wanted, |plans| run(context.clone(), plans));
}

async fn run(context: TriggerContext, plans: watch::Receiver<Plan>) {
    let reporter = DeliveryReporter::new();
    tokio::select! {
        () = fire(&context, plans, &reporter) => {}
        () = reporter.run(|trigger, delivered| context.scope.report(trigger, [delivered])) => {}
    }
}

async fn fire(
    context: &TriggerContext,
    mut plans: watch::Receiver<Plan>,
    reporter: &DeliveryReporter<TimeTrigger>,
) {
    let leadership = context.scope.leadership();
    while next_term(&leadership, &plans).await {
        // Every tick up to this moment was for an earlier leader to fire, or fell before this onboarding.
        let mut ticks = Ticks::new(plans.borrow().schedule.clone(), Timestamp::now);
        loop {
            let plan = plans.borrow_and_update().clone();
            ticks.set_schedule(&plan.schedule);
            let due = tokio::select! {
                biased;
                () = leadership.lost() => break,
                changed = plans.changed() => if changed.is_ok() { continue } else { return },
                due = ticks.next() => due,
            };
            let next_tick = tokio::time::sleep(ticks.time_left().saturating_sub(RETRY_MARGIN));
            let give_up = async {
                tokio::select! {
                    () = next_tick => {}
                    () = term_ended(&leadership, &plans) => {}
                }
            };
            let delivered = context.deliver(&plan.trigger.name_any(), &plan.call(due), give_up).await;
            if let Some(delivered) = delivered {
                reporter.record(&plan.trigger, delivered);
            }
            ticks.skip_missed();
        }
    }
}
