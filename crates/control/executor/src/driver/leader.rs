//! Answering followers.

use std::sync::Arc;

use tokio::{sync::oneshot, time::Instant};

use super::{Driver, functions::Tracked};
use crate::{InstanceRequest, PeerResponse, UseReport, agenda::Topic};

/// A follower that misses this many reports is taken to be gone.
const MISSED_REPORTS: u32 = 4;
const MOST_ASKS: usize = 64;

/// A follower's request for an instance. Dropping it has the follower ask again.
pub struct Ask {
    pub request: InstanceRequest,
    pub reply: oneshot::Sender<PeerResponse>,
}

impl Driver {
    pub fn leads(&self) -> bool {
        self.leads
    }

    /// Whether another replica may have a call on one of the tenant's instances.
    pub fn is_used_by_followers(&self) -> bool {
        let now = Instant::now();
        let mut deployed = self.functions.values().filter_map(|tracked| tracked.deployed.as_ref());
        let is_held = self.running.values().any(|running| running.held_until() > Some(now));
        self.leads && (is_held || deployed.any(|deployed| deployed.idle_from > now))
    }

    pub fn take_ask(&mut self, request: InstanceRequest, reply: oneshot::Sender<PeerResponse>) {
        let function = request.holding.function.clone();
        self.with_function(&function, |driver, tracked| {
            let agrees = tracked.recipe.as_ref().is_some_and(|recipe| recipe.holding() == request.holding);
            if driver.leads && agrees && tracked.deployed.is_none() && tracked.asks.len() < MOST_ASKS {
                tracked.asks.push(Ask { request, reply });
            }
        });
    }

    pub(super) fn answer_asks(&mut self, tracked: &mut Tracked, most: usize, now: Instant) {
        for ask in std::mem::take(&mut tracked.asks) {
            let mut seats = tracked.line.seats();
            let (once_only, serving) = (seats.rules.once_only, seats.serving());
            let known = |name: &str| ask.request.other_than.iter().any(|other| other == name);
            let offers = seats.seats.iter_mut().filter(|seat| seat.is_serving() && !known(&seat.name));
            let Some(seat) = offers.min_by_key(|seat| seat.calls()) else {
                drop(seats);
                if serving > 0 && (serving >= most || self.is_at_limit()) {
                    ask.reply.send(PeerResponse::Full).ok();
                } else {
                    tracked.asks.push(ask);
                }
                continue;
            };
            let name = Arc::clone(&seat.name);
            seat.last_used = self.until_next_report(now);
            if once_only {
                seat.retire(now);
            }
            drop(seats);
            self.note_hold(&name, &ask.request.replica, false, now);
            self.running.get_mut(&name).into_iter().for_each(|running| running.exclusive = once_only);
            ask.reply.send(PeerResponse::Instance { name: name.to_string() }).ok();
        }
        self.remove_drained(&tracked.line, now);
    }

    /// How many of the function's onceOnly instances followers have.
    pub(super) fn lent_for_good(&self, function: &str) -> usize {
        let leaving = self.leaving.iter().filter_map(|name| self.running.get(name));
        leaving.filter(|running| running.exclusive && *running.function == *function).count()
    }

    fn until_next_report(&self, now: Instant) -> Instant {
        now + self.common.settings.report_interval * 2
    }

    /// True if the instance is still in service.
    pub(super) fn note_hold(&mut self, instance: &str, replica: &str, used: bool, now: Instant) -> bool {
        let in_use_until = self.until_next_report(now);
        let Some(running) = self.running.get_mut(instance) else { return false };
        running.hold(replica, now + self.common.settings.report_interval * MISSED_REPORTS);
        let Some(tracked) = self.functions.get(&running.function) else { return false };
        let mut seats = tracked.line.seats();
        let Some(seat) = seats.named(instance) else { return running.exclusive };
        if used {
            seat.last_used = in_use_until;
        }
        !seat.is_retired()
    }

    pub fn take_report(&mut self, report: &UseReport) -> PeerResponse {
        if !self.leads {
            return PeerResponse::AskAgain;
        }
        let (now, mut retire) = (Instant::now(), Vec::new());
        for name in &report.held {
            let serves = self.note_hold(name, &report.replica, report.used.contains(name), now);
            if !serves && (self.running.contains_key(&**name) || !self.survey.may_adopt(name)) {
                retire.push(name.clone());
            }
        }
        for name in &report.released {
            let Some(running) = self.running.get_mut(&**name) else { continue };
            running.holders.retain(|(replica, _)| *replica != report.replica);
            self.inbox.raise(Topic::Leaving);
            if report.faulty.contains(name) {
                self.retire(name, now);
            }
        }
        let in_use_until = self.until_next_report(now);
        for name in &report.deployments {
            if let Some(deployed) = self.functions.get_mut(&**name).and_then(|it| it.deployed.as_mut()) {
                deployed.idle_from = in_use_until;
            }
        }
        PeerResponse::Noted { retire }
    }

    pub(super) fn retire(&mut self, instance: &str, now: Instant) {
        let Some(running) = self.running.get(instance) else { return };
        let Some(tracked) = self.functions.get(&running.function) else { return };
        tracked.line.seats().named(instance).into_iter().for_each(|seat| seat.retire(now));
        self.inbox.raise(tracked.topic());
    }
}
