//! What the CLI prints: results on standard output, all else on standard error.

use std::{
    io::{IsTerminal, Write},
    sync::atomic::{AtomicI64, Ordering},
};

use anyhow::Result;
use serde::Serialize;

/// Prints a line of a result.
macro_rules! say {
    ($($format:tt)*) => { $crate::output::write((format!($($format)*) + "\n").as_bytes()) };
}

macro_rules! warn {
    ($($format:tt)*) => { $crate::output::write_stderr(&$crate::output::paint("33", "Warning: ", &std::io::stderr()), &format!($($format)*)) };
}

/// Says what the command is waiting for.
macro_rules! progress {
    ($($format:tt)*) => { $crate::output::write_stderr("", &format!($($format)*)) };
}

static VERBOSITY: AtomicI64 = AtomicI64::new(1);

pub fn set_verbosity(verbosity: i64) {
    VERBOSITY.store(verbosity, Ordering::Relaxed);
}

pub fn verbosity() -> i64 {
    VERBOSITY.load(Ordering::Relaxed)
}

pub fn write(bytes: &[u8]) {
    let mut stdout = std::io::stdout().lock();
    if let Err(error) = stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        // A reader such as `head` has seen enough: end as SIGPIPE would.
        if error.kind() == std::io::ErrorKind::BrokenPipe {
            std::process::exit(141);
        }
        eprintln!("Error: cannot write to standard output: {error}");
        std::process::exit(1);
    }
}

pub fn write_stderr(label: &str, text: &str) {
    if verbosity() > 0 {
        let _ = writeln!(std::io::stderr(), "{label}{}", printable(text));
    }
}

pub fn paint(colour: &str, text: &str, stream: &impl IsTerminal) -> String {
    let wanted = stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if wanted { format!("\x1b[{colour}m{text}\x1b[0m") } else { text.to_owned() }
}

/// Such as `12Mi`, rounded up, or `-` for what is not counted.
pub fn mebibytes(bytes: Option<u64>) -> String {
    bytes.map_or("-".to_owned(), |bytes| format!("{}Mi", bytes.div_ceil(1 << 20)))
}

/// Spells out control characters, so that a tenant's text cannot drive the terminal.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' | '\t' => safe.push(character),
            _ if character.is_control() => safe.extend(character.escape_default()),
            _ => safe.push(character),
        }
    }
    safe
}

/// Prints `value` if the format is `json` or `yaml`, and says whether it was.
pub fn structured(format: &str, value: &impl Serialize) -> Result<bool> {
    match format {
        "json" => say!("{}", serde_json::to_string_pretty(value)?),
        "yaml" => write(serde_saphyr::to_string(&serde_json::to_value(value)?)?.as_bytes()),
        _ => return Ok(false),
    }
    Ok(true)
}

pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    let one_line = |cell: String| printable(cell.lines().next().unwrap_or_default());
    let mut lines: Vec<Vec<String>> = vec![headings.iter().map(|&heading| heading.to_owned()).collect()];
    lines.extend(rows.into_iter().map(|row| row.into_iter().map(one_line).collect()));
    let width = |column: usize| {
        lines.iter().filter_map(|line| line.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths: Vec<usize> = (0..headings.len()).filter_map(width).collect();
    for line in &lines {
        let mut text = String::new();
        for (cell, width) in line.iter().zip(&widths) {
            text.push_str(cell);
            text.push_str(&" ".repeat(width + 2 - cell.chars().count()));
        }
        say!("{}", text.trim_end());
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_become_text() {
        assert_eq!(super::printable("a\x1b[2Jb\r\nü"), "a\\u{1b}[2Jb\\r\nü");
    }
}
