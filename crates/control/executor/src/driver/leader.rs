//! Answers followers.

use std::sync::Arc;

use tokio::time::Instant;

use super::Driver;
use crate::{
    PeerResponse, UseReport,
    state::{
        Role,
        leader::{Ask, Loan},
    },
    work_queue::{Name, Work},
};

const MAX_ASKS: usize = 64;

impl Driver {
    /// The instances that only followers still use.
    pub(super) fn leaving(&self) -> impl Iterator<Item = (&Name, &Loan)> {
        let leader = if let Role::Leader(leader) = &self.role { Some(leader) } else { None };
        leader.into_iter().flat_map(|leader| leader.leaving())
    }

    /// Whether another replica may have a call on one of the tenant's instances.
    pub fn is_used_by_followers(&self) -> bool {
        let (Role::Leader(leader), now) = (&self.role, Instant::now()) else { return false };
        leader.has_loans(now) || self.deployments.values().any(|deployed| deployed.idle_from > now)
    }

    pub fn take_ask(&mut self, ask: Ask) {
        let (wanted, is_leader) = (ask.request.revision.clone(), self.role.is_leader());
        self.update(&wanted.function, |function| {
            let current = &mut function.current;
            let agrees = current.revision.as_ref().is_some_and(|revision| revision.id() == wanted);
            if is_leader && agrees && !current.queue.slots().rules.deployed && current.asks.len() < MAX_ASKS {
                current.asks.push(ask);
            }
        });
    }

    /// True if the instance is still in service.
    pub(super) fn note_loan(
        &mut self,
        name: &Name,
        function: &Name,
        replica: &str,
        was_used: bool,
        now: Instant,
    ) -> bool {
        let Role::Leader(leader) = &mut self.role else { return false };
        let is_exclusive = leader.lend(name, function, replica, now).is_exclusive;
        let Some(queue) = self.instances.get(name).and_then(|running| running.queue.as_ref()) else {
            return false;
        };
        let mut slots = queue.slots();
        let Some(slot) = slots.named(name) else { return is_exclusive };
        if was_used {
            slot.last_used = leader.next_report(now);
        }
        !slot.is_retired()
    }

    pub fn take_report(&mut self, report: &UseReport) -> PeerResponse {
        let (Role::Leader(leader), now) = (&mut self.role, Instant::now()) else {
            return PeerResponse::AskAgain;
        };
        report.released.iter().for_each(|name| leader.take_back(name, &report.replica));
        self.io.work.push(Work::Peers);
        for name in &report.deployments {
            if let Some(deployed) = self.deployments.get_mut(&**name) {
                deployed.idle_from = leader.next_report(now);
            }
        }
        for name in &report.faulty {
            self.retire(name, now);
        }
        for (id, outcome) in &report.calls {
            let current = self.functions.get(&*id.function).map(|function| &function.current);
            if let Some(current) = current.filter(|it| it.revision.as_ref().is_some_and(|it| it.id() == *id))
                && current.queue.slots().recent.record_summary(*outcome, now)
            {
                current.queue.wake_driver();
            }
        }
        let must_retire = |name: &&String| match self.function_of(name) {
            Some(function) => !self.note_loan(
                &name.as_str().into(),
                &function,
                &report.replica,
                report.used.contains(name),
                now,
            ),
            None => !self.discovery.may_adopt(name),
        };
        PeerResponse::Noted { retire: report.held.iter().filter(must_retire).cloned().collect() }
    }

    fn function_of(&self, instance: &str) -> Option<Name> {
        let queue = self.instances.get(instance)?.queue.as_ref().map(|queue| &queue.function);
        let leaving =
            || self.leaving().find(|(name, _)| ***name == *instance).map(|(_, loan)| &loan.function);
        queue.or_else(leaving).map(Arc::clone)
    }

    /// Stops the instances that followers have finished with.
    pub(super) fn stop_returned(&mut self, now: Instant) {
        let Role::Leader(leader) = &mut self.role else { return };
        let (returned, next) = leader.step(now);
        next.into_iter().for_each(|time| self.io.timers.set(Work::Peers, time));
        returned.iter().for_each(|name| self.stop(name));
    }
}
