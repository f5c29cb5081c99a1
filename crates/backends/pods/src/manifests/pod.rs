//! Pod specs, and the pods that Meitner makes itself.

use std::path::Path;

use meitner_agent::{self as sidecar, Mode};
use meitner_backend::{Problem, Reason, Template};
use meitner_limits::Limit;
use meitner_packaging::place::{CONFIGS, PODINFO, SECRETS, USERFUNC};
use meitner_resources::{Environment, Function, Resources, Violation};
use serde_json::{Value, json};

use super::{
    AGENT_CONTAINER, Context, KEY, LOAD_MODE, WORKLOAD, inherited,
    merge::{self, fill, items, overlay},
    object_name, owned_by,
    rights::AGENT_SECRET,
};
use crate::{agent_client::LoadMode, api::POD, observed::Meta};

const AGENT_USER: u64 = 65532;
/// Seconds for which a deleted pod serves on, while every replica and node stops sending to it.
const DRAIN: u64 = 5;
const DEFAULT_GRACE: u64 = 30;
/// Goes with the default limit, all of which Kubernetes would reserve otherwise.
const MEMORY_REQUEST: u64 = 32 << 20;

pub(crate) fn pool(context: &Context, template: &Template, suffix: &str) -> Result<Value, Problem> {
    let environment = &*template.environment;
    let mut labels = environment_labels(environment);
    overlay(
        &mut labels,
        &json!({WORKLOAD: Mode::Pool.as_str(), "executorType": "poolmgr", "managed": "true"}),
    );
    let annotations = json!({KEY: template.key, LOAD_MODE: json!(LoadMode::of(environment)).to_string()});
    let name = object_name(&["poolmgr", environment.metadata.name()], suffix);
    let spec = runtime_spec(context, environment, Mode::Pool, None)?;
    Ok(bare_pod(&name, environment, labels, annotations, spec))
}

pub(crate) fn builder(context: &Context, environment: &Environment, suffix: &str) -> Result<Value, Problem> {
    let (builder, metadata) = (&environment.spec.builder, &environment.metadata);
    let packages = Path::new("/").join(sidecar::PACKAGES);
    let mounts = json!([{"name": sidecar::PACKAGES, "mountPath": packages}]);
    let main = json!({"name": "builder", "image": builder.image, "volumeMounts": mounts});
    let mut spec = agent_spec(
        context,
        environment,
        Mode::Builder,
        main,
        json!([{"name": sidecar::PACKAGES, "emptyDir": {}}]),
    );
    spec["terminationGracePeriodSeconds"] = 1.into();
    customize(&mut spec, "spec.builder", environment.validate(), &builder.container, &builder.podspec)?;
    // Last, because spec files often repeat Fission's `/builder` command.
    overlay(&mut spec["containers"][0], &json!({"command": sidecar::builder_command(&packages), "args": []}));
    finish(context, &mut spec, Mode::Builder);
    let labels = json!({
        WORKLOAD: Mode::Builder.as_str(),
        "owner": "buildermgr",
        "envName": metadata.name(),
        "envNamespace": metadata.namespace,
        "envResourceVersion": metadata.resource_version,
    });
    Ok(bare_pod(&object_name(&["builder", metadata.name()], suffix), environment, labels, json!({}), spec))
}

fn bare_pod(name: &str, environment: &Environment, labels: Value, annotations: Value, spec: Value) -> Value {
    let mut pod = POD.named(name);
    overlay(&mut pod["metadata"], &inherited(&[&environment.metadata], labels, annotations));
    pod["metadata"]["ownerReferences"] = owned_by("Environment", &environment.metadata);
    pod["spec"] = spec;
    pod
}

pub(super) fn environment_labels(environment: &Environment) -> Value {
    let metadata = &environment.metadata;
    json!({
        "environmentName": metadata.name(),
        "environmentNamespace": metadata.namespace,
        "environmentUid": metadata.uid(),
    })
}

/// The runtime and its agent. `function`'s resources win over the Environment's.
pub(crate) fn runtime_spec(
    context: &Context,
    environment: &Environment,
    mode: Mode,
    function: Option<&Function>,
) -> Result<Value, Problem> {
    let runtime = &environment.spec.runtime;
    let name = environment.metadata.name().replace('.', "-");
    let mount = |name: &str, path: &str| json!({"name": name, "mountPath": format!("/{path}")});
    let main = json!({
        "name": if name == AGENT_CONTAINER { "runtime" } else { &name },
        "image": runtime.image,
        "ports": [{"name": "http-env", "containerPort": sidecar::RUNTIME_PORT}],
        "resources": resources(&environment.spec.resources),
        "volumeMounts": [
            mount("userfunc", USERFUNC),
            mount("secrets", SECRETS),
            mount("configmaps", CONFIGS),
            mount("podinfo", PODINFO),
        ],
    });
    let field = |name| json!({"path": name, "fieldRef": {"fieldPath": format!("metadata.{name}")}});
    let volumes = json!([
        {"name": "userfunc", "emptyDir": {}},
        {"name": "secrets", "emptyDir": {"medium": "Memory"}},
        {"name": "configmaps", "emptyDir": {"medium": "Memory"}},
        {"name": "podinfo", "downwardAPI": {"items": [field("name"), field("namespace")]}},
    ]);
    let mut spec = agent_spec(context, environment, mode, main, volumes);
    let grace = environment.termination_grace_period().as_secs();
    spec["terminationGracePeriodSeconds"] = if grace == 0 { DEFAULT_GRACE } else { grace }.into();
    customize(&mut spec, "spec.runtime", environment.validate(), &runtime.container, &runtime.podspec)?;
    if let Some(function) = function {
        overlay(&mut spec["containers"][0]["resources"], &resources(&function.spec.resources));
    }
    finish(context, &mut spec, mode);
    Ok(spec)
}

/// The pod of a container function, which has no agent.
pub(super) fn container_spec(context: &Context, function: &Function) -> Result<Value, Problem> {
    let given = function.spec.podspec.as_ref().unwrap_or(&Value::Null);
    let named = items(&given["containers"]).find(|it| it["name"] == function.metadata.name());
    let usable = named.or_else(|| items(&given["containers"]).next()).and_then(|main| {
        Some((main["name"].as_str()?, u16::try_from(main["ports"][0]["containerPort"].as_u64()?).ok()?))
    });
    let Some((name, port)) = usable else {
        return Err(invalid(
            "spec.podspec.containers: needs a container with a name and a containerPort".into(),
        ));
    };
    let secrets = function.spec.secrets.iter().map(|it| json!({"secretRef": {"name": it.name}}));
    let config_maps = function.spec.configmaps.iter().map(|it| json!({"configMapRef": {"name": it.name}}));
    let mut spec = base_spec(json!([{
        "name": name,
        "imagePullPolicy": context.settings.image_pull_policy,
        "resources": resources(&function.spec.resources),
        "envFrom": config_maps.chain(secrets).collect::<Vec<_>>(),
    }]));
    spec["terminationGracePeriodSeconds"] = DEFAULT_GRACE.into();
    customize(&mut spec, "spec", function.validate(), &None, &function.spec.podspec)?;
    // Fission's CLI writes 0 where none is asked for, which would cut requests off in a rolling update.
    if spec["terminationGracePeriodSeconds"] == 0 {
        spec["terminationGracePeriodSeconds"] = DEFAULT_GRACE.into();
    }
    let main = &mut spec["containers"][0];
    if main.get("readinessProbe").is_none() {
        main["readinessProbe"] =
            json!({"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": 10});
    }
    finish(context, &mut spec, Mode::Deployment);
    Ok(spec)
}

fn base_spec(containers: Value) -> Value {
    json!({
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "containers": containers,
    })
}

/// `main`, and an agent that shares its volumes.
fn agent_spec(
    context: &Context,
    environment: &Environment,
    mode: Mode,
    mut main: Value,
    volumes: Value,
) -> Value {
    let own_mounts = [
        json!({"name": "meitner-tls", "mountPath": sidecar::TLS_FOLDER, "readOnly": true}),
        json!({"name": "meitner-state", "mountPath": format!("/{}", sidecar::STATE_FOLDER)}),
    ];
    let own_volumes = [
        json!({"name": "meitner-tls", "secret": {"secretName": AGENT_SECRET}}),
        json!({"name": "meitner-state", "emptyDir": {}}),
    ];
    let mut agent = json!({
        "name": AGENT_CONTAINER,
        "image": context.settings.agent_image,
        "imagePullPolicy": context.settings.image_pull_policy,
        "command": ["/meitner-agent", "sidecar", mode.as_str()],
        "ports": [{"name": "agent", "containerPort": sidecar::CONTROL_PORT}],
        "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}},
        "securityContext": {"runAsNonRoot": true, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": items(&main["volumeMounts"]).chain(&own_mounts).collect::<Vec<_>>(),
    });
    if mode == Mode::Deployment {
        // Paces rolling updates and the Service. Meitner itself hears from the agent at once.
        let check = json!({"path": sidecar::READY_PATH, "port": sidecar::CALLBACK_PORT});
        agent["readinessProbe"] = json!({"httpGet": check, "periodSeconds": 1});
    }
    main["imagePullPolicy"] = context.settings.image_pull_policy.as_str().into();
    let mut spec = base_spec(json!([main, agent]));
    spec["volumes"] = json!(items(&volumes).chain(&own_volumes).collect::<Vec<_>>());
    if !environment.spec.image_pull_secret.is_empty() {
        spec["imagePullSecrets"] = json!([{"name": environment.spec.image_pull_secret}]);
    }
    spec
}

/// Merges in the `container` and `podspec` found under `field`, unless they are unsafe.
fn customize(
    spec: &mut Value,
    field: &str,
    mut violations: Vec<Violation>,
    container: &Option<Value>,
    pod_spec: &Option<Value>,
) -> Result<(), Problem> {
    let (container_field, pod_field) = (format!("{field}.container"), format!("{field}.podspec"));
    violations.retain(|it| it.field.starts_with(&container_field) || it.field.starts_with(&pod_field));
    violations.extend(pod_spec.iter().flat_map(|given| tokens(&pod_field, given)));
    if !violations.is_empty() {
        return Err(invalid(Violation::join(&violations)));
    }
    if let Some(container) = container {
        merge::container(&mut spec["containers"][0], container)
            .map_err(|why| invalid(format!("{container_field}: {why}")))?;
    }
    let merged = pod_spec.as_ref().map_or(Ok(()), |given| merge::pod_spec(spec, given));
    merged.map_err(|why| invalid(format!("{pod_field}: {why}")))
}

/// The ways in which a pod spec asks for a token for the Kubernetes API.
fn tokens(field: &str, given: &Value) -> Vec<Violation> {
    let why = "functions and builds get no Kubernetes token";
    let is_for_the_api = |audience: &str| audience.is_empty() || audience.contains("kubernetes");
    let mut found = Vec::new();
    if given["automountServiceAccountToken"] == true {
        found.push(Violation::new(
            format!("{field}.automountServiceAccountToken"),
            format!("{why}; remove it"),
        ));
    }
    for (index, volume) in items(&given["volumes"]).enumerate() {
        let mut tokens =
            items(&volume["projected"]["sources"]).filter_map(|it| it.get("serviceAccountToken"));
        if tokens.any(|token| token["audience"].as_str().is_none_or(is_for_the_api)) {
            let message = format!("{why}; give the token the audience of another service");
            found.push(Violation::new(format!("{field}.volumes[{index}]"), message));
        }
    }
    found
}

/// What depends on the user's additions, or must hold in spite of them.
fn finish(context: &Context, spec: &mut Value, mode: Mode) {
    // A restarted runtime would answer requests without its function, so a pool replaces the pod instead.
    spec["restartPolicy"] = if mode == Mode::Deployment { "Always" } else { "Never" }.into();
    let drain =
        spec["terminationGracePeriodSeconds"].as_u64().unwrap_or_default().saturating_sub(1).min(DRAIN);
    // A container's limit may not be above the pod's, which serves as well.
    if let Some(limit) =
        context.settings.memory_limit.filter(|_| spec["resources"]["limits"]["memory"].is_null())
    {
        containers(spec).filter(|it| it["name"] != AGENT_CONTAINER).for_each(|it| limit_memory(it, limit));
    }
    let main = spec["containers"][0].clone();
    if drain > 0 && main["lifecycle"]["preStop"].is_null() {
        overlay(
            &mut spec["containers"][0],
            &json!({"lifecycle": {"preStop": {"sleep": {"seconds": drain}}}}),
        );
    }
    // As the runtime's user, the agent writes files that the runtime can read whatever their mode.
    let user = [&main, &*spec].into_iter().find_map(|it| it["securityContext"]["runAsUser"].as_u64());
    let mut agent =
        json!({"securityContext": {"runAsUser": user.filter(|user| *user != 0).unwrap_or(AGENT_USER)}});
    // A quota on limits refuses a pod unless every container has them.
    for (resource, limit) in [("cpu", "250m"), ("memory", "128Mi")] {
        if !main["resources"]["limits"][resource].is_null() {
            agent["resources"]["limits"][resource] = limit.into();
        }
    }
    let mut defaults = json!({
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["NET_RAW"]}},
    });
    if context.is_restricted() {
        overlay(
            &mut defaults["securityContext"],
            &json!({"runAsNonRoot": true, "capabilities": {"drop": ["ALL"]}}),
        );
    }
    for container in containers(spec) {
        if container["name"] == AGENT_CONTAINER {
            fill(container, agent.clone());
        }
        fill(container, defaults.clone());
    }
}

fn containers(spec: &mut Value) -> impl Iterator<Item = &mut Value> {
    let fields = spec.as_object_mut().into_iter().flatten();
    let lists = fields.filter(|(key, _)| matches!(key.as_str(), "initContainers" | "containers"));
    lists.filter_map(|(_, list)| list.as_array_mut()).flatten()
}

/// A container that sets no limit gets `limit`, or its own request if that is more.
fn limit_memory(container: &mut Value, limit: u64) {
    let given = &container["resources"];
    if !given["limits"]["memory"].is_null() {
        return;
    }
    let (request, size) = (&given["requests"]["memory"], |bytes| json!(Limit::Memory.format(bytes)));
    let bytes = request.as_u64().or_else(|| Limit::Memory.parse(request.as_str()?).ok()?);
    let most =
        if request.is_null() || bytes.is_some_and(|it| it <= limit) { size(limit) } else { request.clone() };
    let defaults =
        json!({"limits": {"memory": most}, "requests": {"memory": size(limit.min(MEMORY_REQUEST))}});
    fill(container, json!({"resources": defaults}));
}

/// Fission reads 0 as not set.
fn resources(resources: &Resources) -> Value {
    let mut json = json!({});
    for (field, amounts) in [("limits", &resources.limits), ("requests", &resources.requests)] {
        for (name, amount) in amounts.iter().filter(|(_, amount)| amount.0 != "0") {
            json[field][name] = amount.0.as_str().into();
        }
    }
    json
}

fn invalid(message: String) -> Problem {
    Problem::new(Reason::InvalidPodSpec, message)
}
