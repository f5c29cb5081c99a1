//! OpenTelemetry's standard variables.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use meitner_router::TraceContext;
use reqwest::Url;

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const LONGEST_SETTING: Duration = Duration::from_secs(3600);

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
    /// The `OTEL_*` variables that are set and were not read.
    pub unused: Vec<String>,
}

/// Each is removed as it is read.
struct Variables(BTreeMap<String, String>);

impl Variables {
    fn word(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).map(|value| value.to_ascii_lowercase())
    }

    /// The name and value of the exporter's variable for traces, or else of that for all signals.
    fn exporter(&mut self, suffix: &str) -> Option<(String, String)> {
        let [own, general] = ["TRACES_", ""]
            .map(|signal| self.0.remove_entry(&format!("OTEL_EXPORTER_OTLP_{signal}{suffix}")));
        own.or(general)
    }
}

impl Settings {
    /// `None` if traces are off.
    pub fn read(environment: impl Iterator<Item = (String, String)>) -> Result<Option<Self>> {
        let set = environment.filter(|(name, value)| name.starts_with("OTEL_") && !value.trim().is_empty());
        let mut variables = Variables(set.map(|(name, value)| (name, value.trim().to_owned())).collect());
        let (exporter, endpoint) = (variables.word("OTEL_TRACES_EXPORTER"), variables.exporter("ENDPOINT"));
        let is_disabled = variables.word("OTEL_SDK_DISABLED").is_some_and(|it| it == "true");
        match exporter.as_deref() {
            _ if is_disabled => return Ok(None),
            Some("none") => return Ok(None),
            None if endpoint.is_none() => return Ok(None),
            None | Some("otlp") => {}
            Some(other) => bail!("OTEL_TRACES_EXPORTER is {other:?}; it can be otlp or none"),
        }
        Ok(Some(Self {
            protocol: protocol(variables.exporter("PROTOCOL"))?,
            endpoint: url(endpoint)?,
            headers: headers(variables.exporter("HEADERS"))?,
            resource: resource(&mut variables)?,
            sampler: sampler(&mut variables)?,
            timeout: milliseconds(variables.exporter("TIMEOUT"), 10_000)?,
            delay: milliseconds(variables.0.remove_entry("OTEL_BSP_SCHEDULE_DELAY"), 1000)?,
            unused: variables.0.into_keys().collect(),
        }))
    }
}

fn protocol(variable: Option<(String, String)>) -> Result<Protocol> {
    let Some((name, value)) = variable else { return Ok(Protocol::Protobuf) };
    match value.to_ascii_lowercase().as_str() {
        "http/protobuf" => Ok(Protocol::Protobuf),
        "http/json" => Ok(Protocol::Json),
        _ => bail!(
            "{name} is {value:?}, but traces go over HTTP only: \
             set it to http/protobuf or http/json, and use the collector's HTTP port, usually 4318"
        ),
    }
}

fn url(variable: Option<(String, String)>) -> Result<Url> {
    let (name, value) = variable.unwrap_or_else(|| (String::new(), DEFAULT_ENDPOINT.to_owned()));
    let url = Url::parse(&value).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let mut url = url.with_context(|| {
        format!("{name} must be the URL of the collector's HTTP port, such as http://collector:4318")
    })?;
    if !name.contains("TRACES") {
        url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
    }
    Ok(url)
}

/// Errors quote nothing, since values may be credentials.
fn pairs(variable: Option<&(String, String)>) -> Result<Vec<(String, String)>> {
    let Some((name, list)) = variable else { return Ok(Vec::new()) };
    let pair = |item: &str| {
        let (key, value) = item.split_once('=').filter(|(key, _)| !key.trim().is_empty())?;
        let value = percent_encoding::percent_decode_str(value.trim()).decode_utf8().ok()?;
        Some((key.trim().to_owned(), value.into_owned()))
    };
    let pairs: Option<_> = list.split(',').filter(|item| !item.trim().is_empty()).map(pair).collect();
    pairs.with_context(|| {
        format!("{name} must look like key=value,key=value, with %2C for a comma in a value")
    })
}

fn headers(variable: Option<(String, String)>) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (key, value) in pairs(variable.as_ref())? {
        let (Ok(key), Ok(mut value)) = (HeaderName::try_from(key), HeaderValue::try_from(value)) else {
            bail!("{} has a character that no HTTP header can hold", variable.unwrap_or_default().0);
        };
        value.set_sensitive(true);
        headers.append(key, value);
    }
    Ok(headers)
}

fn resource(variables: &mut Variables) -> Result<BTreeMap<String, String>> {
    let defaults = [("service.name", "meitner"), ("service.version", env!("CARGO_PKG_VERSION"))];
    let mut resource = BTreeMap::from(defaults.map(|(key, value)| (key.to_owned(), value.to_owned())));
    resource.extend(pairs(variables.0.remove_entry("OTEL_RESOURCE_ATTRIBUTES").as_ref())?);
    resource.extend(variables.0.remove("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name)));
    Ok(resource)
}

fn sampler(variables: &mut Variables) -> Result<Sampler> {
    let name = variables.word("OTEL_TRACES_SAMPLER").unwrap_or_else(|| "parentbased_always_on".to_owned());
    let root = name.strip_prefix("parentbased_");
    let ratio = match root.unwrap_or(&name) {
        "always_on" => 1.0,
        "always_off" => 0.0,
        "traceidratio" => {
            let text = variables.word("OTEL_TRACES_SAMPLER_ARG").unwrap_or_else(|| "1".to_owned());
            let ratio = text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
            ratio.with_context(|| format!("OTEL_TRACES_SAMPLER_ARG is {text:?}; it must be from 0 to 1"))?
        }
        _ => bail!(
            "OTEL_TRACES_SAMPLER is {name:?}; it can be always_on, always_off or traceidratio, \
             each also with parentbased_ in front"
        ),
    };
    Ok(Sampler { follows_parent: root.is_some(), ratio })
}

fn milliseconds(variable: Option<(String, String)>, default: u64) -> Result<Duration> {
    let Some((name, value)) = variable else { return Ok(Duration::from_millis(default)) };
    let duration = Duration::from_millis(value.parse().unwrap_or(0));
    ensure!(!duration.is_zero(), "{name} is {value:?}; it must be a number of milliseconds above 0");
    Ok(duration.min(LONGEST_SETTING))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Takes `NAME=value` words, without `OTEL_`.
    pub fn read(line: &str) -> Result<Option<Settings>> {
        let pairs = line.split(' ').filter_map(|word| word.split_once('='));
        Settings::read(pairs.map(|(name, value)| (format!("OTEL_{name}"), value.to_owned())))
    }

    fn on(line: &str) -> Settings {
        read(&format!("TRACES_EXPORTER=otlp {line}")).unwrap().unwrap()
    }

    #[test]
    fn traces_are_off_unless_asked_for() {
        for line in [
            "SERVICE_NAME=a",
            "EXPORTER_OTLP_ENDPOINT=",
            "EXPORTER_OTLP_ENDPOINT=http://a SDK_DISABLED=TRUE",
            "EXPORTER_OTLP_ENDPOINT=http://a TRACES_EXPORTER=none EXPORTER_OTLP_PROTOCOL=grpc",
        ] {
            assert!(read(line).unwrap().is_none(), "{line}");
        }
    }

    #[test]
    fn the_more_specific_variable_wins() {
        assert_eq!(on("").endpoint.as_str(), "http://localhost:4318/v1/traces");
        assert_eq!(on("EXPORTER_OTLP_ENDPOINT=https://a/b/").endpoint.as_str(), "https://a/b/v1/traces");
        let settings = on("EXPORTER_OTLP_ENDPOINT=http://a EXPORTER_OTLP_TRACES_ENDPOINT=http://b/c \
                           RESOURCE_ATTRIBUTES=service.name=x,zone=a%2Cb SERVICE_NAME=y PROPAGATORS=b3");
        assert_eq!(settings.endpoint.as_str(), "http://b/c");
        assert_eq!([&settings.resource["service.name"], &settings.resource["zone"]], ["y", "a,b"]);
        assert_eq!(settings.unused, ["OTEL_PROPAGATORS"]);
    }

    #[test]
    fn an_error_names_the_variable_and_no_credential() {
        for line in [
            "TRACES_EXPORTER=zipkin",
            "EXPORTER_OTLP_PROTOCOL=grpc",
            "EXPORTER_OTLP_ENDPOINT=user:hunter2@collector:4317",
            "EXPORTER_OTLP_HEADERS=hunter2",
            "EXPORTER_OTLP_HEADERS=key=hunter2%0A",
            "TRACES_SAMPLER=xray",
            "TRACES_SAMPLER_ARG=NaN TRACES_SAMPLER=traceidratio",
            "EXPORTER_OTLP_TIMEOUT=5s",
        ] {
            let error = read(&format!("TRACES_EXPORTER=otlp {line}")).unwrap_err().to_string();
            assert!(error.contains(line.split('=').next().unwrap()) && !error.contains("hunter2"), "{error}");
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
