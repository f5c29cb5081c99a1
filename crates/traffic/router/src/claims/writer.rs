//! Reads a tenant's stored claims, and on the leader keeps them up to date.

use std::{collections::HashSet, sync::Arc, time::Duration};

use http::Method;
use meitner_api_client::{ApiClient, ApiError, collection_path, object_path, tolerate};
use meitner_tenancy::{Backoff, Feed, Scope, Snapshot};
use serde_json::{Value, json};
use tokio::{
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};

use super::{
    ClaimSet,
    record::{self, LABEL, NAME_PREFIX, Record},
};
use crate::Core;

const NAMESPACES: &str = "/api/v1/namespaces";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// For the watch to show a write, and for the last write before a removal or a stop.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);
/// The record is written whole, so a larger one is written less often.
const PAUSE_PER_CLAIM: Duration = Duration::from_micros(100);

#[derive(Default)]
struct State {
    /// `None` until all routes are loaded.
    wanted: Option<Arc<ClaimSet>>,
    stored: Arc<ClaimSet>,
}

impl State {
    fn unsaved(&self) -> Option<Arc<ClaimSet>> {
        self.wanted.clone().filter(|wanted| *wanted != self.stored)
    }
}

#[derive(Clone)]
pub(crate) struct ClaimWriter {
    scope: Scope,
    api: ApiClient,
    /// Where the record is.
    namespace: String,
    state: watch::Sender<State>,
    /// Shared by all tenants.
    permits: Arc<Semaphore>,
}

pub(crate) struct ClaimFeed {
    feed: Feed<Record>,
    writer: ClaimWriter,
}

impl ClaimFeed {
    /// The stored claims, when they are first known and whenever they change. Cancel-safe.
    pub async fn next(&mut self) -> Arc<ClaimSet> {
        let records = self.feed.next().await;
        self.read(&records)
    }

    pub async fn next_or_error(&mut self) -> Result<Arc<ClaimSet>, ApiError> {
        let records = self.feed.next_or_error().await?;
        Ok(self.read(&records))
    }

    fn read(&self, records: &Snapshot<Record>) -> Arc<ClaimSet> {
        let claims = records.iter().next().map(|record| record.claims(self.writer.scope.uid()));
        let stored = Arc::new(claims.unwrap_or_default());
        self.writer.state.send_modify(|state| state.stored = Arc::clone(&stored));
        stored
    }
}

impl ClaimWriter {
    /// It writes for as long as the scope lasts.
    pub fn start(scope: &Scope, core: &Core) -> (Self, ClaimFeed) {
        let namespace = &*core.settings.claims_namespace;
        let writer = Self {
            scope: scope.clone(),
            api: ApiClient::new(scope.client(), REQUEST_TIMEOUT),
            namespace: namespace.to_owned(),
            state: watch::Sender::default(),
            permits: Arc::clone(&core.claim_writes),
        };
        scope.spawn(writer.clone().keep_stored());
        (writer.clone(), ClaimFeed { feed: scope.private_feed(namespace, LABEL, NAME_PREFIX), writer })
    }

    pub fn store(&self, claims: &ClaimSet) {
        let wanted = Some(Arc::new(record::storable(claims)));
        self.state.send_modify(|state| state.wanted = wanted);
    }

    /// Waits, for a bounded time, until the leader has stored the claims.
    pub async fn flush(&self) {
        if self.scope.leadership().is_leader() {
            timeout(SETTLE_TIMEOUT, self.wait_for(|state| state.unsaved().is_none())).await.ok();
        }
    }

    /// For a tenant that is being removed: its claims are kept, unless its namespace goes too.
    pub async fn finish(&self) {
        let has_claims = {
            let state = self.state.borrow();
            !state.stored.is_empty() || state.unsaved().is_some()
        };
        if !has_claims || !self.scope.leadership().is_leader() {
            return;
        }
        let path = format!("{NAMESPACES}/{}", self.scope.name());
        if let Ok(found) = timeout(SETTLE_TIMEOUT, self.api.get(&path)).await
            && let Ok(found) = tolerate(found, &[404])
            && found.as_ref().and_then(live_uid) != Some(self.scope.uid())
        {
            // A write that is under way may yet make the record.
            self.flush().await;
            self.store(&ClaimSet::new());
        }
        self.flush().await;
    }

    async fn wait_for(&self, holds: impl FnMut(&State) -> bool) {
        // This holds the sender, so the channel cannot close.
        drop(self.state.subscribe().wait_for(holds).await);
    }

    async fn keep_stored(self) {
        let (leadership, mut backoff) = (self.scope.leadership(), Backoff::default());
        loop {
            self.wait_for(|state| state.unsaved().is_some()).await;
            leadership.acquired().await;
            let permit = self.permits.acquire().await;
            let Some(wanted) = self.state.borrow().unsaved().filter(|_| leadership.is_leader()) else {
                continue;
            };
            // Boxed, so that an idle tenant's task stays small.
            let written = Box::pin(self.write(&wanted)).await;
            drop(permit);
            if let Err(error) = written {
                tracing::warn!(tenant = self.scope.name(), %error, "cannot store the claims on paths; retrying");
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            timeout(SETTLE_TIMEOUT, self.wait_for(|state| state.stored == wanted)).await.ok();
            sleep(PAUSE_PER_CLAIM * u32::try_from(wanted.len()).unwrap_or(u32::MAX)).await;
        }
    }

    async fn write(&self, claims: &ClaimSet) -> Result<(), ApiError> {
        let (api, tenant) = (&self.api, self.scope.name());
        let path = object_path("v1", "configmaps", &self.namespace, &format!("{NAME_PREFIX}{tenant}"));
        if claims.is_empty() {
            return tolerate(api.send(Method::DELETE, &path, None).await, &[404]).map(drop);
        }
        let object = record::config_map(tenant, self.scope.uid(), claims);
        let all = collection_path("v1", "configmaps", &self.namespace);
        if tolerate(api.send(Method::PATCH, &path, Some(&object)).await, &[404])?.is_some()
            || tolerate(api.send(Method::POST, &all, Some(&object)).await, &[404])?.is_some()
        {
            return Ok(());
        }
        // On one machine, the namespace is made with the first claim.
        let namespace =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}});
        tolerate(api.send(Method::POST, NAMESPACES, Some(&namespace)).await, &[409])?;
        api.send(Method::POST, &all, Some(&object)).await.map(drop)
    }
}

fn live_uid(namespace: &Value) -> Option<&str> {
    let metadata = &namespace["metadata"];
    metadata["uid"].as_str().filter(|_| metadata["deletionTimestamp"].is_null())
}

/// Deletes the records of namespaces that were deleted while they were not tenants. A cluster does that itself.
pub async fn prune_claims(api: &ApiClient, namespace: &str) -> Result<(), ApiError> {
    let all = collection_path("v1", "configmaps", namespace);
    // Records first, so that each one's namespace was made before the second list.
    let records = api.get(&format!("{all}?labelSelector={LABEL}")).await?;
    let namespaces = api.get(NAMESPACES).await?;
    let live: HashSet<_> =
        namespaces["items"].as_array().into_iter().flatten().filter_map(live_uid).collect();
    for record in records["items"].as_array().into_iter().flatten() {
        if record["data"]["namespaceUid"].as_str().is_some_and(|uid| !live.contains(uid)) {
            let metadata = &record["metadata"];
            let path =
                object_path("v1", "configmaps", namespace, metadata["name"].as_str().unwrap_or_default());
            let unchanged = json!({"preconditions": {"resourceVersion": metadata["resourceVersion"]}});
            tolerate(api.send(Method::DELETE, &path, Some(&unchanged)).await, &[404, 409])?;
        }
    }
    Ok(())
}
