//! A small resource API with no threads and no disk, for the tests that pause the clock.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Method, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use kube::{Client, client::Body};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::faults::{Answer, answer, status};

/// Plural, namespace and name.
type Key = (String, String, String);

#[derive(Default)]
struct Data {
    objects: BTreeMap<Key, Value>,
    /// The event that made version `n` is at `n - 1`.
    log: Vec<(Key, Bytes)>,
    expired_before: usize,
}

#[derive(Clone, Default)]
pub struct MemoryApi(watch::Sender<Data>);

impl MemoryApi {
    pub fn client(&self) -> Client {
        let api = self.clone();
        Client::new(tower::service_fn(move |request| api.clone().serve(request)), "default")
    }

    /// Watches can no longer resume from before now.
    pub fn expire_history(&self) {
        self.0.send_modify(|data| data.expired_before = data.log.len());
    }

    async fn serve(self, request: Request<Body>) -> Result<Answer, Infallible> {
        let (head, body) = request.into_parts();
        let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let query: HashMap<String, String> = query.into_owned().collect();
        let path: Vec<_> = head.uri.path().split_once("/v1/").unwrap().1.split('/').collect();
        let (plural, namespace, name) = match path[..] {
            ["namespaces", namespace, plural, ref rest @ ..] => (plural, namespace, rest.first()),
            [plural, ref rest @ ..] => (plural, "", rest.first()),
            [] => unreachable!(),
        };
        let key = (plural.to_owned(), namespace.to_owned(), name.unwrap_or(&"").to_string());
        let mut result = Err(404);
        match (head.method, name) {
            (Method::GET, None) if query.contains_key("watch") => return Ok(self.watch(key, &query)),
            (Method::GET, None) => result = Ok(self.0.borrow().list(&key, query.get("continue"))),
            (Method::GET, _) => result = self.0.borrow().objects.get(&key).cloned().ok_or(404),
            (method, _) => self.0.send_modify(|data| result = data.write(method, key, body)),
        }
        Ok(result.map_or_else(status, |object| answer(200, object.to_string())))
    }

    fn watch(&self, collection: Key, query: &HashMap<String, String>) -> Answer {
        let from: usize = query["resourceVersion"].parse().unwrap();
        if from < self.0.borrow().expired_before {
            return answer(200, format!("{}\n", json!({"type": "ERROR", "object": {"code": 410}})));
        }
        let events = stream::unfold(
            (self.0.subscribe(), from, collection),
            |(mut data, from, collection)| async move {
                let (lines, next) = {
                    let data = data.wait_for(|data| data.log.len() > from).await.ok()?;
                    let events = data.log[from..].iter().filter(|(key, _)| within(key, &collection));
                    (events.map(|(_, line)| &line[..]).collect::<Vec<_>>().concat(), data.log.len())
                };
                Some((Bytes::from(lines), (data, next, collection)))
            },
        );
        let end = tokio::time::sleep(Duration::from_secs(query["timeoutSeconds"].parse().unwrap()));
        let frames =
            events.filter(|lines| std::future::ready(!lines.is_empty())).map(|lines| Ok(Frame::data(lines)));
        Response::new(StreamBody::new(frames.take_until(end)).boxed_unsync())
    }
}

fn within(key: &Key, collection: &Key) -> bool {
    key.0 == collection.0 && (collection.1.is_empty() || key.1 == collection.1)
}

impl Data {
    /// Pages begin small, so that small tests have several. All carry the first one's version.
    fn list(&self, collection: &Key, token: Option<&String>) -> Value {
        let start = (self.log.len(), collection.clone());
        let (version, from): (usize, Key) = token.map_or(start, |token| serde_json::from_str(token).unwrap());
        let mut rest = self.objects.range(from..).take_while(|(key, _)| within(key, collection));
        let items: Vec<_> =
            rest.by_ref().take(if token.is_some() { 500 } else { 2 }).map(|(_, object)| object).collect();
        let next = rest.next().map(|(key, _)| json!([version, key]).to_string());
        json!({"metadata": {"resourceVersion": version.to_string(), "continue": next}, "items": items})
    }

    fn write(&mut self, method: Method, mut key: Key, mut body: Value) -> Result<Value, u16> {
        if method == Method::POST {
            key.2 = body["metadata"]["name"].as_str().unwrap().to_owned();
            body["metadata"]["uid"] = json!(format!("uid-{}", self.log.len()));
            body["metadata"]["generation"] = json!(1);
            return if self.objects.contains_key(&key) {
                Err(409)
            } else {
                Ok(self.record("ADDED", key, body))
            };
        }
        let mut object = self.objects.get(&key).cloned().ok_or(404u16)?;
        let guard = &body["metadata"]["resourceVersion"];
        if !guard.is_null() && *guard != object["metadata"]["resourceVersion"] {
            return Err(409);
        }
        match method {
            Method::PUT => object = body,
            Method::PATCH => json_patch::merge(&mut object, &body),
            _ => {
                let contents =
                    self.objects.iter().filter(|(other, _)| key.0 == "namespaces" && other.1 == key.2);
                for (key, object) in
                    contents.map(|(key, object)| (key.clone(), object.clone())).collect::<Vec<_>>()
                {
                    self.record("DELETED", key, object);
                }
                return Ok(self.record("DELETED", key, object));
            }
        }
        Ok(self.record("MODIFIED", key, object))
    }

    fn record(&mut self, event: &str, key: Key, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = json!((self.log.len() + 1).to_string());
        self.log.push((key.clone(), format!("{{\"type\":\"{event}\",\"object\":{object}}}\n").into()));
        if event == "DELETED" {
            self.objects.remove(&key);
        } else {
            self.objects.insert(key, object.clone());
        }
        object
    }
}
