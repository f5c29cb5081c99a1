//! The kinds that Meitner keeps on a cluster, how each is written and deleted, and what to do about a refusal.

use std::time::Duration;

use http::Method;
use kube::core::{ApiResource, GroupVersionKind};
use meitner_api_client::{ApiClient, ApiError, collection_path, tolerate};
use meitner_backend::{Problem, Reason};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) const API_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub plural: &'static str,
}

const fn kind(api_version: &'static str, kind: &'static str, plural: &'static str) -> Kind {
    Kind { api_version, kind, plural }
}

pub(crate) const POD: Kind = kind("v1", "Pod", "pods");
pub(crate) const POD_METRICS: Kind = kind("metrics.k8s.io/v1beta1", "PodMetrics", "pods");
pub(crate) const EVENT: Kind = kind("v1", "Event", "events");
pub(crate) const SECRET: Kind = kind("v1", "Secret", "secrets");
pub(crate) const SERVICE: Kind = kind("v1", "Service", "services");
pub(crate) const SERVICE_ACCOUNT: Kind = kind("v1", "ServiceAccount", "serviceaccounts");
pub(crate) const DEPLOYMENT: Kind = kind("apps/v1", "Deployment", "deployments");
pub(crate) const REPLICA_SET: Kind = kind("apps/v1", "ReplicaSet", "replicasets");
pub(crate) const AUTOSCALER: Kind =
    kind("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers");
pub(crate) const ROLE_BINDING: Kind = kind("rbac.authorization.k8s.io/v1", "RoleBinding", "rolebindings");
pub(crate) const NETWORK_POLICY: Kind = kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies");
pub(crate) const INGRESS: Kind = kind("networking.k8s.io/v1", "Ingress", "ingresses");
pub(crate) const HTTP_ROUTE: Kind = kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes");

impl Kind {
    pub fn resource(self) -> ApiResource {
        let (group, version) = self.api_version.split_once('/').unwrap_or(("", self.api_version));
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, self.kind), self.plural)
    }

    /// An object of this kind with nothing but a name.
    pub fn named(self, name: &str) -> Value {
        serde_json::json!({"apiVersion": self.api_version, "kind": self.kind, "metadata": {"name": name}})
    }
}

/// What could not be done, and why.
#[derive(Clone, Debug)]
pub(crate) struct FailedAction {
    pub action: String,
    pub cause: ApiError,
}

impl AsRef<ApiError> for FailedAction {
    fn as_ref(&self) -> &ApiError {
        &self.cause
    }
}

impl From<FailedAction> for Problem {
    fn from(FailedAction { action, cause }: FailedAction) -> Self {
        let (reason, cure) =
            explain_refusal(&cause.message).unwrap_or(match cause.code.unwrap_or_default() {
                400 | 422 => (Reason::InvalidSpec, "Correct the field that it names."),
                403 => (Reason::Forbidden, "Ask the cluster's operator what forbids it."),
                404 => (Reason::NotFound, "Check that it exists, and that the cluster serves this kind."),
                _ => (Reason::ApiFailed, "Check that the API server is well."),
            });
        Self::new(reason, format!("Cannot {action}: {}. {cure}", cause.message.trim_end_matches('.')))
    }
}

/// The reason and the cure, for refusals that the API server tells apart only in words.
pub(crate) fn explain_refusal(message: &str) -> Option<(Reason, &'static str)> {
    let has = |text| message.contains(text);
    if has("exceeded quota") {
        Some((
            Reason::QuotaExceeded,
            "Raise the namespace's ResourceQuota, or lower poolsize, scale or resources.",
        ))
    } else if has("failed quota") {
        Some((Reason::QuotaExceeded, "Set the resources that the namespace's ResourceQuota counts."))
    } else if has("violates PodSecurity") {
        let cure = "Label the namespace with the level that is enforced, or change the pod spec to meet it.";
        Some((Reason::PodSecurity, cure))
    } else if has("is forbidden: User") {
        let cure = "Meitner lacks this permission: check its roles against the chart's, \
                    and the RoleBinding meitner-tenant in the tenant's namespace.";
        Some((Reason::MissingPermission, cure))
    } else {
        None
    }
}

/// The objects of one namespace, or with an empty name of all.
#[derive(Clone)]
pub(crate) struct Api {
    pub client: ApiClient,
    pub namespace: String,
}

impl Api {
    pub fn new(client: kube::Client, namespace: &str) -> Self {
        Self { client: ApiClient::new(client, API_TIMEOUT), namespace: namespace.to_owned() }
    }

    pub fn url(&self, kind: Kind, name: &str, query: &[(&str, &str)]) -> String {
        let collection = collection_path(kind.api_version, kind.plural, &self.namespace);
        let slash = if name.is_empty() { "" } else { "/" };
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        format!("{collection}{slash}{name}?{query}")
    }

    pub async fn get<T: DeserializeOwned>(&self, kind: Kind, name: &str) -> Result<T, FailedAction> {
        let object = self.client.get(&self.url(kind, name, &[])).await;
        object.and_then(decode).map_err(failed(format!("read {} {name}", kind.kind)))
    }

    /// `selector` is `("labelSelector", ..)` or `("fieldSelector", ..)`.
    pub async fn list<T: DeserializeOwned>(
        &self,
        kind: Kind,
        selector: (&str, &str),
    ) -> Result<Vec<T>, FailedAction> {
        let list = self.client.get(&self.url(kind, "", &[selector])).await;
        let items = list.and_then(|mut list| {
            decode::<Option<Vec<T>>>(list.get_mut("items").map(Value::take).unwrap_or_default())
        });
        items.map(Option::unwrap_or_default).map_err(failed(format!("list {}", kind.plural)))
    }

    pub async fn create(&self, kind: Kind, object: &Value) -> Result<Value, FailedAction> {
        // A misspelt field in a user's pod spec is an error, not a field that is dropped.
        let url = self.url(kind, "", &[("fieldValidation", "Strict")]);
        self.client
            .send(Method::POST, &url, Some(object))
            .await
            .map_err(failed(format!("create a {}", kind.kind)))
    }

    /// Makes the object, or sets the fields that it names.
    pub async fn apply(&self, kind: Kind, object: &Value) -> Result<Value, FailedAction> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let url = self.url(kind, name, &[("fieldManager", "meitner"), ("force", "true")]);
        self.client.apply(&url, object).await.map_err(failed(format!("write {} {name}", kind.kind)))
    }

    pub async fn merge(&self, kind: Kind, name: &str, patch: &Value) -> Result<Value, FailedAction> {
        let patched = self.client.send(Method::PATCH, &self.url(kind, name, &[]), Some(patch)).await;
        patched.map_err(failed(format!("update {} {name}", kind.kind)))
    }

    /// Succeeds if the object is gone already.
    pub async fn delete(&self, kind: Kind, name: &str) -> Result<(), FailedAction> {
        self.delete_at(kind, name, &[]).await.map(drop)
    }

    /// Returns how many there were. A Deployment's or ReplicaSet's pods are left to the caller: the garbage
    /// collector would give them their whole grace period, which a kubelet does not shorten afterwards.
    pub async fn delete_labelled(&self, kind: Kind, selector: &str) -> Result<usize, FailedAction> {
        let policy = if matches!(kind, DEPLOYMENT | REPLICA_SET) { "Orphan" } else { "Background" };
        self.delete_at(kind, "", &[("labelSelector", selector), ("propagationPolicy", policy)]).await
    }

    async fn delete_at(&self, kind: Kind, name: &str, query: &[(&str, &str)]) -> Result<usize, FailedAction> {
        // Meitner deletes only pods that have drained. 0 would drop the record while the containers still run.
        let grace: &[_] = if kind == POD { &[("gracePeriodSeconds", "1")] } else { &[] };
        let url = self.url(kind, name, &[query, grace].concat());
        let action = format!("delete {} {name}", kind.plural).trim_end().to_owned();
        let deleted =
            tolerate(self.client.send(Method::DELETE, &url, None).await, &[404]).map_err(failed(action))?;
        Ok(deleted.and_then(|list| list["items"].as_array().map(Vec::len)).unwrap_or(0))
    }
}

fn failed(action: String) -> impl FnOnce(ApiError) -> FailedAction {
    |cause| FailedAction { action, cause }
}

/// Drops serde's message, which may quote a Secret.
fn decode<T: DeserializeOwned>(json: Value) -> Result<T, ApiError> {
    serde_json::from_value(json).map_err(|_| ApiError::malformed("object"))
}
