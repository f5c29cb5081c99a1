//! Regexes as Fission's routes have them, in Go's syntax.

/// Go's `\d`, `\w`, `\s` and `\b` are ASCII, it has `\Q…\E`, and its classes have no set operators.
pub(super) fn from_go_syntax(pattern: &str) -> String {
    let (mut out, mut rest, mut in_class) = (String::new(), pattern.chars(), false);
    while let Some(next) = rest.next() {
        match next {
            '\\' => match rest.next() {
                Some('d') => out += "[0-9]",
                Some('D') => out += "[^0-9]",
                Some('w') => out += "[0-9A-Za-z_]",
                Some('W') => out += "[^0-9A-Za-z_]",
                Some('s') => out += r"[\t\n\f\r ]",
                Some('S') => out += r"[^\t\n\f\r ]",
                Some(edge @ ('b' | 'B')) if !in_class => out += &format!(r"(?-u:\{edge})"),
                Some(plain @ ('<' | '>')) => out.push(plain),
                Some('Q') => {
                    let (quoted, after) = rest.as_str().split_once(r"\E").unwrap_or((rest.as_str(), ""));
                    out += &regex::escape(quoted);
                    rest = after.chars();
                }
                other => out.extend(['\\'].into_iter().chain(other)),
            },
            '[' if !in_class => {
                in_class = true;
                out.push('[');
                for (start, written) in [('^', "^"), (']', r"\]")] {
                    if let Some(after) = rest.as_str().strip_prefix(start) {
                        out += written;
                        rest = after.chars();
                    }
                }
            }
            '[' => match rest.as_str().strip_prefix(':').and_then(|after| after.split_once(":]")) {
                Some((name, after)) => {
                    out += &format!("[:{name}:]");
                    rest = after.chars();
                }
                None => out += r"\[",
            },
            '&' | '~' if in_class => out.extend(['\\', next]),
            _ => {
                in_class &= next != ']';
                out.push(next);
            }
        }
    }
    out
}
