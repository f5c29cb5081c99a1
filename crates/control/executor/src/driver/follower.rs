//! Asks the leader for instances, and tells it which are in use.

use std::{sync::Arc, time::Duration};

use meitner_backend::{Instance, Reason};
use tokio::time::{Instant, timeout};

use super::{Driver, io::Job};
use crate::{
    InstanceRequest, PeerRequest, PeerResponse, UseReport,
    executor::PEER_WAIT,
    state::Role,
    work_queue::{Name, Work},
};

const ASK_AGAIN: Duration = Duration::from_millis(100);
const ASK_LATER: Duration = Duration::from_millis(500);
const ATTACH_TIMEOUT: Duration = Duration::from_secs(5);

impl Driver {
    fn send(
        &self,
        request: PeerRequest,
        limit: Duration,
    ) -> impl Future<Output = Option<PeerResponse>> + use<> {
        let (peers, tenant) = (self.io.common.peers.clone(), self.io.scope.name().to_owned());
        async move {
            let answer = timeout(limit, peers?.ask_leader(&tenant, request)).await;
            let answer = answer.unwrap_or_else(|_| Err("it does not answer".to_owned()));
            answer.inspect_err(|error| tracing::debug!(tenant, error, "cannot reach the leader")).ok()
        }
    }

    /// A follower must be able to attach to the leader's instances while the API server is away.
    pub(super) fn stand_by(&self) {
        let is_on = !self.role.is_leader() && self.catalog.environments.iter().next().is_some();
        self.io.cluster.iter().for_each(|cluster| cluster.stand_by(is_on));
    }

    /// Tells the leader that this replica has finished with the tenant's instances.
    pub fn release_all(&mut self) -> Option<impl Future<Output = Option<PeerResponse>> + use<>> {
        let Role::Follower(follower) = &mut self.role else { return None };
        self.instances.keys().for_each(|name| follower.release(name, false));
        let (report, _) = follower.begin_report(&self.io.common.replica, Instant::now());
        let report = UseReport { deployments: Vec::new(), ..report };
        (!report.released.is_empty()).then(|| self.send(PeerRequest::Report(report), ATTACH_TIMEOUT))
    }

    pub(super) fn ask_for_instance(&mut self, name: &Name, wanted: usize, now: Instant) {
        let Some(revision) = self.functions.get(name).and_then(|it| it.current.revision.as_ref()) else {
            return;
        };
        let known =
            self.instances.iter().filter(|(_, it)| it.queue.as_ref().is_some_and(|it| it.function == *name));
        let (replica, other_than) =
            (self.io.common.replica.clone(), known.map(|(it, _)| it.to_string()).collect());
        let request = InstanceRequest { replica, revision: revision.id(), other_than, wanted };
        self.ask(name, PeerRequest::Instance(request), now);
    }

    /// One request at a time for each function, with pauses between.
    fn ask(&mut self, name: &Name, request: PeerRequest, now: Instant) {
        let (key, name) = (Job::AskLeader(Arc::clone(name)), Arc::clone(name));
        if let Some(time) =
            self.functions.get(&name).and_then(|it| it.current.ask_after).filter(|it| *it > now)
        {
            return self.io.timers.set(Work::Function(name), time);
        } else if self.io.is_running(&key) {
            return;
        }
        let (ask, cluster) = (self.send(request, PEER_WAIT * 3 / 2), self.io.cluster.clone());
        let ask_and_attach = async move {
            let response = ask.await;
            let (Some(PeerResponse::Instance { name }), Some(cluster)) = (&response, cluster) else {
                return (response, None);
            };
            let attached = timeout(ATTACH_TIMEOUT, cluster.attach(name)).await.ok().and_then(|attached| {
                attached.inspect_err(|problem| tracing::warn!(name, ?problem.message, "cannot attach")).ok()
            });
            (response, attached)
        };
        self.io.spawn(key, ask_and_attach, move |driver, (response, attached)| {
            driver.answered(&name, response, attached)
        });
    }

    fn answered(&mut self, name: &Name, response: Option<PeerResponse>, attached: Option<Arc<dyn Instance>>) {
        let (Role::Follower(follower), now) = (&mut self.role, Instant::now()) else { return };
        let is_new =
            |name: &str| !follower.faulty.iter().any(|it| it == name) && !self.instances.contains_key(name);
        if let Some(instance) = attached.filter(|instance| is_new(instance.name())) {
            follower.released.retain(|released| released != instance.name());
            self.add_loaded(name, instance, now);
            return self.io.work.push(Work::Peers);
        }
        self.update(name, |function| match response {
            Some(PeerResponse::Refused { problem }) if !function.serves() => {
                function.refuse(&problem);
                function.cold_start_errors += u64::from(problem.reason != Reason::OverLimit);
            }
            Some(PeerResponse::AskAgain | PeerResponse::Instance { .. }) => {
                function.current.ask_after = Some(now + ASK_AGAIN)
            }
            _ => function.current.ask_after = Some(now + ASK_LATER),
        });
    }

    /// Keeps the leader from scaling a Deployment down while this replica uses it, and has it woken.
    pub(super) fn follow_deployment(&mut self, name: &Name, has_pods: bool, now: Instant) {
        let (Role::Follower(follower), Some(function)) = (&mut self.role, self.functions.get(name)) else {
            return;
        };
        let (interval, is_called) = (self.io.common.settings.report_interval, function.is_called());
        let slots = function.current.queue.slots();
        let is_recent = slots.last_used + interval > now && slots.slots.iter().any(|slot| slot.served > 0);
        if is_called || is_recent || slots.in_flight() > 0 {
            follower.deployments.insert(Arc::clone(name));
            self.io.timers.set(function.work(), now + interval / 2);
            self.io.work.push(Work::Peers);
        } else {
            function.current.queue.wake_on_next_use();
        }
        drop(slots);
        if is_called && !has_pods {
            self.ask(name, PeerRequest::Wake { function: name.to_string() }, now);
        }
    }

    pub(super) fn report_to_leader(&mut self, now: Instant) {
        let (Role::Follower(follower), false) = (&mut self.role, self.io.is_running(&Job::Report)) else {
            return;
        };
        let interval = self.io.common.settings.report_interval;
        let Some(due) = follower.report_due(!self.instances.is_empty(), interval, now) else { return };
        if due > now {
            return self.io.timers.set(Work::Peers, due);
        }
        let (mut report, since) = follower.begin_report(&self.io.common.replica, now);
        for (name, queue) in self.instances.iter().filter_map(|(name, it)| Some((name, it.queue.as_ref()?))) {
            let mut slots = queue.slots();
            let is_used =
                slots.named(name).is_some_and(|it| it.in_flight() > 0 || Some(it.last_used) >= since);
            report.held.push(name.to_string());
            report.used.extend(is_used.then(|| name.to_string()));
        }
        let summaries = self.functions.values().filter_map(|function| {
            let summary = function.current.queue.slots().recent.take_summary(now)?;
            Some((function.current.revision.as_ref()?.id(), summary))
        });
        report.calls = summaries.collect();
        let released = report.released.clone();
        let send = self.send(PeerRequest::Report(report), interval.max(ATTACH_TIMEOUT));
        self.io.spawn(Job::Report, send, move |driver, response| {
            let retire =
                if let Some(PeerResponse::Noted { retire }) = response { Some(retire) } else { None };
            if let Role::Follower(follower) = &mut driver.role {
                follower.end_report(retire.as_ref().map(|_| &*released));
            }
            for name in retire.unwrap_or_default() {
                driver.retire(&name, Instant::now());
            }
            driver.io.work.push(Work::Peers);
        });
    }
}
