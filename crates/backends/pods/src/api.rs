//! Calls to the Kubernetes API in plain JSON, each with a deadline and an error in plain words.

use std::time::Duration;

use http::{Method, Request, header::CONTENT_TYPE};
use meitner_backend::{Problem, Reason};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::time::timeout;

pub(crate) const DEADLINE: Duration = Duration::from_secs(20);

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
    /// An object of this kind with nothing but a name.
    pub fn named(self, name: &str) -> Value {
        serde_json::json!({"apiVersion": self.api_version, "kind": self.kind, "metadata": {"name": name}})
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    /// The HTTP status; 0 if there was no answer.
    pub code: u16,
    pub action: String,
    pub message: String,
}

impl From<ApiError> for Problem {
    fn from(error: ApiError) -> Self {
        let (reason, cure) = explain_refusal(&error.message).unwrap_or(match error.code {
            400 | 422 => (Reason::InvalidSpec, "Correct the field that it names."),
            403 => (Reason::Forbidden, "Ask the cluster's operator what forbids it."),
            404 => (Reason::NotFound, "Check that it exists, and that the cluster serves this kind."),
            _ => (Reason::ApiFailed, "Check that the API server is well."),
        });
        Self::new(reason, format!("Cannot {}: {}. {cure}", error.action, error.message.trim_end_matches('.')))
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

/// Turns the failures with these codes into `None`.
pub(crate) fn tolerate<T>(result: Result<T, ApiError>, codes: &[u16]) -> Result<Option<T>, ApiError> {
    match result {
        Err(error) if codes.contains(&error.code) => Ok(None),
        other => other.map(Some),
    }
}

/// The objects of one namespace, or with an empty name of all.
#[derive(Clone)]
pub(crate) struct Api {
    pub client: kube::Client,
    pub namespace: String,
}

#[derive(Deserialize)]
struct List<T> {
    items: Option<Vec<T>>,
}

impl Api {
    pub fn new(client: kube::Client, namespace: &str) -> Self {
        Self { client, namespace: namespace.to_owned() }
    }

    pub fn url(&self, kind: Kind, name: &str, query: &[(&str, &str)]) -> String {
        let root = if kind.api_version == "v1" { "api" } else { "apis" };
        let scope =
            if self.namespace.is_empty() { String::new() } else { format!("/namespaces/{}", self.namespace) };
        let slash = if name.is_empty() { "" } else { "/" };
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        format!("/{root}/{}{scope}/{}{slash}{name}?{query}", kind.api_version, kind.plural)
    }

    pub async fn get<T: DeserializeOwned>(&self, kind: Kind, name: &str) -> Result<T, ApiError> {
        self.call(Method::GET, self.url(kind, name, &[]), None, format!("read {} {name}", kind.kind)).await
    }

    /// `selector` is `("labelSelector", ..)` or `("fieldSelector", ..)`.
    pub async fn list<T: DeserializeOwned>(
        &self,
        kind: Kind,
        selector: (&str, &str),
    ) -> Result<Vec<T>, ApiError> {
        let url = self.url(kind, "", &[selector]);
        let list: List<T> = self.call(Method::GET, url, None, format!("list {}", kind.plural)).await?;
        Ok(list.items.unwrap_or_default())
    }

    pub async fn create(&self, kind: Kind, object: &Value) -> Result<Value, ApiError> {
        // A misspelt field in a user's pod spec is an error, not a field that is dropped.
        let url = self.url(kind, "", &[("fieldValidation", "Strict")]);
        self.call(Method::POST, url, Some(("application/json", object)), format!("create a {}", kind.kind))
            .await
    }

    /// Makes the object, or sets the fields that it names.
    pub async fn apply(&self, kind: Kind, object: &Value) -> Result<Value, ApiError> {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let url = self.url(kind, name, &[("fieldManager", "meitner"), ("force", "true")]);
        let body = Some(("application/apply-patch+yaml", object));
        self.call(Method::PATCH, url, body, format!("write {} {name}", kind.kind)).await
    }

    pub async fn merge(&self, kind: Kind, name: &str, patch: &Value) -> Result<Value, ApiError> {
        let body = Some(("application/merge-patch+json", patch));
        self.call(Method::PATCH, self.url(kind, name, &[]), body, format!("update {} {name}", kind.kind))
            .await
    }

    /// Succeeds if the object is gone already.
    pub async fn delete(&self, kind: Kind, name: &str) -> Result<(), ApiError> {
        self.delete_at(kind, name, &[]).await.map(drop)
    }

    /// Returns how many there were. A Deployment's or ReplicaSet's pods are left to the caller: the garbage
    /// collector would give them their whole grace period, which a kubelet does not shorten afterwards.
    pub async fn delete_labelled(&self, kind: Kind, selector: &str) -> Result<usize, ApiError> {
        let policy = if matches!(kind, DEPLOYMENT | REPLICA_SET) { "Orphan" } else { "Background" };
        self.delete_at(kind, "", &[("labelSelector", selector), ("propagationPolicy", policy)]).await
    }

    async fn delete_at(&self, kind: Kind, name: &str, query: &[(&str, &str)]) -> Result<usize, ApiError> {
        // Meitner deletes only pods that have drained. 0 would drop the record while the containers still run.
        let grace: &[_] = if kind == POD { &[("gracePeriodSeconds", "1")] } else { &[] };
        let url = self.url(kind, name, &[query, grace].concat());
        let action = format!("delete {} {name}", kind.plural).trim_end().to_owned();
        let result = self.call::<List<serde::de::IgnoredAny>>(Method::DELETE, url, None, action).await;
        Ok(tolerate(result, &[404])?.and_then(|list| list.items).map_or(0, |items| items.len()))
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        url: String,
        body: Option<(&str, &Value)>,
        action: String,
    ) -> Result<T, ApiError> {
        let failure = |code, message| ApiError { code, action: action.clone(), message };
        let request = Request::builder().method(method).uri(url);
        let request = match body {
            Some((media_type, json)) => {
                request.header(CONTENT_TYPE, media_type).body(json.to_string().into_bytes())
            }
            None => request.body(Vec::new()),
        };
        let request = request.map_err(|error| failure(400, error.to_string()))?;
        // Decoded here, because the client logs a body that it cannot decode, and that may be a Secret.
        match timeout(DEADLINE, self.client.request_text(request)).await {
            Ok(Ok(text)) => serde_json::from_str(&text).map_err(|error| failure(0, error.to_string())),
            Ok(Err(kube::Error::Api(status))) => Err(failure(status.code, status.message)),
            Ok(Err(error)) => Err(failure(0, error.to_string())),
            Err(_) => Err(failure(0, format!("no answer within {} s", DEADLINE.as_secs()))),
        }
    }
}
