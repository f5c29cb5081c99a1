//! OpenTelemetry's standard variables.

use std::{collections::BTreeMap, time::Duration};

use axum::http::{HeaderMap, HeaderName, HeaderValue};
use meitner_router::TraceContext;
use reqwest::Url;

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const MAX_DURATION: Duration = Duration::from_secs(3600);
const MILLISECONDS: &str = "a number of milliseconds";
const PAIRS: &str = "like key=value,key=value, in printable characters, with %2C for a comma in a value";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Protobuf,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    follows_parent: bool,
    ratio: f64,
}

impl Sampler {
    pub fn samples(&self, parent: Option<&TraceContext>) -> bool {
        // From the ID's random part, so that all replicas decide alike about one trace.
        const RANDOM: u128 = 1 << 56;
        match parent {
            Some(parent) if self.follows_parent => parent.sampled,
            Some(parent) => {
                u128::from_be_bytes(parent.trace_id) % RANDOM < (self.ratio * RANDOM as f64) as u128
            }
            None => fastrand::f64() < self.ratio,
        }
    }
}

#[derive(Debug)]
pub struct Settings {
    pub endpoint: Url,
    pub protocol: Protocol,
    pub headers: HeaderMap,
    pub resource: BTreeMap<String, String>,
    pub sampler: Sampler,
    pub timeout: Duration,
    /// How long a batch waits to fill up.
    pub delay: Duration,
}

/// The `OTEL_*` variables. Each is removed as it is read.
struct Variables {
    values: BTreeMap<String, String>,
    warnings: Vec<String>,
}

impl Variables {
    /// A value that `parse` refuses counts as unset, as the specification says. The warning does not quote it,
    /// since it may hold credentials.
    fn take<T>(&mut self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let parsed = parse(&self.values.remove(name)?);
        if parsed.is_none() {
            self.warnings.push(format!("{name} is ignored: it must be {expected}"));
        }
        parsed
    }

    /// The exporter's variable for traces, or else that for all signals.
    fn exporter<T>(&mut self, suffix: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let [own, general] = ["TRACES_", ""]
            .map(|signal| self.take(&format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"), expected, &parse));
        own.or(general)
    }

    /// `None` if traces are off.
    fn endpoint(&mut self) -> Option<Url> {
        let is_disabled =
            self.take("OTEL_SDK_DISABLED", "true or false", |it| it.to_ascii_lowercase().parse().ok());
        if is_disabled == Some(true) {
            return None;
        }
        let is_asked_for = self.take("OTEL_TRACES_EXPORTER", "otlp or none", |list| {
            let has = |name| list.split(',').any(|it| it.trim().eq_ignore_ascii_case(name));
            (has("otlp") || has("none")).then(|| has("otlp"))
        });
        if is_asked_for == Some(false) {
            return None;
        }
        let expected = "the URL of the collector's HTTP port, such as http://collector:4318";
        let own = self.take("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", expected, url);
        let general = self.take("OTEL_EXPORTER_OTLP_ENDPOINT", expected, url);
        own.or_else(|| {
            let mut url = general.or_else(|| is_asked_for.and_then(|_| url(DEFAULT_ENDPOINT)))?;
            url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
            Some(url)
        })
    }

    fn resource(&mut self) -> BTreeMap<String, String> {
        let defaults = [("service.name", "meitner"), ("service.version", env!("CARGO_PKG_VERSION"))];
        let mut resource = BTreeMap::from(defaults.map(|(key, value)| (key.to_owned(), value.to_owned())));
        resource.extend(self.take("OTEL_RESOURCE_ATTRIBUTES", PAIRS, pairs).unwrap_or_default());
        resource
            .extend(self.values.remove("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name)));
        resource
    }

    fn sampler(&mut self) -> Sampler {
        let expected = "always_on, always_off or traceidratio, each also with parentbased_ in front";
        let named = self.take("OTEL_TRACES_SAMPLER", expected, |name| {
            let name = name.to_ascii_lowercase();
            let root = name.strip_prefix("parentbased_");
            let ratio = match root.unwrap_or(&name) {
                "always_on" => Some(1.0),
                "always_off" => Some(0.0),
                "traceidratio" => None,
                _ => return None,
            };
            Some((root.is_some(), ratio))
        });
        let (follows_parent, ratio) = named.unwrap_or((true, Some(1.0)));
        let fraction = |text: &str| text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
        let ratio = ratio.or_else(|| self.take("OTEL_TRACES_SAMPLER_ARG", "from 0 to 1", fraction));
        Sampler { follows_parent, ratio: ratio.unwrap_or(1.0) }
    }
}

impl Settings {
    /// The settings, unless traces are off, and warnings about variables that have no effect.
    pub fn read(environment: impl Iterator<Item = (String, String)>) -> (Option<Self>, Vec<String>) {
        let set = environment.filter(|(name, value)| name.starts_with("OTEL_") && !value.trim().is_empty());
        let values = set.map(|(name, value)| (name, value.trim().to_owned())).collect();
        let mut variables = Variables { values, warnings: Vec::new() };
        let Some(endpoint) = variables.endpoint() else { return (None, variables.warnings) };
        let protocols = "http/protobuf or http/json. Traces go over HTTP only, so name the collector's HTTP port, \
                         usually 4318";
        let timeout =
            variables.exporter("TIMEOUT", MILLISECONDS, milliseconds).unwrap_or(Duration::from_secs(10));
        let settings = Self {
            endpoint,
            protocol: variables.exporter("PROTOCOL", protocols, protocol).unwrap_or(Protocol::Protobuf),
            headers: variables.exporter("HEADERS", PAIRS, headers).unwrap_or_default(),
            resource: variables.resource(),
            sampler: variables.sampler(),
            // In the specification, 0 is no limit.
            timeout: if timeout.is_zero() { MAX_DURATION } else { timeout },
            delay: variables
                .take("OTEL_BSP_SCHEDULE_DELAY", MILLISECONDS, milliseconds)
                .unwrap_or(Duration::from_secs(1)),
        };
        let Variables { values, mut warnings } = variables;
        if !values.is_empty() {
            let names = Vec::from_iter(values.into_keys()).join(", ");
            warnings.push(format!("these variables have no effect on traces: {names}"));
        }
        (Some(settings), warnings)
    }
}

fn protocol(name: &str) -> Option<Protocol> {
    match name.to_ascii_lowercase().as_str() {
        "http/protobuf" => Some(Protocol::Protobuf),
        "http/json" => Some(Protocol::Json),
        _ => None,
    }
}

fn url(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

fn pairs(list: &str) -> Option<Vec<(String, String)>> {
    let pair = |item: &str| {
        let (key, value) = item.split_once('=').filter(|(key, _)| !key.trim().is_empty())?;
        let value = percent_encoding::percent_decode_str(value.trim()).decode_utf8().ok()?;
        Some((key.trim().to_owned(), value.into_owned()))
    };
    list.split(',').filter(|item| !item.trim().is_empty()).map(pair).collect()
}

fn headers(list: &str) -> Option<HeaderMap> {
    let header = |(key, value): (String, String)| {
        let mut value = HeaderValue::try_from(value).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::try_from(key).ok()?, value))
    };
    pairs(list)?.into_iter().map(header).collect()
}

fn milliseconds(text: &str) -> Option<Duration> {
    Some(Duration::from_millis(text.parse().ok()?).min(MAX_DURATION))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Takes `NAME=value` words, without `OTEL_`.
    pub fn read(line: &str) -> (Option<Settings>, Vec<String>) {
        let pairs = line.split(' ').filter_map(|word| word.split_once('='));
        Settings::read(pairs.map(|(name, value)| (format!("OTEL_{name}"), value.to_owned())))
    }

    fn on(line: &str) -> Settings {
        read(&format!("TRACES_EXPORTER=otlp {line}")).0.unwrap()
    }

    #[test]
    fn traces_are_off_unless_asked_for() {
        for line in [
            "SERVICE_NAME=a",
            "EXPORTER_OTLP_ENDPOINT=",
            "EXPORTER_OTLP_ENDPOINT=collector:4317",
            "TRACES_EXPORTER=console",
            "EXPORTER_OTLP_ENDPOINT=http://a SDK_DISABLED=TRUE",
            "EXPORTER_OTLP_ENDPOINT=http://a TRACES_EXPORTER=none EXPORTER_OTLP_PROTOCOL=grpc",
        ] {
            assert!(read(line).0.is_none(), "{line}");
        }
    }

    #[test]
    fn the_more_specific_variable_wins() {
        assert_eq!(on("").endpoint.as_str(), "http://localhost:4318/v1/traces");
        assert_eq!(on("EXPORTER_OTLP_ENDPOINT=https://a/b/").endpoint.as_str(), "https://a/b/v1/traces");
        let settings = on("EXPORTER_OTLP_ENDPOINT=http://a EXPORTER_OTLP_TRACES_ENDPOINT=http://b/c \
                           RESOURCE_ATTRIBUTES=service.name=x,zone=a%2Cb SERVICE_NAME=y");
        assert_eq!(settings.endpoint.as_str(), "http://b/c");
        assert_eq!([&settings.resource["service.name"], &settings.resource["zone"]], ["y", "a,b"]);
        assert!(read("TRACES_EXPORTER=otlp PROPAGATORS=b3").1[0].ends_with(": OTEL_PROPAGATORS"));
    }

    #[test]
    fn an_unknown_value_counts_as_unset_with_a_warning_that_quotes_nothing() {
        for line in [
            "TRACES_EXPORTER=zipkin",
            "EXPORTER_OTLP_PROTOCOL=grpc",
            "SDK_DISABLED=1",
            "RESOURCE_ATTRIBUTES=hunter2",
            "BSP_SCHEDULE_DELAY=-1",
            "EXPORTER_OTLP_TRACES_ENDPOINT=user:hunter2@collector:4317",
            "EXPORTER_OTLP_HEADERS=hunter2",
            "EXPORTER_OTLP_HEADERS=key=hunter2%0A",
            "TRACES_SAMPLER=xray",
            "TRACES_SAMPLER_ARG=NaN TRACES_SAMPLER=parentbased_traceidratio",
            "EXPORTER_OTLP_TIMEOUT=5s",
        ] {
            let (settings, warnings) = read(&format!("EXPORTER_OTLP_ENDPOINT={DEFAULT_ENDPOINT} {line}"));
            assert_eq!(format!("{:?}", settings.unwrap()), format!("{:?}", on("")), "{line}");
            let [warning] = &warnings[..] else { panic!("{line}: {warnings:?}") };
            assert!(
                warning.contains(line.split('=').next().unwrap()) && !warning.contains("hunter2"),
                "{warning}"
            );
        }
    }

    #[test]
    fn samplers_follow_the_parent_or_the_trace_id() {
        let parent = |byte, sampled| TraceContext { trace_id: [byte; 16], span_id: [1; 8], sampled };
        let parents = [parent(0x70, false), parent(0xff, true)];
        for (sampler, expected) in [
            ("parentbased_always_off", [false, true]),
            ("always_on", [true, true]),
            ("always_off", [false, false]),
            ("traceidratio TRACES_SAMPLER_ARG=0.5", [true, false]),
        ] {
            let settings = on(&format!("TRACES_SAMPLER={sampler}"));
            assert_eq!(parents.map(|it| settings.sampler.samples(Some(&it))), expected, "{sampler}");
        }
        assert!(on("").sampler.samples(None));
        assert!(!on("TRACES_SAMPLER=parentbased_always_off").sampler.samples(None));
    }
}
