//! Creating and changing objects.

use bytes::Bytes;
use meitner_resources::Violation;
use serde_json::{Value, json};

use super::admission::{self, FieldValidation, encoded_len, finalizers, is_terminating};
use super::{Patch, delete, now};
use crate::access::{Grants, random_bytes};
use crate::error::{ApiResult, StatusError};
use crate::kinds::{EVENTS, Kind, NAMESPACES};
use crate::store::{Key, Rows, Transaction};

const MAX_EVENTS: u32 = 5000;
const MAX_EVENTS_PER_NAMESPACE: u32 = 200;
const TENANT_OBJECTS: i64 = 10_000;
const TENANT_BYTES: i64 = 128 << 20;
/// On a full disk, the operator and the controllers can still set a label, a limit or a condition.
const SMALL_EDIT_BYTES: usize = 4096;

pub(crate) struct Options {
    pub validation: FieldValidation,
    /// Whether the namespace's size is limited for this caller.
    pub quota: bool,
    /// To be revoked if the write ends a namespace.
    pub grants: Grants,
}

pub(crate) struct Written {
    pub body: Bytes,
    pub warnings: Vec<String>,
}

pub(crate) enum Edit {
    Replace(Value),
    Patch(Patch),
}

pub(crate) fn create(
    tx: &mut Transaction,
    kind: &'static Kind,
    namespace: &str,
    mut object: Value,
    options: &Options,
) -> ApiResult<Written> {
    let warnings = admission::read(kind, &mut object, options.validation)?;
    if kind.namespaced {
        let home = Key::of_namespace(namespace);
        if is_terminating(&tx.rows().object(&home)?.ok_or_else(|| home.not_found())?) {
            let message = format!(
                "unable to create new content in namespace {namespace} because it is being terminated"
            );
            return Err(StatusError::forbidden(message));
        }
    }
    let metadata = &object["metadata"];
    if metadata.get("resourceVersion").is_some() {
        return Err(StatusError::bad_request(
            "resourceVersion should not be set on objects to be created; remove it",
        ));
    }
    let key = match (metadata["name"].as_str(), metadata["generateName"].as_str()) {
        (None, Some(prefix)) => generate_name(tx.rows(), kind, namespace, prefix)?,
        (name, _) => Key::new(kind, namespace, name.unwrap_or_default()),
    };
    object["metadata"]["name"] = key.name.as_str().into();
    place(&key, &mut object)?;
    object["metadata"]["uid"] = meitner_resources::uuid(random_bytes()?).into();
    object["metadata"]["creationTimestamp"] = now().into();
    if kind.is_fission() {
        object["metadata"]["generation"] = 1.into();
        copy_field(&Value::Null, &mut object, "status");
    } else if *kind == NAMESPACES {
        object["status"] = json!({"phase": "Active"});
    }
    admission::admit(&key, &mut object, None)?;
    if tx.rows().body(&key)?.is_some() {
        return Err(StatusError::already_exists(kind, &key.name));
    }
    tx.require_space()?;
    let body = tx.put(&key, None, &mut object)?;
    if *kind == EVENTS {
        forget_old_events(tx, namespace, &options.grants)?;
    }
    check_quota(tx.rows(), &key, options)?;
    Ok(Written { body, warnings })
}

/// With `status_only`, the edit reaches nothing but the status; without, everything else.
pub(crate) fn update(
    tx: &mut Transaction,
    key: &Key,
    edit: Edit,
    status_only: bool,
    options: &Options,
) -> ApiResult<Written> {
    let kind = key.kind;
    let stored = tx.rows().body(key)?.ok_or_else(|| key.not_found())?;
    let old: Value = serde_json::from_slice(&stored)?;
    let needs_version = kind.is_fission() && matches!(edit, Edit::Replace(_));
    let mut object = match edit {
        Edit::Replace(object) => object,
        Edit::Patch(patch) => {
            let mut object = old.clone();
            patch.apply(&mut object)?;
            object
        }
    };
    let warnings = admission::read(kind, &mut object, options.validation)?;
    place(key, &mut object)?;
    let given = |field| object["metadata"][field].as_str().map(str::to_owned);
    let expected = delete::Preconditions { uid: given("uid"), resource_version: given("resourceVersion") };
    if needs_version && expected.resource_version.is_none() {
        let violation = Violation::new("metadata.resourceVersion", "must be specified for an update");
        return Err(StatusError::invalid(kind, &key.name, &[violation]));
    }
    expected.check(key, &old)?;

    if status_only {
        let edited = std::mem::replace(&mut object, old.clone());
        copy_field(&edited, &mut object, "status");
    } else {
        copy_field(&old, &mut object, "status");
        for field in SERVER_OWNED {
            copy_field(&old["metadata"], &mut object["metadata"], field);
        }
    }
    admission::admit(key, &mut object, Some(&old))?;
    if object == old {
        return Ok(Written { body: stored.into(), warnings });
    }
    if kind.is_fission() && object["spec"] != old["spec"] {
        next_generation(&mut object);
    }
    let released = is_terminating(&object) && finalizers(&object).is_empty();
    if released && kind != &NAMESPACES {
        delete::remove(tx, key, old, &options.grants)?;
        return Ok(Written { body: serde_json::to_vec(&object)?.into(), warnings });
    }
    let growth = encoded_len(&object).saturating_sub(stored.len());
    if growth > if options.quota { 0 } else { SMALL_EDIT_BYTES } {
        tx.require_space()?;
    }
    let body = tx.put(key, Some(old), &mut object)?;
    if released {
        delete::finish_namespace(tx, &key.name, &options.grants)?;
    } else if growth > 0 {
        check_quota(tx.rows(), key, options)?;
    }
    Ok(Written { body, warnings })
}

const SERVER_OWNED: [&str; 6] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
];

pub(super) fn next_generation(object: &mut Value) {
    if let Some(generation) = object["metadata"]["generation"].as_i64() {
        object["metadata"]["generation"] = generation.saturating_add(1).into();
    }
}

fn copy_field(from: &Value, to: &mut Value, field: &str) {
    let Some(to) = to.as_object_mut() else { return };
    match from.get(field) {
        Some(value) => to.insert(field.to_owned(), value.clone()),
        None => to.remove(field),
    };
}

/// The address decides where an object goes, because that is what the caller's rights were checked for.
fn place(key: &Key, object: &mut Value) -> ApiResult<()> {
    let metadata = &mut object["metadata"];
    let mismatch = |field, expected: &str| {
        StatusError::bad_request(format!(
            "the {field} of the object does not match the {field} in the URL, {expected:?}"
        ))
    };
    if metadata["name"] != key.name {
        return Err(mismatch("name", &key.name));
    }
    if !key.kind.namespaced {
        copy_field(&Value::Null, metadata, "namespace");
    } else if metadata.get("namespace").is_some_and(|given| *given != key.namespace) {
        return Err(mismatch("namespace", &key.namespace));
    } else {
        metadata["namespace"] = key.namespace.as_str().into();
    }
    Ok(())
}

fn generate_name(rows: Rows, kind: &'static Kind, namespace: &str, prefix: &str) -> ApiResult<Key> {
    loop {
        // Kubernetes' alphabet, which cannot spell words.
        let suffix =
            (0..5).filter_map(|_| fastrand::choice(b"bcdfghjklmnpqrstvwxz2456789")).map(|c| char::from(*c));
        let key = Key::new(kind, namespace, &prefix.chars().take(58).chain(suffix).collect::<String>());
        if rows.body(&key)?.is_none() {
            return Ok(key);
        }
    }
}

fn forget_old_events(tx: &mut Transaction, namespace: &str, grants: &Grants) -> ApiResult<()> {
    for (keep, namespace) in [(MAX_EVENTS_PER_NAMESPACE, Some(namespace)), (MAX_EVENTS, None)] {
        for key in tx.rows().events_beyond(keep, namespace)? {
            if let Some(event) = tx.rows().object(&key)? {
                delete::remove(tx, &key, event, grants)?;
            }
        }
    }
    Ok(())
}

/// Called after the write, which the error takes back.
fn check_quota(rows: Rows, key: &Key, options: &Options) -> ApiResult<()> {
    if !options.quota {
        return Ok(());
    }
    let (objects, bytes) = rows.usage(&key.namespace)?;
    if objects > TENANT_OBJECTS || bytes > TENANT_BYTES {
        let (namespace, mebibytes) = (&key.namespace, TENANT_BYTES >> 20);
        return Err(StatusError::forbidden(format!(
            "exceeded quota: namespace {namespace} may hold {TENANT_OBJECTS} objects and {mebibytes} MiB; delete some"
        )));
    }
    Ok(())
}
