//! Calls a function for a trigger, and decides when to try again.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Method, Request};
use http_body_util::BodyExt;
use meitner_dispatch::{Invocation, InvokeError, Invoker};
use meitner_tenancy::{Backoff, Condition, Scope};
use tokio_util::task::TaskTracker;

use crate::{Peers, conditions::DELIVERED};

const MAX_TRIES: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Ends a call whose answer streams without end.
const LONGEST_CALL: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Call {
    pub function: String,
    pub method: Method,
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Succeeded,
    /// The function may have run.
    Failed(String),
    NotReached(InvokeError),
}

/// What all triggers of one tenant share.
#[derive(Clone)]
pub(crate) struct Caller {
    pub scope: Scope,
    pub invoker: Arc<dyn Invoker>,
    pub peers: Option<Arc<dyn Peers>>,
    pub in_flight: TaskTracker,
}

impl Caller {
    /// Makes the call, and returns the trigger's `Delivered` condition unless it was never tried.
    /// `give_up` ends the retries, but never a call in flight.
    pub async fn deliver(&self, trigger: &str, call: &Call, give_up: impl Future) -> Option<Condition> {
        let attempt = || async {
            // The token comes first: offboarding then either waits for this call or has prevented it.
            let _token = self.in_flight.token();
            if self.scope.is_removed() || !self.scope.leadership().is_leader() {
                return None;
            }
            let outcome = tokio::time::timeout(LONGEST_CALL, self.call(call)).await;
            Some(outcome.unwrap_or_else(|_| Outcome::Failed("it did not end within an hour".into())))
        };
        let (tenant, function) = (self.scope.name(), &*call.function);
        // A cause may quote what the function printed, so only its owner sees it.
        let (reason, logged, what, verb) = match Box::pin(retry(attempt, give_up)).await? {
            Outcome::Succeeded => {
                return Some(Condition::new(DELIVERED, true, DELIVERED, "the last call succeeded"));
            }
            Outcome::Failed(why) => ("CallFailed", "call_failed", format!("failed: {why}"), "log"),
            Outcome::NotReached(InvokeError { reason, cause, .. }) => {
                ("NotReached", reason.as_str(), format!("did not reach the function: {cause}"), "describe")
            }
        };
        tracing::warn!(tenant, trigger, function, reason = logged, "a trigger's call failed");
        let message = format!(
            "the last call {what}; see `meitner fn {verb} -n {tenant} --name {function}`, and fix the function \
            or the trigger; the next call that succeeds clears this"
        );
        Some(Condition::new(DELIVERED, false, reason, message))
    }

    async fn call(&self, call: &Call) -> Outcome {
        let mut request = Request::new(call.body.clone().into());
        (*request.method_mut(), *request.headers_mut()) = (call.method.clone(), call.headers.clone());
        let Invocation { response, error } =
            self.invoker.invoke(&self.scope, &call.function, &call.path, request).await;
        let (head, mut body) = response.into_parts();
        match error {
            Some(failure) if failure.is_retryable() => return Outcome::NotReached(failure),
            Some(failure) => return Outcome::Failed(failure.cause),
            None => {}
        }
        // The function is at work until its answer ends.
        while let Some(frame) = body.frame().await {
            if let Err(error) = frame {
                return Outcome::Failed(error.to_string());
            }
        }
        if head.status.as_u16() >= 400 {
            return Outcome::Failed(format!("the function answered {}", head.status));
        }
        Outcome::Succeeded
    }
}

/// The outcome of the last try. An attempt returns `None` if it may not be made.
async fn retry<F>(attempt: impl Fn() -> F, give_up: impl Future) -> Option<Outcome>
where
    F: Future<Output = Option<Outcome>>,
{
    let (mut give_up, mut backoff) = (pin!(give_up), Backoff::new(FIRST_PAUSE, LONGEST_PAUSE));
    let mut outcome = attempt().await?;
    for _ in 1..MAX_TRIES {
        let Outcome::NotReached(failure) = &outcome else { break };
        let pause = backoff.next_delay().max(failure.retry_after.unwrap_or_default().min(LONGEST_PAUSE));
        tokio::select! {
            biased;
            _ = &mut give_up => break,
            () = tokio::time::sleep(pause) => {}
        }
        let Some(next) = attempt().await else { break };
        outcome = next;
    }
    Some(outcome)
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future::pending};

    use meitner_dispatch::Reason;

    use super::*;

    fn busy() -> Option<Outcome> {
        let failure = InvokeError { sent: false, ..Reason::CapacityExceeded.because("busy") };
        Some(Outcome::NotReached(failure))
    }

    async fn tries(answer: fn(u32) -> Option<Outcome>, give_up: impl Future) -> (u32, Option<Outcome>) {
        let count = Cell::new(0);
        let outcome = retry(|| async { answer(count.replace(count.get() + 1)) }, give_up).await;
        (count.get(), outcome)
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_call_that_never_arrived_is_tried_again() {
        assert_eq!(tries(|_| busy(), pending::<()>()).await, (MAX_TRIES, busy()));
        let fails_third = |n| if n < 2 { busy() } else { Some(Outcome::Failed("500".into())) };
        assert_eq!(tries(fails_third, pending::<()>()).await, (3, fails_third(2)));
    }

    #[tokio::test(start_paused = true)]
    async fn retries_end_when_they_are_no_longer_wanted_or_allowed() {
        assert_eq!(tries(|_| busy(), async {}).await, (1, busy()));
        assert_eq!(tries(|n| busy().filter(|_| n == 0), pending::<()>()).await, (2, busy()));
        assert_eq!(tries(|_| None, pending::<()>()).await, (1, None));
    }
}
