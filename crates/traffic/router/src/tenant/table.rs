//! One tenant's share of the route tables. Dropping it withdraws that share.

use std::{collections::HashMap, sync::Arc};

use arc_swap::ArcSwap;
use meitner_dispatch::Functions;
use meitner_resources::{Function, HttpTrigger};
use meitner_tenancy::Snapshot;

use super::{
    Gate,
    compile::{Callees, compile, created},
    verdict::Verdict,
};
use crate::{
    Core,
    matching::Member,
    route::{Callee, Route, Terms},
};

/// Regexes are tried one after another, also for the callers of other tenants on the shared address.
const MAX_REGEX_ROUTES: usize = 200;
const TOO_MANY_REGEXES: &str = "TooManyRegexRoutes";
/// After this many, it yields to other tasks.
const COMPILES_PER_PASS: usize = 32;

/// An HTTPTrigger as this router sees it now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RouteStatus {
    pub name: String,
    pub generation: i64,
    pub host: String,
    pub path: String,
    pub methods: Vec<String>,
    pub functions: Vec<String>,
    /// The `RouteAdmitted` condition.
    pub admitted: bool,
    /// The `Ready` condition: it answers, if only at the tenant's own address.
    pub live: bool,
    pub reason: String,
    pub message: String,
}

pub(super) struct Table {
    core: Arc<Core>,
    pub gate: Arc<Gate>,
    pub member: Arc<Member>,
    pub callees: Callees,
    functions: Arc<dyn Functions>,
    entries: HashMap<String, Entry>,
    /// The host names and wildcards that it asked for.
    hosts: Vec<String>,
}

struct Entry {
    trigger: Arc<HttpTrigger>,
    route: Result<Arc<Route>, Verdict>,
    /// Which of its functions existed when it was compiled.
    found: Vec<bool>,
    reported: Option<Verdict>,
}

fn found(trigger: &HttpTrigger, callees: &Callees) -> Vec<bool> {
    trigger.spec.function_ref.names().into_iter().map(|name| callees.contains_key(name)).collect()
}

impl Entry {
    fn is_current(&self, trigger: &Arc<HttpTrigger>, callees: &Callees, regex_room: bool) -> bool {
        let same = Arc::ptr_eq(&self.trigger, trigger)
            || self.trigger.metadata.uid == trigger.metadata.uid && self.trigger.spec == trigger.spec;
        same && match &self.route {
            Ok(route) => route.action.targets.iter().all(|target| {
                callees.get(&*target.callee.name).is_some_and(|callee| Arc::ptr_eq(callee, &target.callee))
            }),
            Err(verdict) if verdict.reason == TOO_MANY_REGEXES => !regex_room,
            Err(_) => self.found == found(trigger, callees),
        }
    }

    fn is_scanned(&self) -> bool {
        self.route.as_ref().is_ok_and(|route| route.template.is_scanned())
    }

    fn status(&self, name: &str) -> Option<RouteStatus> {
        let (trigger, verdict) = (&self.trigger, self.reported.as_ref()?);
        Some(RouteStatus {
            name: name.into(),
            generation: trigger.metadata.generation.unwrap_or_default(),
            host: trigger.spec.host.clone(),
            path: trigger.path().into(),
            methods: trigger.methods().into_iter().map(Into::into).collect(),
            functions: trigger.spec.function_ref.names().into_iter().map(Into::into).collect(),
            admitted: verdict.is_admitted(),
            live: verdict.live,
            reason: verdict.reason.into(),
            message: verdict.message.to_string(),
        })
    }
}

impl Table {
    pub fn new(core: Arc<Core>, gate: Arc<Gate>) -> Self {
        let member = Member::new(gate.scope.name(), created(&gate.scope.namespace().borrow()));
        let functions = core.provider.functions(&gate.scope);
        Self {
            core,
            gate,
            member,
            functions,
            callees: Callees::new(),
            entries: HashMap::new(),
            hosts: Vec::new(),
        }
    }

    /// Reconciles the tables, touching only what changed. False if there is more to do.
    pub fn apply(&mut self, triggers: &Snapshot<HttpTrigger>, functions: &Snapshot<Function>) -> bool {
        self.claim_hosts();
        self.follow_functions(functions);
        let complete = self.follow_triggers(triggers);
        self.gate.counters.retain(|trigger, function| {
            let names = |trigger: &Arc<HttpTrigger>| trigger.spec.function_ref.names().contains(&function);
            self.callees.contains_key(function)
                && (trigger.is_empty() || triggers.get(trigger).is_some_and(names))
        });
        self.report(triggers);
        complete
    }

    fn claim_hosts(&mut self) {
        let (hosts, limits) = (&self.core.tables.hosts, self.gate.limits.current());
        let tenant = &*self.member.name;
        let wanted: Vec<String> = limits.hosts.iter().cloned().chain([hosts.address_of(tenant)]).collect();
        if wanted == self.hosts {
            return;
        }
        for host in &wanted {
            if hosts.reserved_for(host).is_some_and(|owner| owner != "*" && owner != tenant) {
                tracing::warn!(tenant, host, "meitner/hosts cannot grant another tenant's address");
            } else {
                hosts.set_claim(&self.member, host, true);
            }
        }
        let lost = self.hosts.iter().filter(|host| !wanted.contains(host));
        lost.for_each(|host| hosts.set_claim(&self.member, host, false));
        self.hosts = wanted;
    }

    fn follow_functions(&mut self, functions: &Snapshot<Function>) {
        self.callees.retain(|name, _| functions.get(name).is_some());
        for function in functions.iter() {
            let (name, terms) = (function.metadata.name.as_deref().unwrap_or_default(), Terms::of(function));
            match self.callees.get(name) {
                Some(callee) if **callee.terms.load() == terms => {}
                Some(callee) => callee.terms.store(Arc::new(terms)),
                None => {
                    let (gate, instances) = (Arc::clone(&self.gate), self.functions.instances(name));
                    let callee =
                        Callee { name: name.into(), gate, instances, terms: ArcSwap::from_pointee(terms) };
                    self.callees.insert(name.into(), Arc::new(callee));
                }
            }
        }
    }

    fn follow_triggers(&mut self, triggers: &Snapshot<HttpTrigger>) -> bool {
        let tables = &self.core.tables;
        let deleted = self.entries.extract_if(|name, _| triggers.get(name).is_none());
        // Old versions leave last, so that a route that is edited or renamed has no gap.
        let mut outdated: Vec<Entry> = deleted.map(|(_, entry)| entry).collect();
        let mut regex_routes = self.entries.values().filter(|entry| entry.is_scanned()).count();
        let mut compiles = 0;
        for trigger in triggers.iter() {
            let name = trigger.metadata.name.as_deref().unwrap_or_default();
            if let Some(entry) = self.entries.get_mut(name)
                && entry.is_current(trigger, &self.callees, regex_routes < MAX_REGEX_ROUTES)
            {
                if entry.trigger.metadata.generation != trigger.metadata.generation {
                    entry.reported = None;
                }
                entry.trigger = Arc::clone(trigger);
                continue;
            }
            if compiles == COMPILES_PER_PASS {
                break;
            }
            compiles += 1;
            let old = self.entries.remove(name);
            regex_routes -= usize::from(old.as_ref().is_some_and(Entry::is_scanned));
            outdated.extend(old);
            let route = compile(trigger, &self.member, &self.callees).and_then(|route| {
                if route.template.is_scanned() && regex_routes >= MAX_REGEX_ROUTES {
                    let message = format!("A tenant may have {MAX_REGEX_ROUTES} routes with a regex or over 10 segments. Use fewer, plain {{name}} segments.");
                    return Err(Verdict::refused(TOO_MANY_REGEXES, message));
                }
                regex_routes += usize::from(route.template.is_scanned());
                Ok(Arc::new(route))
            });
            route.iter().for_each(|route| tables.insert(route));
            let found = found(trigger, &self.callees);
            self.entries
                .insert(name.into(), Entry { trigger: Arc::clone(trigger), route, found, reported: None });
        }
        outdated.iter().flat_map(|entry| &entry.route).for_each(|route| tables.remove(route));
        // An edit that gave up a regex may have made room for a route that this pass had gone by.
        let waits =
            |entry: &Entry| entry.route.as_ref().is_err_and(|verdict| verdict.reason == TOO_MANY_REGEXES);
        compiles < COMPILES_PER_PASS && !(regex_routes < MAX_REGEX_ROUTES && self.entries.values().any(waits))
    }

    fn report(&mut self, triggers: &Snapshot<HttpTrigger>) {
        let (tables, scope) = (&self.core.tables, &self.gate.scope);
        let own_address = tables.hosts.address_of(&self.member.name);
        for entry in self.entries.values_mut() {
            let verdict = entry.route.as_ref().map_or_else(Verdict::clone, |route| {
                Verdict::of(
                    tables.standing(route, &route.action.declared_methods),
                    route.host.as_deref(),
                    &own_address,
                )
            });
            let is_barred =
                |host: &&str| entry.route.as_ref().is_ok_and(|route| !tables.may_use(route, host));
            let verdict = match entry.trigger.exposed_hosts().find(is_barred) {
                Some(host) if verdict.is_admitted() => Verdict::not_exposed(host),
                _ => verdict,
            };
            if entry.reported.as_ref() != Some(&verdict) {
                scope.report(&*entry.trigger, verdict.conditions());
                entry.reported = Some(verdict);
            }
        }
        for object in triggers.undecodable() {
            scope.report_undecodable(
                object,
                Verdict::refused("InvalidSpec", object.error.clone()).conditions(),
            );
        }
    }

    pub fn hosts(&self) -> (Vec<String>, Vec<String>) {
        self.hosts.iter().cloned().partition(|host| self.core.tables.hosts.is_granted(&self.member, host))
    }

    pub fn statuses(&self) -> Vec<RouteStatus> {
        let mut all: Vec<_> = self.entries.iter().filter_map(|(name, entry)| entry.status(name)).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    /// Whether a trigger's path fits, whatever its host and methods.
    pub fn fits(&self, name: &str, path: &[u8]) -> bool {
        self.entries.get(name).is_some_and(|entry| match &entry.route {
            Ok(route) => route.template.is_match(path),
            // It has no compiled template, so the text before its first variable must do.
            Err(_) => path.starts_with(entry.trigger.path().split('{').next().unwrap_or_default().as_bytes()),
        })
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        let tables = &self.core.tables;
        self.entries.values().flat_map(|entry| &entry.route).for_each(|route| tables.remove(route));
        self.hosts.iter().for_each(|host| tables.hosts.set_claim(&self.member, host, false));
    }
}
