//! Writes one tenant's status conditions in the background, one object at a time.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::ApiResource;
use meitner_api_client::{object_path, shorten};
use parking_lot::Mutex;
use serde_json::json;

use crate::{
    ApiError, Backoff, Condition,
    condition::{Requested, merge},
    context::Context,
    object::{RawObject, Stored},
    tasks::Tasks,
};

const MAX_OBJECTS: usize = 100_000;

pub(crate) struct Reporter {
    context: Arc<Context>,
    tasks: Tasks,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    by_uid: HashMap<String, Target>,
    queue: VecDeque<String>,
    /// The writer task lives only while there is work.
    writing: bool,
}

#[derive(Clone)]
struct Target {
    path: String,
    requests: Vec<Requested>,
    /// As a watch last saw it. An object that no watch follows is forgotten once written.
    stored: Option<Arc<Stored>>,
    queued: bool,
}

impl Target {
    fn is_satisfied(&self) -> bool {
        self.stored.as_ref().is_some_and(|stored| merge(stored.conditions(), &self.requests).is_none())
    }
}

impl Reporter {
    pub fn new(context: Arc<Context>, tasks: Tasks) -> Arc<Self> {
        Arc::new(Self { context, tasks, state: Mutex::default() })
    }

    /// `watched` looks the object up. It runs under the lock, so no [`observe`](Self::observe) is missed.
    pub fn request(
        self: &Arc<Self>,
        owner: &'static str,
        resource: &ApiResource,
        object: &ObjectMeta,
        conditions: Vec<Condition>,
        watched: &dyn Fn() -> Option<Arc<Stored>>,
    ) {
        let (Some(name), Some(uid)) = (&object.name, &object.uid) else {
            return tracing::warn!(
                kind = resource.kind,
                "cannot report on an object without a name and a UID"
            );
        };
        let mut state = self.state.lock();
        if state.by_uid.len() >= MAX_OBJECTS && !state.by_uid.contains_key(uid) {
            return tracing::warn!(kind = resource.kind, name, "too many objects to report on");
        }
        let namespace = object.namespace.as_deref().unwrap_or_default();
        let target = state.by_uid.entry(uid.clone()).or_insert_with(|| Target {
            path: object_path(&resource.api_version, &resource.plural, namespace, name),
            requests: Vec::with_capacity(conditions.len()),
            stored: watched().filter(|stored| stored.uid == *uid),
            queued: false,
        });
        let mut changed = target.requests.is_empty();
        for condition in conditions {
            let condition = Condition { message: shorten(condition.message), ..condition };
            let new = Requested { owner, generation: object.generation, condition };
            match target
                .requests
                .iter_mut()
                .find(|old| old.owner == owner && old.condition.type_ == new.condition.type_)
            {
                Some(old) if *old == new || old.generation > new.generation => continue,
                Some(old) => *old = new,
                None => target.requests.push(new),
            }
            changed = true;
        }
        if changed {
            self.enqueue(&mut state, uid);
        }
    }

    /// Takes note of an object's new state, or of its deletion.
    pub fn observe(self: &Arc<Self>, uid: &str, stored: Option<Arc<Stored>>) {
        let mut state = self.state.lock();
        if stored.is_none() {
            if state.by_uid.remove(uid).is_some_and(|target| target.queued) {
                state.queue.retain(|queued| queued != uid);
            }
        } else if let Some(target) = state.by_uid.get_mut(uid) {
            target.stored = stored;
            self.enqueue(&mut state, uid);
        }
    }

    fn enqueue(self: &Arc<Self>, state: &mut State, uid: &str) {
        let Some(target) = state.by_uid.get_mut(uid).filter(|it| !it.queued && !it.is_satisfied()) else {
            return;
        };
        target.queued = true;
        state.queue.push_back(uid.to_owned());
        if !std::mem::replace(&mut state.writing, true) {
            self.tasks.spawn(Box::pin(self.clone().write_all()));
        }
    }

    async fn write_all(self: Arc<Self>) {
        let mut backoff = Backoff::default();
        loop {
            self.context.leadership.acquired().await;
            // The semaphore is first come, first served, and each tenant waits with one write only.
            let permit = self.context.write_permits.acquire().await;
            if !self.context.leadership.is_leader() {
                continue;
            }
            let Some((uid, target)) = self.take_next() else { return };
            let written = Box::pin(self.write(&uid, &target)).await;
            drop(permit);
            match written {
                Ok(()) => backoff.reset(),
                // Gone, or refused for what it is: the same write would fail again.
                Err(error) if matches!(error.code, Some(400 | 404 | 413 | 422)) => {
                    if !error.is(404) {
                        tracing::warn!(path = target.path, error = ?error.to_string(), "status was refused");
                    }
                }
                Err(error) => {
                    if !error.is(409) {
                        tracing::warn!(path = target.path, error = ?error.to_string(), "cannot write status; retrying");
                    }
                    self.enqueue(&mut self.state.lock(), &uid);
                    tokio::time::sleep(backoff.next_delay() + error.retry_after).await;
                }
            }
            let mut state = self.state.lock();
            if state.by_uid.get(&uid).is_some_and(|target| target.stored.is_none() && !target.queued) {
                state.by_uid.remove(&uid);
            }
        }
    }

    fn take_next(&self) -> Option<(String, Target)> {
        let mut state = self.state.lock();
        while let Some(uid) = state.queue.pop_front() {
            if let Some(target) = state.by_uid.get_mut(&uid) {
                target.queued = false;
                return Some((uid, target.clone()));
            }
        }
        state.queue = VecDeque::new();
        state.writing = false;
        None
    }

    async fn write(&self, uid: &str, target: &Target) -> Result<(), ApiError> {
        if let Some(stored) = &target.stored {
            match self.patch(target, stored).await {
                Err(error) if error.is(409) => {}
                done => return done,
            }
        }
        let body = self.context.watches.client.send_raw(Method::GET, &target.path, None).await?;
        let object = serde_json::from_slice(&body).ok().and_then(RawObject::parse);
        let object = object.ok_or_else(|| ApiError::malformed("object"))?;
        // Another UID is another object under the same name.
        if object.id.uid == uid { self.patch(target, &object.stored()).await } else { Ok(()) }
    }

    async fn patch(&self, target: &Target, stored: &Stored) -> Result<(), ApiError> {
        let Some(conditions) = merge(stored.conditions(), &target.requests) else { return Ok(()) };
        let patch = json!({
            "metadata": {"uid": stored.uid, "resourceVersion": stored.resource_version},
            "status": {"conditions": conditions},
        });
        let path = format!("{}/status", target.path);
        self.context.watches.client.send_raw(Method::PATCH, &path, Some(&patch)).await.map(drop)
    }
}
