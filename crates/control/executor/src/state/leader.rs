//! The leader's record of which instances its followers use.

use std::{collections::HashMap, time::Duration};

use tokio::{sync::oneshot, time::Instant};

use super::function::FunctionState;
use crate::{InstanceRequest, PeerResponse, work_queue::Name};

/// A follower that misses this many reports is taken to be gone.
const MISSED_REPORTS: u32 = 4;

/// A follower's request for an instance. Dropping it has the follower ask again.
pub struct Ask {
    pub request: InstanceRequest,
    pub reply: oneshot::Sender<PeerResponse>,
}

pub struct Leader {
    report_interval: Duration,
    loans: HashMap<Name, Loan>,
}

pub struct Loan {
    pub function: Name,
    /// The replicas that may send the instance calls, each until when unless it reports again.
    borrowers: Vec<(String, Instant)>,
    /// Given to one follower for its only call.
    pub is_exclusive: bool,
    /// Set once only followers still use it.
    stop_by: Option<Instant>,
}

impl Loan {
    fn ends(&self) -> Option<Instant> {
        self.borrowers.iter().map(|(_, until)| *until).max()
    }
}

impl Leader {
    pub fn new(report_interval: Duration) -> Self {
        Self { report_interval, loans: HashMap::new() }
    }

    /// What a follower has used counts as in use until then.
    pub fn next_report(&self, now: Instant) -> Instant {
        now + self.report_interval * 2
    }

    pub fn lend(&mut self, instance: &Name, function: &Name, replica: &str, now: Instant) -> &mut Loan {
        let function = Name::clone(function);
        let new = Loan { function, borrowers: Vec::new(), is_exclusive: false, stop_by: None };
        let loan = self.loans.entry(Name::clone(instance)).or_insert(new);
        loan.borrowers.retain(|(borrower, until)| borrower != replica && *until > now);
        loan.borrowers.push((replica.to_owned(), now + self.report_interval * MISSED_REPORTS));
        loan
    }

    pub fn take_back(&mut self, instance: &str, replica: &str) {
        if let Some(loan) = self.loans.get_mut(instance) {
            loan.borrowers.retain(|(borrower, _)| borrower != replica);
        }
    }

    pub fn has_loans(&self, now: Instant) -> bool {
        self.loans.values().any(|loan| loan.ends() > Some(now))
    }

    /// The instances that only followers still use.
    pub fn leaving(&self) -> impl Iterator<Item = (&Name, &Loan)> {
        self.loans.iter().filter(|(_, loan)| loan.stop_by.is_some())
    }

    /// The leader has finished with the instance. True if it may be stopped now; else [`Self::step`] says when.
    pub fn release(&mut self, instance: &str, stop_by: Instant, now: Instant) -> bool {
        if let Some(loan) = self.loans.get_mut(instance).filter(|loan| loan.ends() > Some(now)) {
            loan.stop_by = Some(stop_by);
            return false;
        }
        self.loans.remove(instance);
        true
    }

    /// The instances to stop, and when to look again.
    pub fn step(&mut self, now: Instant) -> (Vec<Name>, Option<Instant>) {
        let is_over =
            |_: &Name, loan: &mut Loan| loan.stop_by.is_some() && loan.ends().min(loan.stop_by) <= Some(now);
        let over = self.loans.extract_if(is_over).map(|(name, _)| name).collect();
        (over, self.leaving().filter_map(|(_, loan)| loan.ends().min(loan.stop_by)).min())
    }

    /// `is_full` says that the quota allows no further instance.
    pub fn answer_asks(&mut self, function: &mut FunctionState, is_full: bool, now: Instant) {
        let (most, revision) = (function.max_instances(), &mut function.current);
        let mut slots = revision.queue.slots();
        for ask in std::mem::take(&mut revision.asks).into_iter().filter(|ask| !ask.reply.is_closed()) {
            let (once_only, serving) = (slots.rules.once_only, slots.serving());
            let is_known = |name: &str| ask.request.other_than.iter().any(|other| other == name);
            let offers = slots.slots.iter_mut().filter(|slot| slot.is_serving() && !is_known(&slot.name));
            if let Some(slot) = offers.min_by_key(|slot| slot.calls()) {
                slot.last_used = self.next_report(now);
                if once_only {
                    slot.retire(now);
                }
                self.lend(&slot.name, &revision.queue.function, &ask.request.replica, now).is_exclusive =
                    once_only;
                ask.reply.send(PeerResponse::Instance { name: slot.name.to_string() }).ok();
            } else if serving > 0 && (serving >= most || is_full) {
                ask.reply.send(PeerResponse::Full).ok();
            } else {
                revision.asks.push(ask);
            }
        }
    }
}
