//! FissionTenant objects: which namespaces they name, their status, and Fission's finalizer.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::{ApiResource, GroupVersionKind};
use meitner_api_client::object_path;
use serde_json::{Value, json};
use tokio_util::sync::DropGuard;

use crate::{
    Backoff, Condition, EventType, Phase, Record,
    context::Context,
    list_watch::Change,
    object::{RawObject, Stored},
    report::Reporter,
};

/// Fission's controller adds this. With that controller gone, it would block deletion for ever.
const FINALIZER: &str = "fission.io/tenant-cleanup";

pub(crate) fn resource() -> ApiResource {
    ApiResource::from_gvk_with_plural(
        &GroupVersionKind::gvk("fission.io", "v1", "FissionTenant"),
        "fissiontenants",
    )
}

pub(crate) struct FissionTenants {
    context: Arc<Context>,
    reporter: Arc<Reporter>,
    /// The namespace that each names, by the object's name.
    named: HashMap<String, String>,
    /// By namespace, then by the object's name. Those being deleted are not here.
    claims: HashMap<String, BTreeMap<String, Claim>>,
    /// Ends the task that removes an object's finalizer.
    finalizing: HashMap<String, DropGuard>,
}

struct Claim {
    metadata: ObjectMeta,
    stored: Arc<Stored>,
    wants_other_namespaces: bool,
}

/// What became of the namespace that a FissionTenant names.
pub(crate) enum NamespaceState {
    Reserved,
    Missing,
    Wanted(Option<Record>),
}

impl FissionTenants {
    pub fn new(context: Arc<Context>) -> Self {
        let reporter = Reporter::new(context.clone(), context.tasks.clone());
        Self { context, reporter, named: HashMap::new(), claims: HashMap::new(), finalizing: HashMap::new() }
    }

    pub fn names(&self, namespace: &str) -> bool {
        self.claims.contains_key(namespace)
    }

    /// Returns the namespaces that the change concerns.
    pub fn apply(&mut self, (event, object): &Change) -> Vec<String> {
        let name = &object.id.name;
        let mut touched = Vec::from_iter(self.named.remove(name));
        for namespace in &touched {
            if self
                .claims
                .get_mut(namespace)
                .is_some_and(|claims| claims.remove(name).is_some() && claims.is_empty())
            {
                self.claims.remove(namespace);
            }
        }
        self.finalizing.remove(name);
        match object.metadata().filter(|_| *event != EventType::Deleted) {
            Some(metadata) if metadata.deletion_timestamp.is_none() => {
                touched.push(self.add(object, metadata))
            }
            leaving => {
                self.reporter.observe(&object.id.uid, None);
                leaving.into_iter().for_each(|metadata| self.finalize(name, metadata));
            }
        }
        touched
    }

    fn add(&mut self, object: &RawObject, metadata: ObjectMeta) -> String {
        let json: Value = serde_json::from_str(object.json.get()).unwrap_or_default();
        let field = |name: &str| json["spec"][name].as_str().unwrap_or_default();
        let namespace = field("namespace");
        let wants_other_namespaces = ["functionNamespace", "builderNamespace"]
            .map(field)
            .iter()
            .any(|other| !["", namespace].contains(other));
        let stored = object.stored();
        self.reporter.observe(&object.id.uid, Some(stored.clone()));
        self.named.insert(object.id.name.clone(), namespace.to_owned());
        let claims = self.claims.entry(namespace.to_owned()).or_default();
        claims.insert(object.id.name.clone(), Claim { metadata, stored, wants_other_namespaces });
        namespace.to_owned()
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &String> {
        self.claims.keys()
    }

    pub fn report(&self, namespace: &str, state: &NamespaceState) {
        let not_ready = |reason, message: String| Condition::new("Ready", false, reason, message);
        let ready = match state {
            NamespaceState::Reserved => not_ready(
                "NamespaceReserved",
                format!("{namespace} cannot be a tenant; name another namespace"),
            ),
            NamespaceState::Missing => not_ready(
                "NamespaceNotFound",
                format!("namespace {namespace:?} does not exist or is being deleted; create it"),
            ),
            NamespaceState::Wanted(Some(record)) if record.phase == Phase::Active => {
                Condition::new("Ready", true, "Onboarded", "the tenant is active")
            }
            NamespaceState::Wanted(Some(record)) if record.phase == Phase::Failed => {
                not_ready("ProvisioningFailed", record.failure())
            }
            NamespaceState::Wanted(_) => not_ready("Registering", "the tenant is being onboarded".to_owned()),
        };
        for claim in self.claims.get(namespace).into_iter().flat_map(BTreeMap::values) {
            let mut ready = ready.clone();
            if claim.wants_other_namespaces {
                ready.message += "; functionNamespace and builderNamespace have no effect: everything runs in the tenant's namespace";
            }
            self.reporter.request("tenancy", &resource(), &claim.metadata, vec![ready], &|| {
                Some(claim.stored.clone())
            });
        }
    }

    fn finalize(&mut self, name: &str, metadata: ObjectMeta) {
        let mut finalizers = metadata.finalizers.unwrap_or_default();
        if finalizers.extract_if(.., |finalizer| finalizer == FINALIZER).count() == 0 {
            return;
        }
        let resource = resource();
        let path = object_path(&resource.api_version, &resource.plural, "", name);
        let patch =
            json!({"metadata": {"resourceVersion": metadata.resource_version, "finalizers": finalizers}});
        let (context, superseded) = (self.context.clone(), self.context.tasks.stop.child_token());
        self.finalizing.insert(name.to_owned(), superseded.clone().drop_guard());
        let remove = async move {
            let mut backoff = Backoff::default();
            loop {
                context.leadership.acquired().await;
                match context.watches.client.send_raw(Method::PATCH, &path, Some(&patch)).await {
                    Ok(_) => return,
                    Err(error) if error.is(404) => return,
                    // After a conflict the watch brings the new version, which replaces this task.
                    Err(error) if error.is(409) => {}
                    Err(error) => {
                        tracing::warn!(path, error = ?error.to_string(), "cannot remove a finalizer; retrying")
                    }
                }
                backoff.wait().await;
            }
        };
        self.context.tasks.spawn(Box::pin(async move {
            superseded.run_until_cancelled(remove).await;
        }));
    }
}
