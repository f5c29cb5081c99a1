//! The trait of everything that does work for tenants.

use std::any::Any;

use futures::future::BoxFuture;

use crate::{BoxError, Scope};

/// When a subscriber is offboarded. Onboarding has no order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// First, and at once: whatever lets work in.
    Routes,
    /// Then whatever does the work.
    Workloads,
    /// Last, the access that the others needed.
    Rights,
}

impl Stage {
    pub(crate) const IN_ORDER: [Self; 3] = [Self::Routes, Self::Workloads, Self::Rights];
}

/// Does work for each tenant. Implement the methods with `async fn`.
pub trait Subscriber: Send + Sync + 'static {
    /// What it keeps for one tenant. Dropping this must forget the tenant in this process: after a
    /// failure, and at shutdown, it is dropped without [`offboard`](Self::offboard).
    type State: Send + Sync + 'static;

    /// Its name in records and logs.
    fn name(&self) -> &'static str;

    /// When it is offboarded.
    fn stage(&self) -> Stage;

    /// Starts serving a tenant. After an error or a panic, here or in a task of the scope, the scope
    /// ends and this is called again with a new one. Removal drops the future.
    fn onboard(&self, scope: Scope) -> impl Future<Output = Result<Self::State, BoxError>> + Send;

    /// Stops serving a removed tenant. The scope's tasks still run; they are ended afterwards, and
    /// then the state is dropped. The future is dropped at the stage's deadline.
    fn offboard(&self, _state: &Self::State) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Removes what may be left outside this process when there is no state to offboard: onboarding
    /// failed or was cancelled, offboarding did not finish, or the namespace is
    /// [swept](crate::Tenancy::sweep). It must be idempotent. Errors are retried.
    fn clean_up(&self, _namespace: &str) -> impl Future<Output = Result<(), BoxError>> + Send {
        async { Ok(()) }
    }

    /// The namespaces in which it has left something. The leader asks at start and on gaining
    /// leadership, and sweeps those that are not tenants. Errors are retried.
    fn leftovers(&self) -> impl Future<Output = Result<Vec<String>, BoxError>> + Send {
        async { Ok(Vec::new()) }
    }
}

pub(crate) type AnyState = Box<dyn Any + Send + Sync>;

/// A [`Subscriber`] without its types. Its code runs only inside the futures, where panics are caught.
pub(crate) trait AnySubscriber: Send + Sync {
    fn onboard(&self, scope: Scope) -> BoxFuture<'_, Result<AnyState, BoxError>>;
    fn offboard<'a>(&'a self, state: &'a AnyState) -> BoxFuture<'a, ()>;
    fn clean_up<'a>(&'a self, namespace: &'a str) -> BoxFuture<'a, Result<(), BoxError>>;
    fn leftovers(&self) -> BoxFuture<'_, Result<Vec<String>, BoxError>>;
}

impl<S: Subscriber> AnySubscriber for S {
    fn onboard(&self, scope: Scope) -> BoxFuture<'_, Result<AnyState, BoxError>> {
        Box::pin(async { Ok(Box::new(Subscriber::onboard(self, scope).await?) as AnyState) })
    }

    fn offboard<'a>(&'a self, state: &'a AnyState) -> BoxFuture<'a, ()> {
        Box::pin(async {
            if let Some(state) = state.downcast_ref() {
                Subscriber::offboard(self, state).await;
            }
        })
    }

    fn clean_up<'a>(&'a self, namespace: &'a str) -> BoxFuture<'a, Result<(), BoxError>> {
        Box::pin(async { Subscriber::clean_up(self, namespace).await })
    }

    fn leftovers(&self) -> BoxFuture<'_, Result<Vec<String>, BoxError>> {
        Box::pin(async { Subscriber::leftovers(self).await })
    }
}

/// A subscriber as the manager holds it.
pub(crate) struct Registered {
    pub name: &'static str,
    pub stage: Stage,
    pub code: Box<dyn AnySubscriber>,
}
