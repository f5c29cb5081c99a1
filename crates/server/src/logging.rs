//! The server's own log, on standard error.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io::{self, Write},
};

use meitner_agent::stderr;
use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::options::LogFormat;

pub fn start(format: LogFormat, level: Level) {
    // Libraries stay silent: kube logs whole response bodies, which may hold Secrets.
    let ours = Targets::new().with_default(LevelFilter::OFF).with_target("meitner", level);
    let lines = fmt::layer()
        .with_writer(|| OneLine(stderr::write_line))
        .with_target(false)
        .log_internal_errors(false);
    let registry = tracing_subscriber::registry().with(ours);
    let _ = match format {
        LogFormat::Text => registry.with(lines).try_init(),
        LogFormat::Json => registry.with(lines.json().flatten_event(true)).try_init(),
    };
    stderr::set_notice(match format {
        LogFormat::Text => |count| format!("{}  WARN {} count={count}", now(), stderr::DROPPED),
        LogFormat::Json => |count| {
            serde_json::json!({"timestamp": now(), "level": "WARN", "message": stderr::DROPPED, "count": count}).to_string()
        },
    });
    // The default hook would wait for standard error.
    std::panic::set_hook(Box::new(|panic| {
        let backtrace = Some(Backtrace::capture()).filter(|it| it.status() == BacktraceStatus::Captured);
        tracing::error!(backtrace = backtrace.map(tracing::field::display), "{panic}");
        // The process is about to end.
        if std::thread::current().name() == Some("main") {
            stderr::flush();
        }
    }));
}

fn now() -> String {
    format!("{:.6}", jiff::Timestamp::now())
}

/// Takes one event per write. Whatever text is in it can neither start a line nor steer a terminal.
struct OneLine<F>(F);

impl<F: FnMut(String)> Write for OneLine<F> {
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
        self.0(line);
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_in_a_message_or_a_field_stays_on_its_line() {
        let (sender, log) = std::sync::mpsc::channel();
        let lines = fmt::layer().with_writer(move || {
            let sender = sender.clone();
            OneLine(move |line| sender.send(line).unwrap())
        });
        let text = "a\nINFO forged\r\u{1b}[2J\u{2028}é";
        tracing::subscriber::with_default(tracing_subscriber::registry().with(lines), || {
            tracing::warn!(%text, "said {text}");
        });
        let log = log.try_iter().collect::<Vec<String>>().join("\n");
        assert!(log.ends_with("text=a\\nINFO forged\\u000d\\u001b[2J\\u2028é"), "{log}");
        assert!(!log.contains(char::is_control), "{log}");
    }
}
