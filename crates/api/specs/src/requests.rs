//! The requests that spec commands make.

use std::collections::BTreeSet;

use http::Method;
use meitner_api_client::{ApiClient, ApiError, collection_path, segment, tolerate};
use meitner_resources::{API_VERSION, Kind, check_label};
use serde_json::{Value, json};

use crate::plan::{Action, Change, Existing};
use crate::{Error, Key};

pub async fn list(api: &ApiClient, kinds: &[Kind], namespaces: BTreeSet<String>) -> Result<Existing, Error> {
    let mut existing = Existing::new();
    for namespace in namespaces {
        for kind in kinds {
            let list = api.get(&collection(kind.kind, &namespace)?).await;
            let mut list =
                list.map_err(failed(format!("list {} in namespace {namespace:?}", kind.plural)))?;
            let Value::Array(items) = list["items"].take() else { continue };
            for mut item in items.into_iter().filter(Value::is_object) {
                item["apiVersion"] = API_VERSION.into();
                item["kind"] = kind.kind.into();
                existing.insert(Key::of(kind.kind, &item), item);
            }
        }
    }
    Ok(existing)
}

pub async fn get(api: &ApiClient, key: &Key) -> Result<Option<Value>, Error> {
    tolerate(api.get(&path(key)?).await, &[404]).map_err(failed(format!("get {key}")))
}

pub async fn make(api: &ApiClient, change: &Change) -> Result<(), Error> {
    let (key, object, path) = (&change.key, &change.object, path(&change.key)?);
    match change.action {
        Action::Create => {
            let created = api.send(Method::POST, &collection(key.kind, &key.namespace)?, Some(object)).await;
            created.map(drop).map_err(failed(format!("create {key}")))
        }
        Action::Update => {
            let stored = api.send(Method::PUT, &path, Some(object)).await;
            let mut stored = stored.map_err(failed(format!("update {key}")))?;
            let status = stored.pointer_mut("/status/buildstatus").filter(|_| change.rebuild);
            let Some(status) = status else { return Ok(()) };
            // Without this, a wait would take the last build's result for the new one's.
            *status = "pending".into();
            let requested = api.send(Method::PUT, &format!("{path}/status"), Some(&stored)).await;
            // A conflict means that the builder has seen the new source already.
            tolerate(requested, &[409]).map(drop).map_err(failed(format!("request a build of {key}")))
        }
        Action::Delete => {
            let only_this = json!({"preconditions": {"uid": object["metadata"]["uid"]}});
            let deleted = api.send(Method::DELETE, &path, Some(&only_this)).await;
            tolerate(deleted, &[404]).map(drop).map_err(failed(format!("delete {key}")))
        }
    }
}

fn failed(what: String) -> impl FnOnce(ApiError) -> Error {
    |error| {
        let hint = if error.code.is_none() { "; check that the server runs" } else { "" };
        Error::Api { what, code: error.code, message: error.message + hint }
    }
}

fn path(key: &Key) -> Result<String, Error> {
    Ok(format!("{}/{}", collection(key.kind, &key.namespace)?, segment(&key.name)))
}

fn collection(kind: &str, namespace: &str) -> Result<String, Error> {
    let invalid = |message| Error::Api { what: "use the namespace".to_owned(), code: None, message };
    check_label(namespace).map_err(invalid)?;
    Ok(match Kind::find(kind) {
        Some(kind) => collection_path(API_VERSION, kind.plural, namespace),
        None => collection_path("v1", &format!("{}s", kind.to_lowercase()), namespace),
    })
}
