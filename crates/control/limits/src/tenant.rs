//! One tenant's limits as they are now, and its use of them.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use meitner_tenancy::Tenant;
use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::watch, time::Instant};

use crate::{Limit, Limits, Report, calls::CallLimiter};

type Namespace = watch::Receiver<Arc<ObjectMeta>>;

/// Shared by all subscribers until the tenant is removed. It needs no task: each read looks for a newer Namespace.
pub struct TenantLimits {
    defaults: Limits,
    state: Mutex<State>,
    used: [AtomicU64; Limit::ALL.len()],
}

struct State {
    namespace: Namespace,
    limits: Arc<Limits>,
    problems: Vec<String>,
    calls: CallLimiter,
}

impl TenantLimits {
    /// The first caller's `defaults` hold until the tenant is removed.
    pub fn of(tenant: &Tenant, defaults: &Limits) -> Arc<Self> {
        let namespace = tenant.namespace();
        tenant.shared(|| Self::following(namespace, defaults))
    }

    /// Limits that follow a Namespace's metadata, apart from any tenant.
    fn following(mut namespace: Namespace, defaults: &Limits) -> Self {
        let mut defaults = defaults.clone();
        defaults.hosts.clear();
        let (limits, problems) = read(&mut namespace, &defaults, &defaults);
        let calls = CallLimiter::new(Instant::now());
        let state = State { namespace, limits: Arc::new(limits), problems, calls };
        Self { defaults, state: Mutex::new(state), used: Default::default() }
    }

    fn fresh(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.namespace.has_changed().unwrap_or(false) {
            let State { namespace, limits, problems, .. } = &mut *state;
            let (next, found) = read(namespace, limits, &self.defaults);
            (*limits, *problems) = (Arc::new(next), found);
        }
        state
    }

    pub fn current(&self) -> Arc<Limits> {
        Arc::clone(&self.fresh().limits)
    }

    /// `None` is unlimited.
    pub fn get(&self, limit: Limit) -> Option<u64> {
        self.fresh().limits.get(limit)
    }

    /// The annotations that could not be read.
    pub fn problems(&self) -> Vec<String> {
        self.fresh().problems.clone()
    }

    /// Follows the changes from now on.
    pub fn changes(self: &Arc<Self>) -> LimitChanges {
        let state = self.fresh();
        let seen = (Arc::clone(&state.limits), state.problems.clone());
        LimitChanges { owner: Arc::clone(self), namespace: state.namespace.clone(), seen }
    }

    /// Lets one request in, if the limits on rate and on requests in flight allow it.
    pub fn admit(self: &Arc<Self>) -> Result<Admission, OverLimit> {
        let State { limits, calls, .. } = &mut *self.fresh();
        // The count only rises under the lock, so it cannot overshoot.
        let in_flight = self.counter(Limit::InFlight);
        calls.admit(limits, in_flight.load(Relaxed), Instant::now())?;
        in_flight.fetch_add(1, Relaxed);
        Ok(Admission(Arc::clone(self)))
    }

    /// What to tell the other replicas, if anything. Call it every [`Report::INTERVAL`]. `replicas` counts this one.
    pub fn report(&self, replicas: usize) -> Option<Report> {
        let State { limits, calls, .. } = &mut *self.fresh();
        calls.report(limits, self.counter(Limit::InFlight).load(Relaxed), replicas, Instant::now())
    }

    pub fn hear(&self, replica: SocketAddr, report: Report) {
        let State { limits, calls, .. } = &mut *self.fresh();
        calls.hear(limits, replica, report, Instant::now());
    }

    /// For whoever owns instances, builds or archives to say how much is in use.
    pub fn set_used(&self, limit: Limit, used: u64) {
        self.counter(limit).store(used, Relaxed);
    }

    pub fn used(&self, limit: Limit) -> u64 {
        match limit {
            Limit::RequestsPerSecond => self.state.lock().calls.meter.last_second(Instant::now()),
            _ => self.counter(limit).load(Relaxed),
        }
    }

    /// With what the other replicas report, which they do for a tenant with a limit on its calls.
    pub fn used_by_all_replicas(&self, limit: Limit) -> u64 {
        let elsewhere = match limit {
            Limit::RequestsPerSecond => self.state.lock().calls.meter_elsewhere.last_second(Instant::now()),
            Limit::InFlight => self.state.lock().calls.in_flight_elsewhere(),
            _ => 0,
        };
        self.used(limit).saturating_add(elsewhere)
    }

    fn counter(&self, limit: Limit) -> &AtomicU64 {
        &self.used[limit as usize]
    }
}

fn read(namespace: &mut Namespace, last_good: &Limits, defaults: &Limits) -> (Limits, Vec<String>) {
    let metadata = Arc::clone(&namespace.borrow_and_update());
    last_good.updated(metadata.annotations.as_ref().unwrap_or(&BTreeMap::new()), defaults)
}

pub struct LimitChanges {
    owner: Arc<TenantLimits>,
    namespace: Namespace,
    seen: (Arc<Limits>, Vec<String>),
}

impl LimitChanges {
    /// Waits until the limits or their problems differ from those last seen. Cancel-safe.
    /// Once the tenant is gone it waits for ever.
    pub async fn next(&mut self) -> Arc<Limits> {
        while self.namespace.changed().await.is_ok() {
            let now = (self.owner.current(), self.owner.problems());
            if now != self.seen {
                self.seen = now;
                return Arc::clone(&self.seen.0);
            }
        }
        std::future::pending().await
    }
}

/// One request in flight, until it is dropped.
pub struct Admission(Arc<TenantLimits>);

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.counter(Limit::InFlight).fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the tenant is at its limit ({} is {max})", limit.annotation())]
pub struct OverLimit {
    pub limit: Limit,
    pub max: u64,
}

impl OverLimit {
    /// The bucket refills within a second, and `Retry-After` cannot say less.
    pub const RETRY_AFTER: Duration = Duration::from_secs(1);
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn annotated(pairs: &[(Limit, &str)]) -> Arc<ObjectMeta> {
        let annotations = pairs.iter().map(|(limit, value)| (limit.annotation().into(), (*value).into()));
        Arc::new(ObjectMeta { annotations: Some(annotations.collect()), ..ObjectMeta::default() })
    }

    fn limits(pairs: &[(Limit, &str)]) -> (watch::Sender<Arc<ObjectMeta>>, Arc<TenantLimits>) {
        let (sender, receiver) = watch::channel(annotated(pairs));
        let mut defaults = Limits::default();
        defaults.set(Limit::Builds, Some(2));
        (sender, Arc::new(TenantLimits::following(receiver, &defaults)))
    }

    #[test]
    fn a_bad_value_keeps_the_last_good_one_and_a_removed_one_is_the_default() {
        let (namespace, limits) = limits(&[(Limit::Builds, "7")]);
        namespace.send_replace(annotated(&[(Limit::Builds, "many")]));
        assert_eq!(limits.get(Limit::Builds), Some(7));
        assert!(limits.problems()[0].starts_with("meitner/max-builds: cannot read \"many\""));
        namespace.send_replace(annotated(&[]));
        assert_eq!((limits.get(Limit::Builds), limits.problems().len()), (Some(2), 0));
    }

    #[test]
    fn only_real_changes_end_the_wait() {
        let (namespace, limits) = limits(&[(Limit::Builds, "7")]);
        let mut changes = limits.changes();
        namespace.send_replace(annotated(&[(Limit::Builds, " 7")]));
        assert!(changes.next().now_or_never().is_none());
        namespace.send_replace(annotated(&[(Limit::Builds, "unlimited")]));
        assert_eq!(changes.next().now_or_never().unwrap().get(Limit::Builds), None);
        drop(namespace);
        assert!(changes.next().now_or_never().is_none());
    }

    #[test]
    fn a_finished_request_frees_its_place() {
        let (_namespace, limits) = limits(&[(Limit::InFlight, "1")]);
        let first = limits.admit().unwrap();
        assert_eq!(limits.admit().err(), Some(OverLimit { limit: Limit::InFlight, max: 1 }));
        assert_eq!((limits.get(Limit::InFlight), limits.used(Limit::InFlight)), (Some(1), 1));
        drop(first);
        assert!(limits.admit().is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn the_rate_allows_a_burst_of_one_second_and_a_new_rate_applies_at_once() {
        let (namespace, limits) = limits(&[(Limit::RequestsPerSecond, "8")]);
        let admitted = || (0..100).filter(|_| limits.admit().is_ok()).count();
        assert_eq!(admitted(), 8);
        tokio::time::advance(Duration::from_millis(500)).await;
        assert_eq!(admitted(), 4);
        tokio::time::advance(Duration::from_millis(500)).await;
        assert_eq!(limits.used(Limit::RequestsPerSecond), 12);
        tokio::time::advance(Duration::from_secs(60)).await;
        assert_eq!((limits.used(Limit::RequestsPerSecond), admitted()), (0, 8));
        namespace.send_replace(annotated(&[(Limit::RequestsPerSecond, "20")]));
        assert_eq!(admitted(), 12);
        namespace.send_replace(annotated(&[(Limit::RequestsPerSecond, "0")]));
        tokio::time::advance(Duration::from_secs(60)).await;
        assert_eq!(admitted(), 0);
    }
}
