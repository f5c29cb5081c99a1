//! The server's own log, on standard error.

use std::io::{self, Write};

use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::options::LogFormat;

pub fn start(format: LogFormat, level: Level) {
    // Libraries stay silent: kube logs whole response bodies, which may hold Secrets.
    let ours = Targets::new().with_default(LevelFilter::OFF).with_target("meitner", level);
    let lines =
        fmt::layer().with_writer(|| OneLine(io::stderr())).with_target(false).log_internal_errors(false);
    let registry = tracing_subscriber::registry().with(ours);
    let _ = match format {
        LogFormat::Text => registry.with(lines).try_init(),
        LogFormat::Json => registry.with(lines.json().flatten_event(true)).try_init(),
    };
}

/// Takes one event per write. Whatever text is in it can neither start a line nor steer a terminal.
struct OneLine<W>(W);

impl<W: Write> Write for OneLine<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let mut line = String::with_capacity(event.len());
        for character in String::from_utf8_lossy(event.strip_suffix(b"\n").unwrap_or(event)).chars() {
            match character {
                '\n' => line.push_str("\\n"),
                // As JSON writes it, so that both formats stay valid.
                _ if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') => {
                    line.push_str(&format!("\\u{:04x}", u32::from(character)));
                }
                _ => line.push(character),
            }
        }
        line.push('\n');
        self.0.write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn text_in_a_message_or_a_field_stays_on_its_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let shared = Arc::new(file.reopen().unwrap());
        let lines = fmt::layer().with_writer(move || OneLine(shared.clone()));
        let text = "a\nINFO forged\r\u{1b}[2J\u{2028}é";
        tracing::subscriber::with_default(tracing_subscriber::registry().with(lines), || {
            tracing::warn!(%text, "said {text}");
        });
        let log = std::fs::read_to_string(file.path()).unwrap();
        assert!(log.ends_with("text=a\\nINFO forged\\u000d\\u001b[2J\\u2028é\n"), "{log}");
        assert_eq!(log.chars().filter(|it| it.is_control()).count(), 1, "{log}");
    }
}
