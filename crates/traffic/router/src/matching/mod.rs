//! Which route answers a request. Knows nothing of Kubernetes or of proxying.

mod hosts;
mod index;
mod rule;
mod sharded_map;
mod template;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use hosts::{Hosts, Ownership, host_name};
use http::Method;
use index::{Index, TableId};
pub(crate) use rule::{RouteTenant, Rule};
use sharded_map::ShardedMap;
use template::Segment;
pub use template::{PathKind, Template, TemplateError};

pub(crate) struct Tables<T> {
    pub hosts: Hosts,
    index: Index<T>,
    shared: bool,
}

pub(crate) enum Found<T> {
    Rule(Arc<Rule<T>>),
    OtherMethod,
    Nothing,
}

/// Whether a rule gets the requests that it asks for.
pub(crate) enum RuleStatus<T> {
    Served,
    /// Its host is another tenant's.
    ForeignHost,
    /// Its host is nobody's, and there is no shared table.
    UngrantedHost,
    /// Its host is nobody's, and it is the prefix `/`.
    RootOnSharedHost,
    /// A rule of the same tenant has this method.
    Conflict(Method, Arc<Rule<T>>),
    /// Another tenant has this method in the shared table.
    Shadowed(Method),
}

impl<T> Tables<T> {
    pub fn new(domain: &str, shared: bool) -> Self {
        Self { hosts: Hosts::new(domain), index: Index::default(), shared }
    }

    fn is_shared(&self, rule: &Rule<T>) -> bool {
        self.shared && !rule.is_root()
    }

    /// A rule is in its tenant's table and, if it is shared, in the shared one. Which is asked depends on the
    /// host's owner at the time of the request, so a change of owner moves no rule.
    fn tables_of<'a>(&self, rule: &'a Rule<T>) -> impl Iterator<Item = TableId<'a>> {
        let tenants = [Some(rule.tenant.id)].into_iter().chain(self.is_shared(rule).then_some(None));
        tenants.map(|tenant| TableId { tenant, host: rule.host.as_deref() })
    }

    pub fn insert(&self, rule: &Arc<Rule<T>>) {
        self.tables_of(rule).for_each(|table| self.index.insert(table, rule));
        rule.host.iter().for_each(|host| self.hosts.add_user(&rule.tenant, host));
    }

    pub fn remove(&self, rule: &Arc<Rule<T>>) {
        self.tables_of(rule).for_each(|table| self.index.remove(table, rule));
        rule.host.iter().for_each(|host| self.hosts.remove_user(&rule.tenant, host));
    }

    /// `host` is as [`host_name`] gives it.
    pub fn find(&self, host: &str, method: &Method, path: &[u8]) -> Found<T> {
        let tenant = match self.hosts.ownership(host) {
            Ownership::Tenant(id) => Some(id),
            Ownership::Unowned if self.shared => None,
            Ownership::Unowned | Ownership::Reserved => return Found::Nothing,
        };
        let named = self.index.search(TableId { tenant, host: Some(host) }, method, path);
        let plain = self.index.search(TableId { tenant, host: None }, method, path);
        match (named.best, plain.best) {
            // Naming a host that one was not given is no advantage over another tenant.
            (Some(named), Some(plain)) if named.tenant.id != plain.tenant.id => Found::Rule(named.min(plain)),
            (Some(rule), _) | (None, Some(rule)) => Found::Rule(rule),
            (None, None) if named.other_method || plain.other_method => Found::OtherMethod,
            (None, None) => Found::Nothing,
        }
    }

    /// Whether the rule could answer at this host, or at hosts under this `*.` wildcard.
    pub fn may_use(&self, rule: &Rule<T>, host: &str) -> bool {
        match self.hosts.ownership(host) {
            Ownership::Tenant(id) => id == rule.tenant.id,
            Ownership::Reserved => false,
            Ownership::Unowned => self.is_shared(rule),
        }
    }

    /// How a rule in the tables fares for the given methods of its own.
    pub fn status(&self, rule: &Arc<Rule<T>>, methods: &[Method]) -> RuleStatus<T> {
        let host = rule.host.as_deref();
        let in_shared_table = match host.map(|host| self.hosts.ownership(host)) {
            Some(Ownership::Tenant(id)) if id == rule.tenant.id => false,
            Some(Ownership::Tenant(_) | Ownership::Reserved) => return RuleStatus::ForeignHost,
            Some(Ownership::Unowned) if !self.shared => return RuleStatus::UngrantedHost,
            Some(Ownership::Unowned) if rule.is_root() => return RuleStatus::RootOnSharedHost,
            Some(Ownership::Unowned) | None => self.is_shared(rule),
        };
        let conflicting = |tenant| {
            let table = TableId { tenant, host };
            methods
                .iter()
                .find_map(|method| Some((method.clone(), self.index.conflicting(table, rule, method)?)))
        };
        if let Some((method, winner)) = conflicting(Some(rule.tenant.id)) {
            return RuleStatus::Conflict(method, winner);
        }
        let shadowed = in_shared_table.then(|| conflicting(None)).flatten();
        shadowed.map_or(RuleStatus::Served, |(method, _)| RuleStatus::Shadowed(method))
    }
}
