//! The bodies of requests and responses.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};

use crate::BoxError;

pub type RequestBody = UnsyncBoxBody<Bytes, BoxError>;

/// `None` for an empty body, which so costs no allocation.
pub(crate) fn erase<B>(body: B) -> Option<RequestBody>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    (!body.is_end_stream()).then(|| body.map_err(Into::into).boxed_unsync())
}

/// A response's body. While an instance is still sending it, it holds the lease on that instance.
#[derive(Default)]
pub struct Body {
    ready: Bytes,
    stream: Option<RequestBody>,
}

impl Body {
    pub fn stream<B>(body: B) -> Self
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        Self { ready: Bytes::new(), stream: erase(body) }
    }
}

impl From<Bytes> for Body {
    fn from(ready: Bytes) -> Self {
        Self { ready, stream: None }
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Body").finish_non_exhaustive()
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(stream) = &mut self.stream {
            return Pin::new(stream).poll_frame(cx);
        }
        let data = std::mem::take(&mut self.ready);
        Poll::Ready((!data.is_empty()).then(|| Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.as_ref().map_or(self.ready.is_empty(), RequestBody::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.stream
            .as_ref()
            .map_or_else(|| SizeHint::with_exact(self.ready.len() as u64), RequestBody::size_hint)
    }
}

pub(crate) fn text(status: StatusCode, text: &'static str) -> Response<Body> {
    own_response(status, "text/plain; charset=utf-8", text.into())
}

pub(crate) fn json(status: StatusCode, value: &serde_json::Value) -> Response<Body> {
    own_response(status, "application/json", format!("{value}\n").into())
}

fn own_response(status: StatusCode, content_type: &'static str, content: Bytes) -> Response<Body> {
    let mut response = Response::new(content.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
