//! The server's own log, on standard error.

use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::options::LogFormat;

pub fn start(format: LogFormat, level: Level) {
    // Libraries stay silent: kube logs whole response bodies, which may hold Secrets.
    let ours = Targets::new().with_default(LevelFilter::OFF).with_target("meitner", level);
    let lines = fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let registry = tracing_subscriber::registry().with(ours);
    let _ = match format {
        LogFormat::Text => registry.with(lines).try_init(),
        LogFormat::Json => registry.with(lines.json().flatten_event(true)).try_init(),
    };
}
