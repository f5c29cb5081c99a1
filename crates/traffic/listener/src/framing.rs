//! Refuses requests that two parsers could read differently.

use std::net::Ipv6Addr;

use http::header::{HOST, TRANSFER_ENCODING};
use http::{Request, Version};

/// Why a request must not be served, beyond what hyper itself refuses.
pub(crate) fn refusal<B>(request: &Request<B>, declares_length: bool) -> Option<&'static str> {
    let headers = request.headers();
    let mut encodings = headers.get_all(TRANSFER_ENCODING).iter();
    if let Some(encoding) = encodings.next() {
        if declares_length {
            return Some("send either Content-Length or Transfer-Encoding, not both\n");
        }
        if encodings.next().is_some() || !encoding.as_bytes().eq_ignore_ascii_case(b"chunked") {
            return Some("the only supported Transfer-Encoding is chunked\n");
        }
    }
    let mut hosts = headers.get_all(HOST).iter();
    let host = hosts.next();
    if hosts.next().is_some() || host.is_none() && request.version() != Version::HTTP_10 {
        return Some("send exactly one Host header\n");
    }
    let is_valid = host.is_none_or(|host| host.to_str().is_ok_and(is_host))
        && request.uri().authority().is_none_or(|authority| is_host(authority.as_str()));
    (!is_valid).then_some("the host must be a name or an IP address, with an optional :port\n")
}

/// Stricter than `http::uri::Authority`, which allows user names, commas and any text as a port.
/// Functions build URLs from it.
fn is_host(text: &str) -> bool {
    let (name, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).unwrap_or((text, ""));
    let is_name = match name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte))
        }
    };
    is_name && (port.is_empty() || !port.starts_with('+') && port.parse::<u16>().is_ok())
}

const CONTENT_LENGTH: &[u8] = b"content-length:";

/// Looks for a Content-Length line in the raw head, because hyper drops that header from a chunked request.
///
/// A head that is pipelined behind an unfinished request is not seen. There hyper's own rule applies,
/// which RFC 9112 allows: the chunks decide, and the connection closes after the response.
#[derive(Default)]
pub(crate) struct HeadScan {
    column: usize,
    differs: bool,
    past_request_line: bool,
    finished: bool,
}

impl HeadScan {
    /// Whether these next bytes complete the name of a Content-Length header.
    pub fn finds_length(&mut self, bytes: &[u8]) -> bool {
        if self.finished {
            return false;
        }
        for &byte in bytes {
            match byte {
                b'\n' if self.column == 0 && self.past_request_line => {
                    self.finished = true;
                    return false;
                }
                b'\n' => {
                    self.past_request_line |= self.column > 0;
                    (self.column, self.differs) = (0, false);
                }
                _ if self.differs => {}
                b'\r' => {}
                _ => {
                    self.differs = CONTENT_LENGTH.get(self.column) != Some(&byte.to_ascii_lowercase());
                    self.column += 1;
                    if !self.differs && self.column == CONTENT_LENGTH.len() {
                        self.finished = true;
                        return true;
                    }
                }
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_header_wherever_the_head_is_split() {
        let cases: [(&[u8], bool); 4] = [
            (b"\r\nPOST / HTTP/1.1\r\nHost: a\r\nCONTENT-length: 1\r\n\r\n", true),
            (b"POST / HTTP/1.1\nContent-Length:1\n\n", true),
            (b"POST / HTTP/1.1\r\nX-Content-Length: 1\r\n\r\n", false),
            (b"POST / HTTP/1.1\r\nHost: a\r\n\r\nContent-Length: 1\r\n", false),
        ];
        for (head, expected) in cases {
            for size in 1..=head.len() {
                let mut scan = HeadScan::default();
                assert_eq!(head.chunks(size).any(|part| scan.finds_length(part)), expected);
            }
        }
    }
}
