//! Writes and uploads, with a record of those that the server acknowledged.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use meitner_testkit::{Answer, Api, path};
use ring::digest::{SHA256, digest};
use serde_json::json;

pub struct Ledger {
    namespace: String,
    /// Of each object and archive.
    bytes: usize,
    attempts: Cell<usize>,
    pub objects: RefCell<Vec<usize>>,
    pub archives: RefCell<Vec<String>>,
}

impl Ledger {
    pub fn new(namespace: &str, bytes: usize) -> Self {
        let (attempts, objects, archives) = Default::default();
        Self { namespace: namespace.to_owned(), bytes, attempts, objects, archives }
    }

    pub fn acknowledged(&self) -> usize {
        self.objects.borrow().len() + self.archives.borrow().len()
    }

    fn next(&self) -> usize {
        self.attempts.replace(self.attempts.get() + 1)
    }

    fn content(&self, number: usize) -> String {
        format!("{number:8}").repeat(self.bytes / 8)
    }

    fn archive_route(&self) -> String {
        format!("/tenants/{}/archives", self.namespace)
    }

    pub async fn write(&self, api: &Api) -> Answer {
        let number = self.next();
        let (metadata, data) = (json!({"name": format!("n{number}")}), json!({"text": self.content(number)}));
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
        let answer = api.send("POST", &path(&self.namespace, "configmaps"), &object).await;
        self.objects.borrow_mut().extend(answer.is_ok().then_some(number));
        answer
    }

    pub async fn upload(&self, api: &Api) -> Answer {
        let answer = api.control("POST", &self.archive_route(), self.content(self.next()).as_bytes()).await;
        self.archives
            .borrow_mut()
            .extend(answer.is_ok().then(|| answer.json()["id"].as_str().unwrap().into()));
        answer
    }

    /// Writes and uploads side by side until the server refuses each or is gone, and gives those answers.
    pub async fn until_refused(&self, api: &Api) -> [Answer; 3] {
        let repeat = async |is_upload| loop {
            let answer = if is_upload { self.upload(api).await } else { self.write(api).await };
            if !answer.is_ok() {
                return answer;
            }
        };
        tokio::join!(repeat(false), repeat(false), repeat(true)).into()
    }

    /// All that was acknowledged is there, and whatever else is there is whole.
    pub async fn assert_kept(&self, api: &Api) {
        let objects = api.list(&path(&self.namespace, "configmaps")).await;
        let objects: BTreeMap<usize, _> = objects
            .iter()
            .map(|it| (it["metadata"]["name"].as_str().unwrap()[1..].parse().unwrap(), &it["data"]["text"]))
            .collect();
        assert_eq!(self.objects.borrow().iter().find(|number| !objects.contains_key(number)), None);
        assert!(objects.iter().all(|(number, text)| **text == self.content(*number)));

        let stored = api.control("GET", &self.archive_route(), b"").await.json();
        let stored = stored.as_array().unwrap();
        assert_eq!(self.archives.borrow().iter().find(|id| !stored.iter().any(|it| it["id"] == **id)), None);
        for archive in stored {
            let route = format!("{}/{}", self.archive_route(), archive["id"].as_str().unwrap());
            let content = api.control("GET", &route, b"").await.ok();
            assert_eq!(hex::encode(digest(&SHA256, content.as_bytes())), archive["sha256"]);
        }
    }
}
