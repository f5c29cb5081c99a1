//! The three kinds of patch.

use http::StatusCode;
use json_patch::PatchOperation;
use serde_json::{Map, Value};

use super::admission::{MAX_DEPTH, MAX_OBJECT_BYTES, depth, encoded_len};
use crate::error::{ApiResult, StatusError};

const MAX_OPERATIONS: usize = 1000;

pub(crate) enum Patch {
    Merge(Value),
    Strategic(Value),
    Json(Value),
}

impl Patch {
    pub(super) fn apply(self, object: &mut Value) -> ApiResult<()> {
        match self {
            Self::Merge(patch @ Value::Object(_)) => json_patch::merge(object, &patch),
            Self::Strategic(Value::Object(patch)) => merge_strategically(object, patch, "")?,
            Self::Json(operations) => apply_operations(object, operations)?,
            Self::Merge(_) | Self::Strategic(_) => {
                return Err(StatusError::bad_request("a merge patch must be a JSON object"));
            }
        }
        Ok(())
    }
}

/// One at a time, because a few copies can double an object's size or depth over and over.
fn apply_operations(object: &mut Value, operations: Value) -> ApiResult<()> {
    let operations: Vec<PatchOperation> = serde_json::from_value(operations).map_err(|error| {
        StatusError::bad_request(format!("a JSON patch must be a list of operations: {error}"))
    })?;
    if operations.len() > MAX_OPERATIONS {
        return Err(StatusError::too_large(format!(
            "a JSON patch may have at most {MAX_OPERATIONS} operations"
        )));
    }
    let mut placed_bytes = 0;
    for (index, operation) in operations.iter().enumerate() {
        let placed = match operation {
            PatchOperation::Add(add) => Some(&add.value),
            PatchOperation::Replace(replace) => Some(&replace.value),
            PatchOperation::Copy(copy) => object.pointer(copy.from.as_str()),
            PatchOperation::Move(moved) => object.pointer(moved.from.as_str()),
            PatchOperation::Remove(_) | PatchOperation::Test(_) => None,
        };
        if let Some(placed) = placed {
            placed_bytes += encoded_len(placed);
            if placed_bytes > MAX_OBJECT_BYTES || operation.path().count() + depth(placed) > MAX_DEPTH {
                return Err(StatusError::too_large("the JSON patch makes the object too large or too deep"));
            }
        }
        json_patch::patch_unsafe(object, std::slice::from_ref(operation)).map_err(|error| {
            let message =
                format!("operation {index} of the JSON patch failed at {}: {}", error.path, error.kind);
            StatusError::new(StatusCode::UNPROCESSABLE_ENTITY, "Invalid", message)
        })?;
    }
    Ok(())
}

/// A merge patch with directives. In the core kinds served here only two lists merge, both in `metadata`.
fn merge_strategically(target: &mut Value, mut patch: Map<String, Value>, parent: &str) -> ApiResult<()> {
    let mut fields = match target.take() {
        Value::Object(fields) => fields,
        _ => Map::new(),
    };
    match patch.remove("$patch") {
        None => {}
        Some(directive) if directive == "replace" => fields.clear(),
        Some(directive) if directive == "delete" => return Ok(()),
        Some(directive) => {
            return Err(StatusError::bad_request(format!("unknown $patch directive {directive}")));
        }
    }
    if let Some(Value::Array(kept)) = patch.remove("$retainKeys") {
        let kept: std::collections::HashSet<_> = kept.iter().filter_map(Value::as_str).collect();
        fields.retain(|key, _| kept.contains(key.as_str()));
    }
    let (directives, entries): (Vec<_>, Vec<_>) =
        patch.into_iter().partition(|(key, _)| key.starts_with('$'));
    for (key, value) in entries {
        let merges = parent == "metadata" && matches!(key.as_str(), "finalizers" | "ownerReferences");
        match (fields.entry(&key).or_insert(Value::Null), value) {
            (field, Value::Object(patch)) => merge_strategically(field, patch, &key)?,
            (Value::Array(items), Value::Array(patch)) if merges => merge_list(items, short(patch)?),
            (field, value) => *field = value,
        }
    }
    fields.retain(|_, value| !value.is_null());
    for (directive, value) in directives {
        let unknown = || StatusError::bad_request(format!("unknown patch directive {directive:?}"));
        let (Some((name, list)), Value::Array(named)) = (directive.split_once('/'), value) else {
            return Err(unknown());
        };
        let named = short(named)?;
        let Some(Value::Array(items)) = fields.get_mut(list) else { continue };
        let position = |item: &Value| named.iter().position(|named| identity(named) == identity(item));
        match name {
            "$deleteFromPrimitiveList" => items.retain(|item| position(item).is_none()),
            "$setElementOrder" => items.sort_by_cached_key(|item| position(item).unwrap_or(usize::MAX)),
            _ => return Err(unknown()),
        }
    }
    *target = fields.into();
    Ok(())
}

/// Lists are merged by comparing every pair of items.
fn short(list: Vec<Value>) -> ApiResult<Vec<Value>> {
    if list.len() > 100 {
        return Err(StatusError::too_large("a strategic merge patch may name at most 100 items of a list"));
    }
    Ok(list)
}

fn merge_list(items: &mut Vec<Value>, patch: Vec<Value>) {
    for item in patch {
        if item["$patch"] == "delete" {
            items.retain(|existing| identity(existing) != identity(&item));
        } else if let Some(existing) = items.iter_mut().find(|existing| identity(existing) == identity(&item))
        {
            json_patch::merge(existing, &item);
        } else {
            items.push(item);
        }
    }
}

/// An owner reference is known by its UID, a finalizer by itself.
fn identity(item: &Value) -> &Value {
    item.get("uid").unwrap_or(item)
}
