//! The socket as hyper sees it, noting in the connection's [`Activity`] when the caller keeps it waiting.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::task::{Context, Poll};

use futures::task::AtomicWaker;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use crate::activity::Activity;
use crate::framing::HeadScan;

pub(crate) type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub(crate) struct Transport {
    socket: Socket,
    activity: Arc<Activity>,
    scan: HeadScan,
    _alive: oneshot::Sender<()>,
}

impl Transport {
    /// The receiver resolves when the socket is dropped, wherever an upgrade has taken it.
    pub fn new(socket: Socket, activity: Arc<Activity>) -> (Self, oneshot::Receiver<()>) {
        let (alive, dropped) = oneshot::channel();
        (Self { socket, activity, scan: HeadScan::default(), _alive: alive }, dropped)
    }

    fn ensure_open(&self, waker: &AtomicWaker, cx: &Context<'_>) -> io::Result<()> {
        if self.activity.upgraded.load(Relaxed) {
            waker.register(cx.waker());
            if self.activity.closed.load(Acquire) {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
        }
        Ok(())
    }

    fn received(&mut self, bytes: &[u8]) {
        let activity = &self.activity;
        activity.received(bytes.len());
        if activity.between_requests() {
            if activity.begin(&activity.headers) {
                self.scan = HeadScan::default();
            }
            if self.scan.finds_length(bytes) {
                activity.declares_length.store(true, Relaxed);
            }
        }
    }

    fn send<T>(
        &mut self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut Socket>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        self.ensure_open(&self.activity.writer, cx)?;
        let outcome = operation(Pin::new(&mut self.socket), cx);
        if outcome.is_pending() {
            self.activity.begin(&self.activity.write);
        }
        outcome
    }

    fn progress<T>(&self, outcome: Poll<T>) -> Poll<T> {
        if outcome.is_ready() {
            self.activity.wrote();
        }
        outcome
    }
}

impl AsyncRead for Transport {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.ensure_open(&self.activity.reader, cx)?;
        let before = buf.filled().len();
        let outcome = Pin::new(&mut self.socket).poll_read(cx, buf);
        if let Some(bytes @ [_, ..]) = buf.filled().get(before..) {
            self.received(bytes);
        }
        outcome
    }
}

impl AsyncWrite for Transport {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let outcome = self.send(cx, |socket, cx| socket.poll_write(cx, buf));
        self.progress(outcome)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = self.send(cx, |socket, cx| socket.poll_write_vectored(cx, bufs));
        self.progress(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = self.send(cx, |socket, cx| socket.poll_flush(cx));
        // Flushing a plain socket does nothing, so it says nothing about the caller.
        if matches!(self.socket, Either::Left(_)) { outcome } else { self.progress(outcome) }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.send(cx, |socket, cx| socket.poll_shutdown(cx))
    }
}
