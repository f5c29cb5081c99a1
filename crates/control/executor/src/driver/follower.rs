//! Asking the leader for instances, and telling it which are in use.

use std::{collections::HashSet, time::Duration};

use meitner_backend::Reason;
use tokio::time::{Instant, timeout};

use super::{Driver, Job, functions::Tracked, instances::Held};
use crate::{
    InstanceRequest, PeerRequest, PeerResponse, UseReport,
    agenda::{Name, Topic},
    executor::PEER_WAIT,
    recipe::Recipe,
};

const ASK_AGAIN: Duration = Duration::from_millis(100);
const ASK_LATER: Duration = Duration::from_millis(500);
const ATTACH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Reports {
    sending: Option<Job>,
    last: Option<Instant>,
    /// The leader did not get the latest report, so the next one waits for its time.
    failed: bool,
    released: Vec<String>,
    faulty: Vec<String>,
    deployments: HashSet<Name>,
}

impl Driver {
    fn ask(
        &self,
        request: PeerRequest,
        limit: Duration,
    ) -> impl Future<Output = Option<PeerResponse>> + use<> {
        let (peers, tenant) = (self.common.peers.clone(), self.scope.name().to_owned());
        async move {
            let answer = timeout(limit, peers?.ask_leader(&tenant, request)).await;
            let answer = answer.unwrap_or_else(|_| Err("it does not answer".to_owned()));
            answer.inspect_err(|error| tracing::debug!(tenant, error, "cannot reach the leader")).ok()
        }
    }

    /// A follower must be able to attach to the leader's instances while the API server is away.
    pub(super) fn stand_by(&self) {
        if let Some(cluster) = self.cluster() {
            cluster.stand_by(!self.leads && self.catalog.environments.iter().next().is_some());
        }
    }

    /// Tells the leader that this replica has finished with the tenant's instances.
    pub fn release_all(&mut self) -> Option<impl Future<Output = Option<PeerResponse>> + use<>> {
        let mut released = std::mem::take(&mut self.reports.released);
        released.extend(self.running.keys().map(ToString::to_string));
        let (replica, faulty) = (self.common.replica.clone(), self.reports.faulty.clone());
        let report = UseReport { replica, released, faulty, ..UseReport::default() };
        (!self.leads && !report.released.is_empty())
            .then(|| self.ask(PeerRequest::Report(report), ATTACH_TIMEOUT))
    }

    fn may_ask(&mut self, tracked: &Tracked, now: Instant) -> bool {
        if tracked.ask_after > now {
            self.alarms.set(tracked.topic(), tracked.ask_after);
        }
        tracked.asking.is_none() && tracked.ask_after <= now
    }

    pub(super) fn ask_for_instance(
        &mut self,
        tracked: &mut Tracked,
        recipe: &Recipe,
        wanted: usize,
        now: Instant,
    ) {
        if !self.may_ask(tracked, now) {
            return;
        }
        let other_than = tracked.line.seats().seats.iter().map(|seat| seat.name.to_string()).collect();
        let replica = self.common.replica.clone();
        let request = InstanceRequest { replica, holding: recipe.holding(), other_than, wanted };
        let ask = self.ask(PeerRequest::Instance(request), PEER_WAIT * 3 / 2);
        let (cluster, function) = (self.cluster(), tracked.name());
        let work = async move {
            let response = ask.await;
            let (Some(PeerResponse::Instance { name }), Some(cluster)) = (&response, cluster) else {
                return (response, None);
            };
            let attached = timeout(ATTACH_TIMEOUT, cluster.attach(name)).await.ok().and_then(|attached| {
                attached.inspect_err(|problem| tracing::warn!(name, ?problem.message, "cannot attach")).ok()
            });
            (response, attached)
        };
        tracked.asking = Some(self.job(work, move |driver, (response, attached)| {
            driver.with_function(&function, |driver, tracked| {
                answered(tracked, response.as_ref());
                let Some(PeerResponse::Instance { name }) = response else { return };
                let dropped = driver.reports.faulty.contains(&name) || driver.running.contains_key(&*name);
                if let Some(instance) = attached.filter(|_| !dropped) {
                    driver.reports.released.retain(|released| *released != name);
                    driver.seat(tracked, Held::new(instance, driver.budget.take()));
                    tracked.ask_after = Instant::now();
                }
            });
        }));
    }

    pub(super) fn follow_deployment(&mut self, tracked: &mut Tracked, at_zero: bool, now: Instant) {
        let interval = self.common.settings.report_interval;
        let seats = tracked.line.seats();
        let called = seats.waiting() + tracked.probes.len() > 0;
        let recent = seats.last_used + interval > now && seats.seats.iter().any(|seat| seat.served > 0);
        if called || recent || seats.in_flight() > 0 {
            self.reports.deployments.insert(tracked.name());
            self.alarms.set(tracked.topic(), now + interval / 2);
            self.inbox.raise(Topic::Report);
        } else {
            tracked.line.tell_of_next_use();
        }
        drop(seats);
        if called && at_zero && self.may_ask(tracked, now) {
            let function = tracked.name();
            let wake = self.ask(PeerRequest::Wake { function: function.to_string() }, PEER_WAIT * 3 / 2);
            tracked.asking = Some(self.job(wake, move |driver, response| {
                driver.with_function(&function, |_, tracked| answered(tracked, response.as_ref()));
            }));
        }
    }

    pub(super) fn release_to_leader(&mut self, instance: &str, faulty: bool) {
        self.reports.released.push(instance.to_owned());
        self.reports.faulty.extend(faulty.then(|| instance.to_owned()));
        self.inbox.raise(Topic::Report);
    }

    pub(super) fn step_report(&mut self, now: Instant) {
        let (interval, reports) = (self.common.settings.report_interval, &mut self.reports);
        let silent = self.running.is_empty() && reports.released.is_empty() && reports.deployments.is_empty();
        if self.leads || silent || reports.sending.is_some() {
            return;
        }
        // A release goes out at once, as the leader may be waiting to reuse the place.
        if let Some(due) = reports.last.map(|last| last + interval).filter(|due| *due > now)
            && (reports.released.is_empty() || reports.failed)
        {
            return self.alarms.set(Topic::Report, due);
        }
        let since = reports.last.replace(now);
        let is_used = |(name, running): &(&Name, &super::instances::Running)| {
            self.functions.get(&running.function).is_some_and(|tracked| {
                let mut seats = tracked.line.seats();
                seats.named(name).is_some_and(|seat| seat.in_flight() > 0 || Some(seat.last_used) >= since)
            })
        };
        let report = UseReport {
            replica: self.common.replica.clone(),
            held: self.running.keys().map(ToString::to_string).collect(),
            used: self.running.iter().filter(is_used).map(|(name, _)| name.to_string()).collect(),
            released: reports.released.clone(),
            faulty: reports.faulty.clone(),
            deployments: reports.deployments.drain().map(|name| name.to_string()).collect(),
        };
        let told = report.released.clone();
        let send = self.ask(PeerRequest::Report(report), interval.max(ATTACH_TIMEOUT));
        self.reports.sending = Some(self.job(send, move |driver, response| {
            (driver.reports.sending, driver.reports.failed) = (None, true);
            if let Some(PeerResponse::Noted { retire }) = response {
                driver.reports.failed = false;
                driver.reports.released.retain(|name| !told.contains(name));
                driver.reports.faulty.retain(|name| !told.contains(name));
                retire.iter().for_each(|name| driver.retire(name, Instant::now()));
            }
            driver.inbox.raise(Topic::Report);
        }));
    }
}

fn answered(tracked: &mut Tracked, response: Option<&PeerResponse>) {
    let soon = matches!(response, Some(PeerResponse::AskAgain | PeerResponse::Instance { .. }));
    (tracked.asking, tracked.ask_after) = (None, Instant::now() + if soon { ASK_AGAIN } else { ASK_LATER });
    if let Some(PeerResponse::Refused { problem }) = response
        && tracked.line.seats().serving() == 0
    {
        tracked.refuse(problem);
        tracked.ask_after = Instant::now();
        tracked.cold_start_errors += u64::from(problem.reason != Reason::OverLimit);
    }
}
