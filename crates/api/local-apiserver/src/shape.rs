//! The fields of the core kinds. One table serves to read protobuf and to check JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Text,
    Bytes,
    Boolean,
    Integer,
    Time,
    MicroTime,
    /// Accepted, and never stored.
    Dropped,
    List(&'static Shape),
    Map(&'static Shape),
    Message(&'static [Field]),
}

/// A protobuf field number, the JSON key, and the type.
pub(crate) type Field = (u64, &'static str, Shape);

use Shape::{Boolean, Bytes, Dropped, Integer, List, Map, Message, MicroTime, Text, Time};

const OWNER: Shape = Message(&[
    (1, "kind", Text),
    (3, "name", Text),
    (4, "uid", Text),
    (5, "apiVersion", Text),
    (6, "controller", Boolean),
    (7, "blockOwnerDeletion", Boolean),
]);

pub(crate) const METADATA: Shape = Message(&[
    (1, "name", Text),
    (2, "generateName", Text),
    (3, "namespace", Text),
    (4, "selfLink", Dropped),
    (5, "uid", Text),
    (6, "resourceVersion", Text),
    (7, "generation", Dropped),
    (8, "creationTimestamp", Dropped),
    (9, "deletionTimestamp", Dropped),
    (10, "deletionGracePeriodSeconds", Dropped),
    (11, "labels", Map(&Text)),
    (12, "annotations", Map(&Text)),
    (13, "ownerReferences", List(&OWNER)),
    (14, "finalizers", List(&Text)),
    (17, "managedFields", Dropped),
]);

pub(crate) const NAMESPACE: Shape =
    Message(&[(1, "metadata", METADATA), (2, "spec", Dropped), (3, "status", Dropped)]);

pub(crate) const SECRET: Shape = Message(&[
    (1, "metadata", METADATA),
    (2, "data", Map(&Bytes)),
    (3, "type", Text),
    (4, "stringData", Map(&Text)),
    (5, "immutable", Boolean),
]);

pub(crate) const CONFIG_MAP: Shape = Message(&[
    (1, "metadata", METADATA),
    (2, "data", Map(&Text)),
    (3, "binaryData", Map(&Bytes)),
    (4, "immutable", Boolean),
]);

const REFERENCE: Shape = Message(&[
    (1, "kind", Text),
    (2, "namespace", Text),
    (3, "name", Text),
    (4, "uid", Text),
    (5, "apiVersion", Text),
    (6, "resourceVersion", Text),
    (7, "fieldPath", Text),
]);

pub(crate) const EVENT: Shape = Message(&[
    (1, "metadata", METADATA),
    (2, "involvedObject", REFERENCE),
    (3, "reason", Text),
    (4, "message", Text),
    (5, "source", Message(&[(1, "component", Text), (2, "host", Text)])),
    (6, "firstTimestamp", Time),
    (7, "lastTimestamp", Time),
    (8, "count", Integer),
    (9, "type", Text),
    (10, "eventTime", MicroTime),
    (11, "series", Message(&[(1, "count", Integer), (2, "lastObservedTime", MicroTime)])),
    (12, "action", Text),
    (13, "related", REFERENCE),
    (14, "reportingComponent", Text),
    (15, "reportingInstance", Text),
]);

pub(crate) const DELETE_OPTIONS: Shape = Message(&[
    (2, "preconditions", Message(&[(1, "uid", Text), (2, "resourceVersion", Text)])),
    (5, "dryRun", List(&Text)),
]);

const RESOURCE_ATTRIBUTES: Shape = Message(&[
    (1, "namespace", Text),
    (2, "verb", Text),
    (3, "group", Text),
    (4, "version", Text),
    (5, "resource", Text),
    (6, "subresource", Text),
    (7, "name", Text),
]);

pub(crate) const ACCESS_REVIEW: Shape = Message(&[(
    2,
    "spec",
    Message(&[
        (1, "resourceAttributes", RESOURCE_ATTRIBUTES),
        (2, "nonResourceAttributes", Message(&[(1, "path", Text), (2, "verb", Text)])),
    ]),
)]);

impl Shape {
    /// Drops what Go's types would not keep: empty fields, and unknown ones, whose paths go to `unknown`.
    /// The error names a value of the wrong type, without showing it.
    pub fn conform(self, value: &mut Value, path: &str, unknown: &mut Vec<String>) -> Result<(), String> {
        let child = |key: &str| if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
        match (self, value) {
            (Text, Value::String(_)) | (Boolean, Value::Bool(_)) => {}
            (Text | Bytes, value @ Value::Null) => *value = "".into(),
            (Dropped, value) => *value = Value::Null,
            (Integer, Value::Number(number)) if number.as_i64().is_some_and(|n| i32::try_from(n).is_ok()) => {
            }
            (Time | MicroTime, Value::String(text)) if text.parse::<jiff::Timestamp>().is_ok() => {}
            (Bytes, Value::String(text)) => {
                text.retain(|c| c != '\r' && c != '\n');
                BASE64_STANDARD.decode(text).map_err(|_| format!("{path} must be {}", self.expectation()))?;
            }
            (List(item), Value::Array(items)) => {
                for (index, value) in items.iter_mut().enumerate() {
                    item.conform(value, &format!("{path}[{index}]"), unknown)?;
                }
            }
            (Map(item), Value::Object(entries)) => {
                for (key, value) in entries {
                    item.conform(value, &child(key), unknown)?;
                }
            }
            (Message(fields), Value::Object(entries)) => {
                for (key, value) in entries.iter_mut() {
                    match fields.iter().find(|(_, name, _)| name == key) {
                        Some(_) if value.is_null() => {}
                        Some((_, _, shape)) => shape.conform(value, &child(key), unknown)?,
                        None => {
                            unknown.push(child(key));
                            *value = Value::Null;
                        }
                    }
                }
                entries.retain(|_, value| !is_empty(value));
            }
            _ => return Err(format!("{path} must be {}", self.expectation())),
        }
        Ok(())
    }

    fn expectation(self) -> &'static str {
        match self {
            Text | Dropped => "a string; put it in quotes",
            Bytes => "base64",
            Boolean => "true or false",
            Integer => "a whole number of 32 bits",
            Time | MicroTime => "a time such as 2026-01-31T12:00:00Z",
            List(_) => "a list",
            Map(_) | Message(_) => "a mapping",
        }
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}
