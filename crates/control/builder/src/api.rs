//! The builder's reads and writes of one tenant's resources.

use std::time::Duration;

use http::{Method, Request, header::CONTENT_TYPE};
use meitner_limits::FairShare;
use meitner_resources::{API_VERSION, Archive, Environment, Package, PackageStatus, is_label};
use meitner_tenancy::Tenant;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::decide::Subject;

const CALLS_PER_TENANT: usize = 4;
const CALL_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("the Package changed meanwhile")]
    Outdated,
    #[error("{0}")]
    Failed(String),
}

pub struct Api {
    tenant: Tenant,
    own_turns: Semaphore,
    shared_turns: FairShare,
}

impl Api {
    pub fn new(tenant: &Tenant, shared_turns: FairShare) -> Self {
        Self { tenant: tenant.clone(), own_turns: Semaphore::new(CALLS_PER_TENANT), shared_turns }
    }

    pub async fn package(&self, name: &str) -> Result<Option<Subject>, ApiError> {
        Ok(self.call(Method::GET, &format!("packages/{name}"), None).await?.map(Subject::read))
    }

    /// One that cannot be decoded is as good as absent; it has a condition of its own that says why.
    pub async fn environment(&self, name: &str) -> Result<Option<Environment>, ApiError> {
        if !is_label(name) {
            return Ok(None);
        }
        let stored = self.call(Method::GET, &format!("environments/{name}"), None).await?;
        Ok(stored.and_then(|stored| Environment::from_json(stored).ok()))
    }

    pub async fn set_deployment(&self, package: &Package, archive: &Archive) -> Result<(), ApiError> {
        let deployment = with_nulls(json!(archive), &["type", "literal", "url", "oci"]);
        self.patch(package, "", json!({"spec": {"deployment": deployment}})).await.map(drop)
    }

    pub async fn set_status(&self, package: &Package, status: &PackageStatus) -> Result<(), ApiError> {
        let patch = json!({"status": with_nulls(json!(status), &["buildlog"])});
        if self.patch(package, "/status", patch).await?["status"]["conditions"].is_null() {
            return Err(ApiError::Failed("the CRD of Packages drops conditions; update the CRDs".to_owned()));
        }
        Ok(())
    }

    /// Applies only to the very version that was read.
    async fn patch(&self, package: &Package, part: &str, mut patch: Value) -> Result<Value, ApiError> {
        let metadata = &package.metadata;
        patch["metadata"] = json!({"uid": metadata.uid, "resourceVersion": metadata.resource_version});
        let path = format!("packages/{}{part}", metadata.name.as_deref().unwrap_or_default());
        self.call(Method::PATCH, &path, Some(patch)).await?.ok_or(ApiError::Outdated)
    }

    /// `None` is "not found".
    async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Option<Value>, ApiError> {
        let request = Request::builder()
            .method(method)
            .uri(format!("/apis/{API_VERSION}/namespaces/{}/{path}", self.tenant.name()))
            .header(CONTENT_TYPE, "application/merge-patch+json")
            .body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default())
            .map_err(|error| ApiError::Failed(error.to_string()))?;
        let _own = self.own_turns.acquire().await;
        let _shared = self.shared_turns.acquire(self.tenant.name()).await;
        match tokio::time::timeout(CALL_DEADLINE, self.tenant.client().request(request)).await {
            Ok(Ok(value)) => Ok(Some(value)),
            Ok(Err(kube::Error::Api(status))) => match status.code {
                404 => Ok(None),
                409 => Err(ApiError::Outdated),
                code => Err(ApiError::Failed(format!("{code}: {}", status.message))),
            },
            Ok(Err(error)) => Err(ApiError::Failed(error.to_string())),
            Err(late) => Err(ApiError::Failed(late.to_string())),
        }
    }
}

/// A merge patch removes only what it names.
fn with_nulls(mut object: Value, keys: &[&str]) -> Value {
    if let Some(fields) = object.as_object_mut() {
        for key in keys {
            fields.entry(*key).or_insert(Value::Null);
        }
    }
    object
}
