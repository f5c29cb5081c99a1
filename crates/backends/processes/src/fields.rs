//! Which fields have an effect on one machine. All others are reported, also ones that are unknown here.

use meitner_resources::{Environment, ExecutorType, Function, Violation};
use serde_json::Value;

const IGNORED: &str = "has no effect without a cluster; remove it";
/// The least time that a busy instance gets to finish, in seconds.
const DRAIN: i64 = 360;
/// Fission's CLI writes this into every function.
const USUAL_CPU_TARGET: i64 = 80;
const MEMORY: &str = "resources.limits.memory";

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

pub fn ignored_in_environment(environment: &Environment, is_sandboxed: bool) -> Vec<Violation> {
    let (spec, name) = (environment.to_json()["spec"].take(), environment.metadata.name.as_deref());
    let mut honored: Vec<_> = OF_ENVIRONMENT.iter().map(|path| format!("spec.{path}")).collect();
    if environment.spec.termination_grace_period <= DRAIN {
        honored.push("spec.terminationGracePeriod".to_owned());
    }
    honored.extend(is_sandboxed.then(|| format!("spec.{MEMORY}")));
    for (part, main) in [("runtime", name.unwrap_or_default()), ("builder", "builder")] {
        let in_pod = spec[part]["podspec"]["containers"].as_array().into_iter().flatten().enumerate();
        let in_pod = in_pod.filter(|(_, it)| it["name"] == main);
        let in_pod = in_pod.map(|(index, it)| (format!("podspec.containers[{index}]"), it));
        let is_overridden = part == "runtime" && environment.spec.resources.limits.contains_key("memory");
        for (path, container) in in_pod.chain([("container".to_owned(), &spec[part]["container"])]) {
            let memory = (is_sandboxed && !is_overridden).then_some(MEMORY);
            let image = (container["image"] == spec[part]["image"]).then_some("image");
            let fields = OF_CONTAINER.iter().copied().chain(memory).chain(image);
            honored.extend(fields.map(|field| format!("spec.{part}.{path}.{field}")));
        }
    }
    let explain = |field: &str| match field {
        _ if !field.ends_with(MEMORY) => IGNORED,
        _ if is_sandboxed => "has no effect here, since spec.resources.limits.memory wins; remove it",
        _ => "has no effect, since this server runs code without the sandbox; remove it",
    };
    ignored(&spec, &honored).into_iter().map(|field| Violation::new(&field, explain(&field))).collect()
}

pub fn ignored_in_function(function: &Function) -> Vec<Violation> {
    // It is refused as a whole.
    if function.executor_type() == ExecutorType::Container {
        return Vec::new();
    }
    let mut honored: Vec<_> = OF_FUNCTION.iter().map(|path| format!("spec.{path}")).collect();
    if function.strategy().target_cpu_percent == USUAL_CPU_TARGET {
        honored.push("spec.InvokeStrategy.ExecutionStrategy.TargetCPUPercent".to_owned());
    }
    let (namespace, environment) = (function.namespace(), function.environment_name());
    let explain = |field: &str| match field.ends_with(MEMORY) {
        true => format!(
            "has no effect without a cluster; use `meitner env update -n {namespace} --name {environment} --maxmemory MIB`"
        ),
        false => IGNORED.to_owned(),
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
