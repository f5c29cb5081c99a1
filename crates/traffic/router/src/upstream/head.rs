//! Reads a response's head. Instances run tenants' code, so framing that is in any doubt is refused.

use std::mem::MaybeUninit;

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use meitner_dispatch::is_hop_by_hop;

use super::{Decoder, Malformed};

const MAX_HEAD_BYTES: usize = 64 * 1024;
const MAX_FIELDS: usize = 128;
pub(super) const MAX_INTERIM_HEADS: u8 = 16;

pub(crate) struct Head {
    pub status: StatusCode,
    /// What the fields say; the method and the status may still rule a body out.
    pub body: Decoder,
    pub keep_alive: bool,
}

/// The items of a comma-separated field.
pub(crate) fn tokens(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii)
}

/// Takes a complete head off `received`, skipping interim ones, and adds its end-to-end fields to `headers`.
pub(super) fn parse(
    received: &mut BytesMut,
    headers: &mut HeaderMap,
    interim_left: &mut u8,
) -> Result<Option<Head>, Malformed> {
    while !received.is_empty() {
        let mut fields = [const { MaybeUninit::uninit() }; MAX_FIELDS];
        let mut response = httparse::Response::new(&mut []);
        let window = &received[..received.len().min(MAX_HEAD_BYTES)];
        let parser = httparse::ParserConfig::default();
        let length = match parser.parse_response_with_uninit_headers(&mut response, window, &mut fields) {
            Ok(httparse::Status::Complete(length)) => length,
            Ok(httparse::Status::Partial) if window.len() < MAX_HEAD_BYTES => break,
            Ok(httparse::Status::Partial) => return Err("its head is over 64 KiB"),
            Err(httparse::Error::TooManyHeaders) => return Err("it has over 128 headers"),
            Err(_) => return Err("its status line or a header cannot be read"),
        };
        let status = response.code.and_then(|code| StatusCode::from_u16(code).ok());
        let status = status.ok_or("its status is below 100")?;
        let head = (!status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS)
            .then(|| read_fields(status, &response, &window[..length], headers))
            .transpose()?;
        received.advance(length);
        if head.is_some() {
            return Ok(head);
        }
        *interim_left = interim_left.checked_sub(1).ok_or("it has over 16 interim responses")?;
    }
    Ok(None)
}

fn read_fields(
    status: StatusCode,
    response: &httparse::Response<'_, '_>,
    raw: &[u8],
    headers: &mut HeaderMap,
) -> Result<Head, Malformed> {
    const BAD_FIELD: Malformed = "a header cannot be read";
    // One copy that all values share.
    let copy = Bytes::copy_from_slice(raw);
    let (mut length, mut chunked) = (None, false);
    let (mut close, mut keep_alive, mut private) = (false, response.version == Some(1), Vec::new());
    for field in response.headers.iter() {
        let name = HeaderName::from_bytes(field.name.as_bytes()).map_err(|_| BAD_FIELD)?;
        if name == header::CONTENT_LENGTH {
            let digits = str::from_utf8(field.value).ok().filter(|text| !text.starts_with('+'));
            let stated =
                digits.and_then(|digits| digits.parse::<u64>().ok()).filter(|length| *length < 1 << 62);
            match length.replace(stated.ok_or("Content-Length is not a number")?) {
                None => {}
                earlier if earlier == stated => continue,
                _ => return Err("it states two lengths"),
            }
        } else if name == header::TRANSFER_ENCODING {
            if std::mem::replace(&mut chunked, true) || !field.value.eq_ignore_ascii_case(b"chunked") {
                return Err("its Transfer-Encoding is not just chunked");
            }
        } else if name == header::CONNECTION {
            for token in tokens(field.value) {
                if token.eq_ignore_ascii_case(b"close") {
                    close = true;
                } else if token.eq_ignore_ascii_case(b"keep-alive") {
                    keep_alive = true;
                } else {
                    private.extend(HeaderName::from_bytes(token));
                }
            }
        }
        if !is_hop_by_hop(name.as_str()) {
            let start = field.value.as_ptr().addr().saturating_sub(raw.as_ptr().addr());
            let value = copy.get(start..start + field.value.len()).map(|value| copy.slice_ref(value));
            let value = HeaderValue::from_maybe_shared(value.unwrap_or_default()).map_err(|_| BAD_FIELD)?;
            headers.try_append(name, value).map_err(|_| BAD_FIELD)?;
        }
    }
    private.iter().for_each(|name| drop(headers.remove(name)));
    let body = match (chunked, length) {
        (true, Some(_)) => return Err("it has both Content-Length and Transfer-Encoding"),
        (true, None) => Decoder::ChunkSize,
        (false, Some(length)) => Decoder::Length(length),
        (false, None) => Decoder::UntilClose,
    };
    Ok(Head { status, body, keep_alive: keep_alive && !close })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Option<(Head, HeaderMap)>, Malformed> {
        let mut headers = HeaderMap::new();
        Ok(parse(&mut text.into(), &mut headers, &mut { MAX_INTERIM_HEADS })?.map(|head| (head, headers)))
    }

    #[test]
    fn interim_heads_and_hop_by_hop_fields_are_dropped() {
        let text = "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nConnection: close, X-Mine\r\nX-Mine: 1\r\n\
                    Content-Length: 2\r\nContent-Length: 2\r\nEmpty:\r\nSet-Cookie: a\r\nSet-Cookie: b\r\n\r\n";
        let (head, headers) = read(text).unwrap().unwrap();
        assert_eq!((head.status.as_u16(), head.body, head.keep_alive), (200, Decoder::Length(2), false));
        let fields: Vec<_> = headers.iter().map(|(name, value)| format!("{name}={value:?}")).collect();
        assert_eq!(fields.len(), 4, "{fields:?}");
        assert_eq!(headers.get_all("set-cookie").iter().collect::<Vec<_>>(), ["a", "b"]);
        assert!(read(&text[..text.len() - 1]).unwrap().is_none());
        assert!(!read("HTTP/1.0 200 OK\r\n\r\n").unwrap().unwrap().0.keep_alive);
    }

    #[test]
    fn endless_interim_heads_are_refused() {
        assert!(read(&"HTTP/1.1 100 Continue\r\n\r\n".repeat(17)).is_err());
    }

    #[test]
    fn doubtful_framing_is_refused() {
        for fields in [
            "Content-Length: 1\r\nContent-Length: 2",
            "Content-Length: +1",
            "Content-Length: 18446744073709551615",
            "Content-Length: 1\r\nTransfer-Encoding: chunked",
            "Transfer-Encoding: gzip, chunked",
            "Content-Length : 1",
            &format!("Big: {}", "x".repeat(MAX_HEAD_BYTES)),
        ] {
            let result = read(&format!("HTTP/1.1 200 OK\r\n{fields}\r\n\r\n"));
            assert!(result.is_err(), "{fields:.60}");
        }
    }
}
