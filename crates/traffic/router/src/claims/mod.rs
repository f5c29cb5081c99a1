//! Since when each tenant has served each path in the shared table.
//!
//! A claim is made in memory when a route is first served, so no route waits for a write. The leader stores
//! its claims, and the other replicas replace theirs with the stored ones.

mod loading;
mod record;
mod writer;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::Method;
pub(crate) use loading::Loading;
use meitner_tenancy::Leadership;
use ring::digest;
pub(crate) use writer::ClaimWriter;
pub use writer::prune_claims;

use crate::{PathKind, Template, matching::Claim};

pub(crate) type ClaimSet = BTreeMap<ClaimKey, Claim>;

/// Stands for a host, a path and a method. Two routes of a tenant with the same share the claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClaimKey([u8; 15]);

/// The start of a key. It stands for a path's first segment, so a record tells roughly which paths it is for.
type SegmentKey = [u8; 3];
/// For a template whose first segment varies.
const ANY_SEGMENT: SegmentKey = [0; 3];

fn segment_key(segment: &[u8]) -> SegmentKey {
    let hash = digest::digest(&digest::SHA256, segment);
    std::array::from_fn(|index| hash.as_ref()[index])
}

impl ClaimKey {
    /// Keys are stored, so what goes into one is part of the record's format.
    pub fn new(host: Option<&str>, template: &Template, method: &Method) -> Self {
        let kind = if template.kind() == PathKind::Prefix { "prefix" } else { "url" };
        let text = format!("{method} {} {kind} {}", host.unwrap_or_default(), template.shape());
        let segment = template.first_segment().map_or(ANY_SEGMENT, |text| segment_key(text.as_bytes()));
        let mut key = [0; 15];
        key[..3].copy_from_slice(&segment);
        key[3..].copy_from_slice(&digest::digest(&digest::SHA256, text.as_bytes()).as_ref()[..12]);
        Self(key)
    }

    fn segment(self) -> SegmentKey {
        std::array::from_fn(|index| self.0[index])
    }

    fn encode(self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(self.0)
    }

    fn decode(text: &str) -> Option<Self> {
        BASE64_URL_SAFE_NO_PAD.decode(text).ok()?.try_into().ok().map(Self)
    }
}

/// Microseconds of the wall clock, but always past every claim that this process has seen.
pub(crate) struct ClaimClock {
    latest: AtomicU64,
    start: u64,
    started: AtomicBool,
}

fn now() -> u64 {
    jiff::Timestamp::now().as_microsecond().try_into().unwrap_or_default()
}

impl ClaimClock {
    pub fn new() -> Self {
        let start = now();
        Self { latest: start.into(), start, started: false.into() }
    }

    pub fn mark_started(&self) {
        self.started.store(true, Relaxed);
    }

    fn observe(&self, claims: &ClaimSet) {
        self.latest.fetch_max(claims.values().map(|claim| claim.since).max().unwrap_or_default(), Relaxed);
    }

    fn next(&self) -> u64 {
        self.latest.fetch_max(now(), Relaxed);
        self.latest.fetch_add(1, Relaxed).saturating_add(1)
    }
}

/// One tenant's claims.
pub(crate) struct Claims {
    clock: Arc<ClaimClock>,
    leadership: Leadership,
    stored: Arc<ClaimSet>,
    held: ClaimSet,
    /// While it loads the routes that were there at the start. Nothing has been answered yet, so those
    /// without a claim go by age, whichever tenant loads first.
    at_start: bool,
}

impl Claims {
    pub fn new(clock: Arc<ClaimClock>, leadership: Leadership, stored: Arc<ClaimSet>) -> Self {
        clock.observe(&stored);
        Self { at_start: !clock.started.load(Relaxed), clock, leadership, held: (*stored).clone(), stored }
    }

    /// The leader goes by its memory: the record may still hold a claim that has been given up.
    pub fn follows_record(&self) -> bool {
        !self.leadership.may_serve_cold()
    }

    pub fn set_stored(&mut self, stored: Arc<ClaimSet>) {
        self.clock.observe(&stored);
        self.stored = stored;
    }

    /// The claim of a route that is about to be served, made now if there is none.
    pub fn claim(&mut self, key: ClaimKey, created: i64) -> Claim {
        if self.follows_record()
            && let Some(stored) = self.stored.get(&key)
        {
            self.held.insert(key, *stored);
        }
        *self.held.entry(key).or_insert_with(|| match self.at_start {
            true => Claim { since: self.clock.start, created },
            false => Claim { since: self.clock.next(), created },
        })
    }

    /// Whether a route with this claim must be given another.
    pub fn is_outdated(&self, key: &ClaimKey, claim: &Claim) -> bool {
        let held = self.held.get(key);
        let current = if self.follows_record() { self.stored.get(key).or(held) } else { held };
        current != Some(claim)
    }

    /// Gives up all claims but these. One that was kept could take a path back from whoever has it next.
    pub fn retain(&mut self, served: ClaimSet) -> &ClaimSet {
        (self.held, self.at_start) = (served, false);
        &self.held
    }
}
