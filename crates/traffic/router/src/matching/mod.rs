//! Which route answers a request. Knows nothing of Kubernetes or of proxying.

mod hosts;
mod index;
mod published;
mod rule;
mod template;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use hosts::{Hosts, Ownership, host_name};
use http::Method;
use index::{Index, TableId};
use published::Published;
pub(crate) use rule::{Member, Rule};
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
pub(crate) enum Standing<T> {
    Served,
    /// Its host is another tenant's.
    ForeignHost,
    /// Its host is nobody's, and there is no shared table.
    UngrantedHost,
    /// Its host is nobody's, and it is the prefix `/`.
    RootOnSharedHost,
    /// A rule of the same tenant has this method.
    Beaten(Method, Arc<Rule<T>>),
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
        let members = [Some(rule.member.id)].into_iter().chain(self.is_shared(rule).then_some(None));
        members.map(|member| TableId { member, host: rule.host.as_deref() })
    }

    pub fn insert(&self, rule: &Arc<Rule<T>>) {
        self.tables_of(rule).for_each(|table| self.index.insert(table, rule));
        rule.host.iter().for_each(|host| self.hosts.add_user(&rule.member, host));
    }

    pub fn remove(&self, rule: &Arc<Rule<T>>) {
        self.tables_of(rule).for_each(|table| self.index.remove(table, rule));
        rule.host.iter().for_each(|host| self.hosts.remove_user(&rule.member, host));
    }

    /// `host` is as [`host_name`] gives it.
    pub fn find(&self, host: &str, method: &Method, path: &[u8]) -> Found<T> {
        let member = match self.hosts.ownership(host) {
            Ownership::Member(id) => Some(id),
            Ownership::Open if self.shared => None,
            Ownership::Open | Ownership::Vacant => return Found::Nothing,
        };
        let named = self.index.search(TableId { member, host: Some(host) }, method, path);
        let plain = self.index.search(TableId { member, host: None }, method, path);
        match (named.best, plain.best) {
            // Naming a host that one was not given is no advantage over another tenant.
            (Some(named), Some(plain)) if named.member.id != plain.member.id => Found::Rule(named.min(plain)),
            (Some(rule), _) | (None, Some(rule)) => Found::Rule(rule),
            (None, None) if named.other_method || plain.other_method => Found::OtherMethod,
            (None, None) => Found::Nothing,
        }
    }

    /// Whether the rule could answer at this host, or at hosts under this `*.` wildcard.
    pub fn may_use(&self, rule: &Rule<T>, host: &str) -> bool {
        match self.hosts.ownership(host) {
            Ownership::Member(id) => id == rule.member.id,
            Ownership::Vacant => false,
            Ownership::Open => self.is_shared(rule),
        }
    }

    /// How a rule in the tables fares for the given methods of its own.
    pub fn standing(&self, rule: &Arc<Rule<T>>, methods: &[Method]) -> Standing<T> {
        let host = rule.host.as_deref();
        let in_shared_table = match host.map(|host| self.hosts.ownership(host)) {
            Some(Ownership::Member(id)) if id == rule.member.id => false,
            Some(Ownership::Member(_) | Ownership::Vacant) => return Standing::ForeignHost,
            Some(Ownership::Open) if !self.shared => return Standing::UngrantedHost,
            Some(Ownership::Open) if rule.is_root() => return Standing::RootOnSharedHost,
            Some(Ownership::Open) | None => self.is_shared(rule),
        };
        let rival = |member| {
            let table = TableId { member, host };
            methods.iter().find_map(|method| Some((method.clone(), self.index.rival(table, rule, method)?)))
        };
        if let Some((method, winner)) = rival(Some(rule.member.id)) {
            return Standing::Beaten(method, winner);
        }
        let shadowed = in_shared_table.then(|| rival(None)).flatten();
        shadowed.map_or(Standing::Served, |(method, _)| Standing::Shadowed(method))
    }
}
