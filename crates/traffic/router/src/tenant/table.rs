//! One tenant's share of the route tables. Dropping it withdraws that share.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use http::Method;
use meitner_dispatch::{ExposureVerdict, ExposureVerdicts, Functions};
use meitner_resources::{Function, HttpTrigger};
use meitner_tenancy::Snapshot;

use super::{
    RequestTracker,
    compile::{FunctionHandles, TOO_MANY_REGEXES, compile, created},
    condition::RouteCondition,
};
use crate::{
    Core,
    claims::{ClaimKey, ClaimSet, ClaimWriter, Claims},
    matching::{Claim, MAX_SCAN_WEIGHT, PathShares, RouteTenant},
    proxy::SlowCalls,
    route::{CallConfig, FunctionHandle, Route},
};

/// A pass that has compiled routes for so long yields to other tasks.
const COMPILE_TIME_PER_PASS: Duration = Duration::from_millis(2);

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
    pub tracker: Arc<RequestTracker>,
    pub tenant: Arc<RouteTenant>,
    pub handles: FunctionHandles,
    provider: Arc<dyn Functions>,
    entries: HashMap<String, Entry>,
    /// Old versions leave once all new ones are in, so that a route that is edited or renamed has no gap.
    outdated: Vec<Arc<Route>>,
    /// The routes that take most paths together with older ones.
    too_wide: HashSet<String>,
    /// The host names and wildcards that it asked for.
    hosts: Vec<String>,
    pub claims: Claims,
    /// `None` if there is no shared table.
    pub claim_writer: Option<ClaimWriter>,
    /// Whether routes came or went since the claims were last handed to the writer.
    claims_changed: bool,
    verdicts: Arc<ExposureVerdicts>,
}

struct Entry {
    trigger: Arc<HttpTrigger>,
    route: Result<Arc<Route>, RouteCondition>,
    /// Its template's, also if it was refused for that.
    scan_weight: usize,
    /// Whether it was in [`Table::too_wide`] when it was compiled.
    too_wide: bool,
    /// Which of its functions existed when it was compiled.
    found: Vec<bool>,
    /// What each of the route's claims is for.
    claim_keys: Box<[ClaimKey]>,
    /// A method that another tenant answers in the shared table.
    shadowed: Option<Method>,
    reported: Option<RouteCondition>,
}

fn found(trigger: &HttpTrigger, handles: &FunctionHandles) -> Vec<bool> {
    trigger.spec.function_ref.names().into_iter().map(|name| handles.contains_key(name)).collect()
}

impl Entry {
    fn is_current(&self, trigger: &Arc<HttpTrigger>, handles: &FunctionHandles, scanned: usize) -> bool {
        let same = Arc::ptr_eq(&self.trigger, trigger)
            || self.trigger.metadata.uid == trigger.metadata.uid && self.trigger.spec == trigger.spec;
        same && match &self.route {
            Ok(route) => route.action.targets.iter().all(|target| {
                handles
                    .get(&*target.function.name)
                    .is_some_and(|handle| Arc::ptr_eq(handle, &target.function))
            }),
            Err(condition) if condition.reason == TOO_MANY_REGEXES => !self.now_fits(scanned),
            Err(_) => self.found == found(trigger, handles),
        }
    }

    fn claims(&self) -> impl Iterator<Item = (ClaimKey, Claim)> {
        let claims = self.route.iter().flat_map(|route| route.claims.iter().copied());
        self.claim_keys.iter().copied().zip(claims)
    }

    fn served_weight(&self) -> usize {
        if self.route.is_ok() { self.scan_weight } else { 0 }
    }

    /// Whether it was refused for its weight, and there is room beside the `scanned` of the others.
    fn now_fits(&self, scanned: usize) -> bool {
        self.route.as_ref().is_err_and(|condition| condition.reason == TOO_MANY_REGEXES)
            && scanned + self.scan_weight <= MAX_SCAN_WEIGHT
    }

    fn status(&self, name: &str) -> Option<RouteStatus> {
        let (trigger, condition) = (&self.trigger, self.reported.as_ref()?);
        Some(RouteStatus {
            name: name.into(),
            generation: trigger.metadata.generation.unwrap_or_default(),
            host: trigger.spec.host.clone(),
            path: trigger.path().into(),
            methods: trigger.methods().into_iter().map(Into::into).collect(),
            functions: trigger.spec.function_ref.names().into_iter().map(Into::into).collect(),
            admitted: condition.is_admitted(),
            live: condition.live,
            reason: condition.reason.into(),
            message: condition.message.to_string(),
        })
    }
}

impl Table {
    pub fn new(
        core: Arc<Core>,
        tracker: Arc<RequestTracker>,
        stored: Arc<ClaimSet>,
        claim_writer: Option<ClaimWriter>,
    ) -> Self {
        let tenant = RouteTenant::new(tracker.scope.name(), created(&tracker.scope.namespace().borrow()));
        let provider = core.provider.functions(&tracker.scope);
        Self {
            claims: Claims::new(Arc::clone(&core.clock), tracker.scope.leadership(), stored),
            claim_writer,
            claims_changed: true,
            verdicts: ExposureVerdicts::of(&tracker.scope),
            core,
            tracker,
            tenant,
            provider,
            handles: FunctionHandles::new(),
            entries: HashMap::new(),
            outdated: Vec::new(),
            too_wide: HashSet::new(),
            hosts: Vec::new(),
        }
    }

    /// Reconciles the tables, touching only what changed. False if there is more to do.
    pub fn apply(&mut self, triggers: &Snapshot<HttpTrigger>, functions: &Snapshot<Function>) -> bool {
        self.claim_hosts();
        self.reconcile_functions(functions);
        if !self.reconcile_triggers(triggers) || !self.reconcile_widths() {
            return false;
        }
        self.outdated.drain(..).for_each(|route| self.core.tables.remove(&route));
        if std::mem::take(&mut self.claims_changed) {
            let held = self.claims.retain(self.entries.values().flat_map(Entry::claims).collect());
            self.claim_writer.iter().for_each(|writer| writer.store(held));
        }
        self.tracker.counters.retain(|trigger, function| {
            let names = |trigger: &Arc<HttpTrigger>| trigger.spec.function_ref.names().contains(&function);
            self.handles.contains_key(function)
                && (trigger.is_empty() || triggers.get(trigger).is_some_and(names))
        });
        self.report(triggers);
        true
    }

    fn claim_hosts(&mut self) {
        let (hosts, limits) = (&self.core.tables.hosts, self.tracker.limits.current());
        let tenant = &*self.tenant.name;
        let wanted: Vec<String> = limits.hosts.iter().cloned().chain([hosts.address_of(tenant)]).collect();
        if wanted == self.hosts {
            return;
        }
        for host in &wanted {
            if hosts.reserved_for(host).is_some_and(|owner| owner != "*" && owner != tenant) {
                tracing::warn!(tenant, host, "meitner/hosts cannot grant another tenant's address");
            } else {
                hosts.set_claim(&self.tenant, host, true);
            }
        }
        let lost = self.hosts.iter().filter(|host| !wanted.contains(host));
        lost.for_each(|host| hosts.set_claim(&self.tenant, host, false));
        self.hosts = wanted;
    }

    fn reconcile_functions(&mut self, functions: &Snapshot<Function>) {
        self.handles.retain(|name, _| functions.get(name).is_some());
        for function in functions.iter() {
            let (name, config) = (function.name(), CallConfig::of(function));
            match self.handles.get(name) {
                Some(handle) if **handle.config.load() == config => {}
                Some(handle) => handle.config.store(Arc::new(config)),
                None => {
                    let (tracker, instances) = (Arc::clone(&self.tracker), self.provider.instances(name));
                    let handle = FunctionHandle {
                        name: name.into(),
                        tracker,
                        instances,
                        config: ArcSwap::from_pointee(config),
                        slow_calls: SlowCalls::default(),
                    };
                    self.handles.insert(name.into(), Arc::new(handle));
                }
            }
        }
    }

    fn reconcile_triggers(&mut self, triggers: &Snapshot<HttpTrigger>) -> bool {
        let tables = &self.core.tables;
        let deleted = self.entries.extract_if(|name, _| triggers.get(name).is_none());
        self.outdated.extend(deleted.filter_map(|(_, entry)| entry.route.ok()));
        self.claims_changed |= !self.outdated.is_empty();
        let mut scanned: usize = self.entries.values().map(Entry::served_weight).sum();
        let mut compile_time = Duration::ZERO;
        for trigger in triggers.iter() {
            let name = trigger.name();
            let too_wide = self.too_wide.contains(name);
            if let Some(entry) = self.entries.get_mut(name)
                && entry.too_wide == too_wide
                && entry.is_current(trigger, &self.handles, scanned)
                && !entry.claims().any(|(key, claim)| self.claims.is_outdated(&key, &claim))
            {
                if entry.trigger.metadata.generation != trigger.metadata.generation {
                    entry.reported = None;
                }
                entry.trigger = Arc::clone(trigger);
                continue;
            }
            if compile_time > COMPILE_TIME_PER_PASS {
                return false;
            }
            let start = Instant::now();
            self.claims_changed = true;
            let old = self.entries.remove(name);
            scanned -= old.as_ref().map_or(0, Entry::served_weight);
            self.outdated.extend(old.and_then(|entry| entry.route.ok()));
            let (mut claim_keys, mut scan_weight) = (Box::<[ClaimKey]>::default(), 0);
            let room = MAX_SCAN_WEIGHT.saturating_sub(scanned);
            let route =
                compile(trigger, &self.tenant, &self.handles, room, &mut scan_weight).map(|mut route| {
                    if too_wide && route.template.shares().is_some() {
                        route.template.count_as_taking_every_path();
                    }
                    scanned += scan_weight;
                    if tables.is_shared(&route) {
                        let key = |method| ClaimKey::new(route.host.as_deref(), &route.template, method);
                        claim_keys = route.methods.iter().map(key).collect();
                        route.claims =
                            claim_keys.iter().map(|key| self.claims.claim(*key, route.created)).collect();
                    }
                    Arc::new(route)
                });
            route.iter().for_each(|route| tables.insert(route));
            let found = found(trigger, &self.handles);
            let trigger = Arc::clone(trigger);
            let entry = Entry {
                trigger,
                route,
                scan_weight,
                too_wide,
                found,
                claim_keys,
                shadowed: None,
                reported: None,
            };
            self.entries.insert(name.into(), entry);
            compile_time += start.elapsed();
        }
        // An edit that gave up a regex may have made room for a route that this pass had gone by.
        !self.entries.values().any(|entry| entry.now_fits(scanned))
    }

    /// Keeps a catch-all that is split over several regexes out of the shared table. They go by age, so that
    /// all replicas agree. False if routes must be compiled again.
    fn reconcile_widths(&mut self) -> bool {
        let routes = self.entries.values().flat_map(|entry| &entry.route);
        let mut regexes: Vec<_> =
            routes.filter_map(|route| Some((route, route.template.shares()?))).collect();
        regexes.retain(|(_, shares)| !shares.is_most());
        regexes.sort_by(|(a, _), (b, _)| (a.created, &a.name).cmp(&(b.created, &b.name)));
        let (mut taken, mut shapes, mut too_wide) = (PathShares::default(), HashSet::new(), HashSet::new());
        for (route, shares) in regexes {
            let (shape, sum) = ((route.template.kind(), route.template.shape()), taken.plus(shares));
            if !sum.is_most() && shapes.insert(shape) {
                taken = sum;
            } else if !shapes.contains(&shape) {
                too_wide.insert(route.name.to_string());
            }
        }
        let unchanged = too_wide == self.too_wide;
        self.too_wide = too_wide;
        unchanged
    }

    fn report(&mut self, triggers: &Snapshot<HttpTrigger>) {
        let (tables, scope) = (&self.core.tables, &self.tracker.scope);
        let own_address = tables.hosts.address_of(&self.tenant.name);
        let (winner_changed, mut verdicts) = (self.tenant.take_winner_changed(), BTreeMap::new());
        for (name, entry) in &mut self.entries {
            let mut condition = match &entry.route {
                Ok(route) => {
                    let methods = &route.action.declared_methods;
                    if winner_changed || entry.reported.is_none() {
                        entry.shadowed = tables.shadowed(route, methods);
                    }
                    let status = tables.status(route, methods, entry.shadowed.clone());
                    RouteCondition::of(status, route.host.as_deref(), &own_address)
                }
                Err(condition) => condition.clone(),
            };
            let HttpTrigger { metadata, spec, .. } = &*entry.trigger;
            if spec.create_ingress || spec.route_config.is_some() {
                let mut default_host = None;
                if let Some(route) = entry.route.as_ref().ok().filter(|_| condition.live) {
                    match route.hosts().find(|host| !tables.owns(&self.tenant, host)) {
                        Some(host) => condition = condition.not_exposed(host, &own_address),
                        None => default_host = Some(route.host.as_deref().unwrap_or(&own_address).to_owned()),
                    }
                }
                let (uid, generation) = (metadata.uid.clone(), metadata.generation);
                verdicts.insert(name.clone(), ExposureVerdict { uid, generation, default_host });
            }
            if entry.reported.as_ref() != Some(&condition) {
                scope.report(&*entry.trigger, condition.conditions());
                entry.reported = Some(condition);
            }
        }
        self.verdicts.0.send_if_modified(|known| {
            let changed = *known != verdicts;
            *known = verdicts;
            changed
        });
        for object in triggers.undecodable() {
            scope.report_undecodable(object, RouteCondition::invalid_spec(object.error.clone()).conditions());
        }
    }

    pub fn hosts(&self) -> (Vec<String>, Vec<String>) {
        self.hosts.iter().cloned().partition(|host| self.core.tables.hosts.is_granted(&self.tenant, host))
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
        let routes = self.entries.values().flat_map(|entry| &entry.route);
        routes.chain(&self.outdated).for_each(|route| tables.remove(route));
        self.hosts.iter().for_each(|host| tables.hosts.set_claim(&self.tenant, host, false));
    }
}
