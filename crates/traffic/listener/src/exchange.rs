//! One request and its response, wrapped so that the connection knows when they begin and end.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use hyper::service::Service;
use pin_project_lite::pin_project;

use crate::activity::{Activity, BusyGuard};
use crate::framing;

/// A request's body. If the caller stalls while it is being read, the connection is closed.
pub struct RequestBody {
    incoming: Incoming,
    guard: Option<BusyGuard>,
}

impl RequestBody {
    fn release(&mut self) {
        if let Some(guard) = self.guard.take() {
            guard.end_request_body();
        }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        let frame = Pin::new(&mut self.incoming).poll_frame(cx);
        match (&frame, &self.guard) {
            (_, None) => {}
            (Poll::Pending, Some(guard)) => _ = guard.begin(&guard.request_body),
            (Poll::Ready(Some(Ok(_))), Some(guard)) if !self.incoming.is_end_stream() => {
                guard.request_body.clear();
            }
            (Poll::Ready(_), Some(_)) => self.release(),
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        self.release();
    }
}

pub(crate) struct Tracked<S> {
    pub service: S,
    pub activity: Arc<Activity>,
}

impl<S, B> Service<Request<Incoming>> for Tracked<S>
where
    S: Service<Request<RequestBody>, Response = Response<B>>,
{
    type Response = Response<ResponseBody<B>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let guard = Some(BusyGuard::new(&self.activity));
        self.activity.headers.clear();
        let declares_length = self.activity.declares_length.swap(false, Relaxed);
        if let Some(reason) = framing::refusal(&request, declares_length) {
            return ResponseFuture::Refused { reason };
        }
        let is_connect = request.method() == Method::CONNECT;
        let request = request.map(|incoming| {
            let guard = (!incoming.is_end_stream()).then(|| BusyGuard::new(&self.activity));
            RequestBody { incoming, guard }
        });
        ResponseFuture::Served { future: self.service.call(request), guard, is_connect }
    }
}

pin_project! {
    #[project = FutureProjection]
    pub(crate) enum ResponseFuture<F> {
        Served { #[pin] future: F, guard: Option<BusyGuard>, is_connect: bool },
        Refused { reason: &'static str },
    }
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
{
    type Output = Result<Response<ResponseBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(Ok(match self.project() {
            FutureProjection::Served { future, guard, is_connect } => {
                let mut response = ready!(future.poll(cx))?;
                if let Some(activity) = guard {
                    let status = response.status();
                    if status == StatusCode::SWITCHING_PROTOCOLS || *is_connect && status.is_success() {
                        activity.upgraded.store(true, Relaxed);
                    } else if activity.draining.load(Relaxed) {
                        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                    }
                }
                response.map(|body| ResponseBody::Served { body, guard: guard.take() })
            }
            FutureProjection::Refused { reason } => {
                let text = Some(Bytes::from_static(reason.as_bytes()));
                let mut response = Response::new(ResponseBody::Refused { text });
                *response.status_mut() = StatusCode::BAD_REQUEST;
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
                response
            }
        }))
    }
}

pin_project! {
    #[project = BodyProjection]
    pub(crate) enum ResponseBody<B> {
        Served { #[pin] body: B, guard: Option<BusyGuard> },
        Refused { text: Option<Bytes> },
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project() {
            BodyProjection::Served { body, .. } => body.poll_frame(cx),
            BodyProjection::Refused { text } => Poll::Ready(text.take().map(|text| Ok(Frame::data(text)))),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Served { body, .. } => body.is_end_stream(),
            Self::Refused { text } => text.is_none(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Served { body, .. } => body.size_hint(),
            Self::Refused { text } => SizeHint::with_exact(text.as_ref().map_or(0, |text| text.len() as u64)),
        }
    }
}
