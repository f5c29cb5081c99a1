//! The limits on a tenant's calls, held across replicas.
//!
//! Each replica decides alone, from the [`Report`]s that all of them send each other in the background.
//! They all divide a limit by the same rule from the same reports, so their parts add up to it.

#[cfg(test)]
mod tests;

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    Limit, Limits, OverLimit,
    bucket::{RateMeter, TokenBucket},
};

/// In seconds. Short, so that a replica's part soon follows its load.
const DEMAND_HALF_LIFE: f64 = 0.25;
/// Less demand than this is none, so that an idle tenant's reports end.
const NEGLIGIBLE_DEMAND: f64 = 0.05;
/// A replica whose part of the rate is small must still take calls that come close together.
const MIN_BURST: f64 = 3.0;

/// One replica's calls of one tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Since the last report.
    admitted: u64,
    in_flight: u64,
    /// Calls per second, those that the rate refused included.
    wanted_rate: f64,
    /// The recent peak, and the calls that were refused at it.
    wanted_in_flight: f64,
}

impl Report {
    pub const INTERVAL: Duration = Duration::from_millis(100);
    /// After this long in silence, a replica's part goes to the others.
    pub const LIFETIME: Duration = Duration::from_secs(2);
}

struct Peer {
    address: SocketAddr,
    heard: Instant,
    report: Report,
}

/// What has happened here since the last report.
#[derive(Default)]
struct Counts {
    admitted: u64,
    over_rate: u64,
    over_in_flight: u64,
    peak_in_flight: u64,
}

pub(crate) struct CallLimiter {
    /// Charged with every replica's calls, so that a burst at several of them is paid back.
    total_rate: TokenBucket,
    /// This replica's part, so that it does not take the tokens that others are about to use.
    own_rate: TokenBucket,
    pub meter: RateMeter,
    pub meter_elsewhere: RateMeter,
    counts: Counts,
    reported: Report,
    reported_at: Instant,
    /// Those with calls of this tenant.
    peers: Vec<Peer>,
    /// All of them, this one included.
    replicas: usize,
}

impl CallLimiter {
    pub fn new(now: Instant) -> Self {
        let (total_rate, own_rate, counts, reported, peers) = Default::default();
        let (meter, meter_elsewhere) = (RateMeter::new(now), RateMeter::new(now));
        Self {
            total_rate,
            own_rate,
            meter,
            meter_elsewhere,
            counts,
            reported,
            reported_at: now,
            peers,
            replicas: 1,
        }
    }

    /// `in_flight` is this replica's count, without the new call.
    pub fn admit(&mut self, limits: &Limits, in_flight: u64, now: Instant) -> Result<(), OverLimit> {
        if let Some(max) = limits.get(Limit::InFlight)
            && in_flight >= self.part_in_flight(max)
        {
            self.counts.over_in_flight += 1;
            return Err(OverLimit { limit: Limit::InFlight, max });
        }
        if let Some(max) = limits.get(Limit::RequestsPerSecond)
            && !self.take_token(max as f64, now)
        {
            self.counts.over_rate += 1;
            return Err(OverLimit { limit: Limit::RequestsPerSecond, max });
        }
        self.meter.count(1, now);
        self.counts.admitted += 1;
        self.counts.peak_in_flight = self.counts.peak_in_flight.max(in_flight + 1);
        Ok(())
    }

    fn others(&self) -> impl Iterator<Item = &Report> {
        self.peers.iter().map(|peer| &peer.report)
    }

    pub fn in_flight_elsewhere(&self) -> u64 {
        self.others().fold(0, |sum, report| sum.saturating_add(report.in_flight))
    }

    fn take_token(&mut self, max: f64, now: Instant) -> bool {
        let has_own = self.refill_own_rate(max, now);
        if has_own == Some(false) || !self.total_rate.refill(max, max, now) {
            return false;
        }
        if has_own.is_some() {
            self.own_rate.spend(1.0);
        }
        self.total_rate.spend(1.0);
        true
    }

    /// A replica may use what the others do not want, or else its part of the demand. `None` if they want nothing.
    fn refill_own_rate(&mut self, max: f64, now: Instant) -> Option<bool> {
        let (own, others) = (self.reported.wanted_rate, self.others().map(|it| it.wanted_rate).sum::<f64>());
        (others > 0.0).then(|| {
            let part = (max - others).max(max * own / (own + others));
            let burst = part.max(MIN_BURST);
            self.own_rate.resize(burst);
            self.own_rate.refill(part, burst, now)
        })
    }

    /// Calls in flight cannot be paid back, so no two replicas count on the same free place.
    fn part_in_flight(&self, max: u64) -> u64 {
        let replicas = self.replicas.max(self.peers.len() + 1);
        if replicas == 1 {
            return max;
        }
        let all = || self.others().chain([&self.reported]);
        let (limit, wanted) = (max as f64, all().map(|it| it.wanted_in_flight).sum::<f64>());
        let target = |report: &Report| match wanted > limit {
            true => limit * report.wanted_in_flight / wanted,
            false => report.wanted_in_flight + (limit - wanted) / replicas as f64,
        };
        // While some hold more than their target, the rest share what is free.
        let lack = |report: &Report| (target(report) - report.in_flight as f64).max(0.0);
        let silent = (replicas - 1 - self.peers.len()) as f64;
        let lacking = all().map(lack).sum::<f64>() + silent * lack(&Report::default());
        let left = max.saturating_sub(self.in_flight_elsewhere());
        let free = left.saturating_sub(self.reported.in_flight) as f64;
        let met = if lacking > free { free / lacking } else { 1.0 };
        let part = target(&self.reported) - lack(&self.reported) * (1.0 - met);
        (part.round() as u64).max(1).min(left)
    }

    /// `None` while the others know all there is to know.
    pub fn report(
        &mut self,
        limits: &Limits,
        in_flight: u64,
        replicas: usize,
        now: Instant,
    ) -> Option<Report> {
        self.replicas = replicas;
        self.peers.retain(|peer| now - peer.heard < Report::LIFETIME);
        let counts =
            std::mem::replace(&mut self.counts, Counts { peak_in_flight: in_flight, ..Counts::default() });
        let elapsed = (now - std::mem::replace(&mut self.reported_at, now)).max(Report::INTERVAL / 10);
        // What a replica counted while it was alone is no news.
        let counts = if elapsed < Report::LIFETIME { counts } else { Counts::default() };
        let (max_rate, max_in_flight) = (limits.get(Limit::RequestsPerSecond), limits.get(Limit::InFlight));
        if let Some(max) = max_rate {
            // At the part that it has had until now. The next call would find a part that shrank while it waited.
            self.refill_own_rate(max as f64, now);
        }
        let last = std::mem::take(&mut self.reported);
        if max_rate.or(max_in_flight).is_some() {
            let kept = (-elapsed.as_secs_f64() / DEMAND_HALF_LIFE).exp2();
            let rate = (counts.admitted + counts.over_rate) as f64 / elapsed.as_secs_f64();
            let peak = (counts.peak_in_flight + counts.over_in_flight).min(max_in_flight.unwrap_or(0));
            let unless_negligible = |demand| if demand < NEGLIGIBLE_DEMAND { 0.0 } else { demand };
            self.reported = Report {
                admitted: counts.admitted,
                in_flight,
                wanted_rate: unless_negligible(last.wanted_rate * kept + rate * (1.0 - kept)),
                wanted_in_flight: unless_negligible((last.wanted_in_flight * kept).max(peak as f64)),
            };
        }
        (self.reported != Report::default() || last != Report::default()).then_some(self.reported)
    }

    pub fn hear(&mut self, limits: &Limits, address: SocketAddr, report: Report, now: Instant) {
        self.peers.retain(|peer| peer.address != address);
        self.peers.push(Peer { address, heard: now, report });
        self.meter_elsewhere.count(report.admitted, now);
        if let Some(max) = limits.get(Limit::RequestsPerSecond) {
            let max = max as f64;
            self.total_rate.refill(max, max, now);
            // More than a burst was let in under an earlier limit.
            self.total_rate.spend(max.min(report.admitted as f64));
        }
    }
}
