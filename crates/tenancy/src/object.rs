//! What can be read of any object, whatever its kind and however odd its contents.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

/// The part of `metadata` that says which object this is.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Identity {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
}

/// An object as the server sent it.
pub(crate) struct RawObject {
    pub id: Identity,
    pub json: Box<RawValue>,
}

/// What a status write needs to know of the stored object.
#[derive(Debug)]
pub(crate) struct Stored {
    pub uid: String,
    pub resource_version: String,
    conditions: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct WithMetadata<T> {
    metadata: T,
}

impl RawObject {
    pub fn parse(json: Box<RawValue>) -> Option<Self> {
        let id = serde_json::from_str::<WithMetadata<Identity>>(json.get()).ok()?.metadata;
        Some(Self { id, json })
    }

    /// All of the metadata but the bulky `managedFields`.
    pub fn metadata(&self) -> Option<ObjectMeta> {
        let metadata = serde_json::from_str::<WithMetadata<ObjectMeta>>(self.json.get()).ok()?.metadata;
        Some(ObjectMeta { managed_fields: None, ..metadata })
    }

    pub fn stored(&self) -> Arc<Stored> {
        #[derive(Deserialize)]
        struct Object {
            status: Status,
        }
        #[derive(Deserialize)]
        struct Status {
            conditions: Box<RawValue>,
        }
        Arc::new(Stored {
            uid: self.id.uid.clone(),
            resource_version: self.id.resource_version.clone(),
            conditions: serde_json::from_str::<Object>(self.json.get()).ok().map(|it| it.status.conditions),
        })
    }
}

impl Stored {
    pub fn conditions(&self) -> Vec<Value> {
        self.conditions.as_ref().and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default()
    }
}
