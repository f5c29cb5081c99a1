//! The requests that spec commands make.

use http::Method;
use meitner_api_client::{ApiClient, collection_path, segment};
use meitner_resources::{API_VERSION, Kind, check_label};
use serde_json::{Value, json};

use crate::plan::{Action, Change, Existing};
use crate::{Error, Key};

pub(crate) struct Cluster<'a>(pub &'a ApiClient);

impl Cluster<'_> {
    pub async fn list(
        &self,
        kinds: &[Kind],
        namespaces: impl IntoIterator<Item = String>,
    ) -> Result<Existing, Error> {
        let mut existing = Existing::new();
        for namespace in namespaces {
            for kind in kinds {
                let what = format!("list {} in namespace {namespace:?}", kind.plural);
                let mut list =
                    self.send(what, Method::GET, &collection(kind.kind, &namespace)?, None).await?;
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

    pub async fn get(&self, key: &Key) -> Result<Option<Value>, Error> {
        tolerate(404, self.send(format!("get {key}"), Method::GET, &path(key)?, None).await)
    }

    pub async fn make(&self, change: &Change) -> Result<(), Error> {
        let Change { key, object, .. } = change;
        let path = path(key)?;
        match change.action {
            Action::Create => {
                let path = collection(key.kind, &key.namespace)?;
                self.send(format!("create {key}"), Method::POST, &path, Some(object)).await?;
            }
            Action::Update => {
                let mut stored = self.send(format!("update {key}"), Method::PUT, &path, Some(object)).await?;
                if let Some(status) = stored.pointer_mut("/status/buildstatus").filter(|_| change.rebuild) {
                    // Without this, a wait would take the last build's result for the new one's.
                    *status = "pending".into();
                    let (what, path) = (format!("request a build of {key}"), format!("{path}/status"));
                    // A conflict means that the builder has seen the new source already.
                    tolerate(409, self.send(what, Method::PUT, &path, Some(&stored)).await)?;
                }
            }
            Action::Delete => {
                let only_this = json!({"preconditions": {"uid": object["metadata"]["uid"]}});
                tolerate(
                    404,
                    self.send(format!("delete {key}"), Method::DELETE, &path, Some(&only_this)).await,
                )?;
            }
        }
        Ok(())
    }

    async fn send(
        &self,
        what: String,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value, Error> {
        self.0.send(method, path, body).await.map_err(|error| {
            let hint = if error.code.is_none() { "; check that the server runs" } else { "" };
            Error::Api { what, code: error.code, message: error.message + hint }
        })
    }
}

fn tolerate(code: u16, reply: Result<Value, Error>) -> Result<Option<Value>, Error> {
    match reply {
        Err(error) if error.has_code(code) => Ok(None),
        other => other.map(Some),
    }
}

fn path(key: &Key) -> Result<String, Error> {
    Ok(format!("{}/{}", collection(key.kind, &key.namespace)?, segment(&key.name)))
}

fn collection(kind: &str, namespace: &str) -> Result<String, Error> {
    check_label(namespace).map_err(|message| Error::Api {
        what: "use the namespace".to_owned(),
        code: None,
        message,
    })?;
    Ok(match Kind::find(kind) {
        Some(kind) => collection_path(API_VERSION, kind.plural, namespace),
        None => collection_path("v1", &format!("{}s", kind.to_lowercase()), namespace),
    })
}
