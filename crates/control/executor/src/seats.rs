//! One function's instances as callers see them, and the queue in front. No I/O, and time is passed in.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use meitner_dispatch::{Address, Event, Lender, Outcome, Refusal};
use tokio::{sync::oneshot, time::Instant};

use crate::{agenda::Name, pacing::Demand, recent::RecentCalls, snapshot::Histogram};

/// A call that may still be running after its caller left gets at least this long to end.
const HOLD: Duration = Duration::from_secs(1);
/// Only a function that is usually this quick is worth waiting for after a hang-up; streams are not.
const QUICK: Duration = Duration::from_secs(5);
/// More hang-ups than this do not set further instances aside, as each may cost a start.
const MOST_SET_ASIDE: usize = 2;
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
}

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub calls_each: usize,
    pub once_only: bool,
    /// A cluster replaces these instances, so a fault only pauses one.
    pub deployed: bool,
    pub call_timeout: Duration,
    pub start_timeout: Duration,
}

impl Rules {
    /// An instance for each WebSocket would keep clients from reaching each other.
    pub fn gathers_sockets(&self) -> bool {
        self.calls_each == 1 && !self.once_only
    }
}

impl Default for Rules {
    fn default() -> Self {
        let (call_timeout, start_timeout) = (Duration::from_secs(60), Duration::from_secs(120));
        Self { calls_each: 1, once_only: false, deployed: false, call_timeout, start_timeout }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Serving,
    /// Counts as busy, although it has no lease.
    Held {
        until: Instant,
    },
    /// May still run an abandoned call, so others are used or started. It is replaced at that call's timeout.
    SetAside {
        since: Instant,
        until: Instant,
    },
    /// Finishes its calls and takes no more.
    Retired {
        since: Instant,
        faulty: bool,
    },
}

pub struct Seat {
    pub id: u64,
    pub name: Name,
    pub standing: Standing,
    pub since: Instant,
    pub last_used: Instant,
    pub served: u64,
    /// It refused a connection or broke off, so it has probably died.
    pub broke: bool,
    lender: Arc<dyn Lender>,
    /// When its calls in flight began. They are taken to end in order, which keeps the mean right.
    calls: VecDeque<Instant>,
    sockets: usize,
    /// When the caller of its only call left.
    unwanted_since: Option<Instant>,
}

impl Seat {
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

    /// What counts against `calls_each`.
    fn load(&self, rules: &Rules) -> usize {
        if rules.gathers_sockets() { self.calls() } else { self.in_flight() }
    }

    fn has_room(&self, rules: &Rules) -> bool {
        self.standing == Standing::Serving && self.load(rules) < rules.calls_each
    }

    pub fn is_retired(&self) -> bool {
        matches!(self.standing, Standing::Retired { .. })
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.standing, Standing::Serving | Standing::Held { .. })
    }

    pub fn retire(&mut self, now: Instant) {
        if !self.is_retired() {
            self.standing = Standing::Retired { since: now, faulty: false };
        }
    }
}

pub struct Grant {
    pub seat: u64,
    pub lender: Arc<dyn Lender>,
    pub first: bool,
}

pub type Answer = Result<Grant, Refusal>;

pub struct Seats {
    pub rules: Rules,
    pub seats: Vec<Seat>,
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
    moved: Instant,
    backlog: Duration,
    backlog_counted: Instant,
}

impl Seats {
    pub fn new(gate: Gate, now: Instant) -> Self {
        Self {
            rules: Rules::default(),
            seats: Vec::new(),
            last_used: now,
            durations: Histogram::default(),
            crashes: 0,
            recent: RecentCalls::default(),
            gate,
            queue: BTreeMap::new(),
            handshakes: BTreeMap::new(),
            ids: 0,
            usual: None,
            moved: now,
            backlog: Duration::ZERO,
            backlog_counted: now,
        }
    }

    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    /// A refusal reaches those who wait, too.
    pub fn set_gate(&mut self, gate: Gate) {
        if let Gate::Refusing(refusal) = &gate {
            self.queue.append(&mut self.handshakes);
            for waiter in std::mem::take(&mut self.queue).into_values() {
                waiter.send(Err(refusal.clone())).ok();
            }
        }
        self.gate = gate;
    }

    pub fn waiting(&self) -> usize {
        self.queue.len() + self.handshakes.len()
    }

    pub fn serving(&self) -> usize {
        self.seats.iter().filter(|seat| seat.is_serving()).count()
    }

    pub fn in_flight(&self) -> usize {
        self.seats.iter().map(Seat::in_flight).sum()
    }

    pub fn named(&mut self, name: &str) -> Option<&mut Seat> {
        self.seats.iter_mut().find(|seat| *seat.name == *name)
    }

    pub fn add(&mut self, name: Name, lender: impl FnOnce(u64) -> Arc<dyn Lender>, now: Instant) {
        self.ids += 1;
        let (id, standing, calls) = (self.ids, Standing::Serving, VecDeque::with_capacity(1));
        if self.serving() == 0 {
            self.moved = now;
        }
        self.seats.push(Seat {
            id,
            name,
            standing,
            since: now,
            last_used: now,
            served: 0,
            broke: false,
            lender: lender(id),
            calls,
            sockets: 0,
            unwanted_since: None,
        });
        (self.backlog, self.backlog_counted) = (Duration::ZERO, now);
        self.serve_queue(now);
    }

    /// Only the calls of instances that come after this count as recent.
    pub fn forget_calls(&mut self) {
        (self.crashes, self.recent) = (0, RecentCalls::after(self.ids));
    }

    pub fn retire_all(&mut self, now: Instant) {
        self.seats.iter_mut().for_each(|seat| seat.retire(now));
    }

    /// Keeps those with WebSockets, then the oldest.
    pub fn retire_beyond(&mut self, most: usize, now: Instant) {
        let mut kept: Vec<_> = self.seats.iter_mut().filter(|seat| !seat.is_retired()).collect();
        kept.sort_by_key(|seat| (seat.sockets == 0, !seat.is_serving()));
        kept.into_iter().skip(most).for_each(|seat| seat.retire(now));
    }

    /// Never ahead of a waiter: none waits while an instance that suits it is free.
    pub fn take(&mut self, is_handshake: bool, now: Instant) -> Option<Grant> {
        if !self.queue.is_empty() {
            return None;
        }
        let index = if is_handshake { self.free_seat_for_socket() } else { self.free_seat() }?;
        Some(self.grant(index, now))
    }

    /// Ties go to the oldest instance, so that the others fall idle and can be reaped.
    fn free_seat(&self) -> Option<usize> {
        let free = self.seats.iter().enumerate().filter(|(_, seat)| seat.has_room(&self.rules));
        free.min_by_key(|(_, seat)| seat.load(&self.rules)).map(|(index, _)| index)
    }

    /// The instance that has WebSockets, else the oldest, unless it is busy.
    fn free_seat_for_socket(&self) -> Option<usize> {
        if !self.rules.gathers_sockets() {
            return self.free_seat();
        }
        let serving = self.seats.iter().enumerate().filter(|(_, seat)| seat.is_serving());
        let (index, seat) = serving.min_by_key(|(_, seat)| seat.sockets == 0)?;
        seat.has_room(&self.rules).then_some(index)
    }

    fn grant(&mut self, index: usize, now: Instant) -> Grant {
        let seat = &mut self.seats[index];
        seat.calls.push_back(now);
        seat.served += 1;
        (seat.last_used, self.last_used, seat.unwanted_since) = (now, now, None);
        if self.rules.once_only {
            seat.retire(now);
        }
        Grant { seat: seat.id, lender: Arc::clone(&seat.lender), first: seat.served == 1 }
    }

    pub fn enqueue(&mut self, waiter: oneshot::Sender<Answer>, is_handshake: bool, now: Instant) -> u64 {
        self.count_backlog(now);
        if self.queue.is_empty() {
            self.moved = now;
        }
        self.ids += 1;
        let is_apart = is_handshake && self.rules.gathers_sockets();
        if is_apart { &mut self.handshakes } else { &mut self.queue }.insert(self.ids, waiter);
        self.ids
    }

    pub fn leave_queue(&mut self, ticket: u64, now: Instant) {
        self.count_backlog(now);
        self.queue.remove(&ticket);
        self.handshakes.remove(&ticket);
    }

    pub fn serve_queue(&mut self, now: Instant) {
        loop {
            let call = self.queue.keys().next().and_then(|ticket| Some((*ticket, self.free_seat()?)));
            let handshake = self.handshakes.keys().next();
            let handshake = handshake.and_then(|ticket| Some((*ticket, self.free_seat_for_socket()?)));
            let Some((ticket, index)) = call.into_iter().chain(handshake).min() else { return };
            self.count_backlog(now);
            let grant = self.grant(index, now);
            if let Some(waiter) = self.queue.remove(&ticket).or_else(|| self.handshakes.remove(&ticket)) {
                // A waiter leaves the queue before it stops listening.
                waiter.send(Ok(grant)).ok();
            }
        }
    }

    /// Takes back a grant that its waiter never picked up.
    pub fn give_back(&mut self, id: u64, now: Instant) {
        if let Some(seat) = self.seats.iter_mut().find(|seat| seat.id == id) {
            seat.calls.pop_back();
        }
        self.serve_queue(now);
    }

    /// True if the driver must hear of it.
    pub fn note(&mut self, id: u64, event: Event, now: Instant) -> bool {
        let Some(seat) = self.seats.iter_mut().find(|seat| seat.id == id) else { return false };
        match event {
            Event::CallerLeft => seat.unwanted_since = (seat.in_flight() == 1).then_some(now),
            Event::Upgraded => {
                seat.calls.pop_front();
                seat.sockets += 1;
                (self.moved, self.crashes) = (now, 0);
                self.serve_queue(now);
            }
        }
        event == Event::Upgraded && self.recent.record(id, Outcome::Fine, now)
    }

    /// True if the driver must hear of it: the instance is out of service, or the function's health has changed.
    pub fn release(&mut self, id: u64, outcome: Outcome, now: Instant) -> bool {
        let set_aside = |seat: &&Seat| matches!(seat.standing, Standing::SetAside { .. });
        let may_set_aside =
            outcome == Outcome::Abandoned && self.seats.iter().filter(set_aside).count() < MOST_SET_ASIDE;
        let Some(seat) = self.seats.iter_mut().find(|seat| seat.id == id) else { return false };
        if outcome == Outcome::SocketClosed {
            seat.sockets = seat.sockets.saturating_sub(1);
        }
        let call = if outcome == Outcome::SocketClosed { None } else { seat.calls.pop_front() };
        let began = call.unwrap_or(now);
        seat.unwanted_since = None;
        let took = now.saturating_duration_since(began);
        (seat.last_used, self.last_used, self.moved) = (now, now, now);
        let is_news = self.recent.record(id, outcome, now);
        seat.broke |= outcome == Outcome::Broken;
        match outcome {
            Outcome::Fine | Outcome::ServerError(_) => {
                self.usual = Some(self.usual.map_or(took, |usual| (usual * 3 + took) / 4));
                self.durations.record(took);
                self.crashes = 0;
            }
            Outcome::SocketClosed => {}
            _ if seat.is_retired() => {}
            Outcome::Broken if self.rules.deployed => seat.standing = Standing::Held { until: now + HOLD },
            _ if self.rules.deployed => {}
            Outcome::Broken | Outcome::TimedOut => {
                seat.standing = Standing::Retired { since: now, faulty: true };
                self.crashes = self.crashes.saturating_add(u32::from(outcome == Outcome::Broken));
            }
            // A runtime that takes several calls at once is not blocked by one.
            _ if self.rules.calls_each > 1 => {}
            Outcome::Abandoned | Outcome::Interrupted => {
                seat.standing = match self.usual {
                    Some(usual) if took < usual * 2 && usual <= QUICK => {
                        Standing::Held { until: began + usual * 2 }
                    }
                    _ if may_set_aside && seat.sockets == 0 => {
                        Standing::SetAside { since: now, until: began + self.rules.call_timeout }
                    }
                    _ if outcome == Outcome::Interrupted => Standing::Held { until: now + HOLD },
                    _ => Standing::Held { until: now + took.clamp(HOLD, QUICK * 2) },
                };
            }
        }
        let out_of_service = seat.standing != Standing::Serving;
        self.serve_queue(now);
        out_of_service || is_news
    }

    /// Ends the pauses that are over, and says when the next one is.
    pub fn end_pauses(&mut self, now: Instant) -> Option<Instant> {
        let mut next = None;
        for seat in &mut self.seats {
            if let Standing::Held { until } | Standing::SetAside { until, .. } = seat.standing {
                if until <= now {
                    let overran = Standing::Retired { since: now, faulty: true };
                    seat.standing = if seat.is_serving() { Standing::Serving } else { overran };
                } else {
                    next = Some(next.map_or(until, |next: Instant| next.min(until)));
                }
            }
        }
        self.serve_queue(now);
        next
    }

    /// Retires an instance that has worked for nobody for a while, to make way for a new one.
    pub fn give_up_on_one(&mut self, now: Instant) -> bool {
        let stuck = |seat: &&mut Seat| match seat.standing {
            Standing::SetAside { since, .. } => since + HOLD <= now,
            Standing::Serving => seat.unwanted_since.is_some_and(|since| since + HOLD <= now),
            _ => false,
        };
        let Some(seat) = self.seats.iter_mut().find(stuck) else { return false };
        seat.standing = Standing::Retired { since: now, faulty: true };
        seat.calls.clear();
        true
    }

    /// Retires all but `keep` of the instances unused for `idle`, and says when to look again.
    pub fn reap(&mut self, idle: Duration, keep: usize, now: Instant) -> Option<Instant> {
        let mut spare = self.seats.iter().filter(|seat| !seat.is_retired()).count().saturating_sub(keep);
        let mut next = None;
        for seat in self.seats.iter_mut().rev().filter(|seat| !seat.is_retired()) {
            let due = match seat.standing {
                Standing::Held { until } | Standing::SetAside { until, .. } => {
                    until.max(seat.last_used + idle)
                }
                _ if seat.in_flight() > 0 => now + idle.max(HOLD),
                // A new instance gets a moment to be used, even with no idle time at all.
                _ if seat.served == 0 => seat.last_used + idle.max(HOLD),
                _ => seat.last_used + idle,
            };
            if due > now {
                next = Some(next.map_or(due, |next: Instant| next.min(due)));
            } else if spare > 0 {
                seat.retire(now);
                spare -= 1;
            }
        }
        next.filter(|_| spare > 0)
    }

    /// Removes the retired instances that are idle or out of time, and says when the next one's time is up.
    pub fn remove_drained(&mut self, limit: Duration, now: Instant) -> (Vec<Seat>, Option<Instant>) {
        let deadline = |seat: &Seat| match seat.standing {
            Standing::Retired { since, .. } => Some(since + limit),
            _ => None,
        };
        let done = |seat: &mut Seat| deadline(seat).is_some_and(|end| seat.in_flight() == 0 || end <= now);
        let drained = self.seats.extract_if(.., done).collect();
        (drained, self.seats.iter().filter_map(deadline).min())
    }

    pub fn demand(&mut self, now: Instant) -> Demand {
        self.count_backlog(now);
        let waiting = if self.serving() == 0 { self.waiting() } else { self.queue.len() };
        let serving = self.seats.iter().filter(|seat| seat.is_serving());
        Demand {
            waiting,
            in_flight: serving.map(|seat| seat.load(&self.rules)).sum(),
            serving: self.serving(),
            usual: self.usual.unwrap_or_default(),
            stalled: if waiting > 0 { now.saturating_duration_since(self.moved) } else { Duration::ZERO },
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
            // Chance meetings of a few calls must not add up over hours.
            self.backlog = self.backlog.saturating_sub(passed / 4);
        }
        self.backlog_counted = now;
    }
}
