//! The builder's reads and writes of one tenant's resources.

use std::time::Duration;

use http::Method;
use meitner_api_client::{ApiClient, ApiError, tolerate};
use meitner_limits::FairShare;
use meitner_resources::{API_VERSION, Archive, Environment, Package, PackageStatus, is_label};
use meitner_tenancy::Tenant;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::decide::StoredPackage;

const CALLS_PER_TENANT: usize = 4;
const API_TIMEOUT: Duration = Duration::from_secs(30);

pub struct PackageStore {
    tenant: Tenant,
    own_permits: Semaphore,
    shared_permits: FairShare,
}

impl PackageStore {
    pub fn new(tenant: &Tenant, shared_permits: FairShare) -> Self {
        Self { tenant: tenant.clone(), own_permits: Semaphore::new(CALLS_PER_TENANT), shared_permits }
    }

    pub async fn package(&self, name: &str) -> Result<Option<StoredPackage>, ApiError> {
        Ok(tolerate(self.call(Method::GET, &format!("packages/{name}"), None).await, &[404])?
            .map(StoredPackage::read))
    }

    /// One that cannot be decoded is as good as absent; it has a condition of its own that says why.
    pub async fn environment(&self, name: &str) -> Result<Option<Environment>, ApiError> {
        if !is_label(name) {
            return Ok(None);
        }
        let stored = tolerate(self.call(Method::GET, &format!("environments/{name}"), None).await, &[404])?;
        Ok(stored.and_then(|stored| Environment::from_json(stored).ok()))
    }

    pub async fn set_deployment(&self, package: &Package, archive: &Archive) -> Result<(), ApiError> {
        let deployment = with_nulls(json!(archive), &["type", "literal", "url", "oci"]);
        self.patch(package, "", json!({"spec": {"deployment": deployment}})).await.map(drop)
    }

    pub async fn set_status(&self, package: &Package, status: &PackageStatus) -> Result<(), ApiError> {
        let patch = json!({"status": with_nulls(json!(status), &["buildlog"])});
        if self.patch(package, "/status", patch).await?["status"]["conditions"].is_null() {
            return Err(ApiError::other("the CRD of Packages drops conditions; update the CRDs"));
        }
        Ok(())
    }

    /// Applies only to the very version that was read.
    async fn patch(&self, package: &Package, part: &str, mut patch: Value) -> Result<Value, ApiError> {
        let metadata = &package.metadata;
        patch["metadata"] = json!({"uid": metadata.uid, "resourceVersion": metadata.resource_version});
        let path = format!("packages/{}{part}", metadata.name.as_deref().unwrap_or_default());
        self.call(Method::PATCH, &path, Some(patch)).await
    }

    async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value, ApiError> {
        let path = format!("/apis/{API_VERSION}/namespaces/{}/{path}", self.tenant.name());
        let _own = self.own_permits.acquire().await;
        let _shared = self.shared_permits.acquire(self.tenant.name()).await;
        let api = ApiClient::new(self.tenant.client(), API_TIMEOUT);
        api.send(method, &path, body.as_ref()).await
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
