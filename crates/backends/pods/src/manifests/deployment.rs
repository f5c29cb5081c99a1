//! The Deployment, Service and HorizontalPodAutoscaler of a `newdeploy` or `container` function.

use meitner_agent::Mode;
use meitner_backend::{Problem, Workload};
use meitner_resources::{ExecutorType, Function};
use serde_json::{Value, json};

use super::{Context, KEY, WORKLOAD, inherited, merge::overlay, object_name, owned_by, pod};
use crate::{
    api::{AUTOSCALER, DEPLOYMENT, Kind, SERVICE},
    authority::short_digest,
    observed::Meta,
};

/// On the Deployment: a digest of all three objects.
pub(crate) const APPLIED: &str = "meitner/applied";
/// On the Deployment and its pods: a digest of the pod template.
pub(crate) const REVISION: &str = "meitner/revision";

pub(crate) struct Objects {
    pub name: String,
    pub revision: String,
    pub deployment: Value,
    pub service: Value,
    pub autoscaler: Value,
    pub digest: String,
    pub min_replicas: u32,
    pub max_replicas: u32,
}

pub(crate) fn name(function: &Function, executor: ExecutorType) -> String {
    let uid = function.metadata.uid();
    let suffix = uid.get(uid.len().saturating_sub(17)..).unwrap_or(uid);
    object_name(&[executor.as_str(), function.name(), function.namespace()], suffix)
}

pub(crate) fn objects(context: &Context, workload: &Workload, max_replicas: u32) -> Result<Objects, Problem> {
    let (function, key, environment) = match workload {
        Workload::NewDeploy { template, claim } => {
            (&*claim.function, &claim.key, Some(&*template.environment))
        }
        Workload::Container { function, key } => (&**function, key, None),
    };
    let (executor, spec, mut labels) = match environment {
        Some(environment) => (
            ExecutorType::NewDeploy,
            pod::runtime_spec(context, environment, Mode::Deployment, Some(function))?,
            pod::environment_labels(environment),
        ),
        None => (ExecutorType::Container, pod::container_spec(context, function)?, json!({})),
    };
    let (name, owner) = (name(function, executor), &function.metadata);
    let selector = json!({
        WORKLOAD: Mode::Deployment.as_str(),
        "executorType": executor.as_str(),
        "functionUid": owner.uid(),
    });
    overlay(&mut labels, &selector);
    overlay(&mut labels, &json!({"functionName": owner.name(), "functionNamespace": owner.namespace}));
    let object = |kind: Kind, spec: Value| {
        let mut object = kind.named(&name);
        let metadata = json!({"labels": labels, "ownerReferences": owned_by("Function", owner)});
        overlay(&mut object, &json!({"metadata": metadata, "spec": spec}));
        object
    };

    let main = &spec["containers"][0];
    let port = json!({"name": "http", "port": 80, "targetPort": main["ports"][0]["containerPort"]});
    let service = object(SERVICE, json!({"selector": selector, "ports": [port]}));

    let count = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
    let max_replicas = count(function.max_scale()).min(max_replicas);
    let min_replicas = count(function.min_scale()).max(1).min(max_replicas);
    let scaling = json!({
        "scaleTargetRef": {"apiVersion": DEPLOYMENT.api_version, "kind": DEPLOYMENT.kind, "name": name},
        "minReplicas": min_replicas.max(1),
        "maxReplicas": max_replicas.max(1),
        "metrics": metrics(function, &main["name"]),
    });
    let mut autoscaler = object(AUTOSCALER, scaling);
    overlay(&mut autoscaler["spec"], &json!({"behavior": function.strategy().hpa_behavior}));

    let sources: Vec<_> = environment.map(|it| &it.metadata).into_iter().chain([owner]).collect();
    let mut template =
        json!({"metadata": inherited(&sources, labels.clone(), json!({KEY: key})), "spec": spec});
    let revision = short_digest(&template.to_string());
    template["metadata"]["annotations"][REVISION] = revision.as_str().into();
    // No `replicas`: that field belongs to the autoscaler, and to scaling to and from zero.
    let rollout = json!({
        "selector": {"matchLabels": selector},
        "revisionHistoryLimit": 0,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "20%", "maxUnavailable": "20%"}},
        "template": template,
    });
    let mut deployment = object(DEPLOYMENT, rollout);
    let digest = short_digest(&format!("{deployment}{service}{autoscaler}{max_replicas}"));
    deployment["metadata"]["annotations"] = json!({APPLIED: digest, REVISION: revision});
    Ok(Objects { name, revision, deployment, service, autoscaler, digest, min_replicas, max_replicas })
}

/// CPU and memory are measured on the function's container alone.
fn metrics(function: &Function, container: &Value) -> Vec<Value> {
    let strategy = function.strategy();
    let cpu = match strategy.target_cpu_percent {
        percent if percent > 0 => Some(percent),
        _ => strategy.hpa_metrics.is_empty().then_some(80),
    };
    let cpu = cpu.map(|percent| {
        let target = json!({"type": "Utilization", "averageUtilization": percent});
        json!({"type": "Resource", "resource": {"name": "cpu", "target": target}})
    });
    let of_container = |metric: &Value| {
        if metric["type"] != "Resource" {
            return metric.clone();
        }
        let (name, target) = (&metric["resource"]["name"], &metric["resource"]["target"]);
        let source = json!({"name": name, "container": container, "target": target});
        json!({"type": "ContainerResource", "containerResource": source})
    };
    cpu.iter().chain(&strategy.hpa_metrics).map(of_container).collect()
}
