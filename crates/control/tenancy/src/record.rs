//! The public records of tenants.

use std::fmt;

use jiff::Timestamp;

/// Where a tenant is in its lifecycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Some subscriber is still onboarding it.
    Registering,
    /// Every subscriber serves it.
    Active,
    /// Some subscriber failed and is being retried. The others serve it.
    Failed,
    /// It is being offboarded.
    Deregistering,
    /// It is no tenant any more. Only the `track-only` strategy keeps such a record.
    Removed,
}

/// Why a namespace is a tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The label `fission.io/managed=true`.
    ManagedLabel,
    /// The label `fission.io/enabled=true`.
    EnabledLabel,
    /// A FissionTenant names it.
    FissionTenant,
    /// It is in [`Settings::tenants`](crate::Settings::tenants).
    Listed,
}

/// Where one subscriber is with one tenant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SubscriberState {
    /// Its first attempt is running.
    Onboarding,
    /// It serves the tenant.
    Active,
    /// Its last attempt failed, and it is being retried.
    Failed,
    /// It is offboarding or cleaning up.
    Offboarding,
    /// It has let the tenant go.
    Removed,
}

/// One tenant.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// The namespace's name.
    pub name: String,
    /// The namespace's UID.
    pub uid: String,
    /// All that make it a tenant.
    pub sources: Vec<Source>,
    /// Its phase.
    pub phase: Phase,
    /// In the order in which they were added.
    pub subscribers: Vec<SubscriberRecord>,
    /// Its latest changes of phase, oldest first.
    pub events: Vec<LifecycleEvent>,
}

/// One subscriber's part of a [`Record`].
#[derive(Clone, Debug, PartialEq)]
pub struct SubscriberRecord {
    /// Its name.
    pub name: String,
    /// Its state.
    pub state: SubscriberState,
    /// Its latest error. It stays after a recovery.
    pub last_error: Option<String>,
}

/// A change of phase.
#[derive(Clone, Debug, PartialEq)]
pub struct LifecycleEvent {
    /// The tenant's name.
    pub tenant: String,
    /// The phase that began.
    pub phase: Phase,
    /// When.
    pub at: Timestamp,
    /// How long the phase before it lasted: for `Active` the onboarding, for `Removed` the offboarding.
    pub duration_micros: u64,
    /// What failed, if anything did.
    pub message: String,
}

/// What is running, and how often things were retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    /// Namespaces that are tenants or are being removed.
    pub tenants: u64,
    /// Tasks of the manager and of all scopes.
    pub tasks: u64,
    /// Watches, connected or retrying.
    pub watches: u64,
    /// Failures of subscribers since the start.
    pub subscriber_retries: u64,
    /// Failures of lists and watches since the start.
    pub watch_retries: u64,
}

impl Record {
    /// The errors of the subscribers that are failing now, each after its name.
    pub fn failure(&self) -> String {
        let failed = self.subscribers.iter().filter(|it| it.state == SubscriberState::Failed);
        let errors: Vec<_> =
            failed.filter_map(|it| Some(format!("{}: {}", it.name, it.last_error.as_ref()?))).collect();
        errors.join("; ")
    }

    /// The phase that the subscribers' states amount to, while the tenant is wanted.
    pub(crate) fn serving_phase(&self) -> Phase {
        let any = |state| self.subscribers.iter().any(|subscriber| subscriber.state == state);
        if any(SubscriberState::Failed) {
            Phase::Failed
        } else if any(SubscriberState::Onboarding) {
            Phase::Registering
        } else {
            Phase::Active
        }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}"))
    }
}

impl fmt::Display for SubscriberState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}"))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::ManagedLabel => "label fission.io/managed",
            Self::EnabledLabel => "label fission.io/enabled",
            Self::FissionTenant => "FissionTenant",
            Self::Listed => "--tenant",
        })
    }
}
