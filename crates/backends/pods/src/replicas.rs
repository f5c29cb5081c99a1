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
    launch::agent_address,
    link::{Link, Loading, failure, pause_since},
    logs,
    manifests::{
        KEY, WORKLOAD,
        deployment::{Objects, REVISION},
    },
    observed::{Deployment, Meta, Pod},
    pool::{LISTENING, not_listening},
    site::Site,
};

/// What the leader last asked for. On other replicas it holds only the name.
#[derive(Clone)]
pub(crate) struct Wish {
    pub name: String,
    pub objects: Option<Arc<Objects>>,
    pub claims: Vec<(Loading, Claim)>,
}

/// What a pod says of itself: whether it serves, or why it does not.
type Health = Result<bool, Problem>;

#[derive(Clone)]
struct Gauge {
    health: Arc<parking_lot::Mutex<Health>>,
    changed: Arc<Notify>,
}

impl Gauge {
    fn set(&self, health: Health) {
        *self.health.lock() = health;
        self.changed.notify_one();
    }
}

struct Monitor {
    address: SocketAddr,
    restarts: u32,
    gauge: Gauge,
    _stop: DropGuard,
}

pub(crate) async fn follow(
    site: Arc<Site>,
    function_uid: String,
    mut wish: watch::Receiver<Wish>,
    publish: watch::Sender<DeploymentState>,
) {
    let watches = (site.pods(), site.deployments());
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
            if pod.is_over() {
                if known.is_some() {
                    keep_log(&site, pod);
                }
                continue;
            }
            let monitor = pod.address().map(|address| {
                // An agent reports restarts itself.
                let restarts = if has_agent(pod) { 0 } else { pod.restarts() };
                known.filter(|it| (it.address, it.restarts) == (address, restarts)).unwrap_or_else(|| {
                    let gauge = Gauge { health: Arc::new(Ok(false).into()), changed: Arc::clone(&changed) };
                    let task =
                        monitor(Arc::clone(&site), Arc::clone(pod), address, wish.clone(), gauge.clone());
                    Monitor { address, restarts, gauge, _stop: site.spawn_guarded(task) }
                })
            });
            pods.push((&**pod, monitor.as_ref().map_or(Ok(false), |it| it.gauge.health.lock().clone())));
            monitors.extend(monitor.map(|monitor| (pod.metadata.name().to_owned(), monitor)));
        }
        drop(earlier);
        let next = {
            let (wish, deployments) = (wish.borrow_and_update(), deployment_view.borrow_and_update());
            let revision = wish.objects.as_ref().map(|objects| objects.revision.as_str());
            summarize(deployments.objects.get(&wish.name).map(|it| &**it), revision, &pods)
        };
        publish.send_if_modified(|state| std::mem::replace(state, next) != *state);
        let still_open = tokio::select! {
            result = pod_view.changed() => result.is_ok(),
            result = deployment_view.changed() => result.is_ok(),
            result = wish.changed() => result.is_ok(),
            () = changed.notified() => true,
        };
        if !still_open {
            return;
        }
    }
}

fn keep_log(site: &Arc<Site>, pod: &Arc<Pod>) {
    let (keeper, pod) = (Arc::clone(site), Arc::clone(pod));
    site.scope.spawn(async move { logs::keep(&keeper, pod.metadata.label("functionName"), &pod).await });
}

fn has_agent(pod: &Pod) -> bool {
    pod.metadata.label("executorType") == "newdeploy"
}

/// `wished` is the revision that the leader last wrote, which the watch may not show yet.
fn summarize(
    deployment: Option<&Deployment>,
    wished: Option<&str>,
    pods: &[(&Pod, Health)],
) -> DeploymentState {
    let shown = deployment.map(|deployment| deployment.metadata.annotation(REVISION));
    let newest = wished.or(shown);
    let mut state = DeploymentState {
        replicas: deployment.map_or(0, |deployment| deployment.spec.replicas),
        ready: Vec::new(),
        death: (pods.iter().filter(|(pod, _)| newest == Some(pod.metadata.annotation(REVISION))))
            .filter_map(|(pod, _)| pod.latest_death())
            .max_by(|one, other| one.time.cmp(&other.time)),
        problem: deployment.filter(|_| shown == newest).and_then(Deployment::trouble),
    };
    for (pod, health) in pods {
        match pod.trouble().map_or_else(|| health.clone(), Err) {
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
    site: Arc<Site>,
    pod: Arc<Pod>,
    address: SocketAddr,
    wish: watch::Receiver<Wish>,
    gauge: Gauge,
) {
    if !has_agent(&pod) {
        return probe(address, &gauge).await;
    }
    let agent = agent_address(address.ip());
    loop {
        let health = match site.dialer.dial_starting(agent).await {
            Ok(connection) => {
                let link = Link::new(site.dialer.clone(), agent, connection);
                attend(&site, &link, pod.metadata.annotation(KEY), wish.clone(), &gauge).await
            }
            Err(problem) => Err(problem),
        };
        gauge.set(health);
        sleep(Duration::from_millis(500)).await;
    }
}

/// Vouches for a container from when its port opens until the kubelet has had time to take over.
async fn probe(address: SocketAddr, gauge: &Gauge) {
    let start = Instant::now();
    while !matches!(timeout(Duration::from_secs(1), TcpStream::connect(address)).await, Ok(Ok(_))) {
        if start.elapsed() > LISTENING {
            let message =
                format!("The container does not listen on port {}. Check its port.", address.port());
            gauge.set(Err(Problem::new(Reason::NotListening, message)));
        }
        pause_since(start).await;
    }
    gauge.set(Ok(true));
    sleep(Duration::from_secs(15)).await;
    gauge.set(Ok(false));
}

/// Reports an agent's state, and gives it its claim. Returns when the link is of no more use.
async fn attend(
    site: &Site,
    link: &Link,
    key: &str,
    mut wish: watch::Receiver<Wish>,
    gauge: &Gauge,
) -> Health {
    let (leadership, mut states) = (site.scope.leadership(), link.state());
    loop {
        let phase = states.borrow_and_update().phase.clone();
        gauge.set(failure(&phase).map_or(Ok(phase == Phase::Loaded), Err));
        let claim = wish.borrow_and_update().claims.iter().find(|(_, claim)| claim.key == key).cloned();
        let leads = leadership.may_serve_cold();
        if let Some((loading, claim)) = claim.filter(|_| leads && phase == Phase::Warm) {
            match link.claim(loading, &claim).await {
                // It never arrived. Every other result shows in the agent's state.
                Err(problem) if states.borrow().holder.is_none() => return Err(problem),
                _ => continue,
            }
        }
        let still_open = tokio::select! {
            result = states.changed() => result.is_ok(),
            result = wish.changed() => result.is_ok(),
            () = leadership.acquired(), if !leads => true,
            () = sleep(LISTENING), if phase == Phase::Starting => {
                gauge.set(Err(not_listening()));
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
