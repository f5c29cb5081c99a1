//! Whether an object may be stored. One that a typed client could not read would break every list it is in.

use base64::prelude::{BASE64_STANDARD, Engine};
use meitner_resources::{Violation, check_label, is_subdomain};
use serde_json::{Value, json};

use crate::error::{ApiResult, StatusError};
use crate::kinds::{CONFIG_MAPS, Category, EVENTS, Kind, NAMESPACES, SECRETS};
use crate::shape::METADATA;
use crate::store::Key;

pub(super) const MAX_OBJECT_BYTES: usize = 1536 * 1024;
/// serde_json reads 128 levels, and lists and events add their own.
pub(super) const MAX_DEPTH: usize = 64;
const MAX_EVENT_BYTES: usize = 32 * 1024;
const MAX_ANNOTATION_BYTES: usize = 256 * 1024;
const MAX_LABELS: usize = 256;

/// What to do about a field that is dropped because the kind has no such field.
#[derive(Clone, Copy)]
pub(crate) enum FieldValidation {
    Ignore,
    Warn,
    Strict,
}

/// Checks the types of a client's object and drops what is not stored. Returns warnings.
pub(super) fn read(kind: &Kind, object: &mut Value, validation: FieldValidation) -> ApiResult<Vec<String>> {
    let refuse = |why: String| StatusError::bad_request(format!("cannot read the {}: {why}", kind.name));
    if depth(object) > MAX_DEPTH {
        return Err(refuse(format!("it is nested more than {MAX_DEPTH} levels deep")));
    }
    let root = object.as_object_mut().ok_or_else(|| refuse("it must be a JSON object".into()))?;
    let type_meta = [("apiVersion", kind.api_version()), ("kind", kind.name)];
    for (key, expected) in type_meta {
        if root.remove(key).is_some_and(|given| !given.is_null() && given != "" && given != expected) {
            return Err(refuse(format!("its {key} must be {expected:?} at this address")));
        }
    }
    let mut unknown = Vec::new();
    if let Category::Core(shape) = kind.category {
        shape.conform(object, "", &mut unknown).map_err(refuse)?;
    } else {
        let known = |key: &String| matches!(key.as_str(), "metadata" | "spec" | "status");
        unknown.extend(root.keys().filter(|key| !known(key)).cloned());
        root.retain(|key, value| known(key) && !value.is_null());
        let metadata = root.entry("metadata").or_insert_with(|| json!({}));
        METADATA.conform(metadata, "metadata", &mut unknown).map_err(refuse)?;
    }
    for (key, value) in type_meta {
        object[key] = value.into();
    }
    let mut warnings: Vec<_> =
        unknown.iter().take(10).map(|path| format!("unknown field {path:?}")).collect();
    match validation {
        FieldValidation::Strict if !warnings.is_empty() => return Err(refuse(warnings.join(", "))),
        FieldValidation::Ignore => warnings.clear(),
        FieldValidation::Strict | FieldValidation::Warn => {}
    }
    if object["metadata"].get("ownerReferences").is_some() {
        warnings
            .push("without a cluster, an object is not deleted with its owner; delete it yourself".into());
    }
    Ok(warnings)
}

/// Fills in defaults and applies the rules of the kind.
pub(super) fn admit(key: &Key, object: &mut Value, old: Option<&Value>) -> ApiResult<()> {
    let kind = key.kind;
    let mut found = Vec::new();
    if *kind == NAMESPACES {
        object["metadata"]["labels"]["kubernetes.io/metadata.name"] = key.name.as_str().into();
        object["spec"] = json!({"finalizers": ["kubernetes"]});
    } else if *kind == SECRETS {
        default_secret(object);
    }
    let limit = if *kind == EVENTS { MAX_EVENT_BYTES } else { MAX_OBJECT_BYTES };
    let size = encoded_len(object);
    // What the server adds can push a stored object past the limit, and it must stay editable.
    if size > limit && old.is_none_or(|old| size > encoded_len(old)) {
        let name = &key.name;
        return Err(StatusError::too_large(format!(
            "{kind} {name:?} has {size} bytes, and the limit is {limit}"
        )));
    }
    check_metadata(key, &object["metadata"], &mut found);
    if kind.is_fission() {
        found.extend(meitner_resources::admit(kind.name, object, old).err().into_iter().flatten());
    } else if *kind == SECRETS || *kind == CONFIG_MAPS {
        check_data(object, old, &mut found);
    }
    if let Some(old) = old.filter(|old| is_terminating(old)) {
        let before: std::collections::HashSet<_> = finalizers(old).iter().collect();
        if finalizers(object).iter().any(|finalizer| !before.contains(finalizer)) {
            found.push(Violation::new(
                "metadata.finalizers",
                "none can be added while the object is being deleted",
            ));
        }
    }
    if found.is_empty() { Ok(()) } else { Err(StatusError::invalid(kind, &key.name, &found)) }
}

fn default_secret(secret: &mut Value) {
    if let Some(Value::Object(entries)) = secret.as_object_mut().and_then(|root| root.remove("stringData")) {
        for (key, text) in entries {
            secret["data"][key] = BASE64_STANDARD.encode(text.as_str().unwrap_or_default()).into();
        }
    }
    if secret.get("type").is_none() {
        secret["type"] = "Opaque".into();
    }
}

fn check_metadata(key: &Key, metadata: &Value, found: &mut Vec<Violation>) {
    const WORD: &str = "at most 63 letters, digits, '-', '_' and '.', with a letter or digit at both ends";
    let mut report =
        |field: &str, message: String| found.push(Violation::new(format!("metadata.{field}"), message));
    if key.name.is_empty() {
        report("name", "is required; give name or generateName".into());
    } else if let (true, Err(message)) = (*key.kind == NAMESPACES, check_label(&key.name)) {
        report("name", message);
    } else if !is_subdomain(&key.name) {
        let rule =
            "use at most 253 lower-case letters, digits, '-' and '.', with a letter or digit at both ends";
        report("name", rule.into());
    }
    for field in ["labels", "annotations"] {
        let valid =
            |key: &str| is_qualified_name(&if field == "labels" { key.into() } else { key.to_lowercase() });
        for (key, _) in entries(&metadata[field]).filter(|(key, _)| !valid(key)) {
            report(field, format!("invalid key {key:?}; use an optional `domain/`, then {WORD}"));
        }
    }
    for (key, _) in entries(&metadata["labels"]).filter(|(_, value)| !is_label_value(value)) {
        report("labels", format!("invalid value for {key:?}; use {WORD}"));
    }
    if entries(&metadata["labels"]).count() > MAX_LABELS {
        report("labels", format!("use at most {MAX_LABELS}"));
    }
    let annotation_bytes: usize = entries(&metadata["annotations"]).map(|(k, v)| k.len() + v.len()).sum();
    if annotation_bytes > MAX_ANNOTATION_BYTES {
        report("annotations", format!("may have at most {MAX_ANNOTATION_BYTES} bytes in all"));
    }
    let list = |field| metadata[field].as_array().into_iter().flatten();
    if list("finalizers").any(|finalizer| !finalizer.as_str().is_some_and(is_qualified_name)) {
        report("finalizers", "use names such as example.com/cleanup".into());
    }
    if list("ownerReferences")
        .any(|owner| ["apiVersion", "kind", "name", "uid"].iter().any(|k| owner[k].is_null()))
    {
        report("ownerReferences", "each needs apiVersion, kind, name and uid".into());
    }
}

/// Keys become file names in an instance.
fn check_data(object: &Value, old: Option<&Value>, found: &mut Vec<Violation>) {
    for field in ["data", "binaryData"] {
        for (key, _) in entries(&object[field]) {
            let is_file_name = (1..=253).contains(&key.len()) && key != "." && !key.starts_with("..");
            if !is_file_name || !key.bytes().all(is_word_byte) {
                let rule = "use at most 253 letters, digits, '-', '_' and '.', not starting with '..'";
                found.push(Violation::new(field, format!("invalid key {key:?}; {rule}")));
            } else if field == "binaryData" && object["data"].get(key).is_some() {
                found.push(Violation::new(field, format!("key {key:?} is also in data; keep one")));
            }
        }
    }
    let Some(old) = old else { return };
    let frozen: &[_] =
        if old["immutable"] == true { &["type", "data", "binaryData", "immutable"] } else { &["type"] };
    for field in frozen.iter().filter(|field| object[field] != old[field]) {
        found.push(Violation::new(*field, "is immutable; delete the object and create it again"));
    }
}

fn entries(map: &Value) -> impl Iterator<Item = (&str, &str)> {
    map.as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| (key.as_str(), value.as_str().unwrap_or_default()))
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)
}

pub(crate) fn is_label_value(text: &str) -> bool {
    let ends = [text.bytes().next(), text.bytes().last()];
    text.len() <= 63 && text.bytes().all(is_word_byte) && ends.iter().flatten().all(u8::is_ascii_alphanumeric)
}

pub(crate) fn is_qualified_name(text: &str) -> bool {
    let (domain, name) = text.split_once('/').map_or((None, text), |(domain, name)| (Some(domain), name));
    domain.is_none_or(is_subdomain) && !name.is_empty() && is_label_value(name)
}

pub(super) fn is_terminating(object: &Value) -> bool {
    object["metadata"].get("deletionTimestamp").is_some()
}

pub(super) fn finalizers(object: &Value) -> &[Value] {
    object["metadata"]["finalizers"].as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(entries) => 1 + entries.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

pub(super) fn encoded_len(value: &Value) -> usize {
    serde_json::to_vec(value).map_or(usize::MAX, |json| json.len())
}
