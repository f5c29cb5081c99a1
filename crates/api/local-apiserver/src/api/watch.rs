//! Watches. Each is a stream that its response polls, so it has no task and ends with its connection.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use futures::{StreamExt, stream};
use http::StatusCode;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until};

use super::view::View;
use super::{ApiRequest, json_response};
use crate::access::Principal;
use crate::error::ApiResult;
use crate::selector::Selector;
use crate::store::{Key, Subscription};

const BOOKMARK_PERIOD: Duration = Duration::from_secs(60);
const LONGEST_SECONDS: u64 = 3600;

struct Watch {
    subscription: Subscription,
    selector: Selector,
    view: View,
    principal: Principal,
    bookmarks: bool,
    next_bookmark: Instant,
    deadline: Instant,
    ended: bool,
    _slot: Option<OwnedSemaphorePermit>,
}

pub(super) async fn start(
    call: ApiRequest,
    key: Key,
    selector: Selector,
    slot: Option<OwnedSemaphorePermit>,
) -> ApiResult<Response> {
    let (query, view) = (&call.query, call.view(&key)?);
    let since = query.number("resourceVersion")?;
    let seconds = match query.number("timeoutSeconds")?.unsigned_abs() {
        0 => LONGEST_SECONDS,
        seconds => seconds.min(LONGEST_SECONDS),
    };
    let mark_end = query.flag("sendInitialEvents");
    let with_state = mark_end || (since == 0 && query.text("sendInitialEvents").is_empty());
    // Subscribed before the snapshot is read, so that nothing falls between the two.
    let mut subscription = call.shared.store.changes.subscribe(key.kind, &key.namespace);
    let snapshot = call.read(move |rows| {
        let (revision, mut events) = (rows.revision()?, Vec::new());
        if with_state {
            rows.scan(key.kind, &key.namespace, &selector, |_, body| {
                events.extend(event("ADDED", &view.one(body)?));
                Ok(())
            })?;
        }
        if mark_end {
            events.extend(event("BOOKMARK", &view.bookmark(revision, true)));
        }
        Ok((revision, events, selector))
    });
    let (revision, initial, selector) = snapshot.await?;
    subscription.cursor = if with_state || since == 0 { revision } else { since };
    let watch = Watch {
        subscription,
        selector,
        view,
        bookmarks: query.flag("allowWatchBookmarks"),
        principal: call.principal,
        next_bookmark: Instant::now() + BOOKMARK_PERIOD,
        deadline: Instant::now() + Duration::from_secs(seconds),
        ended: false,
        _slot: slot,
    };
    let initial = Some(initial).filter(|events| !events.is_empty());
    let later = stream::unfold(watch, async |mut watch| Some((watch.next().await?, watch)));
    let events = stream::iter(initial).chain(later).map(Ok::<_, Infallible>);
    Ok(json_response(StatusCode::OK, Body::from_stream(events)))
}

impl Watch {
    /// An error travels in the stream: kube-rs lists again after a 410 only if it arrives that way.
    async fn next(&mut self) -> Option<Vec<u8>> {
        if self.ended {
            return None;
        }
        self.next_event().await.unwrap_or_else(|error| {
            self.ended = true;
            Some(event("ERROR", error.status().to_string().as_bytes()))
        })
    }

    async fn next_event(&mut self) -> ApiResult<Option<Vec<u8>>> {
        loop {
            tokio::task::coop::consume_budget().await;
            let change = self.subscription.pull()?;
            self.principal.ensure_not_revoked()?;
            let now = Instant::now();
            if let Some(change) = change {
                let Some((what, body)) = change.seen_through(&self.selector) else { continue };
                self.ended = now >= self.deadline;
                return Ok(Some(event(what, &self.view.one(body)?)));
            }
            self.ended = now >= self.deadline || self.principal.closing.is_cancelled();
            if self.ended || now >= self.next_bookmark {
                self.next_bookmark = now + BOOKMARK_PERIOD;
                if self.bookmarks {
                    return Ok(Some(event("BOOKMARK", &self.view.bookmark(self.subscription.cursor, false))));
                } else if self.ended {
                    return Ok(None);
                }
            }
            tokio::select! {
                () = self.subscription.changed() => {}
                () = sleep_until(self.deadline.min(self.next_bookmark)) => {}
                () = self.principal.closing.cancelled() => {}
                () = self.principal.revoked() => {}
            }
        }
    }
}

fn event(what: &str, object: &[u8]) -> Vec<u8> {
    [br#"{"type":""#, what.as_bytes(), br#"","object":"#, object, b"}\n"].concat()
}
