//! What can be read of any object, whatever its kind and however odd its contents.

use std::{borrow::Cow, sync::Arc};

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

    /// The object with null for `metadata.managedFields`, which decoded would outweigh all the rest.
    pub fn lean_json(&self) -> Cow<'_, str> {
        #[derive(Deserialize)]
        struct Metadata<'a> {
            #[serde(borrow, rename = "managedFields")]
            managed_fields: &'a RawValue,
        }
        let json = self.json.get();
        let Ok(object) = serde_json::from_str::<WithMetadata<Metadata>>(json) else { return json.into() };
        let bulk = object.metadata.managed_fields.get();
        let start = bulk.as_ptr().addr() - json.as_ptr().addr();
        [&json[..start], "null", &json[start + bulk.len()..]].concat().into()
    }

    pub fn metadata(&self) -> Option<ObjectMeta> {
        Some(serde_json::from_str::<WithMetadata<ObjectMeta>>(&self.lean_json()).ok()?.metadata)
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_objects_own_managed_fields_are_left_out() {
        let fields = json!([{"manager": "é", "fieldsV1": {"f:spec": {}}}]);
        let lean = |object: &Value| {
            let raw = RawObject::parse(serde_json::value::to_raw_value(object).unwrap()).unwrap();
            serde_json::from_str::<Value>(&raw.lean_json()).unwrap()
        };
        let plain = json!({"data": {"managedFields": fields}, "metadata": {"name": "a"}});
        assert_eq!(lean(&plain), plain);
        let mut managed = plain;
        managed["metadata"]["managedFields"] = fields;
        let found = lean(&managed);
        managed["metadata"]["managedFields"] = Value::Null;
        assert_eq!(found, managed);
    }
}
