//! On one machine, tells each route that asks for an Ingress or HTTPRoute that it gets none.

use meitner_resources::HttpTrigger;
use meitner_tenancy::{BoxError, Condition, Scope, Stage, Subscriber};

const EXPOSED: &str = "Exposed";

pub struct NoExposure;

impl Subscriber for NoExposure {
    type State = ();

    fn name(&self) -> &'static str {
        "exposure"
    }

    fn stage(&self) -> Stage {
        Stage::Routes
    }

    async fn onboard(&self, scope: Scope) -> Result<(), BoxError> {
        let (mut triggers, reporter) = (scope.feed::<HttpTrigger>(), scope.clone());
        scope.spawn(async move {
            loop {
                for trigger in triggers.next().await.iter() {
                    if let Some((reason, message)) = not_exposed(trigger) {
                        reporter.report(&**trigger, [Condition::new(EXPOSED, false, reason, message)]);
                    }
                }
            }
        });
        Ok(())
    }
}

fn not_exposed(trigger: &HttpTrigger) -> Option<(&'static str, &'static str)> {
    if trigger.spec.create_ingress || trigger.spec.route_config.is_some() {
        let message = "No Ingress or HTTPRoute is made without a cluster. The route answers at --listen.";
        return Some(("NeedsCluster", message));
    }
    trigger
        .status
        .condition(EXPOSED)
        .map(|_| ("NotRequested", "The trigger asks for no Ingress or HTTPRoute."))
}
