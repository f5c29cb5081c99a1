//! Following a Deployment's pods: loading the function into new ones, and telling which are ready.
//!
//! Readiness comes from the pods themselves, because a kubelet's probe reports it a second or more later.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use meitner_agent::{Mode, wire::Phase};
use meitner_backend::{Claim, DeploymentState, Problem, Reason};
use tokio::{
    net::TcpStream,
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::DropGuard;

use crate::{
    agent_client::{AgentClient, LoadMode, failure, poll_delay},
    launch::agent_address,
    logs,
    manifests::{
        KEY, WORKLOAD,
        deployment::{Objects, REVISION},
    },
    observed::{Deployment, Meta, Pod},
    pool::{LISTEN_TIMEOUT, not_listening},
    tenant::TenantState,
};

/// What the leader last asked for. On other replicas it holds only the name.
#[derive(Clone)]
pub(crate) struct DesiredState {
    pub name: String,
    pub objects: Option<Arc<Objects>>,
    pub claims: Vec<(LoadMode, Claim)>,
}

/// What a pod says of itself: whether it serves, or why it does not.
type Health = Result<bool, Problem>;

#[derive(Clone)]
struct HealthCell {
    health: Arc<parking_lot::Mutex<Health>>,
    changed: Arc<Notify>,
}

impl HealthCell {
    fn set(&self, health: Health) {
        *self.health.lock() = health;
        self.changed.notify_one();
    }
}

struct Monitor {
    address: SocketAddr,
    restarts: u32,
    cell: HealthCell,
    _stop: DropGuard,
}

pub(crate) async fn follow(
    tenant: Arc<TenantState>,
    function_uid: String,
    mut desired: watch::Receiver<DesiredState>,
    publish: watch::Sender<DeploymentState>,
) {
    let watches = (tenant.pods(), tenant.deployments());
    let (mut pod_view, mut deployment_view) = (watches.0.view(), watches.1.view());
    let changed = Arc::new(Notify::new());
    let mut monitors: BTreeMap<String, Monitor> = BTreeMap::new();
    loop {
        let snapshot = Arc::clone(&pod_view.borrow_and_update().objects);
        let ours = snapshot.iter().filter(|pod| {
            pod.metadata.label("functionUid") == function_uid
                && pod.metadata.label(WORKLOAD) == Mode::Deployment.as_str()
        });
        let mut earlier = std::mem::take(&mut monitors);
        let mut pods = Vec::new();
        for pod in ours {
            let known = earlier.remove(pod.metadata.name());
            if pod.is_terminal() {
                if known.is_some() {
                    keep_log(&tenant, pod);
                }
                continue;
            }
            let monitor = pod.address().map(|address| {
                // An agent reports restarts itself.
                let restarts = if has_agent(pod) { 0 } else { pod.restarts() };
                known.filter(|it| (it.address, it.restarts) == (address, restarts)).unwrap_or_else(|| {
                    let cell =
                        HealthCell { health: Arc::new(Ok(false).into()), changed: Arc::clone(&changed) };
                    let task =
                        monitor(Arc::clone(&tenant), Arc::clone(pod), address, desired.clone(), cell.clone());
                    Monitor { address, restarts, cell, _stop: tenant.scope.spawn_guarded(task) }
                })
            });
            pods.push((&**pod, monitor.as_ref().map_or(Ok(false), |it| it.cell.health.lock().clone())));
            monitors.extend(monitor.map(|monitor| (pod.metadata.name().to_owned(), monitor)));
        }
        drop(earlier);
        let next = {
            let (desired, deployments) = (desired.borrow_and_update(), deployment_view.borrow_and_update());
            let revision = desired.objects.as_ref().map(|objects| objects.revision.as_str());
            summarize(deployments.objects.get(&desired.name).map(|it| &**it), revision, &pods)
        };
        publish.send_if_modified(|state| std::mem::replace(state, next) != *state);
        let still_open = tokio::select! {
            result = pod_view.changed() => result.is_ok(),
            result = deployment_view.changed() => result.is_ok(),
            result = desired.changed() => result.is_ok(),
            () = changed.notified() => true,
        };
        if !still_open {
            return;
        }
    }
}

fn keep_log(tenant: &Arc<TenantState>, pod: &Arc<Pod>) {
    let (keeper, pod) = (Arc::clone(tenant), Arc::clone(pod));
    tenant.scope.spawn(async move { logs::keep(&keeper, pod.metadata.label("functionName"), &pod).await });
}

fn has_agent(pod: &Pod) -> bool {
    pod.metadata.label("executorType") == "newdeploy"
}

/// `desired_revision` is the revision that the leader last wrote, which the watch may not show yet.
fn summarize(
    deployment: Option<&Deployment>,
    desired_revision: Option<&str>,
    pods: &[(&Pod, Health)],
) -> DeploymentState {
    let shown = deployment.map(|deployment| deployment.metadata.annotation(REVISION));
    let newest = desired_revision.or(shown);
    let mut state = DeploymentState {
        replicas: deployment.map_or(0, |deployment| deployment.spec.replicas),
        ready: Vec::new(),
        death: (pods.iter().filter(|(pod, _)| newest == Some(pod.metadata.annotation(REVISION))))
            .filter_map(|(pod, _)| pod.latest_death())
            .max_by(|one, other| one.time.cmp(&other.time)),
        problem: deployment.filter(|_| shown == newest).and_then(Deployment::problem),
    };
    for (pod, health) in pods {
        match pod.problem().map_or_else(|| health.clone(), Err) {
            Ok(serves) => {
                let is_ready = match (has_agent(pod), pod.has_own_probe()) {
                    (true, own_probe) => serves && (!own_probe || pod.is_ready()),
                    (false, own_probe) => pod.is_ready() || (serves && !own_probe),
                };
                let address = pod.address().filter(|_| is_ready);
                state.ready.extend(address.map(|address| (pod.metadata.name().to_owned(), address)));
            }
            Err(problem) if newest == Some(pod.metadata.annotation(REVISION)) => {
                state.problem.get_or_insert(problem);
            }
            Err(_) => {}
        }
    }
    state
}

async fn monitor(
    tenant: Arc<TenantState>,
    pod: Arc<Pod>,
    address: SocketAddr,
    desired: watch::Receiver<DesiredState>,
    cell: HealthCell,
) {
    if !has_agent(&pod) {
        return probe(address, &cell).await;
    }
    let agent = agent_address(address.ip());
    loop {
        let health = match tenant.dialer.dial_starting(agent).await {
            Ok(connection) => {
                let client = AgentClient::new(tenant.dialer.clone(), agent, connection);
                sync_agent(&tenant, &client, pod.metadata.annotation(KEY), desired.clone(), &cell).await
            }
            Err(problem) => Err(problem),
        };
        cell.set(health);
        sleep(Duration::from_millis(500)).await;
    }
}

/// Reports a container ready from when its port opens until the kubelet's probe has had time to take over.
async fn probe(address: SocketAddr, cell: &HealthCell) {
    let start = Instant::now();
    while !matches!(timeout(Duration::from_secs(1), TcpStream::connect(address)).await, Ok(Ok(_))) {
        if start.elapsed() > LISTEN_TIMEOUT {
            let message =
                format!("The container does not listen on port {}. Check its port.", address.port());
            cell.set(Err(Problem::new(Reason::NotListening, message)));
        }
        poll_delay(start).await;
    }
    cell.set(Ok(true));
    sleep(Duration::from_secs(15)).await;
    cell.set(Ok(false));
}

/// Reports an agent's state, and gives it its claim. Returns when the connection is lost.
async fn sync_agent(
    tenant: &TenantState,
    client: &AgentClient,
    key: &str,
    mut desired: watch::Receiver<DesiredState>,
    cell: &HealthCell,
) -> Health {
    let (leadership, mut states) = (tenant.scope.leadership(), client.state());
    loop {
        let phase = states.borrow_and_update().phase.clone();
        cell.set(failure(&phase).map_or(Ok(phase == Phase::Loaded), Err));
        let claim = desired.borrow_and_update().claims.iter().find(|(_, claim)| claim.key == key).cloned();
        let leads = leadership.may_serve_cold();
        if let Some((load_mode, claim)) = claim.filter(|_| leads && phase == Phase::Warm) {
            match client.claim(load_mode, &claim).await {
                // It never arrived. Every other result shows in the agent's state.
                Err(problem) if states.borrow().holder.is_none() => return Err(problem),
                _ => continue,
            }
        }
        let still_open = tokio::select! {
            result = states.changed() => result.is_ok(),
            result = desired.changed() => result.is_ok(),
            () = leadership.acquired(), if !leads => true,
            () = sleep(LISTEN_TIMEOUT), if phase == Phase::Starting => {
                cell.set(Err(not_listening()));
                states.changed().await.is_ok()
            }
        };
        if !still_open {
            return Ok(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(executor: &str, revision: &str, probe: Value) -> Pod {
        let metadata = json!({"name": revision, "labels": {"executorType": executor}, "annotations": {REVISION: revision}});
        let container = json!({"name": "f", "ports": [{"containerPort": 80}], "readinessProbe": probe});
        let pod = json!({"metadata": metadata, "spec": {"containers": [container]}, "status": {"podIP": "192.0.2.1"}});
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn only_the_newest_revision_is_a_problem_and_old_pods_serve_on() {
        let (old, new) = (pod("newdeploy", "old", Value::Null), pod("newdeploy", "new", Value::Null));
        let broken = Problem::new(Reason::LoadFailed, "syntax error");
        let pods = [(&old, Ok(true)), (&new, Err(broken.clone()))];
        let state = summarize(None, Some("new"), &pods);
        assert_eq!(state.ready, [("old".to_owned(), "192.0.2.1:80".parse().unwrap())]);
        assert_eq!(state.problem, Some(broken));
        assert_eq!(summarize(None, Some("fixed"), &pods).problem, None);
    }

    #[test]
    fn an_open_port_makes_a_container_ready_unless_it_has_its_own_probe() {
        let ready = |probe| summarize(None, None, &[(&pod("container", "r", probe), Ok(true))]).ready.len();
        assert_eq!(ready(json!({"tcpSocket": {"port": 80}})), 1);
        assert_eq!(ready(json!({"httpGet": {"port": 80}})), 0);
    }
}
