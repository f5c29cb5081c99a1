//! The one list-and-watch loop. It works on raw JSON, so no object can make it fail.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::BytesMut;
use futures::stream::{self, BoxStream};
use http::Method;
use http_body_util::BodyExt;
use kube::{Client, client::Body, core::ApiResource};
use meitner_api_client::{ApiClient, collection_path};
use serde::Deserialize;
use serde_json::{json, value::RawValue};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};

use crate::{
    ApiError, Backoff, EventType,
    object::{Identity, RawObject},
    tasks::{Counted, Counter},
};

/// The server is asked to end each watch after this long. A connection that is idle for longer is dead.
const WATCH_SECONDS: std::ops::Range<u64> = 45..75;
const IDLE_GRACE: Duration = Duration::from_secs(10);
/// A watch that ends sooner than this, with no events, counts as a failure.
const STABLE_AFTER: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_EVENT_BYTES: usize = 32 << 20;
const LISTS_AT_ONCE: usize = 64;
/// A slow list gives up its permit, so that it delays no other tenant.
const LIST_PERMIT_TIMEOUT: Duration = Duration::from_secs(1);

/// Narrows a watch. A plain string converts to a label selector.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    /// A label selector such as `app=shop,tier!=db`; empty for any.
    pub labels: String,
    /// A field selector such as `metadata.name=token`; empty for any.
    pub fields: String,
}

impl From<&str> for Selector {
    fn from(labels: &str) -> Self {
        Self { labels: labels.to_owned(), ..Self::default() }
    }
}

pub(crate) type Change = (EventType, RawObject);

pub(crate) enum Step {
    /// The watch works. The first of these is the first full list. Empty when the watch has only recovered.
    Changes(Vec<Change>),
    /// The watch is broken for now, and will be retried.
    Failed(ApiError),
}

/// Opens watches, and counts them.
#[derive(Clone)]
pub(crate) struct Watches {
    pub client: ApiClient,
    pub open: Counter,
    pub retries: Counter,
    list_permits: Arc<Semaphore>,
}

impl Watches {
    pub fn new(client: Client) -> Self {
        let list_permits = Arc::new(Semaphore::new(LISTS_AT_ONCE));
        let client = ApiClient::new(client, REQUEST_TIMEOUT);
        Self { client, open: Counter::default(), retries: Counter::default(), list_permits }
    }

    /// A stream that never ends.
    pub fn start(
        &self,
        resource: &ApiResource,
        namespace: Option<&str>,
        selector: Selector,
    ) -> BoxStream<'static, Step> {
        let watch = ListWatch {
            _counted: self.open.hold(),
            watches: self.clone(),
            path: collection_path(&resource.api_version, &resource.plural, namespace.unwrap_or_default()),
            selector,
            known: HashMap::new(),
            version: None,
            connection: None,
            backoff: Backoff::new(Duration::from_millis(50), Duration::from_secs(15)),
            pause: None,
            failure: None,
        };
        Box::pin(stream::unfold(watch, |mut watch| async move { Some((watch.next().await, watch)) }))
    }
}

/// Namespace and name, to UID and resource version.
type Known = HashMap<(String, String), (String, String)>;

struct ListWatch {
    _counted: Counted,
    watches: Watches,
    path: String,
    selector: Selector,
    known: Known,
    /// Where the next watch resumes; `None` calls for a list.
    version: Option<String>,
    connection: Option<Connection>,
    backoff: Backoff,
    pause: Option<Duration>,
    failure: Option<ApiError>,
}

impl ListWatch {
    async fn next(&mut self) -> Step {
        loop {
            if let Some(pause) = self.pause.take() {
                sleep(pause).await;
            }
            match self.advance().await {
                Ok(None) => {}
                Ok(Some(changes)) => {
                    self.failure = None;
                    return Step::Changes(changes);
                }
                Err(error) => {
                    self.disconnect();
                    self.watches.retries.increment();
                    self.pause = Some(self.backoff.next_delay() + error.retry_after);
                    // The version is too old (410), or from the future of a restored server.
                    if matches!(error.code, Some(400 | 410 | 422 | 504)) {
                        self.version = None;
                    }
                    if !error.is(410) {
                        self.log(&error);
                        self.failure = Some(error.clone());
                        return Step::Failed(error);
                    }
                }
            }
        }
    }

    fn log(&self, error: &ApiError) {
        // A short run of 403 is normal while rights are being granted, and 404 is a kind that is not installed.
        let lasting = self.pause.is_some_and(|pause| pause > STABLE_AFTER);
        if lasting && !error.is(404) {
            tracing::warn!(path = self.path, error = ?error.to_string(), "cannot watch; retrying");
        } else {
            tracing::debug!(path = self.path, error = ?error.to_string(), "cannot watch; retrying");
        }
    }

    /// Returns whether the connection had lasted.
    fn disconnect(&mut self) -> bool {
        let stable = self.connection.take().is_some_and(|it| it.opened.elapsed() >= STABLE_AFTER);
        if stable {
            self.backoff.reset();
        }
        stable
    }

    async fn advance(&mut self) -> Result<Option<Vec<Change>>, ApiError> {
        if self.version.is_none() {
            return Box::pin(self.relist()).await.map(Some);
        }
        let Some(connection) = &mut self.connection else {
            self.connection = Some(Box::pin(self.connect()).await?);
            return Ok(self.failure.is_some().then(Vec::new));
        };
        match connection.next_line().await? {
            Some(line) => self.read_event(&line),
            None => {
                if !self.disconnect() {
                    self.pause = Some(self.backoff.next_delay());
                }
                Ok(None)
            }
        }
    }

    fn url(&self, parameters: &[(&str, &str)]) -> String {
        let selectors =
            [("labelSelector", &*self.selector.labels), ("fieldSelector", &*self.selector.fields)];
        let pairs = selectors.iter().chain(parameters).filter(|(_, value)| !value.is_empty());
        format!(
            "{}?{}",
            self.path,
            form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
        )
    }

    async fn connect(&mut self) -> Result<Connection, ApiError> {
        let seconds = fastrand::u64(WATCH_SECONDS);
        let url = self.url(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", self.version.as_deref().unwrap_or_default()),
            ("timeoutSeconds", &seconds.to_string()),
        ]);
        Ok(Connection {
            body: self.watches.client.stream(&url).await?,
            unread: BytesMut::new(),
            opened: Instant::now(),
            idle_timeout: Duration::from_secs(seconds) + IDLE_GRACE,
        })
    }

    async fn relist(&mut self) -> Result<Vec<Change>, ApiError> {
        let (objects, version) = {
            let permit = self.watches.list_permits.clone().acquire_owned().await;
            let mut list = std::pin::pin!(self.list());
            match timeout(LIST_PERMIT_TIMEOUT, &mut list).await {
                Ok(listed) => listed?,
                Err(_) => {
                    drop(permit);
                    list.await?
                }
            }
        };
        self.version = Some(version);
        let mut before = std::mem::take(&mut self.known);
        let mut changes = Vec::new();
        for object in objects {
            let key = (object.id.namespace.clone(), object.id.name.clone());
            if let Some(known) = before.remove(&key) {
                self.known.insert(key, known);
            }
            self.put(object, &mut changes);
        }
        changes.extend(before.into_iter().filter_map(|(key, known)| tombstone(key, known)));
        Ok(changes)
    }

    /// All pages or nothing: half a list would look like deletions.
    async fn list(&mut self) -> Result<(Vec<RawObject>, String), ApiError> {
        #[derive(Deserialize)]
        struct Page {
            metadata: PageMeta,
            items: Option<Vec<Box<RawValue>>>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct PageMeta {
            resource_version: String,
            r#continue: Option<String>,
        }
        let (mut objects, mut token) = (Vec::new(), String::new());
        loop {
            let url = self.url(&[("limit", "500"), ("continue", &token)]);
            let body = self.watches.client.send_raw(Method::GET, &url, None).await?;
            let page: Page = serde_json::from_slice(&body).map_err(|_| ApiError::malformed("list"))?;
            objects.extend(page.items.into_iter().flatten().filter_map(|json| self.identify(json)));
            match page.metadata.r#continue.filter(|next| !next.is_empty()) {
                Some(next) if next == token => return Err(ApiError::malformed("list")),
                Some(next) => token = next,
                None => return Ok((objects, page.metadata.resource_version)),
            }
        }
    }

    fn identify(&self, json: Box<RawValue>) -> Option<RawObject> {
        let object = RawObject::parse(json);
        if object.is_none() {
            tracing::warn!(path = self.path, "skipping an object whose metadata cannot be read");
        }
        object
    }

    fn read_event(&mut self, line: &[u8]) -> Result<Option<Vec<Change>>, ApiError> {
        #[derive(Deserialize)]
        struct Event {
            r#type: String,
            object: Box<RawValue>,
        }
        if line.trim_ascii().is_empty() {
            return Ok(None);
        }
        let Ok(event) = serde_json::from_slice::<Event>(line) else {
            self.version = None;
            return Err(ApiError::malformed("watch event"));
        };
        if event.r#type == "ERROR" {
            return Err(ApiError::from_status(None, event.object.get().as_bytes()));
        }
        let Some(object) = self.identify(event.object) else { return Ok(None) };
        self.version = Some(object.id.resource_version.clone()).filter(|version| !version.is_empty());
        if self.version.is_none() {
            return Err(ApiError::malformed("watch event"));
        }
        let mut changes = Vec::new();
        match &*event.r#type {
            "ADDED" | "MODIFIED" => self.put(object, &mut changes),
            "DELETED" => {
                let known = self.known.remove(&(object.id.namespace.clone(), object.id.name.clone()));
                changes.extend(known.map(|_| (EventType::Deleted, object)));
            }
            _ => {}
        }
        if changes.is_empty() {
            return Ok(None);
        }
        self.backoff.reset();
        Ok(Some(changes))
    }

    fn put(&mut self, object: RawObject, changes: &mut Vec<Change>) {
        let Identity { namespace, name, uid, resource_version } = object.id.clone();
        let key = (namespace, name);
        match self.known.insert(key.clone(), (uid, resource_version)) {
            None => changes.push((EventType::Added, object)),
            Some(old) if old.0 != object.id.uid => {
                changes.extend(tombstone(key, old));
                changes.push((EventType::Added, object));
            }
            Some(old) if old.1 != object.id.resource_version => changes.push((EventType::Modified, object)),
            Some(_) => {}
        }
    }
}

/// Stands for an object that was deleted while no watch was open.
fn tombstone((namespace, name): (String, String), (uid, version): (String, String)) -> Option<Change> {
    let json =
        json!({"metadata": {"namespace": namespace, "name": name, "uid": uid, "resourceVersion": version}});
    RawObject::parse(serde_json::value::to_raw_value(&json).ok()?).map(|object| (EventType::Deleted, object))
}

struct Connection {
    body: Body,
    unread: BytesMut,
    opened: Instant,
    idle_timeout: Duration,
}

impl Connection {
    /// `None` at the end of the stream. A last line that was cut short is sent again on resuming.
    async fn next_line(&mut self) -> Result<Option<BytesMut>, ApiError> {
        let mut searched = 0;
        loop {
            if let Some(at) = self.unread.iter().skip(searched).position(|byte| *byte == b'\n') {
                let line = self.unread.split_to(searched + at + 1);
                if self.unread.is_empty() {
                    // An idle watch keeps no buffer.
                    self.unread = BytesMut::new();
                }
                return Ok(Some(line));
            }
            searched = self.unread.len();
            if searched > MAX_EVENT_BYTES {
                return Err(ApiError {
                    code: Some(422),
                    ..ApiError::malformed("watch event: it is too large")
                });
            }
            let silent = |_| ApiError::other("the API server has gone silent");
            let Some(frame) = timeout(self.idle_timeout, self.body.frame()).await.map_err(silent)? else {
                return Ok(None);
            };
            if let Some(data) = frame.map_err(|error| ApiError::transport(&error))?.data_ref() {
                self.unread.extend_from_slice(data);
            }
        }
    }
}
