//! From the bytes of a file to YAML trees that know their lines.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{
    Error, ExternalMessageSource, MessageFormatter, Spanned, UserMessageFormatter, granit_parser::ErrorKind,
};

pub(crate) enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
}

/// One document of a file.
pub(crate) struct Chunk {
    /// The lines of the file that come before `text`.
    pub lines_before: u64,
    pub text: String,
}

/// UTF-8, or UTF-16 with a byte order mark. The error is the line of the first bad byte.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, u64> {
    let utf16 = |unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => {
            String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).map_err(|_| 1)
        }
        _ => Err(1),
    };
    match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => {
            let valid = str::from_utf8(bytes).map_or_else(|error| error.valid_up_to(), str::len);
            let good = bytes.iter().position(|byte| *byte == 0).unwrap_or(valid).min(valid);
            if good < bytes.len() {
                return Err(bytes[..good].split(|byte| *byte == b'\n').count() as u64);
            }
            Ok(String::from_utf8_lossy(bytes).into_owned())
        }
    }
}

/// Splits at lines that start with `---`, as Fission does, so that one broken document hides no other.
pub(crate) fn split(text: &str) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    let mut chunk = Chunk { lines_before: 0, text: String::new() };
    for (index, line) in (0..).zip(text.replace("\r\n", "\n").split_terminator(['\n', '\r'])) {
        // Files that were joined with `cat` have byte order marks in the middle.
        let mut line = line.trim_start_matches('\u{feff}');
        if line.starts_with("---") {
            chunks.push(std::mem::replace(&mut chunk, Chunk { lines_before: index, text: String::new() }));
            line = line.trim_start_matches('-').trim_start();
        }
        if !line.starts_with("%YAML") {
            chunk.text.push_str(line);
        }
        chunk.text.push('\n');
    }
    chunks.push(chunk);
    chunks.retain(|chunk| {
        chunk.text.lines().map(str::trim).any(|line| !line.is_empty() && !line.starts_with('#'))
    });
    chunks
}

impl Chunk {
    /// The error is a line of the file and what is wrong there.
    pub fn parse(&self) -> Result<Spanned<Node>, (u64, String)> {
        let options = serde_saphyr::options! { legacy_octal_numbers: true, with_snippet: false };
        serde_saphyr::from_str_with_options(&self.text, options).map_err(|error| {
            let line = self.lines_before + error.location().map_or(1, |location| location.line().max(1));
            if is_too_complex(&error) {
                let cure = "split the document, nest it less deeply, or use fewer aliases";
                return (line, format!("is too large or too complex; {cure}"));
            }
            if let Some(index) = self.text.lines().position(|line| line.contains('\u{a0}')) {
                let message = "is not valid YAML: it has a no-break space; type a plain one";
                return (self.lines_before + index as u64 + 1, message.to_owned());
            }
            // Without the parser's own line count, which starts at this document.
            let cause = UserMessageFormatter.format_message(&error);
            (
                line,
                format!("is not valid YAML: {cause}; indent with spaces, and quote values with * : # or @"),
            )
        })
    }

    pub fn line<T>(&self, node: &Spanned<T>) -> u64 {
        self.lines_before + node.referenced.line().max(1)
    }

    /// A number or boolean as it was typed, so that `1.10` and `no` can stay text.
    pub fn spelling(&self, node: &Spanned<Node>) -> Option<&str> {
        let span = node.defined.span();
        let start = usize::try_from(span.byte_offset()?).ok()?;
        self.text.get(start..start.checked_add(usize::try_from(span.byte_len()?).ok()?)?)
    }
}

fn is_too_complex(error: &Error) -> bool {
    match error {
        Error::AliasError { error, .. } => is_too_complex(error),
        Error::ExternalMessage { source, .. } => matches!(
            source.as_ref(),
            ExternalMessageSource::Parser(error) if matches!(error.kind(), ErrorKind::RecursionLimitExceeded)
        ),
        Error::Budget { .. }
        | Error::AliasReplayCounterOverflow { .. }
        | Error::AliasReplayLimitExceeded { .. }
        | Error::AliasExpansionLimitExceeded { .. }
        | Error::AliasReplayStackDepthExceeded { .. } => true,
        _ => false,
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! visit_scalars {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Scalar(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    visit_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| access.next_element().transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| access.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Map)
    }
}
