//! Sends a request: its head, then its body as that arrives.

use std::{
    io::Write,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};
use http_body::Body;
use meitner_dispatch::Socket;
use tokio::io::AsyncWrite;

use super::ExchangeError;
use crate::{
    RequestBody,
    share::{Reservation, Share},
};

/// A request up to this size stays in memory, and so can be sent again.
const WINDOW: usize = 64 * 1024;
/// What `outgoing` can exceed its window by: a piece of the body, and the framing of two chunks.
const OVERHANG: usize = WINDOW + 32;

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
    /// How much of the body has come.
    received: u64,
    /// No more is read while `outgoing` holds this much.
    window: usize,
    /// For what `window` exceeds [`WINDOW`] by.
    memory: Vec<Reservation>,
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
        Self {
            outgoing: head,
            written: 0,
            from_start: true,
            body,
            frame: Bytes::new(),
            remaining,
            received: 0,
            window: WINDOW,
            memory: Vec::new(),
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

    pub fn has_whole_body(&self) -> bool {
        self.body.is_none()
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    /// `None` if the body's length is not known.
    pub fn remaining(&self) -> Option<u64> {
        self.remaining
    }

    /// Whether all that has come is sent, and the caller still owes some of the body.
    pub fn awaits_caller(&self) -> bool {
        self.body.is_some() && self.written == self.outgoing.len()
    }

    pub fn is_full(&self) -> bool {
        self.outgoing.len() >= self.window
    }

    /// Doubles the buffer until it is sent. False if it is `max` already, or the tenant has had its share.
    pub fn grow(&mut self, memory: &Arc<Share>, max: usize) -> bool {
        let Some(reservation) = (self.window < max).then(|| memory.take(self.window as u64)).flatten() else {
            return false;
        };
        self.memory.push(reservation);
        self.window *= 2;
        self.outgoing.reserve_exact((self.window + OVERHANG).saturating_sub(self.outgoing.len()));
        true
    }

    /// Sends what can be sent now, and arranges a wake-up for the rest.
    pub fn advance(&mut self, cx: &mut Context<'_>, socket: &mut Socket) -> Result<(), ExchangeError> {
        while !self.refused {
            self.fill(cx)?;
            let unsent = &self.outgoing[self.written..];
            if unsent.is_empty() {
                if self.body.is_none() && self.window > WINDOW {
                    self.discard_written();
                }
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

    fn discard_written(&mut self) {
        self.outgoing.clear();
        (self.written, self.from_start) = (0, false);
        if self.window > WINDOW {
            (self.outgoing, self.window, self.memory) = (Vec::new(), WINDOW, Vec::new());
        }
    }

    /// Reads as much of the body as has come and fits.
    pub fn fill(&mut self, cx: &mut Context<'_>) -> Result<(), ExchangeError> {
        while let Some(body) = &mut self.body {
            if self.outgoing.len() >= self.window {
                if self.written < self.outgoing.len() {
                    break;
                }
                self.discard_written();
                continue;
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
        self.received += piece.len() as u64;
        self.frame.advance(piece.len());
        if self.remaining == Some(0) && self.frame.is_empty() {
            self.body = None;
        }
        Ok(())
    }
}
