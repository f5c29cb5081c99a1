//! Starting a pod, and noticing early when it will not run.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Weak},
    time::Duration,
};

use meitner_agent::CONTROL_PORT;
use meitner_api_client::tolerate;
use meitner_backend::{Problem, Progress, Reason};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep, timeout},
};

use crate::{
    api::{EVENT, POD},
    arrivals::Arrival,
    authority::short_digest,
    link::Connection,
    observed::{Pod, deleted},
    site::{Site, View, Watched, gone, persist},
};

const START: Duration = Duration::from_secs(300);
/// Room often frees up within this time, as pods that were just deleted go.
const SCHEDULING: Duration = Duration::from_secs(4);
/// Longer than the pause between two tries to fill a pool.
const PENDING: Duration = Duration::from_secs(120);

/// Pods that no node had room for, with a digest of their manifest. They stay for the next try,
/// because a cluster autoscaler adds nodes only for pods that it sees waiting.
#[derive(Default)]
pub(crate) struct Pending(Mutex<Vec<(String, Weak<Slot>)>>);

/// Owned by the task that gives up on the pod.
type Slot = Mutex<Option<NewPod>>;

impl Pending {
    fn put(&self, digest: String, pod: NewPod) {
        let scope = pod.site.scope.clone();
        let slot = Arc::new(Mutex::new(Some(pod)));
        let mut pending = self.0.lock();
        pending.retain(|(_, slot)| slot.strong_count() > 0);
        pending.push((digest, Arc::downgrade(&slot)));
        scope.spawn(async move {
            sleep(PENDING).await;
            drop(slot);
        });
    }

    fn take(&self, digest: &str) -> Option<NewPod> {
        let mut pending = self.0.lock();
        let mut pods = pending
            .extract_if(.., |(it, _)| it == digest)
            .filter_map(|(_, slot)| slot.upgrade()?.lock().take());
        pods.find(|pod| pod.pods.view().borrow().objects.get(&pod.name).is_some_and(|it| !it.is_over()))
    }
}

/// A pod that is deleted when this is dropped, unless it was kept.
pub(crate) struct NewPod {
    pub name: String,
    pub pods: Arc<Watched<Pod>>,
    site: Arc<Site>,
    keep: Option<oneshot::Sender<()>>,
}

pub(crate) fn random_suffix() -> String {
    format!("{:010x}", fastrand::u64(..1 << 40))
}

pub(crate) fn agent_address(ip: IpAddr) -> SocketAddr {
    (ip, CONTROL_PORT).into()
}

impl NewPod {
    /// Returns once the pod's agent answers.
    pub async fn launch(
        site: &Arc<Site>,
        mut manifest: Value,
        progress: &Progress,
    ) -> Result<(Self, IpAddr, Connection), Problem> {
        let metadata = &manifest["metadata"];
        let digest =
            short_digest(&format!("{}{}{}", metadata["labels"], metadata["annotations"], manifest["spec"]));
        let mut arrival = None;
        let pod = match site.pending.take(&digest) {
            Some(pod) => pod,
            None => {
                arrival = site.arrivals.as_ref().and_then(|arrivals| arrivals.expect(&mut manifest));
                Self::create(site, manifest).await?
            }
        };
        let outcome = tokio::select! {
            connected = pod.dial_by_status() => connected,
            Some(connected) = pod.dial_on_arrival(arrival) => Ok(connected),
            problem = pod.trouble() => Err(problem),
            problem = pod.narrate(progress) => Err(problem),
        };
        match outcome {
            Ok((ip, connection)) => Ok((pod, ip, connection)),
            Err(problem) => {
                if problem.reason == Reason::Unschedulable {
                    site.pending.put(digest, pod);
                }
                Err(problem)
            }
        }
    }

    async fn dial_by_status(&self) -> Result<(IpAddr, Connection), Problem> {
        let mut view = self.pods.view();
        let ip_in = |view: &View<Pod>| view.objects.get(&self.name)?.ip();
        let ip = view.wait_for(|view| ip_in(view).is_some()).await.ok().and_then(|view| ip_in(&view));
        let ip = ip.ok_or_else(gone)?;
        Ok((ip, self.site.dialer.dial_starting(agent_address(ip)).await?))
    }

    async fn dial_on_arrival(&self, arrival: Option<Arrival>) -> Option<(IpAddr, Connection)> {
        let ip = arrival?.source().await?;
        // A pod that the watch does not show counts as deleted.
        let mut view = self.pods.view();
        let pod = Arc::clone(
            view.wait_for(|view| view.objects.get(&self.name).is_some())
                .await
                .ok()?
                .objects
                .get(&self.name)?,
        );
        if pod.has_further_containers() {
            return None;
        }
        Some((ip, self.site.dialer.dial(agent_address(ip)).await.ok()?))
    }

    async fn create(site: &Arc<Site>, manifest: Value) -> Result<Self, Problem> {
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let ((keep, kept), (tell, created)) = (oneshot::channel(), oneshot::channel());
        site.occupied.lock().insert(name.clone());
        let pod = Self { name: name.clone(), pods: site.pods(), site: Arc::clone(site), keep: Some(keep) };
        let api = site.api.clone();
        // One task creates and deletes, so that a deletion never overtakes the creation.
        site.scope.spawn(async move {
            let result = api.create(POD, &manifest).await.map(drop);
            let refused = result.as_ref().is_err_and(|error| matches!(error.cause.code, Some(400..500)));
            let _ = tell.send(result);
            if !refused && kept.await.is_err() {
                persist(|| api.delete(POD, &name)).await;
            }
        });
        created.await.map_err(|_| gone())??;
        Ok(pod)
    }

    pub fn keep(mut self) {
        if let Some(keep) = self.keep.take() {
            let _ = keep.send(());
        }
    }

    /// Resolves when it is clear that the pod does not run, or no longer does.
    pub async fn trouble(&self) -> Problem {
        let (start, mut view) = (Instant::now(), self.pods.view());
        if view.wait_for(|view| view.objects.get(&self.name).is_some()).await.is_err() {
            return gone();
        }
        loop {
            let problem = pod_trouble(view.clone(), &self.name).await;
            if problem.reason != Reason::Unschedulable || start.elapsed() > SCHEDULING {
                return problem;
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    /// Says what a slow start waits for, and resolves when it has taken too long.
    async fn narrate(&self, progress: &Progress) -> Problem {
        let mut latest = String::from("Waiting for a node to start the pod.");
        let narrate = async {
            loop {
                sleep(Duration::from_secs(4)).await;
                if let Some(problem) = self.unseen().await {
                    return problem;
                }
                // Pulls, and volumes that cannot be mounted, show in Events alone.
                let selector = format!("involvedObject.name={}", self.name);
                let events = self.site.api.list::<Value>(EVENT, ("fieldSelector", &selector)).await;
                let events = events.unwrap_or_default();
                let newest = events.iter().max_by_key(|event| event["lastTimestamp"].as_str());
                if let Some(message) = newest.and_then(|event| event["message"].as_str()) {
                    latest = format!("Waiting for pod {}: {message}", self.name);
                }
                progress(&latest);
            }
        };
        let result = timeout(START, narrate).await;
        result.unwrap_or_else(|_| {
            Problem::new(
                Reason::StartTimeout,
                format!("The pod did not start within {} s. {latest}", START.as_secs()),
            )
        })
    }

    /// Why the watch does not show the pod, if it never will.
    async fn unseen(&self) -> Option<Problem> {
        let watch_error = {
            let view = self.pods.view();
            let view = view.borrow();
            view.objects.get(&self.name).is_none().then(|| view.error.clone())?
        };
        match tolerate(self.site.api.get::<Pod>(POD, &self.name).await, &[404]) {
            Ok(None) => Some(deleted(&self.name)),
            _ => watch_error,
        }
    }
}

impl Drop for NewPod {
    fn drop(&mut self) {
        self.site.occupied.lock().remove(&self.name);
    }
}

/// Resolves when a pod that the watch has shown is gone or in trouble.
pub(crate) async fn pod_trouble(mut view: watch::Receiver<View<Pod>>, name: &str) -> Problem {
    loop {
        let problem = match view.borrow_and_update().objects.get(name) {
            Some(pod) => pod.trouble(),
            None => Some(deleted(name)),
        };
        match problem {
            Some(problem) => return problem,
            None if view.changed().await.is_err() => return gone(),
            None => {}
        }
    }
}
