//! Calls a function for a trigger, and decides when to try again.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Method, Request};
use http_body_util::BodyExt;
use meitner_dispatch::{Invocation, InvokeError, Invoker};
use meitner_tenancy::{Backoff, Condition, Scope};
use tokio_util::task::TaskTracker;

use crate::{RolloutPeers, conditions::DELIVERED};

const MAX_TRIES: u32 = 10;
const MIN_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// Ends a call whose answer streams without end.
const CALL_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Call {
    pub function: String,
    pub method: Method,
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

#[derive(Debug, PartialEq)]
enum CallResult {
    Succeeded,
    /// The function may have run.
    Failed(String),
    NotReached(InvokeError),
}

/// What all triggers of one tenant share.
#[derive(Clone)]
pub(crate) struct TriggerContext {
    pub scope: Scope,
    pub invoker: Arc<dyn Invoker>,
    pub peers: Option<Arc<dyn RolloutPeers>>,
    pub in_flight: TaskTracker,
}

impl TriggerContext {
    /// Makes the call, and returns the trigger's `Delivered` condition unless it was never tried.
    /// `give_up` ends the retries, but never a call in flight.
    pub async fn deliver(&self, trigger: &str, call: &Call, give_up: impl Future) -> Option<Condition> {
        let attempt = || async {
            // The token comes first: offboarding then either waits for this call or has prevented it.
            let _token = self.in_flight.token();
            if self.scope.is_removed() || !self.scope.leadership().is_leader() {
                return None;
            }
            let result = tokio::time::timeout(CALL_TIMEOUT, self.call(call)).await;
            Some(result.unwrap_or_else(|_| CallResult::Failed("it did not end within an hour".into())))
        };
        let (tenant, function) = (self.scope.name(), &*call.function);
        // A cause may quote what the function printed, so only its owner sees it.
        let (reason, logged, what, verb) = match Box::pin(retry(attempt, give_up)).await? {
            CallResult::Succeeded => {
                return Some(Condition::new(DELIVERED, true, DELIVERED, "the last call succeeded"));
            }
            CallResult::Failed(why) => ("CallFailed", "call_failed", format!("failed: {why}"), "log"),
            CallResult::NotReached(InvokeError { reason, cause, .. }) => {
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

    async fn call(&self, call: &Call) -> CallResult {
        let mut request = Request::new(call.body.clone().into());
        (*request.method_mut(), *request.headers_mut()) = (call.method.clone(), call.headers.clone());
        let Invocation { response, error } =
            self.invoker.invoke(&self.scope, &call.function, &call.path, request).await;
        let (head, mut body) = response.into_parts();
        match error {
            Some(failure) if failure.is_retryable() => return CallResult::NotReached(failure),
            Some(failure) => return CallResult::Failed(failure.cause),
            None => {}
        }
        // The function is running until its response ends.
        while let Some(frame) = body.frame().await {
            if let Err(error) = frame {
                return CallResult::Failed(error.to_string());
            }
        }
        if head.status.as_u16() >= 400 {
            return CallResult::Failed(format!("the function answered {}", head.status));
        }
        CallResult::Succeeded
    }
}

/// The outcome of the last try. An attempt returns `None` if it may not be made.
async fn retry<F>(attempt: impl Fn() -> F, give_up: impl Future) -> Option<CallResult>
where
    F: Future<Output = Option<CallResult>>,
{
    let (mut give_up, mut backoff) = (pin!(give_up), Backoff::new(MIN_BACKOFF, MAX_BACKOFF));
    let mut result = attempt().await?;
    for _ in 1..MAX_TRIES {
        let CallResult::NotReached(failure) = &result else { break };
        let delay = backoff.next_delay().max(failure.retry_after.unwrap_or_default().min(MAX_BACKOFF));
        tokio::select! {
            biased;
            _ = &mut give_up => break,
            () = tokio::time::sleep(delay) => {}
        }
        let Some(next) = attempt().await else { break };
        result = next;
    }
    Some(result)
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, future::pending};

    use meitner_dispatch::Reason;

    use super::*;

    fn busy() -> Option<CallResult> {
        let failure = InvokeError { sent: false, ..Reason::CapacityExceeded.because("busy") };
        Some(CallResult::NotReached(failure))
    }

    async fn tries(answer: fn(u32) -> Option<CallResult>, give_up: impl Future) -> (u32, Option<CallResult>) {
        let count = Cell::new(0);
        let result = retry(|| async { answer(count.replace(count.get() + 1)) }, give_up).await;
        (count.get(), result)
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_call_that_never_arrived_is_tried_again() {
        assert_eq!(tries(|_| busy(), pending::<()>()).await, (MAX_TRIES, busy()));
        let fails_third = |n| if n < 2 { busy() } else { Some(CallResult::Failed("500".into())) };
        assert_eq!(tries(fails_third, pending::<()>()).await, (3, fails_third(2)));
    }

    #[tokio::test(start_paused = true)]
    async fn retries_end_when_they_are_no_longer_wanted_or_allowed() {
        assert_eq!(tries(|_| busy(), async {}).await, (1, busy()));
        assert_eq!(tries(|n| busy().filter(|_| n == 0), pending::<()>()).await, (2, busy()));
        assert_eq!(tries(|_| None, pending::<()>()).await, (1, None));
    }
}
