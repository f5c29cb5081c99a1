//! Replicas under seeded load, with reports that come late or get lost.

use std::{cmp::Reverse, collections::BinaryHeap};

use fastrand::Rng;

use super::*;

const STEP: Duration = Duration::from_millis(10);
const STEPS_PER_SECOND: u32 = 100;
const STEPS_PER_REPORT: u32 = 10;
const PHASE_SECONDS: u32 = 15;
/// Time to notice that a replica has gone, and for its calls' places to be taken.
const SETTLING_SECONDS: u32 = 3;

struct Replica {
    address: SocketAddr,
    limiter: CallLimiter,
    /// The steps at which its calls end.
    calls: BinaryHeap<Reverse<u32>>,
    report_offset: u32,
}

struct Cluster {
    random: Rng,
    limits: Limits,
    start: Instant,
    step: u32,
    replicas: Vec<Replica>,
    /// The step of arrival, the sender and the receiver.
    in_transit: Vec<(u32, SocketAddr, SocketAddr, Report)>,
}

/// What one spell of steady load came to. The counts are by replica.
#[derive(Debug)]
struct Outcome {
    offered: Vec<f64>,
    admitted: Vec<f64>,
    mean_in_flight: f64,
}

impl Cluster {
    fn new(seed: u64, limit: Limit, max: u64, replicas: usize) -> Self {
        let mut limits = Limits::default();
        limits.set(limit, Some(max));
        let (random, start) = (Rng::with_seed(seed), Instant::now());
        let mut cluster =
            Self { random, limits, start, step: 0, replicas: Vec::new(), in_transit: Vec::new() };
        (0..replicas).for_each(|_| cluster.add_replica());
        (0..STEPS_PER_REPORT).for_each(|_| cluster.advance());
        cluster
    }

    fn now(&self) -> Instant {
        self.start + STEP * self.step
    }

    fn add_replica(&mut self) {
        let address = SocketAddr::from((self.random.u32(..).to_be_bytes(), 8443));
        let (limiter, report_offset) = (CallLimiter::new(self.now()), self.random.u32(..STEPS_PER_REPORT));
        self.replicas.push(Replica { address, limiter, calls: BinaryHeap::new(), report_offset });
    }

    fn call(&mut self, replica: usize, steps: u32) -> bool {
        let (now, replica) = (self.now(), &mut self.replicas[replica]);
        let is_admitted = replica.limiter.admit(&self.limits, replica.calls.len() as u64, now).is_ok();
        replica.calls.extend(is_admitted.then_some(Reverse(self.step + steps)));
        is_admitted
    }

    fn advance(&mut self) {
        self.step += 1;
        let (step, now) = (self.step, self.now());
        let addresses: Vec<_> = self.replicas.iter().map(|replica| replica.address).collect();
        for Replica { address, limiter, calls, report_offset } in &mut self.replicas {
            while calls.peek().is_some_and(|end| end.0 <= step) {
                calls.pop();
            }
            if step % STEPS_PER_REPORT == *report_offset
                && let Some(report) = limiter.report(&self.limits, calls.len() as u64, addresses.len(), now)
            {
                for to in addresses.iter().filter(|to| *to != address) {
                    let (arrival, is_lost) = (step + self.random.u32(..4), self.random.u8(..50) == 0);
                    self.in_transit.extend((!is_lost).then_some((arrival, *address, *to, report)));
                }
            }
        }
        for (_, from, to, report) in self.in_transit.extract_if(.., |message| message.0 <= step) {
            if let Some(replica) = self.replicas.iter_mut().find(|replica| replica.address == to) {
                replica.limiter.hear(&self.limits, from, report, now);
            }
        }
    }

    /// Even, all at one replica, or anything between.
    fn random_weights(&mut self) -> Vec<f64> {
        let (kind, favourite) = (self.random.u8(..3), self.random.usize(..self.replicas.len()));
        let weight = |index| match kind {
            0 => 1.0,
            1 => f64::from(index == favourite),
            _ => self.random.f64().powi(3),
        };
        (0..self.replicas.len()).map(weight).collect()
    }

    /// Calls come at random times, and take from half to one and a half times `steps`.
    fn run(&mut self, per_second: f64, steps: u32) -> Outcome {
        let weights = self.random_weights();
        let none = vec![0.0; weights.len()];
        let mut outcome = Outcome { offered: none.clone(), admitted: none, mean_in_flight: 0.0 };
        let per_step = per_second / f64::from(STEPS_PER_SECOND) / weights.iter().sum::<f64>();
        for step in 0..PHASE_SECONDS * STEPS_PER_SECOND {
            let counts = f64::from(step >= SETTLING_SECONDS * STEPS_PER_SECOND);
            for (index, weight) in weights.iter().enumerate() {
                let mut time = per_step * weight + self.random.f64().ln();
                while time > 0.0 {
                    time += self.random.f64().ln();
                    let steps = self.random.u32(steps / 2..=steps * 3 / 2);
                    outcome.offered[index] += counts;
                    outcome.admitted[index] += counts * f64::from(self.call(index, steps));
                }
            }
            let in_flight: usize = self.replicas.iter().map(|replica| replica.calls.len()).sum();
            let counted_steps = (PHASE_SECONDS - SETTLING_SECONDS) * STEPS_PER_SECOND;
            outcome.mean_in_flight += counts * in_flight as f64 / f64::from(counted_steps);
            self.advance();
        }
        outcome
    }
}

/// Before each spell of load, a replica may come, or go without a word.
fn holds_as_load_and_replicas_change(limit: Limit) {
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let (max, steps) = ([10, 25, 100][random.usize(..3)], [10, 40, 150][random.usize(..3)]);
        let mut cluster = Cluster::new(seed, limit, max, random.usize(2..=4));
        for _ in 0..4 {
            match (random.u8(..3), cluster.replicas.len()) {
                (0, ..5) => cluster.add_replica(),
                (1, count @ 2..) => drop(cluster.replicas.remove(random.usize(..count))),
                _ => {}
            }
            let load = [0.2, 3.0, 6.0][random.usize(..3)];
            let turnover =
                if limit == Limit::InFlight { f64::from(STEPS_PER_SECOND) / f64::from(steps) } else { 1.0 };
            let outcome = cluster.run(max as f64 * load * turnover, steps);
            let (offered, admitted): (f64, f64) =
                (outcome.offered.iter().sum(), outcome.admitted.iter().sum());
            let part_of_due = match limit {
                _ if load < 1.0 => admitted / offered,
                Limit::InFlight => outcome.mean_in_flight / max as f64,
                _ => admitted / f64::from(PHASE_SECONDS - SETTLING_SECONDS) / max as f64,
            };
            let case = format!("seed {seed}: {load} times the limit of {max}: {outcome:?}");
            assert!((0.8..=1.2).contains(&part_of_due), "{part_of_due} of what was due, {case}");
            for (here, admitted_here) in outcome.offered.iter().zip(&outcome.admitted) {
                let fair = here * admitted / offered;
                assert!(fair < 30.0 || *admitted_here > fair / 3.0, "a replica starves, {case}");
            }
        }
    }
}

#[test]
fn the_rate_holds_across_replicas_within_a_fifth() {
    holds_as_load_and_replicas_change(Limit::RequestsPerSecond);
}

#[test]
fn calls_in_flight_hold_across_replicas_within_a_fifth() {
    holds_as_load_and_replicas_change(Limit::InFlight);
}

#[test]
fn streams_that_open_at_one_instant_stay_within_the_limit() {
    for (replicas, max) in (2..=5).flat_map(|replicas| (10..40).map(move |max| (replicas, max))) {
        let mut cluster = Cluster::new(max, Limit::InFlight, max, replicas);
        let opened = (0..500).filter(|call| cluster.call(call % replicas, 1 << 20)).count();
        assert!(opened.abs_diff(max as usize) * 5 <= max as usize, "{opened} of {max} at {replicas}");
    }
}

#[test]
fn a_burst_at_every_replica_is_paid_back() {
    let mut cluster = Cluster::new(1, Limit::RequestsPerSecond, 50, 3);
    let mut admitted = 0;
    for _ in 0..5 * STEPS_PER_SECOND {
        admitted += (0..300).filter(|call| cluster.call(call % 3, 1)).count();
        cluster.advance();
    }
    assert!((270..=330).contains(&admitted), "{admitted} for five seconds and one burst");
}

#[test]
fn an_idle_tenant_is_not_reported_and_may_call_any_replica() {
    let mut cluster = Cluster::new(1, Limit::InFlight, 1, 5);
    for index in 0..5 {
        assert!(cluster.call(index, 20));
        (0..3 * STEPS_PER_SECOND).for_each(|_| cluster.advance());
        let now = cluster.now();
        assert_eq!(cluster.replicas[index].limiter.report(&cluster.limits, 0, 5, now), None);
    }
}
