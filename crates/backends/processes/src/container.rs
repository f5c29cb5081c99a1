//! What a process takes from an Environment's container settings.

use meitner_backend::{Problem, Reason};
use meitner_env_servers::{Kind, RUNTIME_ANNOTATION};
use meitner_resources::{Environment, Resources};
use serde_json::Value;

pub struct Container {
    pub kind: Kind,
    pub memory_bytes: Option<u64>,
    pub millicores: Option<u64>,
    variables: Vec<(String, Source)>,
}

/// The limits that a Function sets itself.
pub struct Allowance {
    pub memory_bytes: Option<u64>,
    pub millicores: Option<u64>,
}

impl Allowance {
    pub fn of(resources: &Resources) -> Result<Self, Problem> {
        let limit = |name| resources.limits.get(name).map_or("0", |quantity| &quantity.0);
        Ok(Self { memory_bytes: memory_limit(limit("memory"))?, millicores: cpu_limit(limit("cpu"))? })
    }
}

enum Source {
    Text(String),
    InstanceName,
    Namespace,
}

impl Container {
    pub fn of_runtime(environment: &Environment) -> Result<Self, Problem> {
        let runtime = &environment.spec.runtime;
        let mut container = Self::read(
            environment,
            &runtime.image,
            &runtime.container,
            &runtime.podspec,
            environment.name(),
        )?;
        if let Some(limit) = environment.spec.resources.limits.get("memory") {
            container.memory_bytes = memory_limit(&limit.0)?;
        }
        if let Some(limit) = environment.spec.resources.limits.get("cpu") {
            container.millicores = cpu_limit(&limit.0)?;
        }
        Ok(container)
    }

    pub fn of_builder(environment: &Environment) -> Result<Self, Problem> {
        let builder = &environment.spec.builder;
        Self::read(environment, &builder.image, &builder.container, &builder.podspec, "builder")
    }

    pub fn variable_names(&self) -> impl Iterator<Item = &str> {
        self.variables.iter().map(|(name, _)| name.as_str())
    }

    pub fn variables(&self, instance: &str, namespace: &str) -> impl Iterator<Item = (String, String)> {
        self.variables.iter().map(move |(name, source)| {
            let value = match source {
                Source::Text(text) => text,
                Source::InstanceName => instance,
                Source::Namespace => namespace,
            };
            (name.clone(), value.to_owned())
        })
    }

    fn read(
        environment: &Environment,
        image: &str,
        container: &Option<Value>,
        podspec: &Option<Value>,
        name_in_pod: &str,
    ) -> Result<Self, Problem> {
        let annotation =
            environment.metadata.annotations.as_ref().and_then(|all| all.get(RUNTIME_ANNOTATION));
        let kind = Kind::for_environment(image, annotation.map(String::as_str))
            .map_err(|message| Problem::new(Reason::UnknownImage, message))?;
        let mut result = Self { kind, memory_bytes: None, millicores: None, variables: Vec::new() };
        let in_pod =
            podspec.iter().flat_map(|pod| items(&pod["containers"])).filter(|one| one["name"] == name_in_pod);
        for settings in container.iter().chain(in_pod) {
            if !items(&settings["envFrom"]).is_empty() {
                return Err(needs_cluster("envFrom"));
            }
            for entry in items(&settings["env"]) {
                result.variables.push(variable(entry)?);
            }
            if let Some(limit) = text(&settings["resources"]["limits"]["memory"]) {
                result.memory_bytes = memory_limit(&limit)?;
            }
            if let Some(limit) = text(&settings["resources"]["limits"]["cpu"]) {
                result.millicores = cpu_limit(&limit)?;
            }
        }
        Ok(result)
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}

fn variable(entry: &Value) -> Result<(String, Source), Problem> {
    let (name, value) = (text(&entry["name"]).unwrap_or_default(), text(&entry["value"]).unwrap_or_default());
    if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
        let message =
            format!("the variable {name:?} cannot be set; give it a name without '=', and no NUL character");
        return Err(Problem::new(Reason::Invalid, message));
    }
    let source = match entry["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
        Some("metadata.name") => Source::InstanceName,
        Some("metadata.namespace") => Source::Namespace,
        _ if entry["valueFrom"].is_null() => Source::Text(value),
        _ => return Err(needs_cluster(&format!("the valueFrom of variable {name:?}"))),
    };
    Ok((name, source))
}

fn needs_cluster(what: &str) -> Problem {
    let cure = "on one machine, give a plain value, or name the Secret or ConfigMap in the Function and read its file";
    Problem::new(Reason::NeedsCluster, format!("{what} needs a cluster; {cure}"))
}

/// Reads a Kubernetes quantity.
fn amount(quantity: &str) -> Option<f64> {
    let binary =
        ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..).map(|(unit, n)| (unit, 1024f64.powi(n)));
    let decimal = ["m", "", "k", "M", "G", "T", "P", "E"]
        .into_iter()
        .zip(-1..)
        .map(|(unit, n)| (unit, 1000f64.powi(n)));
    binary
        .chain(decimal)
        .find_map(|(unit, factor)| Some(quantity.trim().strip_suffix(unit)?.parse::<f64>().ok()? * factor))
}

/// In millicores. Zero means no limit.
fn cpu_limit(quantity: &str) -> Result<Option<u64>, Problem> {
    match amount(quantity) {
        Some(0.0) => Ok(None),
        Some(cores) if cores > 0.0 && cores.is_finite() => Ok(Some(((cores * 1000.0).round() as u64).max(1))),
        _ => {
            let message =
                format!("the CPU limit {quantity:?} is not a number of cores; write it like 500m or 2");
            Err(Problem::new(Reason::Invalid, message))
        }
    }
}

/// Zero means no limit.
fn memory_limit(quantity: &str) -> Result<Option<u64>, Problem> {
    match amount(quantity) {
        Some(0.0) => Ok(None),
        Some(bytes) if bytes >= 4_194_304.0 && bytes.is_finite() => Ok(Some((bytes as u64).min(1 << 60))),
        _ => {
            let message =
                format!("the memory limit {quantity:?} is not a size of at least 4Mi; write it like 128Mi");
            Err(Problem::new(Reason::Invalid, message))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn memory_limits_are_quantities() {
        for (text, bytes) in
            [("128Mi", 128 << 20), ("1.5Gi", 3 << 29), ("1G", 1_000_000_000), ("5e6", 5_000_000)]
        {
            assert_eq!(memory_limit(text), Ok(Some(bytes)));
        }
        assert_eq!(memory_limit("0"), Ok(None));
        for text in ["128m", "-1Gi", "lots", "inf", "NaN", ""] {
            assert!(memory_limit(text).is_err(), "{text}");
        }
    }

    #[test]
    fn cpu_limits_are_quantities() {
        assert_eq!(
            ["250m", "1.5", "2", "0"].map(|it| cpu_limit(it).unwrap()),
            [Some(250), Some(1500), Some(2000), None]
        );
        for text in ["-1", "many", "inf", "NaN", ""] {
            assert!(cpu_limit(text).is_err(), "{text}");
        }
    }

    #[test]
    fn variables_that_need_a_cluster_are_refused_by_name() {
        let entry = json!({"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}});
        assert!(variable(&entry).err().unwrap().message.contains("\"TOKEN\" needs a cluster"));
        assert!(variable(&json!({"name": "A=B"})).is_err());
    }
}
