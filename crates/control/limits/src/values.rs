//! The limits, and how their annotations are read.

use std::collections::BTreeMap;

use crate::{EGRESS_ANNOTATION, Egress};

/// Comma-separated host names that only this tenant's routes may use.
pub const HOSTS_ANNOTATION: &str = "meitner/hosts";

const MAX_HOSTS: usize = 256;

/// One of the numeric limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Instances,
    InFlight,
    RequestsPerSecond,
    Builds,
    ArchiveBytes,
    /// In bytes, for all of a tenant's instances and builds together.
    Memory,
    /// In millicores, likewise.
    Cpu,
}

impl Limit {
    pub const ALL: [Self; 7] = [
        Self::Instances,
        Self::InFlight,
        Self::RequestsPerSecond,
        Self::Builds,
        Self::ArchiveBytes,
        Self::Memory,
        Self::Cpu,
    ];

    pub fn annotation(self) -> &'static str {
        match self {
            Self::Instances => "meitner/max-instances",
            Self::InFlight => "meitner/max-in-flight",
            Self::RequestsPerSecond => "meitner/max-requests-per-second",
            Self::Builds => "meitner/max-builds",
            Self::ArchiveBytes => "meitner/max-archive-bytes",
            Self::Memory => "meitner/max-memory",
            Self::Cpu => "meitner/max-cpu",
        }
    }

    /// The annotation without its prefix, as flags and tables spell it: `max-instances`.
    pub fn name(self) -> &'static str {
        self.annotation().trim_start_matches("meitner/")
    }

    /// Reads an annotation's or a flag's value. `None` is `unlimited`; 0 allows nothing.
    pub fn parse(self, text: &str) -> Result<Option<u64>, InvalidLimit> {
        let value = text.trim().to_ascii_lowercase();
        if value == "unlimited" {
            return Ok(None);
        }
        let end = value.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(value.len());
        let (number, unit) = value.split_at(end);
        let (scale, cure) = match self {
            Self::ArchiveBytes | Self::Memory => {
                (byte_unit(unit.trim()), "use a size such as 500Mi or 2G, or \"unlimited\"")
            }
            Self::Cpu => {
                (cpu_unit(unit.trim()), "use a number of cores such as 2, 1.5 or 500m, or \"unlimited\"")
            }
            _ => (unit.is_empty().then_some(1), "use a whole number such as 20, or \"unlimited\""),
        };
        let number = scale.and_then(|scale| scaled(number, scale));
        number.map(Some).ok_or_else(|| InvalidLimit::new(self.annotation(), text, cure))
    }

    /// Writes a value so that both [`Self::parse`] and Kubernetes read it back: `512Mi`, `1500m`, `20`.
    pub fn format(self, value: u64) -> String {
        let units: &[(&str, u64)] = match self {
            Self::ArchiveBytes | Self::Memory => &[("Gi", 1 << 30), ("Mi", 1 << 20), ("Ki", 1 << 10)],
            Self::Cpu => &[("", 1000), ("m", 1)],
            _ => &[],
        };
        let exact = units.iter().find(|(_, scale)| value > 0 && value.is_multiple_of(*scale));
        exact.map_or_else(|| value.to_string(), |(unit, scale)| format!("{}{unit}", value / scale))
    }
}

/// `number` times `scale`, rounded up as Kubernetes does. The smallest unit has no fractions.
fn scaled(number: &str, scale: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if scale == 1 && whole != number {
        return None;
    }
    let digits = format!("{whole}{fraction}").parse::<u128>().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    digits.checked_mul(scale.into())?.div_ceil(divisor).try_into().ok()
}

fn cpu_unit(unit: &str) -> Option<u64> {
    match unit {
        "" => Some(1000),
        "m" => Some(1),
        _ => None,
    }
}

fn byte_unit(unit: &str) -> Option<u64> {
    Some(match unit.strip_suffix('b').unwrap_or(unit) {
        "" => 1,
        "k" => 1_000,
        "m" => 1_000_000,
        "g" => 1_000_000_000,
        "t" => 1_000_000_000_000,
        "ki" => 1 << 10,
        "mi" => 1 << 20,
        "gi" => 1 << 30,
        "ti" => 1 << 40,
        _ => return None,
    })
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{annotation}: cannot read {value:?}: {cure}")]
pub struct InvalidLimit {
    pub annotation: &'static str,
    pub value: String,
    pub cure: &'static str,
}

impl InvalidLimit {
    pub(crate) fn new(annotation: &'static str, value: &str, cure: &'static str) -> Self {
        Self { annotation, value: value.chars().take(80).collect(), cure }
    }
}

/// Reads the value of [`HOSTS_ANNOTATION`] into sorted lower-case names; `*.example.com` is a wildcard.
pub fn parse_hosts(text: &str) -> Result<Vec<String>, InvalidLimit> {
    let mut hosts = Vec::new();
    for given in text.split(|c: char| c == ',' || c.is_whitespace()).filter(|host| !host.is_empty()) {
        let host = given.trim_end_matches('.').to_ascii_lowercase();
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if host.len() > 253 || !host.strip_prefix("*.").unwrap_or(&host).split('.').all(is_label) {
            let cure = "use host names without scheme or port, such as shop.example.com,*.shop.example.com";
            return Err(InvalidLimit::new(HOSTS_ANNOTATION, given, cure));
        }
        hosts.push(host);
    }
    hosts.sort();
    hosts.dedup();
    if hosts.len() > MAX_HOSTS {
        return Err(InvalidLimit::new(HOSTS_ANNOTATION, text, "name at most 256 hosts, or use a wildcard"));
    }
    Ok(hosts)
}

/// A tenant's limits, or the server's defaults. `None` is unlimited.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    numbers: [Option<u64>; Limit::ALL.len()],
    /// A host has one owner, so the server's defaults grant none.
    pub hosts: Vec<String>,
    pub egress: Egress,
}

impl Limits {
    pub fn get(&self, limit: Limit) -> Option<u64> {
        self.numbers[limit as usize]
    }

    pub fn set(&mut self, limit: Limit, value: Option<u64>) {
        self.numbers[limit as usize] = value;
    }

    /// The limits that `annotations` ask for, and what was wrong with them.
    /// A missing value is the default's; one that cannot be read stays as it is in `self`.
    pub fn updated(&self, annotations: &BTreeMap<String, String>, defaults: &Self) -> (Self, Vec<String>) {
        let mut next = Self { hosts: Vec::new(), ..defaults.clone() };
        let mut problems = Vec::new();
        let mut keep =
            |error: InvalidLimit| problems.push(format!("{error}. The last good value still applies."));
        for limit in Limit::ALL {
            if let Some(text) = annotations.get(limit.annotation()) {
                next.set(limit, limit.parse(text).map_err(&mut keep).unwrap_or(self.get(limit)));
            }
        }
        if let Some(text) = annotations.get(HOSTS_ANNOTATION) {
            next.hosts = parse_hosts(text).map_err(&mut keep).unwrap_or_else(|()| self.hosts.clone());
        }
        if let Some(text) = annotations.get(EGRESS_ANNOTATION) {
            next.egress = Egress::parse(text).map_err(&mut keep).unwrap_or_else(|()| self.egress.clone());
            // A mistyped grant must not open the network, also after a restart.
            next.egress.closed |= Egress::asks_to_close(text);
        }
        let known = Limit::ALL.map(Limit::annotation);
        let unknown = |key: &&String| key.starts_with("meitner/max") && !known.contains(&key.as_str());
        for key in annotations.keys().filter(unknown).take(8) {
            problems.push(format!("{key:?} is not a limit. The limits are {}.", known.join(", ")));
        }
        (next, problems)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_sizes_are_read_as_people_write_them() {
        assert_eq!(Limit::Builds.parse(" 20\r\n"), Ok(Some(20)));
        assert_eq!(Limit::Builds.parse("0"), Ok(Some(0)));
        assert_eq!(Limit::Builds.parse("Unlimited"), Ok(None));
        assert_eq!(Limit::ArchiveBytes.parse("500Mi"), Ok(Some(500 << 20)));
        assert_eq!(Limit::ArchiveBytes.parse("2 GB"), Ok(Some(2_000_000_000)));
        for bad in ["", "-1", "1.5", "ten", "5Mi", "99999999999999999999", "５"] {
            assert!(Limit::Builds.parse(bad).is_err(), "{bad}");
        }
        assert!(Limit::ArchiveBytes.parse("99999999999Ti").is_err());
    }

    #[test]
    fn memory_and_cores_are_written_as_in_kubernetes() {
        for (limit, text, value, written) in [
            (Limit::Cpu, "500m", 500, "500m"),
            (Limit::Cpu, "1.5", 1500, "1500m"),
            (Limit::Cpu, "2", 2000, "2"),
            (Limit::Cpu, ".0001", 1, "1m"),
            (Limit::Cpu, "0", 0, "0"),
            (Limit::Memory, "1.5Gi", 1536 << 20, "1536Mi"),
            (Limit::Memory, "1k", 1000, "1000"),
        ] {
            assert_eq!((limit.parse(text), limit.format(value).as_str()), (Ok(Some(value)), written));
            assert_eq!(limit.parse(written), Ok(Some(value)));
        }
        for bad in ["", ".", "m", "1.2.3", "1.5m", "-1", "1Gi", "1e3", "99999999999999999"] {
            assert!(Limit::Cpu.parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_mistyped_grant_leaves_the_network_closed() {
        let annotations = [(EGRESS_ANNOTATION.to_owned(), "none,db".to_owned())].into();
        let (limits, problems) = Limits::default().updated(&annotations, &Limits::default());
        assert_eq!((limits.egress, problems.len()), (Egress { closed: true, grants: Vec::new() }, 1));
    }

    #[test]
    fn hosts_are_normalized() {
        assert_eq!(parse_hosts("B.example., *.a.example\nb.example").unwrap(), ["*.a.example", "b.example"]);
        for bad in ["http://a.example", "a.example:80", "*", "a..b", "a.*.b"] {
            assert!(parse_hosts(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_misspelt_limit_is_reported_and_default_hosts_grant_nothing() {
        let annotations = [("meitner/max-instance".to_owned(), "3".to_owned())].into();
        let defaults = Limits { hosts: vec!["a.example".into()], ..Limits::default() };
        let (limits, problems) = Limits::default().updated(&annotations, &defaults);
        assert_eq!(limits, Limits::default());
        assert!(problems[0].contains("\"meitner/max-instance\" is not a limit"), "{problems:?}");
    }
}
