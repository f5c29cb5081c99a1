//! The bodies of requests and responses.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use meitner_tenancy::BoxError;

pub type RequestBody = UnsyncBoxBody<Bytes, BoxError>;

/// `None` for an empty body, which so costs no allocation.
pub fn boxed_body<B>(body: B) -> Option<RequestBody>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    (!body.is_end_stream()).then(|| body.map_err(Into::into).boxed_unsync())
}

/// While an instance is still sending a response's body, the body holds the lease on that instance.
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
        Self { ready: Bytes::new(), stream: boxed_body(body) }
    }
}

impl From<Bytes> for Body {
    fn from(ready: Bytes) -> Self {
        Self { ready, stream: None }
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
