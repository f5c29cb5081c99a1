//! Sends a request: its head, then its body as that arrives.

use std::{
    io::Write,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};
use http_body::Body;
use meitner_dispatch::Socket;
use tokio::io::AsyncWrite;

use super::ExchangeError;
use crate::RequestBody;

/// A request up to this size stays in memory, and so can be sent again.
const WINDOW: usize = 64 * 1024;
/// A body up to this size leaves in one write with its head, which saves the instance a wake-up.
const SMALL_BODY: u64 = 8 * 1024;

pub(crate) struct Upload {
    outgoing: Vec<u8>,
    written: usize,
    /// Whether `outgoing` still starts with the request's first byte.
    from_start: bool,
    /// `None` once all of it is in `outgoing`.
    body: Option<RequestBody>,
    frame: Bytes,
    /// Of a body with a known length; otherwise it is sent in chunks.
    remaining: Option<u64>,
    coalesce: bool,
    /// The instance takes no more. It may have answered all the same.
    refused: bool,
}

impl Upload {
    /// `head` lacks the framing header and the blank line.
    pub fn new(mut head: Vec<u8>, body: Option<RequestBody>) -> Self {
        let remaining = body.as_ref().map_or(Some(0), |body| body.size_hint().exact());
        match remaining {
            _ if body.is_none() => {}
            Some(length) => drop(write!(head, "content-length: {length}\r\n")),
            None => head.extend_from_slice(b"transfer-encoding: chunked\r\n"),
        }
        head.extend_from_slice(b"\r\n");
        let coalesce = remaining.is_some_and(|length| length <= SMALL_BODY);
        Self {
            outgoing: head,
            written: 0,
            from_start: true,
            body,
            frame: Bytes::new(),
            remaining,
            coalesce,
            refused: false,
        }
    }

    pub fn can_restart(&self) -> bool {
        self.from_start
    }

    /// Begins, or begins again.
    pub fn restart(&mut self) {
        if self.from_start {
            (self.written, self.refused) = (0, false);
        }
    }

    pub fn nothing_sent(&self) -> bool {
        self.written == 0 && self.from_start
    }

    pub fn is_complete(&self) -> bool {
        self.body.is_none() && self.written == self.outgoing.len()
    }

    /// Whether the caller still owes some of the body.
    pub fn awaits_caller(&self) -> bool {
        self.body.is_some()
            && (self.written == self.outgoing.len() || self.coalesce && self.outgoing.len() < WINDOW)
    }

    /// Ready once there is something to send, which for a small body is when all of it has come.
    pub fn poll_sendable(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), ExchangeError>> {
        if self.coalesce {
            self.fill(cx)?;
        }
        if self.coalesce && self.awaits_caller() { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    /// Sends what can be sent now, and arranges a wake-up for the rest.
    pub fn advance(&mut self, cx: &mut Context<'_>, socket: &mut Socket) -> Result<(), ExchangeError> {
        while !self.refused {
            self.fill(cx)?;
            let unsent = &self.outgoing[self.written..];
            if unsent.is_empty() || self.awaits_caller() {
                break;
            }
            match Pin::new(&mut *socket).poll_write(cx, unsent) {
                Poll::Pending => break,
                Poll::Ready(Ok(count @ 1..)) => self.written += count,
                Poll::Ready(Err(error)) if self.nothing_sent() => return Err(error.into()),
                Poll::Ready(_) => self.refused = true,
            }
        }
        Ok(())
    }

    fn fill(&mut self, cx: &mut Context<'_>) -> Result<(), ExchangeError> {
        while let Some(body) = &mut self.body {
            if self.outgoing.len() >= WINDOW {
                if self.written < self.outgoing.len() {
                    break;
                }
                self.outgoing.clear();
                (self.written, self.from_start, self.coalesce) = (0, false, false);
            }
            if !self.frame.is_empty() {
                self.copy_from_frame()?;
                continue;
            }
            let next =
                if self.remaining == Some(0) { Poll::Ready(None) } else { Pin::new(body).poll_frame(cx) };
            match next {
                Poll::Pending => break,
                Poll::Ready(Some(frame)) => {
                    self.frame = frame.map_err(ExchangeError::RequestBody)?.into_data().unwrap_or_default();
                }
                Poll::Ready(None) => {
                    match self.remaining {
                        None => self.outgoing.extend_from_slice(b"0\r\n\r\n"),
                        Some(0) => {}
                        Some(_) => {
                            return Err(ExchangeError::RequestBody(
                                "it is shorter than its stated length".into(),
                            ));
                        }
                    }
                    self.body = None;
                }
            }
        }
        Ok(())
    }

    fn copy_from_frame(&mut self) -> Result<(), ExchangeError> {
        let piece = &self.frame[..self.frame.len().min(WINDOW)];
        if let Some(remaining) = &mut self.remaining {
            let too_long = || ExchangeError::RequestBody("it is longer than its stated length".into());
            *remaining = remaining.checked_sub(piece.len() as u64).ok_or_else(too_long)?;
            self.outgoing.extend_from_slice(piece);
        } else {
            write!(self.outgoing, "{:x}\r\n", piece.len())?;
            self.outgoing.extend_from_slice(piece);
            self.outgoing.extend_from_slice(b"\r\n");
        }
        self.frame.advance(piece.len());
        if self.remaining == Some(0) && self.frame.is_empty() {
            self.body = None;
        }
        Ok(())
    }
}
