//! Single events, for those who pass them on rather than keep state.

use std::collections::VecDeque;

use futures::{StreamExt, stream::BoxStream};
use kube::core::ApiResource;
use serde_json::Value;

use crate::{
    ApiError,
    list_watch::{Change, Step},
};

/// What happened to an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventType {
    /// It was made, or began to match the selector.
    Added,
    /// It changed.
    Modified,
    /// It was deleted, or ceased to match the selector.
    Deleted,
}

impl EventType {
    /// `ADDED`, `MODIFIED` or `DELETED`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Added => "ADDED",
            Self::Modified => "MODIFIED",
            Self::Deleted => "DELETED",
        }
    }
}

/// One change to one object.
#[derive(Clone, Debug)]
pub struct ObjectEvent {
    /// What happened.
    pub event_type: EventType,
    /// The object, with `apiVersion` and `kind`. One that was deleted while the watch had expired
    /// has nothing else but its name, namespace, UID and resource version.
    pub object: Value,
}

/// What an [`EventWatch`] yields.
#[derive(Clone, Debug)]
pub enum Watched {
    /// The watch works, for the first time or again.
    Connected,
    /// An object changed.
    Event(ObjectEvent),
    /// The watch is broken for now. It retries by itself.
    Failed(ApiError),
}

/// The events of one kind in one namespace. It reads only while polled, and ends when dropped.
pub struct EventWatch {
    resource: ApiResource,
    // The lock is never taken; it makes the watch `Sync`.
    steps: parking_lot::Mutex<BoxStream<'static, Step>>,
    pending: VecDeque<Change>,
    connected: bool,
}

impl EventWatch {
    pub(crate) fn new(resource: ApiResource, steps: BoxStream<'static, Step>) -> Self {
        Self { resource, steps: steps.into(), pending: VecDeque::new(), connected: false }
    }

    /// Waits for the next event or change of health. Cancel-safe.
    pub async fn next(&mut self) -> Watched {
        loop {
            if let Some(change) = self.pending.pop_front() {
                return Watched::Event(self.event(change));
            }
            match self.steps.get_mut().next().await {
                Some(Step::Changes(changes)) => {
                    self.pending = changes.into();
                    if !std::mem::replace(&mut self.connected, true) {
                        return Watched::Connected;
                    }
                }
                Some(Step::Failed(error)) => {
                    self.connected = false;
                    return Watched::Failed(error);
                }
                None => std::future::pending().await,
            }
        }
    }

    fn event(&self, (event_type, raw): Change) -> ObjectEvent {
        // Only an object nested too deep to read fails here; its metadata still tells which it is.
        let mut object: Value = serde_json::from_str(raw.json.get())
            .unwrap_or_else(|_| serde_json::json!({"metadata": raw.metadata()}));
        // Items of a list come without these.
        if let Some(fields) = object.as_object_mut() {
            fields.entry("apiVersion").or_insert_with(|| self.resource.api_version.clone().into());
            fields.entry("kind").or_insert_with(|| self.resource.kind.clone().into());
        }
        ObjectEvent { event_type, object }
    }
}
