//! Watches Namespaces and FissionTenants, and turns each change into the desired state of the namespace concerned.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use futures::StreamExt;
use k8s_openapi::{api::core::v1::Namespace, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::core::ApiResource;
use tokio::sync::{mpsc, watch};

use crate::{
    ApiError, EventType, RemovalStrategy, Selector, Source,
    fission_tenant::{self, FissionTenants, NamespaceState},
    list_watch::Step,
    registry::{DesiredState, Registry},
};

const LABELS: [(&str, Source); 2] =
    [("fission.io/managed", Source::ManagedLabel), ("fission.io/enabled", Source::EnabledLabel)];

/// How complete and current the view of Namespaces and FissionTenants is.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct SyncState {
    pub namespaces_listed: bool,
    pub namespaces_error: Option<ApiError>,
    /// FissionTenants are being watched, or are not installed, or are not ours to read.
    pub claims_known: bool,
    /// Then there may be tenants that we cannot see.
    claims_forbidden: bool,
}

impl SyncState {
    fn is_current(&self) -> bool {
        self.namespaces_listed
            && self.namespaces_error.is_none()
            && self.claims_known
            && !self.claims_forbidden
    }
}

pub(crate) struct Discovery {
    registry: Arc<Registry>,
    listed: HashSet<String>,
    /// Those that exist and are not terminating.
    namespaces: HashMap<String, Arc<ObjectMeta>>,
    claims: FissionTenants,
    sync: SyncState,
}

impl Discovery {
    pub fn new(registry: Arc<Registry>) -> Self {
        let listed = registry.context.settings.tenants.iter().filter(|name| !name.is_empty());
        Self {
            listed: listed.cloned().collect(),
            namespaces: HashMap::new(),
            claims: FissionTenants::new(registry.context.clone()),
            sync: SyncState::default(),
            registry,
        }
    }

    pub async fn run(mut self, mut sweeps: mpsc::Receiver<Vec<String>>, published: watch::Sender<SyncState>) {
        let watches = &self.registry.context.watches;
        // No label selector: a namespace that stops matching one would look deleted.
        let mut namespaces = watches.start(&ApiResource::erase::<Namespace>(&()), None, Selector::default());
        let mut claims = watches.start(&fission_tenant::resource(), None, Selector::default());
        let mut changes = self.registry.changes.subscribe();
        loop {
            tokio::select! {
                Some(step) = namespaces.next() => self.on_namespaces(step),
                Some(step) = claims.next() => self.on_claims(step),
                change = changes.recv() => match change {
                    Ok(name) => self.report(&name),
                    Err(_) => self.report_all(),
                },
                // On an old or partial view a sweep could hit a tenant.
                Some(names) = sweeps.recv(), if self.sync.is_current() => names.iter().for_each(|name| self.sweep(name)),
            }
            published.send_if_modified(|old| std::mem::replace(old, self.sync.clone()) != self.sync);
        }
    }

    fn on_namespaces(&mut self, step: Step) {
        let changes = match step {
            Step::Changes(changes) => changes,
            Step::Failed(error) => return self.sync.namespaces_error = Some(error),
        };
        let mut touched = BTreeSet::new();
        for change in changes {
            let (metadata, name) = match change {
                (EventType::Added | EventType::Modified, object) => (object.metadata(), object.id.name),
                (EventType::Deleted, object) => (None, object.id.name),
            };
            match metadata.filter(|metadata| metadata.deletion_timestamp.is_none()) {
                Some(metadata) => self.namespaces.insert(name.clone(), Arc::new(metadata)),
                None => self.namespaces.remove(&name),
            };
            touched.insert(name);
        }
        self.sync.namespaces_error = None;
        if !std::mem::replace(&mut self.sync.namespaces_listed, true) {
            touched.extend(self.claims.namespaces().cloned());
            for name in self.listed.iter().filter(|name| !self.namespaces.contains_key(*name)) {
                tracing::warn!(
                    namespace = name,
                    "a listed tenant does not exist; it is onboarded once it is created"
                );
            }
        }
        touched.iter().for_each(|name| self.reconcile(name));
    }

    fn on_claims(&mut self, step: Step) {
        match step {
            Step::Changes(changes) => {
                (self.sync.claims_known, self.sync.claims_forbidden) = (true, false);
                let touched: BTreeSet<_> =
                    changes.iter().flat_map(|change| self.claims.apply(change)).collect();
                touched.iter().for_each(|name| self.reconcile(name));
            }
            Step::Failed(error) => {
                self.sync.claims_forbidden = error.is(403);
                self.sync.claims_known = error.is(403) || error.is(404);
            }
        }
    }

    fn desired(&self, name: &str) -> DesiredState {
        let namespace = self.namespaces.get(name).cloned();
        let labels = namespace.as_ref().and_then(|namespace| namespace.labels.as_ref());
        let labelled = LABELS
            .iter()
            .filter(|(key, _)| labels.and_then(|it| it.get(*key)).is_some_and(|it| it == "true"));
        let mut sources: Vec<_> = labelled.map(|(_, source)| *source).collect();
        sources.extend(self.claims.names(name).then_some(Source::FissionTenant));
        sources.extend(self.listed.contains(name).then_some(Source::Listed));
        DesiredState { namespace, sources, sweep: false }
    }

    fn reconcile(&self, name: &str) {
        let desired = self.desired(name);
        if !self.registry.context.settings.is_reserved(name) {
            self.registry.set_desired(name, desired);
        } else if desired.wanted().is_some() {
            tracing::warn!(
                namespace = name,
                "this namespace is reserved and cannot be a tenant; use another"
            );
        }
        self.report(name);
    }

    fn sweep(&self, name: &str) {
        let (settings, desired) = (&self.registry.context.settings, self.desired(name));
        let keeps_running =
            settings.removal_strategy == RemovalStrategy::TrackOnly && desired.namespace.is_some();
        if is_namespace_name(name) && !settings.is_reserved(name) && !keeps_running {
            self.registry.set_desired(name, DesiredState { sweep: true, ..desired });
        }
    }

    fn report(&self, name: &str) {
        if !self.claims.names(name) || !self.sync.namespaces_listed {
            return;
        }
        let state = if self.registry.context.settings.is_reserved(name) {
            NamespaceState::Reserved
        } else if self.namespaces.contains_key(name) {
            NamespaceState::Wanted(self.registry.record(name))
        } else {
            NamespaceState::Missing
        };
        self.claims.report(name, &state);
    }

    fn report_all(&self) {
        self.claims.namespaces().for_each(|name| self.report(name));
    }
}

/// Subscribers put the name into paths.
fn is_namespace_name(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}
