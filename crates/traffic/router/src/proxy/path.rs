//! The path that is matched, and the path that a function sees.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use crate::{PathKind, route::Route};

#[derive(Clone, Copy)]
pub(crate) enum Encoding {
    Decoded,
    AsSent,
}

impl Encoding {
    pub fn of(settings: &crate::Settings) -> Self {
        if settings.use_encoded_path { Self::AsSent } else { Self::Decoded }
    }

    pub fn for_matching(self, path: &str) -> Cow<'_, [u8]> {
        match self {
            Self::Decoded => percent_decode(path.as_bytes()).into(),
            Self::AsSent => path.as_bytes().into(),
        }
    }

    /// The path that the function gets, still encoded as it was sent.
    pub fn forwarded<'a>(self, route: &Route, sent: &'a str, matched: &[u8]) -> Cow<'a, str> {
        if route.template.kind() == PathKind::Exact {
            return "/".into();
        }
        // As on Fission, a prefix is trimmed as plain text, so one with variables stays on.
        let trimmed = !route.action.keep_prefix && matched.starts_with(route.path.as_bytes());
        if !trimmed || route.is_root() {
            return sent.into();
        }
        let slash = usize::from(matched.get(route.path.len()) == Some(&b'/'));
        let end =
            (0..route.path.len() + slash).fold(0, |at, _| match (self, sent.as_bytes().get(at..at + 3)) {
                (Self::Decoded, Some([b'%', high, low]))
                    if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() =>
                {
                    at + 3
                }
                _ => at + 1,
            });
        match end.checked_sub(1).and_then(|last| sent.get(last..)).filter(|rest| rest.starts_with('/')) {
            Some(rest) => rest.into(),
            None => format!("/{}", sent.get(end..).unwrap_or_default()).into(),
        }
    }
}

/// The start of the path `sent` that is missing from `forwarded`, without the slashes at its start.
pub(super) fn stripped<'a>(sent: &'a str, forwarded: &str) -> &'a str {
    let start = sent.strip_suffix(forwarded).unwrap_or_else(|| {
        // The function's first slash was not sent, or was sent encoded.
        let start = sent.strip_suffix(forwarded.get(1..).unwrap_or_default()).unwrap_or_default();
        start.strip_suffix("%2F").or_else(|| start.strip_suffix("%2f")).unwrap_or(start)
    });
    start.trim_start_matches(['/', '\\'])
}

/// Whether any environment server could take `path` for its own `/specialize` or `/v2/specialize`.
/// Servers differ in how they decode, fold case and clean paths, so all of those are assumed.
pub(crate) fn is_reserved(path: &str) -> bool {
    if !path.bytes().any(|byte| matches!(byte, b'z' | b'Z' | b'%')) {
        return false;
    }
    let mut plain = path.as_bytes().to_vec();
    for _ in 0..3 {
        if spells_specialize(&plain.to_ascii_lowercase()) {
            return true;
        }
        plain = percent_decode(&plain).collect();
    }
    false
}

fn spells_specialize(path: &[u8]) -> bool {
    let mut kept: Vec<&[u8]> = Vec::new();
    // A URL parser reads the first name of `//name/path` as a host.
    let hosts = usize::from(matches!(path, [_, b'/' | b'\\', ..]));
    path.split(|byte| b"/\\".contains(byte)).any(|segment| {
        match segment.split(|byte| b";?#\0".contains(byte)).next().unwrap_or_default().trim_ascii() {
            b"" | b"." => {}
            b".." => drop(kept.pop()),
            name => kept.push(name),
        }
        let reserved = |skip| matches!(kept.get(skip..), Some([b"specialize"] | [b"v2", b"specialize"]));
        reserved(0) || reserved(hosts)
    })
}

#[cfg(test)]
mod tests {
    use super::is_reserved;

    #[test]
    fn every_spelling_of_specialize_is_reserved() {
        for path in [
            "/specialize",
            "/v2/specialize/",
            "/V2/Speciali%5Ae",
            "//v2//./specialize",
            "/a/../specialize",
            "/a/%2e%2e/v2%2fspecialize",
            "/specialize/../a",
            "/%2573pecialize",
            "/v2\\specialize;x=1",
            "//host/specialize",
        ] {
            assert!(is_reserved(path), "{path}");
        }
        for path in ["/", "/specialized", "/docs/specialize", "/v2", "/v3/specialize", "/%"] {
            assert!(!is_reserved(path), "{path}");
        }
    }
}
