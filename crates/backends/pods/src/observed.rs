//! The parts of Pods and Deployments that Meitner reads, and what they say is wrong.

use std::net::{IpAddr, SocketAddr};

use meitner_agent::{ANNOUNCE_VARIABLE, Mode};
use meitner_api_client::Condition;
use meitner_backend::{Problem, Reason, Restart};
use meitner_resources::{ObjectMeta, Quantity};
use serde::Deserialize;

use crate::{
    api::explain_refusal,
    manifests::{AGENT_CONTAINER, WORKLOAD},
};

macro_rules! read_only {
    ($(struct $name:ident { $($(#[$meta:meta])* $visibility:vis $field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub(crate) struct $name { $($(#[$meta])* $visibility $field: $type),* }
    )*};
}

read_only! {
    struct Pod { pub metadata: ObjectMeta, spec: PodSpec, status: PodStatus }
    struct PodStatus {
        phase: String,
        message: String,
        #[serde(rename = "podIP")]
        pod_ip: String,
        conditions: Vec<Condition>,
        init_container_statuses: Vec<ContainerStatus>,
        container_statuses: Vec<ContainerStatus>,
    }
    struct PodSpec { containers: Vec<Container> }
    struct Container {
        name: String,
        env: Vec<Variable>,
        ports: Vec<Port>,
        readiness_probe: Option<Probe>,
        resources: Resources,
    }
    struct Resources { limits: Limits }
    struct Limits { memory: Option<Quantity> }
    struct Variable { name: String }
    struct Port { container_port: u16 }
    struct Probe { tcp_socket: Option<serde::de::IgnoredAny>, initial_delay_seconds: u32 }
    struct ContainerStatus {
        name: String,
        image: String,
        restart_count: u32,
        state: ContainerState,
        last_state: ContainerState,
    }
    struct ContainerState {
        waiting: Option<Detail>,
        running: Option<Detail>,
        terminated: Option<Detail>,
    }
    struct Detail { reason: String, message: String, exit_code: i32, finished_at: Option<String> }
    struct Deployment { pub metadata: ObjectMeta, pub spec: DeploymentSpec, status: DeploymentStatus }
    struct DeploymentSpec { pub replicas: u32 }
    struct DeploymentStatus { conditions: Vec<Condition> }
}

/// Parts of any object's metadata, empty where absent.
pub(crate) trait Meta {
    fn name(&self) -> &str;
    fn uid(&self) -> &str;
    fn label(&self, key: &str) -> &str;
    fn annotation(&self, key: &str) -> &str;
}

impl Meta for ObjectMeta {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.uid.as_deref().unwrap_or_default()
    }

    fn label(&self, key: &str) -> &str {
        self.labels.as_ref().and_then(|labels| labels.get(key)).map_or("", String::as_str)
    }

    fn annotation(&self, key: &str) -> &str {
        self.annotations.as_ref().and_then(|annotations| annotations.get(key)).map_or("", String::as_str)
    }
}

impl Pod {
    pub fn ip(&self) -> Option<IpAddr> {
        self.status.pod_ip.parse().ok()
    }

    /// Whether it may be serving although its status has no address yet, because its agent announced itself.
    pub fn may_run_unreported(&self) -> bool {
        let announces = |container: &Container| container.env.iter().any(|it| it.name == ANNOUNCE_VARIABLE);
        self.ip().is_none() && self.problem().is_none() && self.spec.containers.iter().any(announces)
    }

    /// Besides the runtime and the agent. A webhook may have added them.
    pub fn has_extra_containers(&self) -> bool {
        self.spec.containers.len() > 2
    }

    /// Where the first container takes requests.
    pub fn address(&self) -> Option<SocketAddr> {
        Some((self.ip()?, self.spec.containers.first()?.ports.first()?.container_port).into())
    }

    pub fn main_container(&self) -> &str {
        self.spec.containers.first().map_or("", |container| &container.name)
    }

    pub fn is_main_running(&self) -> bool {
        let statuses = &self.status.container_statuses;
        statuses.iter().any(|status| status.name == self.main_container() && status.state.running.is_some())
    }

    pub fn restarts(&self) -> u32 {
        self.status.container_statuses.iter().fold(0, |sum, status| sum.saturating_add(status.restart_count))
    }

    /// Whether readiness means more than an open port, so that only the kubelet can tell.
    pub fn has_own_probe(&self) -> bool {
        let mut containers =
            self.spec.containers.iter().filter(|container| container.name != AGENT_CONTAINER);
        containers.any(|container| {
            container
                .readiness_probe
                .as_ref()
                .is_some_and(|it| it.tcp_socket.is_none() || it.initial_delay_seconds > 0)
        })
    }

    pub fn is_ready(&self) -> bool {
        self.status.conditions.iter().any(|it| it.type_ == "Ready" && it.is_true())
    }

    /// Deleted, evicted or finished: it will never serve again.
    pub fn is_terminal(&self) -> bool {
        self.metadata.deletion_timestamp.is_some() || matches!(&*self.status.phase, "Failed" | "Succeeded")
    }

    /// What keeps the pod from running, beyond the time that a start takes.
    pub fn problem(&self) -> Option<Problem> {
        let name = self.metadata.name();
        if self.metadata.deletion_timestamp.is_some() {
            return Some(deleted(name));
        }
        if !self.status.message.is_empty() && self.is_terminal() {
            let message = format!("Pod {name} was stopped by its node: {}", self.status.message);
            return Some(Problem::new(Reason::Evicted, message));
        }
        if let Some(condition) = self.status.conditions.iter().find(|it| it.reason == "Unschedulable") {
            let message = format!(
                "No node can take the pod: {} Lower its resources, loosen its node selection, or add a node.",
                condition.message
            );
            return Some(Problem::new(Reason::Unschedulable, message));
        }
        let mut statuses = self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        statuses.find_map(|status| {
            status.problem(self, status.name == self.main_container() || status.name == AGENT_CONTAINER)
        })
    }

    /// Of the first container, whether or not it runs again.
    pub fn latest_death(&self) -> Option<Restart> {
        let status = self.status.container_statuses.iter().find(|it| it.name == self.main_container())?;
        let exit = status.state.terminated.as_ref().or(status.last_state.terminated.as_ref())?;
        let (time, pod) = (exit.finished_at.clone()?, self.metadata.name().to_owned());
        Some(Restart { time, pod, cause: status.crash(self, exit) })
    }

    fn out_of_memory(&self, container: &str) -> Problem {
        let problem = |rest: &str| {
            Problem::new(Reason::OutOfMemory, format!("Container {container} ran out of memory{rest}"))
        };
        let spec = self.spec.containers.iter().find(|it| it.name == container);
        let at_limit = match spec.and_then(|it| it.resources.limits.memory.as_ref()) {
            Some(limit) => problem(&format!(" at its limit of {}. Use less, or raise the limit", limit.0)),
            None => problem(", with no limit of its own. Use less, or set a limit that a node can give"),
        };
        let (namespace, label) =
            (self.metadata.namespace.as_deref().unwrap_or_default(), |key| self.metadata.label(key));
        let update =
            |verb, owner| format!("meitner {verb} -n {namespace} --name {} --maxmemory MIB", label(owner));
        match label("executorType") {
            _ if label(WORKLOAD) == Mode::Builder.as_str() => at_limit
                .continued(" in spec.builder")
                .cured_by(format!("kubectl edit environment -n {namespace} {}", label("envName"))),
            _ if container != self.main_container() => at_limit.continued(" in the podspec"),
            "newdeploy" => at_limit.cured_by(update("fn update", "functionName")),
            "container" => at_limit
                .continued(" in its podspec if it is set there, else with")
                .cured_by(update("fn update-container", "functionName")),
            _ => at_limit
                .continued(" in spec.runtime if it is set there, else with")
                .cured_by(update("env update", "environmentName")),
        }
    }
}

pub(crate) fn deleted(pod: &str) -> Problem {
    Problem::new(Reason::InstanceLost, format!("Pod {pod} was deleted."))
}

impl ContainerStatus {
    fn problem(&self, pod: &Pod, must_run: bool) -> Option<Problem> {
        if let Some(exit) = &self.state.terminated {
            return (must_run || exit.exit_code != 0).then(|| self.crash(pod, exit));
        }
        let Detail { reason, message, .. } = self.state.waiting.as_ref()?;
        let (name, image) = (&self.name, &self.image);
        let (reason, message) = match reason.as_str() {
            "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" | "ErrImageNeverPull" => (
                Reason::ImagePullFailed,
                format!("Cannot pull image {image}: {message}. Check its name, and the pull secret."),
            ),
            "CreateContainerConfigError" if message.contains("runAsNonRoot") => (
                Reason::PodSecurity,
                format!(
                    "Image {image} does not name a numeric user other than root, which this pod requires. \
                     Use one that does, or set securityContext.runAsUser in the pod spec."
                ),
            ),
            "CreateContainerConfigError" | "CreateContainerError" | "RunContainerError" => (
                Reason::ContainerNotStarted,
                format!("Container {name} cannot start: {message}. Check its image and settings."),
            ),
            "CrashLoopBackOff" => return Some(self.crash(pod, self.last_state.terminated.as_ref()?)),
            _ => return None,
        };
        Some(Problem::new(reason, message))
    }

    fn crash(&self, pod: &Pod, exit: &Detail) -> Problem {
        let (name, status) = (&self.name, exit.exit_code);
        if exit.reason == "OOMKilled" {
            return pod.out_of_memory(name);
        }
        let signal = if status > 128 { format!(" (signal {})", status - 128) } else { String::new() };
        let output = match exit.message.trim() {
            "" => " and printed nothing".to_owned(),
            text => format!("\nIts last output:\n{text}"),
        };
        Problem::new(Reason::Crashed, format!("Container {name} exited with status {status}{signal}{output}"))
    }
}

impl Deployment {
    /// Why its pods cannot be created.
    pub fn problem(&self) -> Option<Problem> {
        let failure =
            self.status.conditions.iter().find(|it| it.type_ == "ReplicaFailure" && it.is_true())?;
        let (reason, cure) =
            explain_refusal(&failure.message).unwrap_or((Reason::PodRefused, "Check the pod spec."));
        Some(Problem::new(reason, format!("Cannot create a Pod: {}. {cure}", failure.message)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn problem_of(status: Value) -> Option<Problem> {
        let pod =
            json!({"metadata": {"name": "p"}, "spec": {"containers": [{"name": "py"}]}, "status": status});
        serde_json::from_value::<Pod>(pod).unwrap().problem()
    }

    fn container(name: &str, state: Value) -> Value {
        let last = json!({"terminated": {"exitCode": 3, "message": "no module x\n"}});
        json!({"containerStatuses": [{"name": name, "image": "a/b:1", "state": state, "lastState": last}]})
    }

    #[test]
    fn each_way_of_not_running_is_named() {
        let waiting = |reason| container("py", json!({"waiting": {"reason": reason, "message": "m"}}));
        for (status, reason, words) in [
            (waiting("ErrImagePull"), Reason::ImagePullFailed, "a/b:1"),
            (waiting("CrashLoopBackOff"), Reason::Crashed, "status 3\nIts last output:\nno module x"),
            (container("py", json!({"terminated": {"exitCode": 0}})), Reason::Crashed, "status 0"),
            (
                container("py", json!({"terminated": {"reason": "OOMKilled"}})),
                Reason::OutOfMemory,
                "no limit",
            ),
            (json!({"phase": "Failed", "message": "low on disk"}), Reason::Evicted, "low on disk"),
            (
                json!({"conditions": [{"reason": "Unschedulable", "message": "0/1"}]}),
                Reason::Unschedulable,
                "0/1",
            ),
        ] {
            let problem = problem_of(status).unwrap();
            assert_eq!(problem.reason, reason);
            assert!(problem.message.contains(words), "{problem}");
        }
    }

    #[test]
    fn a_kill_for_memory_names_the_limit_and_who_sets_it_also_after_a_restart() {
        let killed = json!({"terminated": {"reason": "OOMKilled", "finishedAt": "2026-01-02T03:04:05Z"}});
        for (executor, cure) in [
            ("poolmgr", "meitner env update -n shop --name python --maxmemory MIB"),
            ("newdeploy", "meitner fn update -n shop --name f --maxmemory MIB"),
            ("container", "meitner fn update-container -n shop --name f --maxmemory MIB"),
        ] {
            let labels = json!({"executorType": executor, "environmentName": "python", "functionName": "f"});
            let pod = json!({
                "metadata": {"name": "p", "namespace": "shop", "labels": labels},
                "spec": {"containers": [{"name": "py", "resources": {"limits": {"memory": "64Mi"}}}]},
                "status": {"containerStatuses": [{"name": "py", "state": {"running": {}}, "lastState": killed}]},
            });
            let cause = serde_json::from_value::<Pod>(pod).unwrap().latest_death().unwrap().cause;
            assert!(cause.message.contains("limit of 64Mi"), "{cause}");
            assert_eq!(cause.cure.as_deref(), Some(cure));
        }
    }

    #[test]
    fn starting_and_a_finished_helper_container_are_no_problem() {
        assert_eq!(problem_of(container("py", json!({"waiting": {"reason": "ContainerCreating"}}))), None);
        assert_eq!(problem_of(container("helper", json!({"terminated": {"exitCode": 0}}))), None);
    }

    #[test]
    fn a_deployment_names_the_quota() {
        let failure = json!({"type": "ReplicaFailure", "status": "True", "message": "exceeded quota: q"});
        let deployment: Deployment =
            serde_json::from_value(json!({"status": {"conditions": [failure]}})).unwrap();
        assert_eq!(deployment.problem().unwrap().reason, Reason::QuotaExceeded);
    }
}
