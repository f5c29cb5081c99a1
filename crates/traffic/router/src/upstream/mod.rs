//! An HTTP/1.1 client that runs inside its caller's poll: no task, channel or header map on the way out.

mod decoder;
mod head;
#[cfg(test)]
mod properties;
mod upload;

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
pub(crate) use decoder::Decoder;
use decoder::Step;
pub(crate) use head::{Head, tokens};
use http::HeaderMap;
use meitner_dispatch::Connection;
pub(crate) use upload::Upload;

const SMALL_READ: usize = 4 * 1024;
const LARGE_READ: usize = 64 * 1024;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ExchangeError {
    #[error("the request's body could not be read: {0}")]
    RequestBody(crate::BoxError),
    #[error("the instance closed the connection before its answer was complete")]
    Closed,
    #[error("the connection to the instance failed: {0}")]
    Io(#[from] io::Error),
    #[error("the instance's answer is not valid HTTP: {0}")]
    Malformed(Malformed),
}

/// What is wrong with a response.
type Malformed = &'static str;

/// One request and its response on one connection. Both directions advance on every poll.
pub(crate) struct Exchange {
    pub connection: Connection,
    pub upload: Upload,
    /// Whether any byte of an answer came.
    pub response_started: bool,
    read_size: usize,
    interim_left: u8,
}

impl Exchange {
    pub fn new(connection: Connection, upload: Upload) -> Self {
        Self {
            connection,
            upload,
            response_started: false,
            read_size: SMALL_READ,
            interim_left: head::MAX_INTERIM_HEADS,
        }
    }

    /// Reads up to the final response head, whose fields go to `headers`.
    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        headers: &mut HeaderMap,
    ) -> Poll<Result<Head, ExchangeError>> {
        self.upload.advance(cx, &mut self.connection.socket)?;
        loop {
            let parsed = head::parse(&mut self.connection.received, headers, &mut self.interim_left);
            if let Some(head) = parsed.map_err(ExchangeError::Malformed)? {
                return Poll::Ready(Ok(head));
            }
            if ready!(self.poll_receive(cx))? == 0 {
                return Poll::Ready(Err(ExchangeError::Closed));
            }
        }
    }

    pub fn poll_data(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut Decoder,
    ) -> Poll<Result<Option<Bytes>, ExchangeError>> {
        self.upload.advance(cx, &mut self.connection.socket)?;
        loop {
            match body.step(&mut self.connection.received).map_err(ExchangeError::Malformed)? {
                Step::Data(data) => return Poll::Ready(Ok(Some(data))),
                Step::End => return Poll::Ready(Ok(None)),
                Step::NeedMore if ready!(self.poll_receive(cx))? > 0 => {}
                Step::NeedMore if *body == Decoder::UntilClose => return Poll::Ready(Ok(None)),
                Step::NeedMore => return Poll::Ready(Err(ExchangeError::Closed)),
            }
        }
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let Connection { socket, received, .. } = &mut self.connection;
        received.reserve(self.read_size);
        let count = ready!(tokio_util::io::poll_read_buf(Pin::new(socket), cx, received))?;
        self.response_started |= count > 0;
        if count >= SMALL_READ {
            self.read_size = LARGE_READ;
        }
        Poll::Ready(Ok(count))
    }

    /// The connection, if nothing of this exchange is left on it. Call it after the response's end.
    pub fn into_idle(self) -> Option<Connection> {
        let mut connection = self.connection;
        let clean = self.upload.is_complete() && connection.received.is_empty();
        if self.read_size > SMALL_READ {
            connection.received = Default::default();
        }
        clean.then_some(connection)
    }
}
