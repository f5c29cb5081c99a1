//! Which fields have an effect on one machine. All others are reported, also ones that are unknown here.

use meitner_resources::{Environment, ExecutorType, Function, Violation};
use serde_json::Value;

use crate::machine::Machine;

const IGNORED: &str = "has no effect without a cluster; remove it";
const NOT_ENFORCED: &str = "has no effect, since this server lacks the sandbox or cgroups; its log says at the start how to get them";
/// The least time that a busy instance gets to finish, in seconds.
const DRAIN: i64 = 360;
/// Fission's CLI writes this into every function.
const USUAL_CPU_TARGET: i64 = 80;
const LIMITS: &str = "resources.limits";

/// Below `spec`. Each covers what is below it. Some have no effect on a cluster either, and are reported as such.
const OF_ENVIRONMENT: &[&str] = &[
    "version",
    "runtime.image",
    "builder.image",
    "builder.command",
    "poolsize",
    "keeparchive",
    "allowedFunctionsPerContainer",
    "allowAccessToExternalNetwork",
];
/// `envFrom` is refused, not ignored.
const OF_CONTAINER: &[&str] = &["name", "env", "envFrom"];
const OF_FUNCTION: &[&str] = &[
    "environment",
    "package",
    "secrets",
    "configmaps",
    "functionTimeout",
    "idletimeout",
    "concurrency",
    "requestsPerPod",
    "onceOnly",
    "retainPods",
    "streaming",
    "tool",
    "InvokeStrategy.StrategyType",
    "InvokeStrategy.ExecutionStrategy.ExecutorType",
    "InvokeStrategy.ExecutionStrategy.MinScale",
    "InvokeStrategy.ExecutionStrategy.MaxScale",
    "InvokeStrategy.ExecutionStrategy.SpecializationTimeout",
];

/// The keys of `resources.limits` that this machine can enforce.
#[derive(Clone, Copy)]
pub struct Enforced {
    of_environment: &'static [&'static str],
    of_function: &'static [&'static str],
}

impl Enforced {
    pub fn on(machine: &Machine) -> Self {
        let (of_environment, of_function): (&[&str], &[&str]) = match &machine.cgroups {
            Some(tree) if tree.has_cpu() => (&["memory", "cpu"], &["memory", "cpu"]),
            Some(_) => (&["memory"], &["memory"]),
            // A resource limit stands in, but only from a process's start.
            None if machine.isolation.method().is_some() => (&["memory"], &[]),
            None => (&[], &[]),
        };
        Self { of_environment, of_function }
    }
}

/// The key, if `field` is a limit that a machine with cgroups enforces.
fn limit_named(field: &str) -> Option<&'static str> {
    ["memory", "cpu"].into_iter().find(|key| field.ends_with(&format!("{LIMITS}.{key}")))
}

pub fn ignored_in_environment(environment: &Environment, enforced: Enforced) -> Vec<Violation> {
    let (spec, name) = (environment.to_json()["spec"].take(), environment.metadata.name.as_deref());
    let mut honored: Vec<_> = OF_ENVIRONMENT.iter().map(|path| format!("spec.{path}")).collect();
    if environment.spec.termination_grace_period <= DRAIN {
        honored.push("spec.terminationGracePeriod".to_owned());
    }
    honored.extend(enforced.of_environment.iter().map(|key| format!("spec.{LIMITS}.{key}")));
    for (part, main) in [("runtime", name.unwrap_or_default()), ("builder", "builder")] {
        let in_pod = spec[part]["podspec"]["containers"].as_array().into_iter().flatten().enumerate();
        let in_pod = in_pod.filter(|(_, it)| it["name"] == main);
        let in_pod = in_pod.map(|(index, it)| (format!("podspec.containers[{index}]"), it));
        let is_overridden =
            |key: &str| part == "runtime" && environment.spec.resources.limits.contains_key(key);
        for (path, container) in in_pod.chain([("container".to_owned(), &spec[part]["container"])]) {
            let limits = enforced.of_environment.iter().filter(|key| !is_overridden(key));
            honored.extend(limits.map(|key| format!("spec.{part}.{path}.{LIMITS}.{key}")));
            let image = (container["image"] == spec[part]["image"]).then_some("image");
            let fields = OF_CONTAINER.iter().copied().chain(image);
            honored.extend(fields.map(|field| format!("spec.{part}.{path}.{field}")));
        }
    }
    let explain = |field: &str| match limit_named(field) {
        None => IGNORED.to_owned(),
        Some(key) if enforced.of_environment.contains(&key) => {
            format!("has no effect here, since spec.{LIMITS}.{key} wins; remove it")
        }
        Some(_) => NOT_ENFORCED.to_owned(),
    };
    ignored(&spec, &honored).into_iter().map(|field| Violation::new(&field, explain(&field))).collect()
}

pub fn ignored_in_function(function: &Function, enforced: Enforced) -> Vec<Violation> {
    // It is refused as a whole.
    if function.executor_type() == ExecutorType::Container {
        return Vec::new();
    }
    let mut honored: Vec<_> = OF_FUNCTION.iter().map(|path| format!("spec.{path}")).collect();
    if function.strategy().target_cpu_percent == USUAL_CPU_TARGET {
        honored.push("spec.InvokeStrategy.ExecutionStrategy.TargetCPUPercent".to_owned());
    }
    honored.extend(enforced.of_function.iter().map(|key| format!("spec.{LIMITS}.{key}")));
    let explain = |field: &str| match field
        .strip_prefix("spec.")
        .filter(|it| it.starts_with(LIMITS))
        .and_then(limit_named)
    {
        Some(_) => NOT_ENFORCED,
        None => IGNORED,
    };
    let fields = ignored(&function.to_json()["spec"], &honored);
    fields.into_iter().map(|field| Violation::new(&field, explain(&field))).collect()
}

/// The paths of what is set in `spec` and not honored.
fn ignored(spec: &Value, honored: &[String]) -> Vec<String> {
    let (mut found, mut unseen) = (Vec::new(), vec![("spec".to_owned(), spec)]);
    while let Some((path, value)) = unseen.pop() {
        if honored.contains(&path) || is_unset(value) {
            continue;
        }
        let is_below = |it: &String| it.strip_prefix(&path).is_some_and(|rest| rest.starts_with(['.', '[']));
        let has_parts = honored.iter().any(is_below)
            || [".podspec", ".resources", ".resources.limits"].iter().any(|end| path.ends_with(end));
        match value {
            Value::Object(map) if has_parts => {
                unseen.extend(map.iter().map(|(key, value)| (format!("{path}.{key}"), value)));
            }
            Value::Array(list) if has_parts => {
                unseen.extend(
                    list.iter().enumerate().map(|(index, value)| (format!("{path}[{index}]"), value)),
                );
            }
            _ => found.push(path),
        }
    }
    found.sort();
    found
}

/// Go's clients write zero values for what was left out.
fn is_unset(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(on) => !on,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty() || text == "0",
        Value::Array(list) => list.iter().all(is_unset),
        Value::Object(map) => map.values().all(is_unset),
    }
}
