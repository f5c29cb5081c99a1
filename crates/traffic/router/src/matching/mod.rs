//! Which route answers a request. Knows nothing of Kubernetes or of proxying.

mod automaton;
mod go_syntax;
mod hosts;
mod index;
mod overlaps;
mod rule;
mod sharded_map;
mod template;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use automaton::PathShares;
pub(crate) use hosts::{Hosts, Ownership, host_name};
use http::Method;
use index::{Index, Query, Search, TableId};
use overlaps::Overlaps;
pub(crate) use rule::{Claim, RouteTenant, Rule};
use sharded_map::ShardedMap;
pub(crate) use template::MAX_SCAN_WEIGHT;
use template::Segment;
pub use template::{PathKind, Template, TemplateError};

pub(crate) struct Tables<T> {
    pub hosts: Hosts,
    index: Index<T>,
    overlaps: Overlaps,
    shared: bool,
}

pub(crate) enum Found<T> {
    /// With the claim that chose its tenant, if it was found in the shared table.
    Rule(Arc<Rule<T>>, Option<Claim>),
    /// A rule fits, but a tenant that is still loading may have the earlier claim.
    Undecided,
    OtherMethod,
    Nothing,
}

/// Whether a rule gets the requests that it asks for.
pub(crate) enum RuleStatus<T> {
    Served,
    /// It takes every path, so it is kept out of the shared table.
    OwnHostsOnly,
    /// Its host is another tenant's.
    ForeignHost,
    /// Its host is nobody's, and there is no shared table.
    UngrantedHost,
    /// Its host is nobody's, and it takes every path.
    CatchAllOnSharedHost,
    /// A rule of the same tenant has this method.
    Conflict(Method, Arc<Rule<T>>),
    /// Another tenant has the earlier claim for this method in the shared table.
    Shadowed(Method),
}

impl<T> Tables<T> {
    pub fn new(domain: &str, shared: bool) -> Self {
        Self { hosts: Hosts::new(domain), index: Index::default(), overlaps: Overlaps::default(), shared }
    }

    /// A claim on every path would leave none for later tenants.
    pub fn is_shared(&self, rule: &Rule<T>) -> bool {
        self.shared && !rule.template.takes_every_path()
    }

    /// A rule is in its tenant's table and, if it is shared, in the shared one. Which is asked depends on the
    /// host's owner at the time of the request, so a change of owner moves no rule.
    pub fn insert(&self, rule: &Arc<Rule<T>>) {
        let host = rule.host.as_deref();
        self.index.insert(TableId { tenant: Some(rule.tenant.id), host }, rule);
        if self.is_shared(rule) {
            if self.index.insert(TableId { tenant: None, host }, rule) {
                self.overlaps.notify_covered(rule);
            }
            self.overlaps.insert(rule);
        }
        rule.hosts().for_each(|host| self.hosts.add_user(&rule.tenant, host));
    }

    pub fn remove(&self, rule: &Arc<Rule<T>>) {
        let host = rule.host.as_deref();
        if self.is_shared(rule) {
            self.overlaps.remove(rule);
            if self.index.remove(TableId { tenant: None, host }, rule) {
                self.overlaps.notify_covered(rule);
            }
        }
        self.index.remove(TableId { tenant: Some(rule.tenant.id), host }, rule);
        rule.hosts().for_each(|host| self.hosts.remove_user(&rule.tenant, host));
    }

    /// `host` is as [`host_name`] gives it.
    pub fn find(&self, host: &str, method: &Method, path: &[u8]) -> Found<T> {
        match self.hosts.ownership(host) {
            Ownership::Tenant(id) => self.find_own(id, host, Query { method, path, catch_alls: true }),
            Ownership::Unowned if self.shared => {
                self.find_shared(host, Query { method, path, catch_alls: false })
            }
            Ownership::Unowned | Ownership::Reserved => Found::Nothing,
        }
    }

    /// Among the rules that name the host, and among those that name none.
    fn search(&self, tenant: Option<u64>, host: &str, query: Query<'_>) -> [Search<T>; 2] {
        [Some(host), None].map(|host| self.index.search(TableId { tenant, host }, query))
    }

    fn find_own(&self, tenant: u64, host: &str, query: Query<'_>) -> Found<T> {
        let [named, plain] = self.search(Some(tenant), host, query);
        match named.best.or(plain.best) {
            Some(best) => Found::Rule(best.rule, None),
            None if named.other_method || plain.other_method => Found::OtherMethod,
            None => Found::Nothing,
        }
    }

    /// The earliest claim that fits chooses the tenant, and that tenant's own order chooses the rule.
    fn find_shared(&self, host: &str, query: Query<'_>) -> Found<T> {
        let [named, plain] = self.search(None, host, query);
        let Some(earliest) = named.best.into_iter().chain(plain.best).min() else {
            return if named.other_method || plain.other_method {
                Found::OtherMethod
            } else {
                Found::Nothing
            };
        };
        let claim = Some(earliest.rule.claim(query.method));
        // Mostly there is one shape on the way, and so nothing to choose from.
        if named.candidates + plain.candidates > 1
            && let Found::Rule(rule, _) = self.find_own(earliest.rule.tenant.id, host, query)
        {
            return Found::Rule(rule, claim);
        }
        Found::Rule(earliest.rule, claim)
    }

    /// Whether the tenant owns this host, or this `*.` wildcard.
    pub fn owns(&self, tenant: &RouteTenant, host: &str) -> bool {
        matches!(self.hosts.ownership(host), Ownership::Tenant(id) if id == tenant.id)
    }

    /// One of these methods of the rule for which another tenant has an earlier claim that covers its path.
    /// The answer holds until [`RouteTenant::take_winner_changed`] is true.
    pub fn shadowed(&self, rule: &Rule<T>, methods: &[Method]) -> Option<Method> {
        let is_lost = |method: &&Method| {
            let query = Query { method, path: rule.template.typical_path(), catch_alls: false };
            let hosts = [Some(rule.host.as_deref().unwrap_or(self.hosts.shared_address())), None];
            let rivals = hosts.into_iter().flat_map(|host| {
                let table = TableId { tenant: None, host };
                [self.index.best_of_shape(table, rule, method), self.index.search(table, query).best]
            });
            rivals.flatten().min().is_some_and(|earliest| earliest.rule.tenant.id != rule.tenant.id)
        };
        methods.iter().filter(|_| self.is_shared(rule)).find(is_lost).cloned()
    }

    /// How a rule in the tables fares for the given methods of its own, given what [`Self::shadowed`] said.
    pub fn status(&self, rule: &Arc<Rule<T>>, methods: &[Method], shadowed: Option<Method>) -> RuleStatus<T> {
        let (host, takes_every_path) = (rule.host.as_deref(), rule.template.takes_every_path());
        let wants_shared_table = match host.map(|host| self.hosts.ownership(host)) {
            Some(Ownership::Tenant(id)) if id == rule.tenant.id => false,
            Some(Ownership::Tenant(_) | Ownership::Reserved) => return RuleStatus::ForeignHost,
            Some(Ownership::Unowned) if !self.shared => return RuleStatus::UngrantedHost,
            Some(Ownership::Unowned) if takes_every_path => return RuleStatus::CatchAllOnSharedHost,
            Some(Ownership::Unowned) | None => self.shared,
        };
        for method in methods {
            let best = self.index.best_of_shape(TableId { tenant: Some(rule.tenant.id), host }, rule, method);
            if let Some(best) = best.filter(|best| best.rule != *rule) {
                return RuleStatus::Conflict(method.clone(), best.rule);
            }
        }
        match shadowed {
            Some(method) if wants_shared_table => RuleStatus::Shadowed(method),
            _ if wants_shared_table && takes_every_path => RuleStatus::OwnHostsOnly,
            _ => RuleStatus::Served,
        }
    }
}
