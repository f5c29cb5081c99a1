//! Route templates: literal text with `{name}` and `{name:regex}` variables.

use std::{cmp::Reverse, ops::Range};

use regex::bytes::{Regex, RegexBuilder};

use super::{
    automaton::{Automaton, PathShares},
    go_syntax::from_go_syntax,
};

const MAX_TEMPLATE_BYTES: usize = 1024;
const MAX_VARIABLES: usize = 32;
const MAX_COMPILED_BYTES: usize = 128 * 1024;
/// A regex counts as the first of these that it fits in.
const SIZE_CLASSES: [usize; 4] = [2 * 1024, 8 * 1024, 32 * 1024, MAX_COMPILED_BYTES];
/// A regex's size times a path's length, which the work of running it is in proportion to.
const MAX_REGEX_WORK: usize = 128 << 20;
/// For all routes of a tenant. They are tried in turn, also for other tenants' callers on the shared address.
pub(crate) const MAX_SCAN_WEIGHT: usize = 200;
/// Of a regex without an exact automaton, so that few such run for one request.
const SLOW_REGEX_WEIGHT: usize = 50;
/// Those of a tenant share the work, and each may run twice: in the shared table, and then in its tenant's.
const MAX_SLOW_REGEX_WORK: usize = MAX_REGEX_WORK / (MAX_SCAN_WEIGHT / SLOW_REGEX_WEIGHT) / 2;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TemplateError {
    #[error("the path must start with /")]
    NotAbsolute,
    #[error("the path is too long: use at most {MAX_TEMPLATE_BYTES} bytes and {MAX_VARIABLES} variables")]
    TooLong,
    #[error("the braces do not pair up: write a variable as {{name}} or {{name:regex}}")]
    UnbalancedBraces,
    #[error("{0:?} cannot name a variable: use letters, digits and _")]
    BadName(String),
    #[error("the variable {0:?} appears twice: rename one")]
    RepeatedName(String),
    #[error("the variable {0:?} has an empty pattern: remove the colon or add a regex")]
    EmptyPattern(String),
    #[error("the regex compiles to more than {MAX_COMPILED_BYTES} bytes: use smaller repeat counts")]
    RegexTooBig,
    #[error("the regex is invalid: {0}")]
    BadRegex(String),
    #[error(
        "a tenant may have {MAX_SCAN_WEIGHT} routes with a regex or over 10 segments, a very complex regex counts as {SLOW_REGEX_WEIGHT}, and this one as at least {0}: use fewer, plain {{name}} segments"
    )]
    OverWeight(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PathKind {
    Exact,
    Prefix,
}

/// What stands between two slashes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Segment {
    Literal(Box<str>),
    /// Any text but none.
    Any,
}

enum Piece<'a> {
    Text(&'a str),
    Variable { name: &'a str, pattern: Option<&'a str> },
}

/// Of two templates that match a path, the lesser wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Precedence {
    /// As on Fission, whole paths are all equal, whatever their variables.
    Whole,
    /// A prefix, or the whole path that takes all paths. The counts leave a closing catch-all out.
    Open { text: Reverse<usize>, variables: Reverse<usize>, patterns: Reverse<usize>, kind: PathKind },
}

impl Precedence {
    fn of(pieces: &[Piece<'_>], kind: PathKind) -> Self {
        let takes_all = matches!(
            pieces,
            [Piece::Text("/"), Piece::Variable { pattern: Some(".*" | ".+"), .. }, Piece::Text("")]
        );
        // Any other ranking would hand some whole path's requests to a route that is no more specific.
        if kind == PathKind::Exact && !takes_all {
            return Self::Whole;
        }
        let pieces = match pieces {
            [before @ .., Piece::Variable { pattern: Some(pattern), .. }, Piece::Text("")]
                if is_catch_all(pattern) =>
            {
                before
            }
            _ => pieces,
        };
        let (mut text, mut variables, mut patterns) = (0, 0, 0);
        for piece in pieces {
            match piece {
                Piece::Text(literal) => text += literal.len(),
                Piece::Variable { pattern, .. } => {
                    variables += 1;
                    patterns += usize::from(pattern.is_some());
                }
            }
        }
        Self::Open { text: Reverse(text), variables: Reverse(variables), patterns: Reverse(patterns), kind }
    }
}

/// Whether a pattern takes the rest of an ordinary path, as `.*` and `[a-z/]+` do.
fn is_catch_all(pattern: &str) -> bool {
    let whole = compile_variable(pattern);
    whole.is_ok_and(|whole| whole.is_match(b"a/b/c/d"))
}

/// What it matches depends on no other route. Else a tenant could widen an old claim by deleting one.
#[derive(Debug)]
struct Pattern {
    regex: Regex,
    /// If it is exact, only the route that wins runs its regex, to find the variables.
    automaton: Automaton,
    /// Longer paths do not match.
    max_path_bytes: usize,
}

impl Pattern {
    fn new(source: &str, regex: Regex, size: usize) -> Self {
        let automaton = Automaton::new(source);
        let work = if automaton.is_exact { MAX_REGEX_WORK } else { MAX_SLOW_REGEX_WORK };
        Self { regex, automaton, max_path_bytes: work / size }
    }

    fn scan_weight(&self) -> usize {
        if self.automaton.is_exact { 1 } else { SLOW_REGEX_WEIGHT }
    }

    fn is_match(&self, path: &[u8]) -> bool {
        path.len() <= self.max_path_bytes
            && self.automaton.is_match(path)
            && (self.automaton.is_exact || self.regex.is_match(path))
    }
}

#[derive(Debug)]
pub struct Template {
    precedence: Precedence,
    kind: PathKind,
    /// The template without its variables' names. Equal shapes match the same paths.
    shape: Box<str>,
    names: Box<[Box<str>]>,
    /// What every matching path starts with. Without `pattern`, these decide alone.
    segments: Box<[Segment]>,
    pattern: Option<Box<Pattern>>,
    scan_weight: usize,
    /// Of a regex that no literal segment comes before.
    shares: Option<Box<PathShares>>,
    takes_every_path: bool,
    /// Stands for all paths that it matches.
    typical_path: Box<[u8]>,
}

impl Template {
    pub fn parse(text: &str, kind: PathKind) -> Result<Self, TemplateError> {
        Self::parse_within(text, kind, MAX_SCAN_WEIGHT)
    }

    /// Stops as soon as it is clear that the [weight](Self::scan_weight) is over `room`.
    pub(crate) fn parse_within(text: &str, kind: PathKind, room: usize) -> Result<Self, TemplateError> {
        if !text.starts_with('/') {
            return Err(TemplateError::NotAbsolute);
        }
        if text.len() > MAX_TEMPLATE_BYTES {
            return Err(TemplateError::TooLong);
        }
        let pieces = split(text)?;
        let (mut names, mut shape) = (Vec::<Box<str>>::new(), String::new());
        for piece in &pieces {
            match *piece {
                Piece::Text(text) => shape += text,
                Piece::Variable { name, pattern } => {
                    // Names become header names, which ignore case.
                    if names.iter().any(|known| known.eq_ignore_ascii_case(name)) {
                        return Err(TemplateError::RepeatedName(name.into()));
                    }
                    names.push(name.into());
                    shape += &pattern.map_or("{}".into(), |pattern| format!("{{:{pattern}}}"));
                }
            }
        }
        if names.len() > MAX_VARIABLES {
            return Err(TemplateError::TooLong);
        }
        let (segments, decisive) = leading_segments(&shape, kind);
        let fit = |weight| if weight > room { Err(TemplateError::OverWeight(weight)) } else { Ok(weight) };
        let least_weight = fit(usize::from(!decisive || segments.len() > super::index::MAX_DEPTH))?;
        let pattern = (!decisive).then(|| compile_pieces(&pieces, kind, text.ends_with('/'))).transpose()?;
        let scan_weight = fit(pattern.as_ref().map_or(least_weight, Pattern::scan_weight))?;
        let is_open = segments.iter().all(|segment| *segment == Segment::Any);
        let shares = pattern.as_ref().filter(|_| is_open).map(|it| Box::new(it.automaton.path_shares()));
        let takes_every_path =
            is_open && shares.as_deref().map_or(kind == PathKind::Prefix, PathShares::is_most);
        Ok(Self {
            precedence: Precedence::of(&pieces, kind),
            kind,
            shape: shape.into(),
            names: names.into(),
            segments: segments.into(),
            scan_weight,
            shares,
            takes_every_path,
            typical_path: typical_path(&pieces, kind, pattern.as_ref()),
            pattern: pattern.map(Box::new),
        })
    }

    /// Whether it matches paths whatever their text and depth, as the prefixes `/` and `/{name}` do.
    pub(crate) fn takes_every_path(&self) -> bool {
        self.takes_every_path
    }

    pub(crate) fn shares(&self) -> Option<&PathShares> {
        self.shares.as_deref()
    }

    /// For one that takes every path together with others.
    pub(crate) fn count_as_taking_every_path(&mut self) {
        self.takes_every_path = true;
    }

    /// Whether it matches one path alone.
    pub(crate) fn is_literal(&self) -> bool {
        self.kind == PathKind::Exact && self.names.is_empty()
    }

    pub(crate) fn shape(&self) -> &str {
        &self.shape
    }

    pub(crate) fn typical_path(&self) -> &[u8] {
        &self.typical_path
    }

    pub fn kind(&self) -> PathKind {
        self.kind
    }

    pub(crate) fn precedence(&self) -> Precedence {
        self.precedence
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(AsRef::as_ref)
    }

    /// The first segment of all paths that it matches, if they have the same.
    pub(crate) fn first_segment(&self) -> Option<&str> {
        match self.segments.first()? {
            Segment::Literal(text) => Some(text),
            Segment::Any => None,
        }
    }

    pub(crate) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// What it counts towards [`MAX_SCAN_WEIGHT`]; 0 if the index can single it out.
    pub(crate) fn scan_weight(&self) -> usize {
        self.scan_weight
    }

    pub(crate) fn same_shape(&self, other: &Self) -> bool {
        self.kind == other.kind && self.shape == other.shape
    }

    pub fn is_match(&self, path: &[u8]) -> bool {
        match &self.pattern {
            Some(pattern) => pattern.is_match(path),
            None => self.walk(path, |_| ()),
        }
    }

    /// Where each variable lies in `path`, in the order of [`Self::names`].
    pub fn captures(&self, path: &[u8]) -> Option<Vec<Range<usize>>> {
        let Some(pattern) = &self.pattern else {
            let mut ranges = Vec::new();
            return self.walk(path, |range| ranges.push(range)).then_some(ranges);
        };
        let found = (path.len() <= pattern.max_path_bytes).then(|| pattern.regex.captures(path))??;
        let range = |index| found.name(&group_name(index)).map_or(0..0, |group| group.range());
        Some((0..self.names.len()).map(range).collect())
    }

    fn walk(&self, path: &[u8], mut capture: impl FnMut(Range<usize>)) -> bool {
        let Some(rest) = path.strip_prefix(b"/") else { return false };
        let mut parts = rest.split(|byte| *byte == b'/');
        let mut start = 1;
        for segment in &self.segments {
            let Some(part) = parts.next() else { return false };
            match segment {
                Segment::Literal(text) if text.as_bytes() == part => {}
                Segment::Any if !part.is_empty() => capture(start..start + part.len()),
                _ => return false,
            }
            start += part.len() + 1;
        }
        match self.kind {
            PathKind::Exact => parts.next().is_none(),
            PathKind::Prefix => !self.shape.ends_with('/') || parts.next().is_some(),
        }
    }
}

/// A path that only a template which covers this one is likely to match too.
fn typical_path(pieces: &[Piece<'_>], kind: PathKind, whole: Option<&Pattern>) -> Box<[u8]> {
    // No route spells it out.
    const ANY: &str = "\u{1}";
    const VALUES: [&str; 8] = ["\u{1}/\u{1}", ANY, "qzx", "907", "9070", "qz", "q", "9"];
    let mut path = String::new();
    for piece in pieces {
        path += match *piece {
            Piece::Text(text) => text,
            Piece::Variable { pattern: None, .. } => ANY,
            Piece::Variable { pattern: Some(pattern), .. } => {
                let whole = compile_variable(pattern);
                let fits = |value: &&str| whole.as_ref().is_ok_and(|it| it.is_match(value.as_bytes()));
                VALUES.into_iter().find(fits).unwrap_or(ANY)
            }
        };
    }
    let missed = whole.map(|it| &it.automaton).filter(|it| !it.is_match(path.as_bytes()));
    let mut path = missed.and_then(|it| it.example.clone()).unwrap_or_else(|| path.into_bytes());
    if kind == PathKind::Prefix {
        path.pop_if(|last| *last == b'/');
        path.extend(format!("/{ANY}").repeat(super::index::MAX_DEPTH).bytes());
    }
    path.into()
}

fn split(text: &str) -> Result<Vec<Piece<'_>>, TemplateError> {
    let (mut pieces, mut depth, mut start) = (Vec::new(), 0_usize, 0);
    for (at, brace) in text.match_indices(['{', '}']) {
        if brace == "{" {
            if depth == 0 {
                pieces.push(Piece::Text(&text[start..at]));
                start = at + 1;
            }
            depth += 1;
        } else {
            depth = depth.checked_sub(1).ok_or(TemplateError::UnbalancedBraces)?;
            if depth == 0 {
                pieces.push(variable(&text[start..at])?);
                start = at + 1;
            }
        }
    }
    pieces.push(Piece::Text(&text[start..]));
    if depth == 0 { Ok(pieces) } else { Err(TemplateError::UnbalancedBraces) }
}

fn variable(text: &str) -> Result<Piece<'_>, TemplateError> {
    let (name, pattern) = text.split_once(':').map_or((text, None), |(name, pattern)| (name, Some(pattern)));
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(TemplateError::BadName(name.into()));
    }
    if pattern == Some("") {
        return Err(TemplateError::EmptyPattern(name.into()));
    }
    Ok(Piece::Variable { name, pattern: pattern.filter(|pattern| *pattern != "[^/]+") })
}

/// The segments up to the first regex, which may span slashes, and whether they say it all.
fn leading_segments(shape: &str, kind: PathKind) -> (Vec<Segment>, bool) {
    let shape = if kind == PathKind::Prefix { shape.strip_suffix('/').unwrap_or(shape) } else { shape };
    let (mut segments, mut decisive) = (Vec::new(), true);
    for part in shape.split('/').skip(1) {
        if part.contains("{:") {
            return (segments, false);
        }
        let varies = part.contains("{}");
        decisive &= !varies || part == "{}";
        segments.push(if varies { Segment::Any } else { Segment::Literal(part.into()) });
    }
    (segments, decisive)
}

fn group_name(index: usize) -> String {
    format!("_variable{index}")
}

fn compile_pieces(
    pieces: &[Piece<'_>],
    kind: PathKind,
    ends_in_slash: bool,
) -> Result<Pattern, TemplateError> {
    let (mut source, mut index) = (String::from("^"), 0);
    for piece in pieces {
        match *piece {
            Piece::Text(text) => source += &regex::escape(text),
            Piece::Variable { pattern, .. } => {
                let pattern = pattern.map_or("(?-u:[^/])+".into(), from_go_syntax);
                // Alone first, so that a stray parenthesis cannot reach out of its group.
                compile(&pattern, MAX_COMPILED_BYTES)?;
                source += &format!("(?P<{}>{pattern})", group_name(index));
                index += 1;
            }
        }
    }
    source += match kind {
        PathKind::Exact => "$",
        PathKind::Prefix if ends_in_slash => "",
        PathKind::Prefix => "(?:/|$)",
    };
    let sized = |size| compile(&source, size).map(|regex| Pattern::new(&source, regex, size));
    let mut attempts = SIZE_CLASSES.into_iter().map(sized);
    attempts
        .find(|it| !matches!(it, Err(TemplateError::RegexTooBig)))
        .unwrap_or(Err(TemplateError::RegexTooBig))
}

/// Matches a whole value of a variable.
fn compile_variable(pattern: &str) -> Result<Regex, TemplateError> {
    compile(&format!("^(?:{})$", from_go_syntax(pattern)), MAX_COMPILED_BYTES)
}

fn compile(source: &str, size: usize) -> Result<Regex, TemplateError> {
    let mut builder = RegexBuilder::new(source);
    builder.size_limit(size).dfa_size_limit(MAX_COMPILED_BYTES).nest_limit(32);
    builder.build().map_err(|error| match error {
        regex::Error::CompiledTooBig(_) => TemplateError::RegexTooBig,
        // The last line is the cause; those before it draw the pattern.
        other => {
            let text = other.to_string();
            TemplateError::BadRegex(text.lines().last().unwrap_or("").trim_start_matches("error: ").into())
        }
    })
}

#[cfg(test)]
mod tests {
    use super::{PathKind::*, *};

    fn values<'a>(template: &str, kind: PathKind, path: &'a str) -> Option<Vec<&'a str>> {
        let template = Template::parse(template, kind).unwrap();
        let ranges = template.captures(path.as_bytes());
        assert_eq!(ranges.is_some(), template.is_match(path.as_bytes()));
        ranges.map(|ranges| ranges.into_iter().map(|range| &path[range]).collect())
    }

    #[test]
    fn variables_are_captured() {
        assert_eq!(values("/u/{id}/p/{n}", Exact, "/u/ann/p/2").unwrap(), ["ann", "2"]);
        assert_eq!(values("/f/{name}.{ext}", Exact, "/f/a.b.c").unwrap(), ["a.b", "c"]);
        assert_eq!(values("/f/{path:.*}", Exact, "/f/a/b").unwrap(), ["a/b"]);
        assert_eq!(values("/{y:[0-9]{4}}/{k:(a|b)}", Prefix, "/2026/b/x").unwrap(), ["2026", "b"]);
        assert_eq!(values("/{y:[0-9]{4}}", Prefix, "/20261"), None);
    }

    #[test]
    fn patterns_mean_what_they_mean_in_go() {
        assert_eq!(values(r"/{n:\d+}", Exact, "/٣"), None);
        assert_eq!(values(r"/{n:[\w-]{1,64}}", Exact, "/a-b").unwrap(), ["a-b"]);
        assert_eq!(values(r"/{n:[][&&]+}", Exact, "/[&]").unwrap(), ["[&]"]);
        assert_eq!(values(r"/{n:[[:alpha:]]\Q.+\E}", Exact, "/a.+").unwrap(), ["a.+"]);
    }

    #[test]
    fn a_catch_all_is_known_in_any_spelling() {
        let takes_all = |text: &str, kind| Template::parse(text, kind).unwrap().takes_every_path();
        for text in ["/", "/{a}", "/{a}/", "/{a}/{b}", "/{p:.*}", "/{p:[^q]*}"] {
            assert!(takes_all(text, Prefix), "{text}");
        }
        for text in ["/{p:.*}", "/{p:.+}", r"/{p:[\s\S]*}", "/{a}{b:.*}", "/{a}/{b:.*}", "/{p:[a-z/]+}"] {
            assert!(takes_all(text, Exact), "{text}");
        }
        for text in ["/a", "/{a}/v1", "/{lang:[a-z]{2}}", "/{id:[0-9]+}", "/a{b}"] {
            assert!(!takes_all(text, Prefix), "{text}");
        }
        for text in ["/", "/{code}", "/{a}/{b}", "/f/{p:.*}", "/{p:.*}.html"] {
            assert!(!takes_all(text, Exact), "{text}");
        }
    }

    #[test]
    fn the_automaton_agrees_with_the_regex() {
        let patterns =
            [".*", ".+?", "[^/]*", r"\d{2}", "a|ab|", r"\ba", r"a\B", "(?i)A", "é?", r"\pL+", "(?m)a$", "^a"];
        let (mut random, mut matched) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..100 {
            let [first, second] = [(); 2].map(|()| random.choice(patterns).unwrap());
            let [between, end] = [(); 2].map(|()| random.choice(["", "/", "a"]).unwrap());
            let text = format!("/{{a:{first}}}{between}{{b:{second}}}{end}");
            let template = Template::parse(&text, random.choice([Exact, Prefix]).unwrap()).unwrap();
            let Pattern { regex, automaton, .. } = &**template.pattern.as_ref().unwrap();
            assert!(automaton.example.iter().all(|path| regex.is_match(path)), "{text}");
            for _ in 0..200 {
                let parts: [&[u8]; 8] = [b"/", b"a", b"a", b"b", b"12", b"\n", b"\xff", "é".as_bytes()];
                let mut path = vec![b'/'];
                (0..random.usize(..5)).for_each(|_| path.extend(random.choice(parts).unwrap()));
                assert_eq!(template.is_match(&path), regex.is_match(&path), "{text} {path:?}");
                matched += usize::from(regex.is_match(&path));
            }
        }
        assert!(matched > 500, "{matched}");
    }

    #[test]
    fn only_an_unusual_regex_has_no_exact_automaton() {
        let weight = |text: &str| Template::parse(text, Prefix).unwrap().scan_weight();
        for text in
            [r"/u/{n:[\pL\d-]+}", r"/{id:[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}}", "/{a:.{1,64}}/x"]
        {
            assert_eq!(weight(text), 1, "{text}");
        }
        assert_eq!(weight("/u/{n:[ab]*a[ab]{20}}"), SLOW_REGEX_WEIGHT);
    }

    #[test]
    fn bad_templates_name_their_fault() {
        let error = |text: &str| Template::parse(text, Exact).unwrap_err();
        assert_eq!(error("/{a"), TemplateError::UnbalancedBraces);
        assert_eq!(error("/a}"), TemplateError::UnbalancedBraces);
        assert_eq!(error("/{a-b}"), TemplateError::BadName("a-b".into()));
        assert_eq!(error("/{a}/{A}"), TemplateError::RepeatedName("A".into()));
        assert_eq!(error("/{a:}"), TemplateError::EmptyPattern("a".into()));
        assert_eq!(error("/{a:x)|(y}"), TemplateError::BadRegex("unopened group".into()));
        assert_eq!(error("/{a:(.{999}){999}}"), TemplateError::RegexTooBig);
        assert_eq!(error(&"/a".repeat(600)), TemplateError::TooLong);
    }

    #[test]
    fn random_text_never_panics() {
        let parts = ["/", "{", "}", "{a:", "{b}", ":", "\\", "[", "]", "é", "(", ")", "\\Q", "[:", "*", "x"];
        let mut random = fastrand::Rng::with_seed(7);
        let mut text =
            || (0..random.usize(..8)).fold("/".to_owned(), |text, _| text + parts[random.usize(..16)]);
        let mut parsed = 0;
        for _ in 0..3000 {
            if let Ok(template) = Template::parse(&text(), Prefix) {
                let path = text();
                assert_eq!(template.captures(path.as_bytes()).is_some(), template.is_match(path.as_bytes()));
                parsed += 1;
            }
        }
        assert!(parsed > 100);
    }
}
