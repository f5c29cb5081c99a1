//! The requests that spec commands make.

use kube::Client;
use kube::api::{DeleteParams, GetParams, ListParams, PostParams, Preconditions};
use kube::core::Request;
use meitner_resources::{API_VERSION, Kind, check_label};
use serde_json::Value;

use crate::plan::{Action, Change, Existing};
use crate::{Error, Key};

pub(crate) struct Cluster<'a>(pub &'a Client);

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
                let request = collection(kind.kind, &namespace)?.list(&ListParams::default());
                let Value::Array(items) = self.send(what, request).await?["items"].take() else { continue };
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
        let request = collection(key.kind, &key.namespace)?.get(&key.name, &GetParams::default());
        match self.send(format!("get {key}"), request).await {
            Err(error) if error.has_code(404) => Ok(None),
            other => other.map(Some),
        }
    }

    pub async fn make(&self, change: &Change) -> Result<(), Error> {
        let Change { key, object, .. } = change;
        let (at, post) = (collection(key.kind, &key.namespace)?, PostParams::default());
        let body = |object: &Value| object.to_string().into_bytes();
        match change.action {
            Action::Create => {
                self.send(format!("create {key}"), at.create(&post, body(object))).await.map(drop)
            }
            Action::Update => {
                let mut stored =
                    self.send(format!("update {key}"), at.replace(&key.name, &post, body(object))).await?;
                let Some(status) = stored.pointer_mut("/status/buildstatus").filter(|_| change.rebuild)
                else {
                    return Ok(());
                };
                // Without this, a wait would take the last build's result for the new one's.
                *status = "pending".into();
                let request = at.replace_subresource("status", &key.name, &post, body(&stored));
                // A conflict means that the builder has seen the new source already.
                tolerate(409, self.send(format!("request a build of {key}"), request).await)
            }
            Action::Delete => {
                let uid = object["metadata"]["uid"].as_str().map(str::to_owned);
                let only_this =
                    DeleteParams::default().preconditions(Preconditions { uid, resource_version: None });
                tolerate(404, self.send(format!("delete {key}"), at.delete(&key.name, &only_this)).await)
            }
        }
    }

    async fn send(
        &self,
        what: String,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> Result<Value, Error> {
        let reply = match request {
            Ok(request) => self.0.request(request).await,
            Err(error) => Err(kube::Error::BuildRequest(error)),
        };
        reply.map_err(|error| match error {
            kube::Error::Api(status) => {
                Error::Api { what, code: Some(status.code), message: status.message.clone() }
            }
            other => Error::Api { what, code: None, message: format!("{other}; check that the server runs") },
        })
    }
}

fn tolerate(code: u16, reply: Result<Value, Error>) -> Result<(), Error> {
    match reply {
        Err(error) if !error.has_code(code) => Err(error),
        _ => Ok(()),
    }
}

fn collection(kind: &str, namespace: &str) -> Result<Request, Error> {
    check_label(namespace).map_err(|message| Error::Api {
        what: "use the namespace".to_owned(),
        code: None,
        message,
    })?;
    Ok(Request::new(match Kind::find(kind) {
        Some(kind) => format!("/apis/{API_VERSION}/namespaces/{namespace}/{}", kind.plural),
        None => format!("/api/v1/namespaces/{namespace}/{}s", kind.to_lowercase()),
    }))
}
