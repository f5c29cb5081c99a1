//! Which tenants may gain or lose a path when a rule enters or leaves the shared table.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{Claim, RouteTenant, Rule, Segment, index::MAX_DEPTH};

/// A rule can cover only those that start with all of its leading literal segments. So each rule is listed
/// under every start of its own.
#[derive(Default)]
pub(super) struct Overlaps {
    hasher: RandomState,
    listed: Mutex<HashMap<Listing, HashMap<u64, Listed>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Listing {
    /// The rules whose paths start so.
    Below(u64),
    /// The rules with this literal path. The index relates those with the same host, so this need not.
    Literal { path: u64, has_host: bool },
}

struct Listed {
    tenant: Arc<RouteTenant>,
    rules: usize,
    /// None of its rules has a later claim.
    latest: Claim,
}

impl Overlaps {
    /// The hash of each start of the rule's path, shortest first.
    fn starts<T>(&self, rule: &Rule<T>) -> Vec<u64> {
        let mut starts = vec![0];
        for segment in rule.template.segments().iter().take(MAX_DEPTH) {
            let Segment::Literal(text) = segment else { break };
            starts.push(self.hasher.hash_one((starts.last(), text)));
        }
        starts
    }

    fn listings<T>(&self, rule: &Rule<T>) -> impl Iterator<Item = Listing> + use<T> {
        let starts = self.starts(rule);
        let path = starts.last().copied().filter(|_| rule.template.is_literal());
        let literal = path.map(|path| Listing::Literal { path, has_host: rule.host.is_some() });
        starts.into_iter().map(Listing::Below).chain(literal)
    }

    pub fn insert<T>(&self, rule: &Rule<T>) {
        let (mut listed, latest) =
            (self.listed.lock(), rule.claims.iter().copied().max().unwrap_or_default());
        for listing in self.listings(rule) {
            let new = || Listed { tenant: Arc::clone(&rule.tenant), rules: 0, latest };
            let entry = listed.entry(listing).or_default().entry(rule.tenant.id).or_insert_with(new);
            entry.rules += 1;
            entry.latest = entry.latest.max(latest);
        }
    }

    pub fn remove<T>(&self, rule: &Rule<T>) {
        let mut listed = self.listed.lock();
        for listing in self.listings(rule) {
            let Some(tenants) = listed.get_mut(&listing) else { continue };
            match tenants.get_mut(&rule.tenant.id) {
                Some(entry) if entry.rules > 1 => entry.rules -= 1,
                _ => drop(tenants.remove(&rule.tenant.id)),
            }
            if tenants.is_empty() {
                listed.remove(&listing);
            }
        }
    }

    /// Notifies the tenants with a later claim that the rule may cover. For a new claim there are none.
    pub fn notify_covered<T>(&self, rule: &Rule<T>) {
        let start = self.starts(rule).pop().unwrap_or_default();
        let listing = match rule.template.is_literal() {
            true => Listing::Literal { path: start, has_host: rule.host.is_none() },
            false => Listing::Below(start),
        };
        let earliest = rule.claims.iter().copied().min().unwrap_or_default();
        let listed = self.listed.lock();
        let tenants = listed.get(&listing).into_iter().flat_map(HashMap::values);
        tenants
            .filter(|entry| entry.latest >= earliest)
            .for_each(|entry| entry.tenant.notify_winner_changed());
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.listed.lock().is_empty()
    }
}
