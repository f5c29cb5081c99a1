//! Deleting objects. A namespace and its content go in one transaction, so a crash leaves all or nothing.

use serde::Deserialize;
use serde_json::{Value, json};

use super::admission::{finalizers, is_terminating};
use super::now;
use super::write::next_generation;
use crate::access::Grants;
use crate::error::{ApiResult, StatusError};
use crate::kinds::{self, NAMESPACES};
use crate::selector::Selector;
use crate::store::{Key, Transaction};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Preconditions {
    pub uid: Option<String>,
    pub resource_version: Option<String>,
}

impl Preconditions {
    pub(super) fn check(&self, key: &Key, stored: &Value) -> ApiResult<()> {
        let differs = |expected: &Option<String>, field| {
            expected.as_ref().is_some_and(|e| stored["metadata"][field] != *e)
        };
        let why = if differs(&self.uid, "uid") {
            "the UID differs; the object was deleted and created again"
        } else if differs(&self.resource_version, "resourceVersion") {
            "the object has been modified; please apply your changes to the latest version and try again"
        } else {
            return Ok(());
        };
        Err(StatusError::conflict(key.kind, &key.name, why))
    }
}

/// Returns the object if it is only marked for deletion, else a `Status`.
pub(crate) fn delete(
    tx: &mut Transaction,
    key: &Key,
    expected: &Preconditions,
    grants: &Grants,
) -> ApiResult<Value> {
    let old = tx.rows().object(key)?.ok_or_else(|| key.not_found())?;
    expected.check(key, &old)?;
    let is_namespace = *key.kind == NAMESPACES;
    if is_namespace && key.name == "default" {
        return Err(StatusError::forbidden(
            "namespaces \"default\" is forbidden: this namespace may not be deleted",
        ));
    }
    if is_terminating(&old) {
        return Ok(old);
    }
    if !is_namespace && finalizers(&old).is_empty() {
        let (kind, uid) = (key.kind, &old["metadata"]["uid"]);
        let details = json!({"name": key.name, "group": kind.group, "kind": kind.plural, "uid": uid});
        remove(tx, key, old, grants)?;
        return Ok(
            json!({"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Success", "details": details}),
        );
    }
    let mut marked = old.clone();
    marked["metadata"]["deletionTimestamp"] = now().into();
    if is_namespace {
        marked["status"]["phase"] = "Terminating".into();
    } else {
        marked["metadata"]["deletionGracePeriodSeconds"] = 0.into();
        next_generation(&mut marked);
    }
    tx.put(key, Some(old), &mut marked)?;
    if is_namespace {
        empty_namespace(tx, &key.name, grants)?;
    }
    Ok(marked)
}

fn empty_namespace(tx: &mut Transaction, namespace: &str, grants: &Grants) -> ApiResult<()> {
    for kind in kinds::namespaced() {
        for key in tx.rows().keys(kind, namespace, &Selector::default())? {
            delete(tx, &key, &Preconditions::default(), grants)?;
        }
    }
    finish_namespace(tx, namespace, grants)
}

/// Removes an object for good, and its namespace if that was only waiting for it.
pub(super) fn remove(tx: &mut Transaction, key: &Key, object: Value, grants: &Grants) -> ApiResult<()> {
    let was_awaited = is_terminating(&object);
    tx.remove(key, object)?;
    if was_awaited { finish_namespace(tx, &key.namespace, grants) } else { Ok(()) }
}

pub(super) fn finish_namespace(tx: &mut Transaction, namespace: &str, grants: &Grants) -> ApiResult<()> {
    let key = Key::of_namespace(namespace);
    let Some(object) = tx.rows().object(&key)? else { return Ok(()) };
    if is_terminating(&object) && finalizers(&object).is_empty() && tx.rows().usage(namespace)?.0 == 0 {
        grants.revoke(tx, namespace, None)?;
        tx.remove(&key, object)?;
    }
    Ok(())
}
