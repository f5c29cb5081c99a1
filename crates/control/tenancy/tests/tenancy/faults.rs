//! A layer between a client and its API that breaks things on request.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, BodyStream, Full, StreamBody, combinators::UnsyncBoxBody};
use kube::{Client, client::Body};
use meitner_tenancy::BoxError;
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::CancellationToken;

pub type Answer = Response<UnsyncBoxBody<Bytes, BoxError>>;

pub fn answer(code: u16, body: String) -> Answer {
    let body = Full::from(body).map_err(BoxError::from).boxed_unsync();
    Response::builder().status(code).body(body).unwrap()
}

pub fn status(code: u16) -> Answer {
    answer(
        code,
        json!({"kind": "Status", "status": "Failure", "code": code, "message": "refused"}).to_string(),
    )
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Unreachable,
    Status(u16),
    /// 429 with this many seconds in `Retry-After`.
    Throttle(u32),
    /// 200 with this body.
    Body(&'static str),
    Hang,
}

#[derive(Clone, Default)]
pub struct Faults {
    state: Arc<Mutex<State>>,
    /// Each open watch holds a clone.
    open_watches: Arc<()>,
}

#[derive(Default)]
struct State {
    rules: Vec<(Vec<String>, Fault)>,
    requests: Vec<String>,
    cut: CancellationToken,
    muted: CancellationToken,
}

fn matches(request: &str, words: &[impl AsRef<str>]) -> bool {
    words.iter().all(|word| request.contains(word.as_ref()))
}

impl Faults {
    pub fn wrap(&self, inner: Client) -> Client {
        let faults = self.clone();
        Client::new(tower::service_fn(move |request| faults.clone().serve(inner.clone(), request)), "default")
    }

    /// Applies to each request whose method and URL contain all the words in `pattern`.
    pub fn inject(&self, pattern: &str, fault: Fault) {
        self.state.lock().rules.push((pattern.split_whitespace().map(str::to_owned).collect(), fault));
    }

    pub fn heal(&self) {
        self.state.lock().rules.clear();
    }

    pub fn cut_watches(&self) {
        std::mem::take(&mut self.state.lock().cut).cancel();
    }

    /// The open watches stay open, and never deliver anything again.
    pub fn mute_watches(&self) {
        std::mem::take(&mut self.state.lock().muted).cancel();
    }

    pub fn outage(&self) {
        self.inject("", Fault::Unreachable);
        self.cut_watches();
    }

    pub fn requests(&self, pattern: &str) -> usize {
        let words: Vec<_> = pattern.split_whitespace().collect();
        self.state.lock().requests.iter().filter(|request| matches(request, &words)).count()
    }

    pub fn open_watches(&self) -> usize {
        let counter = &self.open_watches;
        Arc::strong_count(counter) - Arc::strong_count(&self.state)
    }

    async fn serve(self, inner: Client, request: Request<Body>) -> Result<Answer, BoxError> {
        let line = format!("{} {}", request.method(), request.uri());
        let (fault, cut, muted) = {
            let mut state = self.state.lock();
            state.requests.push(line.clone());
            let fault = state.rules.iter().find(|(words, _)| matches(&line, words)).map(|(_, fault)| *fault);
            (fault, state.cut.clone(), state.muted.clone())
        };
        match fault {
            None => {}
            Some(Fault::Unreachable) => return Err("connection refused".into()),
            Some(Fault::Status(code)) => return Ok(status(code)),
            Some(Fault::Body(body)) => return Ok(answer(200, body.to_owned())),
            Some(Fault::Hang) => std::future::pending().await,
            Some(Fault::Throttle(seconds)) => {
                let mut answer = status(429);
                answer.headers_mut().insert("retry-after", seconds.into());
                return Ok(answer);
            }
        }
        let response = inner.send(request).await?.map(|body| body.map_err(BoxError::from).boxed_unsync());
        if !line.contains("watch=true") {
            return Ok(response);
        }
        Ok(response.map(|body| {
            let state = (BodyStream::new(body), cut, muted, self.open_watches.clone());
            let frames = stream::unfold(state, |(mut frames, cut, muted, open)| async move {
                let frame = tokio::select! {
                    biased;
                    () = cut.cancelled() => Err("connection reset".into()),
                    () = muted.cancelled() => std::future::pending().await,
                    frame = frames.next() => frame?,
                };
                Some((frame, (frames, cut, muted, open)))
            });
            StreamBody::new(frames).boxed_unsync()
        }))
    }
}
