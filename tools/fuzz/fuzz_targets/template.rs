//! Input: a route template, and on a second line a request's path.

#![no_main]

use meitner_router::{PathKind, Template};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut lines = input.split(|byte| *byte == b'\n');
    let Ok(text) = str::from_utf8(lines.next().unwrap_or_default()) else { return };
    let path = lines.next().unwrap_or_default();
    for kind in [PathKind::Exact, PathKind::Prefix] {
        let Ok(template) = Template::parse(text, kind) else { continue };
        let captures = template.captures(path);
        assert_eq!(template.is_match(path), captures.is_some());
        if let Some(ranges) = captures {
            assert_eq!(ranges.len(), template.names().count());
            assert!(ranges.into_iter().all(|range| path.get(range).is_some()));
        }
        if template.names().count() == 0 {
            assert!(template.is_match(text.as_bytes()), "a literal template matches its own text");
        }
    }
});
