//! One revision's instances as callers see them, and the calls that wait. No I/O, and time is passed in.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use meitner_dispatch::{Address, Event, Lender, Outcome, Refusal};
use tokio::{sync::oneshot, time::Instant};

use super::{recent::RecentCalls, scaling::Demand};
use crate::{snapshot::Histogram, work_queue::Name};

/// A call that may still be running after its caller left gets at least this long to end.
const PAUSE: Duration = Duration::from_secs(1);
/// Only a function that is usually this quick is worth waiting for after a hang-up; streams are not.
const QUICK_CALL: Duration = Duration::from_secs(5);
/// Further hang-ups only pause an instance, as each suspect may cost a start.
const MAX_SUSPECTS: usize = 2;
/// A queue that stays empty this long has no backlog any more.
const BACKLOG_MEMORY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gate {
    /// The executor has not read the tenant's functions yet.
    Unknown,
    /// No such function, unless the router heard of it a moment before the executor.
    Absent,
    Open,
    /// Calls that find no free instance are refused.
    Refusing(Refusal),
    /// Calls belong in the queue of a later revision.
    Replaced,
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub max_calls: usize,
    pub once_only: bool,
    /// A cluster replaces these instances, so a fault only pauses one.
    pub deployed: bool,
    pub call_timeout: Duration,
    pub start_timeout: Duration,
}

impl Rules {
    /// An instance for each WebSocket would keep clients from reaching each other.
    pub fn gathers_sockets(&self) -> bool {
        self.max_calls == 1 && !self.once_only
    }
}

impl Default for Rules {
    fn default() -> Self {
        let (call_timeout, start_timeout) = (Duration::from_secs(60), Duration::from_secs(120));
        Self { max_calls: 1, once_only: false, deployed: false, call_timeout, start_timeout }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotState {
    Serving,
    /// Counts as busy, although it has no lease.
    Paused {
        until: Instant,
    },
    /// May still run an abandoned call, so others are used or started. It is replaced at that call's timeout.
    Suspect {
        since: Instant,
        until: Instant,
    },
    /// Finishes its calls and takes no more.
    Retired {
        since: Instant,
        faulty: bool,
    },
}

pub struct Slot {
    pub id: u64,
    pub name: Name,
    pub state: SlotState,
    pub since: Instant,
    pub last_used: Instant,
    pub served: u64,
    /// It refused a connection or broke off, so it has probably died.
    pub broke: bool,
    lender: Arc<dyn Lender>,
    /// When its calls in flight began. They are taken to end in order, which keeps the mean right.
    calls: VecDeque<Instant>,
    sockets: usize,
    /// Its only call is a WebSocket's handshake.
    is_handshaking: bool,
    /// When the caller of its only call left.
    abandoned_since: Option<Instant>,
}

impl Slot {
    pub fn address(&self) -> &Address {
        self.lender.endpoint().address()
    }

    /// Calls and open WebSockets.
    pub fn in_flight(&self) -> usize {
        self.calls.len() + self.sockets
    }

    pub fn calls(&self) -> usize {
        self.calls.len()
    }

    /// What counts against `max_calls`.
    fn load(&self, rules: &Rules) -> usize {
        if rules.gathers_sockets() { self.calls() } else { self.in_flight() }
    }

    fn has_room(&self, rules: &Rules) -> bool {
        self.state == SlotState::Serving && self.load(rules) < rules.max_calls
    }

    pub fn is_retired(&self) -> bool {
        matches!(self.state, SlotState::Retired { .. })
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.state, SlotState::Serving | SlotState::Paused { .. })
    }

    pub fn retire(&mut self, now: Instant) {
        if !self.is_retired() {
            self.state = SlotState::Retired { since: now, faulty: false };
        }
    }
}

pub struct Grant {
    pub slot: u64,
    pub lender: Arc<dyn Lender>,
    pub first: bool,
}

pub type Answer = Result<Grant, Refusal>;

pub struct Slots {
    pub rules: Rules,
    pub slots: Vec<Slot>,
    pub last_used: Instant,
    pub durations: Histogram,
    /// Instances that broke or ended since a call last went well.
    pub crashes: u32,
    pub recent: RecentCalls,
    gate: Gate,
    queue: BTreeMap<u64, oneshot::Sender<Answer>>,
    /// Handshakes wait for one certain instance, so they must not hold up `queue`.
    handshakes: BTreeMap<u64, oneshot::Sender<Answer>>,
    ids: u64,
    usual: Option<Duration>,
    /// When a call last finished, or the queue began.
    progressed: Instant,
    backlog: Duration,
    backlog_counted: Instant,
}

impl Slots {
    pub fn new(gate: Gate, now: Instant) -> Self {
        Self {
            rules: Rules::default(),
            slots: Vec::new(),
            last_used: now,
            durations: Histogram::default(),
            crashes: 0,
            recent: RecentCalls::default(),
            gate,
            queue: BTreeMap::new(),
            handshakes: BTreeMap::new(),
            ids: 0,
            usual: None,
            progressed: now,
            backlog: Duration::ZERO,
            backlog_counted: now,
        }
    }

    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    /// Those who wait get a refusal too, or leave for the next revision's queue.
    pub fn set_gate(&mut self, gate: Gate) {
        if matches!(gate, Gate::Refusing(_) | Gate::Replaced) {
            self.queue.append(&mut self.handshakes);
            for waiter in std::mem::take(&mut self.queue).into_values() {
                if let Gate::Refusing(refusal) = &gate {
                    waiter.send(Err(refusal.clone())).ok();
                }
            }
        }
        self.gate = gate;
    }

    /// Empty slots for the next revision, whose calls are taken to be like this one's.
    pub fn successor(&self, gate: Gate, now: Instant) -> Self {
        Self { rules: self.rules, usual: self.usual, last_used: self.last_used, ..Self::new(gate, now) }
    }

    pub fn waiting(&self) -> usize {
        self.queue.len() + self.handshakes.len()
    }

    pub fn serving(&self) -> usize {
        self.slots.iter().filter(|slot| slot.is_serving()).count()
    }

    pub fn in_flight(&self) -> usize {
        self.slots.iter().map(Slot::in_flight).sum()
    }

    pub fn named(&mut self, name: &str) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| *slot.name == *name)
    }

    pub fn add(&mut self, name: Name, lender: impl FnOnce(u64) -> Arc<dyn Lender>, now: Instant) {
        self.ids += 1;
        let (id, state, calls) = (self.ids, SlotState::Serving, VecDeque::with_capacity(1));
        if self.serving() == 0 {
            self.progressed = now;
        }
        self.slots.push(Slot {
            id,
            name,
            state,
            since: now,
            last_used: now,
            served: 0,
            broke: false,
            lender: lender(id),
            calls,
            sockets: 0,
            is_handshaking: false,
            abandoned_since: None,
        });
        (self.backlog, self.backlog_counted) = (Duration::ZERO, now);
        self.serve_queue(now);
    }

    /// Only the calls of instances that come after this count as recent.
    pub fn forget_calls(&mut self) {
        (self.crashes, self.recent) = (0, RecentCalls::after(self.ids));
    }

    pub fn retire_all(&mut self, now: Instant) {
        self.slots.iter_mut().for_each(|slot| slot.retire(now));
    }

    /// Keeps those with WebSockets, then the oldest.
    pub fn retire_beyond(&mut self, most: usize, now: Instant) {
        let mut kept: Vec<_> = self.slots.iter_mut().filter(|slot| !slot.is_retired()).collect();
        kept.sort_by_key(|slot| (slot.sockets == 0, !slot.is_serving()));
        kept.into_iter().skip(most).for_each(|slot| slot.retire(now));
    }

    /// Never ahead of a call that waits.
    pub fn take(&mut self, is_handshake: bool, now: Instant) -> Option<Grant> {
        if !self.queue.is_empty() {
            return None;
        }
        let index = if is_handshake { self.free_slot_for_socket() } else { self.free_slot() }?;
        Some(self.grant(index, is_handshake, now))
    }

    /// Ties go to the oldest instance, so that the others fall idle and can be reaped.
    fn free_slot(&self) -> Option<usize> {
        let free = self.slots.iter().enumerate().filter(|(_, slot)| slot.has_room(&self.rules));
        free.min_by_key(|(_, slot)| slot.load(&self.rules)).map(|(index, _)| index)
    }

    /// The instance that has WebSockets, or is about to.
    fn socket_slot(&self) -> Option<usize> {
        self.slots.iter().position(|slot| slot.is_serving() && (slot.sockets > 0 || slot.is_handshaking))
    }

    /// An instance that has a socket open has shown that it takes them beside a call.
    fn free_slot_for_socket(&self) -> Option<usize> {
        match self.socket_slot().filter(|_| self.rules.gathers_sockets()) {
            Some(index) => (self.slots[index].sockets > 0).then_some(index),
            None => self.free_slot(),
        }
    }

    fn grant(&mut self, index: usize, is_handshake: bool, now: Instant) -> Grant {
        let slot = &mut self.slots[index];
        slot.is_handshaking = is_handshake;
        slot.calls.push_back(now);
        slot.served += 1;
        (slot.last_used, self.last_used, slot.abandoned_since) = (now, now, None);
        if self.rules.once_only {
            slot.retire(now);
        }
        Grant { slot: slot.id, lender: Arc::clone(&slot.lender), first: slot.served == 1 }
    }

    pub fn enqueue(&mut self, waiter: oneshot::Sender<Answer>, is_handshake: bool, now: Instant) -> u64 {
        self.count_backlog(now);
        if self.queue.is_empty() {
            self.progressed = now;
        }
        self.ids += 1;
        let is_apart = is_handshake && self.rules.gathers_sockets();
        if is_apart { &mut self.handshakes } else { &mut self.queue }.insert(self.ids, waiter);
        self.serve_queue(now);
        self.ids
    }

    pub fn leave_queue(&mut self, ticket: u64, now: Instant) {
        self.count_backlog(now);
        self.queue.remove(&ticket);
        self.handshakes.remove(&ticket);
    }

    pub fn serve_queue(&mut self, now: Instant) {
        loop {
            let call = self.queue.keys().next().and_then(|ticket| Some((*ticket, self.free_slot()?)));
            let handshake = self.handshakes.keys().next();
            let handshake = handshake.and_then(|ticket| Some((*ticket, self.free_slot_for_socket()?)));
            let Some((ticket, index)) = call.into_iter().chain(handshake).min() else { return };
            self.count_backlog(now);
            let grant = self.grant(index, self.handshakes.contains_key(&ticket), now);
            if let Some(waiter) = self.queue.remove(&ticket).or_else(|| self.handshakes.remove(&ticket)) {
                // A waiter leaves the queue before it stops listening.
                waiter.send(Ok(grant)).ok();
            }
        }
    }

    /// Takes back a grant that its waiter never picked up.
    pub fn give_back(&mut self, id: u64, now: Instant) {
        if let Some(slot) = self.slots.iter_mut().find(|slot| slot.id == id) {
            slot.calls.pop_back();
            slot.is_handshaking = false;
        }
        self.serve_queue(now);
    }

    /// True if the driver must hear of it.
    pub fn note(&mut self, id: u64, event: Event, now: Instant) -> bool {
        let Some(slot) = self.slots.iter_mut().find(|slot| slot.id == id) else { return false };
        match event {
            Event::CallerLeft => slot.abandoned_since = (slot.in_flight() == 1).then_some(now),
            Event::Upgraded => {
                slot.calls.pop_front();
                slot.sockets += 1;
                (self.progressed, self.crashes) = (now, 0);
                self.serve_queue(now);
            }
        }
        event == Event::Upgraded && self.recent.record(id, Outcome::Fine, now)
    }

    /// True if the driver must hear of it: the instance is out of service, or the function's health has changed.
    pub fn release(&mut self, id: u64, outcome: Outcome, now: Instant) -> bool {
        let is_suspect = |slot: &&Slot| matches!(slot.state, SlotState::Suspect { .. });
        let may_suspect =
            outcome == Outcome::Abandoned && self.slots.iter().filter(is_suspect).count() < MAX_SUSPECTS;
        let Some(slot) = self.slots.iter_mut().find(|slot| slot.id == id) else { return false };
        if outcome == Outcome::SocketClosed {
            slot.sockets = slot.sockets.saturating_sub(1);
        }
        let call = if outcome == Outcome::SocketClosed { None } else { slot.calls.pop_front() };
        let began = call.unwrap_or(now);
        (slot.abandoned_since, slot.is_handshaking) = (None, false);
        let took = now.saturating_duration_since(began);
        (slot.last_used, self.last_used, self.progressed) = (now, now, now);
        let is_news = self.recent.record(id, outcome, now);
        slot.broke |= outcome == Outcome::Broken;
        match outcome {
            Outcome::Fine | Outcome::ServerError(_) => {
                self.usual = Some(self.usual.map_or(took, |usual| (usual * 3 + took) / 4));
                self.durations.record(&Histogram::BOUNDS, took.as_secs_f64());
                self.crashes = 0;
            }
            Outcome::SocketClosed => {}
            _ if slot.is_retired() => {}
            Outcome::Broken if self.rules.deployed => slot.state = SlotState::Paused { until: now + PAUSE },
            _ if self.rules.deployed => {}
            Outcome::Broken | Outcome::TimedOut => {
                slot.state = SlotState::Retired { since: now, faulty: true };
                self.crashes = self.crashes.saturating_add(u32::from(outcome == Outcome::Broken));
            }
            // A server that takes several calls at once is not blocked by one.
            _ if self.rules.max_calls > 1 => {}
            Outcome::Abandoned | Outcome::Interrupted => {
                slot.state = match self.usual {
                    Some(usual) if took < usual * 2 && usual <= QUICK_CALL => {
                        SlotState::Paused { until: began + usual * 2 }
                    }
                    _ if may_suspect && slot.sockets == 0 => {
                        SlotState::Suspect { since: now, until: began + self.rules.call_timeout }
                    }
                    _ if outcome == Outcome::Interrupted => SlotState::Paused { until: now + PAUSE },
                    _ => SlotState::Paused { until: now + took.clamp(PAUSE, QUICK_CALL * 2) },
                };
            }
        }
        let out_of_service = slot.state != SlotState::Serving;
        self.serve_queue(now);
        out_of_service || is_news
    }

    /// Ends the pauses that are over, and says when the next one is.
    pub fn end_pauses(&mut self, now: Instant) -> Option<Instant> {
        let mut next = None;
        for slot in &mut self.slots {
            if let SlotState::Paused { until } | SlotState::Suspect { until, .. } = slot.state {
                if until <= now {
                    let overran = SlotState::Retired { since: now, faulty: true };
                    slot.state = if slot.is_serving() { SlotState::Serving } else { overran };
                } else {
                    next = Some(next.map_or(until, |next: Instant| next.min(until)));
                }
            }
        }
        self.serve_queue(now);
        next
    }

    /// Retires an instance that has worked for nobody for a while, to make way for a new one.
    pub fn replace_a_stuck_one(&mut self, now: Instant) -> bool {
        let likely = self.usual.filter(|usual| *usual <= QUICK_CALL).unwrap_or_default() * 2;
        let is_overdue = |slot: &Slot| slot.calls.front().is_some_and(|began| *began + likely <= now);
        let stuck = |slot: &&mut Slot| match slot.state {
            SlotState::Suspect { since, .. } => since + PAUSE <= now,
            SlotState::Serving => {
                slot.abandoned_since.is_some_and(|since| since + PAUSE <= now) && is_overdue(slot)
            }
            _ => false,
        };
        let Some(slot) = self.slots.iter_mut().find(stuck) else { return false };
        slot.state = SlotState::Retired { since: now, faulty: true };
        slot.calls.clear();
        true
    }

    /// Retires all but `keep` of the instances unused for `idle`, and says when to look again.
    pub fn reap(&mut self, idle: Duration, keep: usize, now: Instant) -> Option<Instant> {
        let mut spare = self.slots.iter().filter(|slot| !slot.is_retired()).count().saturating_sub(keep);
        let mut next = None;
        for slot in self.slots.iter_mut().rev().filter(|slot| !slot.is_retired()) {
            let due = match slot.state {
                SlotState::Paused { until } | SlotState::Suspect { until, .. } => {
                    until.max(slot.last_used + idle)
                }
                _ if slot.in_flight() > 0 => now + idle.max(PAUSE),
                // A new instance gets a moment to be used, even with no idle time at all.
                _ if slot.served == 0 => slot.last_used + idle.max(PAUSE),
                _ => slot.last_used + idle,
            };
            if due > now {
                next = Some(next.map_or(due, |next: Instant| next.min(due)));
            } else if spare > 0 {
                slot.retire(now);
                spare -= 1;
            }
        }
        next.filter(|_| spare > 0)
    }

    /// Removes the retired instances that are idle or out of time, and says when the next one's time is up.
    pub fn remove_drained(&mut self, limit: Duration, now: Instant) -> (Vec<Slot>, Option<Instant>) {
        let deadline = |slot: &Slot| match slot.state {
            SlotState::Retired { since, .. } => Some(since + limit),
            _ => None,
        };
        let done = |slot: &mut Slot| deadline(slot).is_some_and(|end| slot.in_flight() == 0 || end <= now);
        let drained = self.slots.extract_if(.., done).collect();
        (drained, self.slots.iter().filter_map(deadline).min())
    }

    pub fn demand(&mut self, now: Instant) -> Demand {
        self.count_backlog(now);
        // Handshakes need one instance between them.
        let waiting =
            self.queue.len() + usize::from(!self.handshakes.is_empty() && self.socket_slot().is_none());
        let serving = self.slots.iter().filter(|slot| slot.is_serving());
        Demand {
            waiting,
            in_flight: serving.map(|slot| slot.load(&self.rules)).sum(),
            serving: self.serving(),
            usual: self.usual.unwrap_or_default(),
            stalled: if waiting > 0 {
                now.saturating_duration_since(self.progressed)
            } else {
                Duration::ZERO
            },
            backlog: self.backlog,
        }
    }

    fn count_backlog(&mut self, now: Instant) {
        let passed = now.saturating_duration_since(self.backlog_counted);
        if !self.queue.is_empty() {
            self.backlog += passed;
        } else if passed >= BACKLOG_MEMORY {
            self.backlog = Duration::ZERO;
        } else {
            // Brief overlaps of calls must not add up over hours.
            self.backlog = self.backlog.saturating_sub(passed / 4);
        }
        self.backlog_counted = now;
    }
}
