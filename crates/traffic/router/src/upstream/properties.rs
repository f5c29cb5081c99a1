//! What must hold for any bytes that an instance sends. The fuzz target `response` includes this file too.

use std::{
    io,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
};

use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use http::{HeaderMap, Request, StatusCode, header};
use http_body_util::{BodyExt, Empty};
use hyper::rt::{Read, ReadBufCursor, Write};

use super::{
    Malformed,
    decoder::{Decoder, Step},
    head,
};

#[derive(Debug, Default, PartialEq)]
struct Parsed {
    head: Option<(StatusCode, HeaderMap)>,
    keep_alive: bool,
    body: Vec<u8>,
    /// If the response ended, how many bytes came after it.
    left_over: Option<usize>,
}

/// Checks `wire` whole, and in pieces of the sizes in `splits`, repeated. True if both parsers accept it.
pub fn check(wire: &[u8], splits: &[u8]) -> bool {
    let (mut whole, mut split) = (Parsed::default(), Parsed::default());
    let result = parse(wire, std::iter::empty(), &mut whole);
    assert_eq!(parse(wire, splits.iter().cycle().map(|size| usize::from(*size) + 1), &mut split), result);
    assert_eq!(split, whole, "the result depends on how the bytes arrive");

    let Some((status, headers)) = &whole.head else { return false };
    assert!(!headers.keys().any(|name| meitner_dispatch::is_hop_by_hop(name.as_str())));
    assert!(headers.get_all(header::CONTENT_LENGTH).iter().count() <= 1);
    let (Some(_), Some((theirs, body))) = (whole.left_over, parse_with_hyper(wire)) else { return false };
    assert_eq!((*status, &whole.body[..]), (theirs.status, &body[..]));
    let connection = theirs.headers.get_all(header::CONNECTION);
    let named: Vec<_> = connection.iter().flat_map(|value| head::tokens(value.as_bytes())).collect();
    let mut expected = HeaderMap::new();
    for (name, value) in &theirs.headers {
        let is_named = named.iter().any(|token| token.eq_ignore_ascii_case(name.as_ref()));
        let is_repeated_length = name == header::CONTENT_LENGTH && expected.contains_key(name);
        if !(meitner_dispatch::is_hop_by_hop(name.as_str())
            || is_named && name != "close"
            || is_repeated_length)
        {
            expected.append(name, value.clone());
        }
    }
    assert_eq!(*headers, expected);
    true
}

/// As the proxy reads the response to a GET, on a connection that closes after `wire`.
fn parse(mut wire: &[u8], mut sizes: impl Iterator<Item = usize>, out: &mut Parsed) -> Result<(), Malformed> {
    let mut receive = |received: &mut BytesMut, wire: &mut &[u8]| {
        let (piece, rest) = wire.split_at(sizes.next().unwrap_or(usize::MAX).min(wire.len()));
        received.extend_from_slice(piece);
        *wire = rest;
        !piece.is_empty()
    };
    let (mut received, mut headers, mut interim_left) =
        (BytesMut::new(), HeaderMap::new(), head::MAX_INTERIM_HEADS);
    let head = loop {
        match head::parse(&mut received, &mut headers, &mut interim_left)? {
            Some(head) => break head,
            None if receive(&mut received, &mut wire) => {}
            None => return Ok(()),
        }
    };
    (out.head, out.keep_alive) = (Some((head.status, headers)), head.keep_alive);
    let mut decoder = if matches!(head.status.as_u16(), 101 | 204 | 304) { Decoder::DONE } else { head.body };
    loop {
        match decoder.step(&mut received)? {
            Step::Data(data) => out.body.extend_from_slice(&data),
            Step::NeedMore if receive(&mut received, &mut wire) => {}
            Step::NeedMore if decoder != Decoder::UntilClose => return Ok(()),
            Step::NeedMore | Step::End => break,
        }
    }
    out.left_over = Some(received.len() + wire.len());
    Ok(())
}

fn parse_with_hyper(wire: &[u8]) -> Option<(http::response::Parts, Bytes)> {
    let handshake = hyper::client::conn::http1::handshake(Replay { wire, was_asked: false });
    let (mut sender, connection) = handshake.now_or_never()?.ok()?;
    let response = sender.send_request(Request::new(Empty::<Bytes>::new()));
    let mut response = pin!(async {
        let (head, body) = response.await.ok()?.into_parts();
        Some((head, body.collect().await.ok()?.to_bytes()))
    });
    let (mut connection, mut cx) = (pin!(connection.fuse()), Context::from_waker(Waker::noop()));
    // Each round passes on at least one chunk.
    (0..wire.len()).find_map(|_| {
        _ = connection.as_mut().poll(&mut cx);
        if let Poll::Ready(result) = response.as_mut().poll(&mut cx) { Some(result) } else { None }
    })?
}

/// A connection that answers any request with `wire`, and closes.
struct Replay<'a> {
    wire: &'a [u8],
    was_asked: bool,
}

impl Read for Replay<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        mut into: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.was_asked {
            return Poll::Pending;
        }
        let (piece, rest) = self.wire.split_at(into.remaining().min(self.wire.len()));
        into.put_slice(piece);
        self.wire = rest;
        Poll::Ready(Ok(()))
    }
}

impl Write for Replay<'_> {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.was_asked = true;
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[test]
fn mutated_responses_parse_alike_in_any_split_and_as_in_hyper() {
    const RESPONSES: [&str; 4] = [
        "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nContent-Length: 5\r\nA: b\r\nA:\r\n\r\nhelloHTTP",
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 304 Same\r\nConnection: close, X-A\r\nX-A: 1\r\nX-B: 2\r\n\r\n",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3;a=b\r\nabc\r\nA\r\n0123456789\r\n0\r\nT: x\r\n\r\n",
        "HTTP/1.0 500 Oops\r\nConnection: keep-alive\r\n\r\nuntil close",
    ];
    const TOKENS: [&str; 14] =
        ["", "\r", "\n", "\r\n", " ", "\t", ",", ";", ":", "0", "1", "\0", "é", "Content-Length: 3\r\n"];
    assert!(RESPONSES.iter().all(|response| check(response.as_bytes(), &[0])));
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for response in RESPONSES.iter().cycle().take(4000) {
        let mut wire = response.as_bytes().to_vec();
        for _ in 0..random.usize(1..=3) {
            let at = random.usize(..wire.len());
            wire.splice(at..at + random.usize(0..=1), TOKENS[random.usize(..TOKENS.len())].bytes());
        }
        accepted += usize::from(check(&wire, &[random.u8(..4), random.u8(..40)]));
    }
    assert!(accepted > 400, "only {accepted} were compared with hyper");
}
