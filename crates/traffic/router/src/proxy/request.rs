//! Writes the head of the request that a function gets.

use std::io::Write;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, header, request::Parts};
use meitner_dispatch::is_hop_by_hop;

use super::{Call, CallSource, path::stripped};
use crate::{
    RequestBody, TraceContext,
    upstream::{Upload, tokens},
};

pub(crate) const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
pub(super) const REQUEST_ID: HeaderName = HeaderName::from_static("x-fission-request-id");

/// The caller's if it is fit to log, else a new UUID.
pub(super) fn request_id(headers: &HeaderMap) -> HeaderValue {
    let fit =
        |id: &&HeaderValue| (1..=192).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic);
    headers.get(REQUEST_ID).filter(fit).cloned().unwrap_or_else(|| {
        let mut bits = fastrand::u128(..);
        let mut draw = |digits: &[u8]| {
            let digit = digits[bits as usize % digits.len()];
            bits >>= 4;
            digit
        };
        let fill = |place: &u8| match place {
            b'x' => draw(b"0123456789abcdef"),
            b'y' => draw(b"89ab"),
            fixed => *fixed,
        };
        let uuid: Vec<u8> = b"xxxxxxxx-xxxx-4xxx-yxxx-xxxxxxxxxxxx".iter().map(fill).collect();
        HeaderValue::from_maybe_shared(Bytes::from(uuid)).expect("hex digits and dashes are a header value")
    })
}

/// Other protocols are not passed on: through h2c, a caller could reach any path of the instance.
pub(super) fn wants_websocket(headers: &HeaderMap) -> bool {
    headers
        .get(header::UPGRADE)
        .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
        && connection_names(headers, "upgrade")
}

fn connection_names(headers: &HeaderMap, name: &str) -> bool {
    let mut named = headers.get_all(header::CONNECTION).iter().flat_map(|value| tokens(value.as_bytes()));
    named.any(|token| token.eq_ignore_ascii_case(name.as_bytes()))
}

/// Writes a field whose value may hold any bytes. Control bytes are percent-encoded.
pub(crate) fn write_field(head: &mut Vec<u8>, name: &str, value: &[u8]) {
    push(head, &[name.as_bytes(), b": "]);
    for byte in value {
        if byte.is_ascii_control() {
            write!(head, "%{byte:02X}").ok();
        } else {
            head.push(*byte);
        }
    }
    head.extend_from_slice(b"\r\n");
}

#[inline]
fn push(head: &mut Vec<u8>, parts: &[&[u8]]) {
    parts.iter().for_each(|part| head.extend_from_slice(part));
}

/// What follows `x-<family>-`. WSGI servers take `_` for `-`, so that spelling counts too.
fn field_of<'a>(family: &str, name: &'a str) -> Option<&'a str> {
    name.strip_prefix('x')?.strip_prefix(['-', '_'])?.strip_prefix(family)?.strip_prefix(['-', '_'])
}

/// The `proto` that the first proxy put in a `Forwarded` field.
fn proto_parameter(forwarded: &[u8]) -> Option<&[u8]> {
    let first = str::from_utf8(tokens(forwarded).next()?).ok()?;
    let mut pairs = first.split(';').filter_map(|pair| pair.trim().split_once('='));
    pairs
        .find(|(name, _)| name.eq_ignore_ascii_case("proto"))
        .map(|(_, value)| value.trim_matches('"').as_bytes())
}

/// The listener has no TLS, so only a proxy in front can know of it. Some say `wss` for a WebSocket.
fn scheme(proto: Option<&[u8]>) -> &'static [u8] {
    let is_secure =
        proto.is_some_and(|it| it.eq_ignore_ascii_case(b"https") || it.eq_ignore_ascii_case(b"wss"));
    if is_secure { b"https" } else { b"http" }
}

/// What the router adds of its own.
pub(super) struct Additions<'a> {
    pub function_fields: &'a [u8],
    pub request_id: &'a HeaderValue,
    pub span: Option<TraceContext>,
    pub websocket: bool,
}

pub(super) fn upload(
    call: &Call<'_>,
    parts: &Parts,
    body: Option<RequestBody>,
    add: &Additions<'_>,
) -> Upload {
    let mut head = Vec::with_capacity(1000);
    push(&mut head, &[parts.method.as_str().as_bytes(), b" ", call.path.as_bytes()]);
    if let Some(query) = parts.uri.query() {
        push(&mut head, &[b"?", query.as_bytes()]);
    }
    let host = match call.source {
        CallSource::Public { host, .. } => host.as_bytes(),
        CallSource::InProcess => {
            parts.headers.get(header::HOST).map(HeaderValue::as_bytes).unwrap_or_default()
        }
    };
    push(&mut head, &[b" HTTP/1.1\r\nHost: ", if host.is_empty() { b"localhost" } else { host }, b"\r\n"]);

    let is_public = matches!(call.source, CallSource::Public { .. });
    let is_trusted = !matches!(call.source, CallSource::Public { peer_is_proxy: false, .. });
    let mut connection = parts.headers.get_all(header::CONNECTION).iter();
    let names_fields = connection.any(|value| !value.as_bytes().eq_ignore_ascii_case(b"keep-alive"));
    let (mut forwarded, mut forwarded_for) = (false, Vec::new());
    let (mut proto, mut forwarded_proto) = (None, None);
    for (name, value) in &parts.headers {
        let name = name.as_str();
        let passes = match name {
            "host" | "content-length" | "expect" | "x-forwarded-prefix" => false,
            "traceparent" => add.span.is_none(),
            _ if is_hop_by_hop(name) || names_fields && connection_names(&parts.headers, name) => false,
            _ if !is_trusted && (name == "forwarded" || field_of("forwarded", name).is_some()) => false,
            "x-forwarded-for" if is_public => {
                push(&mut forwarded_for, &[value.as_bytes(), b", "]);
                false
            }
            "x-forwarded-proto" => {
                proto = proto.or(tokens(value.as_bytes()).next());
                false
            }
            "forwarded" => {
                (forwarded, forwarded_proto) = (true, forwarded_proto.or(proto_parameter(value.as_bytes())));
                true
            }
            "x-forwarded-host" => {
                forwarded = true;
                true
            }
            // A WSGI server would join such a spelling to the real field.
            _ if field_of("forwarded", name).is_some() && name.contains('_') => false,
            _ => field_of("fission", name).is_none_or(|field| {
                !is_public && !["function", "full", "request"].iter().any(|own| field.starts_with(own))
            }),
        };
        if passes {
            push(&mut head, &[name.as_bytes(), b": ", value.as_bytes(), b"\r\n"]);
        }
    }

    let full_url = parts.uri.path_and_query().map_or("/", |target| target.as_str());
    push(&mut head, &[add.function_fields, b"X-Fission-Full-Url: ", full_url.as_bytes()]);
    push(&mut head, &[b"\r\nX-Fission-Request-Id: ", add.request_id.as_bytes(), b"\r\n"]);
    push(&mut head, &[b"X-Forwarded-Proto: ", scheme(proto.or(forwarded_proto)), b"\r\n"]);
    if let CallSource::Public { peer, template, matched, .. } = call.source {
        // With one slash only: a redirect to `//name/…` would lead to the host of that name.
        let prefix = stripped(parts.uri.path(), call.path);
        if !prefix.is_empty() {
            push(&mut head, &[b"X-Forwarded-Prefix: /", prefix.as_bytes(), b"\r\n"]);
        }
        push(&mut head, &[b"X-Forwarded-For: ", &forwarded_for, peer.as_bytes(), b"\r\n"]);
        if !forwarded {
            push(&mut head, &[b"Forwarded: host=", host, b";\r\nX-Forwarded-Host: ", host, b"\r\n"]);
        }
        let ranges = template.names().next().and_then(|_| template.captures(matched));
        for (name, range) in template.names().zip(ranges.into_iter().flatten()) {
            head.extend_from_slice(b"X-Fission-Params-");
            // Go's casing, for functions that look the name up as it is spelt.
            let cased = |(at, byte): (usize, u8)| {
                if at == 0 { byte.to_ascii_uppercase() } else { byte.to_ascii_lowercase() }
            };
            head.extend(name.bytes().enumerate().map(cased));
            write_field(&mut head, "", matched.get(range).unwrap_or_default());
        }
    }
    if let Some(span) = add.span {
        write!(head, "traceparent: {span}\r\n").ok();
    }
    if add.websocket {
        head.extend_from_slice(b"Connection: Upgrade\r\nUpgrade: websocket\r\n");
    }
    if body.is_none() && matches!(parts.method, Method::POST | Method::PUT | Method::PATCH) {
        head.extend_from_slice(b"Content-Length: 0\r\n");
    }
    Upload::new(head, body)
}
