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
    agent_client::Connection,
    announcements::Announcement,
    api::{EVENT, POD},
    authority::short_digest,
    observed::{Pod, deleted},
    tenant::{TenantState, View, Watched, retry_write, tenant_gone},
};

const START_TIMEOUT: Duration = Duration::from_secs(300);
/// Capacity often frees up within this time, as pods that were just deleted go.
const SCHEDULING_TIMEOUT: Duration = Duration::from_secs(4);
/// Longer than the pause between two tries to fill a pool.
const PENDING_TTL: Duration = Duration::from_secs(120);

/// Unschedulable pods, with a digest of their manifest. They stay for the next try,
/// because a cluster autoscaler adds nodes only for pods that it sees waiting.
#[derive(Default)]
pub(crate) struct Pending(Mutex<Vec<(String, Weak<Slot>)>>);

/// Owned by the task that gives up on the pod.
type Slot = Mutex<Option<NewPod>>;

impl Pending {
    fn put(&self, digest: String, pod: NewPod) {
        let scope = pod.tenant.scope.clone();
        let slot = Arc::new(Mutex::new(Some(pod)));
        let mut pending = self.0.lock();
        pending.retain(|(_, slot)| slot.strong_count() > 0);
        pending.push((digest, Arc::downgrade(&slot)));
        scope.spawn(async move {
            sleep(PENDING_TTL).await;
            drop(slot);
        });
    }

    fn take(&self, digest: &str) -> Option<NewPod> {
        let mut pending = self.0.lock();
        let mut pods = pending
            .extract_if(.., |(it, _)| it == digest)
            .filter_map(|(_, slot)| slot.upgrade()?.lock().take());
        pods.find(|pod| pod.pods.view().borrow().objects.get(&pod.name).is_some_and(|it| !it.is_terminal()))
    }
}

/// A pod that is deleted when this is dropped, unless it was kept.
pub(crate) struct NewPod {
    pub name: String,
    pub pods: Arc<Watched<Pod>>,
    tenant: Arc<TenantState>,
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
        tenant: &Arc<TenantState>,
        mut manifest: Value,
        progress: &Progress,
    ) -> Result<(Self, IpAddr, Connection), Problem> {
        let metadata = &manifest["metadata"];
        let digest =
            short_digest(&format!("{}{}{}", metadata["labels"], metadata["annotations"], manifest["spec"]));
        let mut announcement = None;
        let pod = match tenant.pending.take(&digest) {
            Some(pod) => pod,
            None => {
                announcement = tenant
                    .announcements
                    .as_ref()
                    .and_then(|announcements| announcements.expect(&mut manifest));
                Self::create(tenant, manifest).await?
            }
        };
        let outcome = tokio::select! {
            connected = pod.dial_by_status() => connected,
            Some(connected) = pod.dial_on_announcement(announcement) => Ok(connected),
            problem = pod.failed() => Err(problem),
            problem = pod.report_progress(progress) => Err(problem),
        };
        match outcome {
            Ok((ip, connection)) => Ok((pod, ip, connection)),
            Err(problem) => {
                if problem.reason == Reason::Unschedulable {
                    tenant.pending.put(digest, pod);
                }
                Err(problem)
            }
        }
    }

    async fn dial_by_status(&self) -> Result<(IpAddr, Connection), Problem> {
        let mut view = self.pods.view();
        let ip_in = |view: &View<Pod>| view.objects.get(&self.name)?.ip();
        let ip = view.wait_for(|view| ip_in(view).is_some()).await.ok().and_then(|view| ip_in(&view));
        let ip = ip.ok_or_else(tenant_gone)?;
        Ok((ip, self.tenant.dialer.dial_starting(agent_address(ip)).await?))
    }

    async fn dial_on_announcement(&self, announcement: Option<Announcement>) -> Option<(IpAddr, Connection)> {
        let ip = announcement?.source().await?;
        // A pod that the watch does not show counts as deleted.
        let mut view = self.pods.view();
        let pod = Arc::clone(
            view.wait_for(|view| view.objects.get(&self.name).is_some())
                .await
                .ok()?
                .objects
                .get(&self.name)?,
        );
        if pod.has_extra_containers() {
            return None;
        }
        Some((ip, self.tenant.dialer.dial(agent_address(ip)).await.ok()?))
    }

    async fn create(tenant: &Arc<TenantState>, manifest: Value) -> Result<Self, Problem> {
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let ((keep, kept), (tell, created)) = (oneshot::channel(), oneshot::channel());
        tenant.in_use.lock().insert(name.clone());
        let pod =
            Self { name: name.clone(), pods: tenant.pods(), tenant: Arc::clone(tenant), keep: Some(keep) };
        let api = tenant.api.clone();
        // One task creates and deletes, so that a deletion never overtakes the creation.
        tenant.scope.spawn(async move {
            let result = api.create(POD, &manifest).await.map(drop);
            let refused = result.as_ref().is_err_and(|error| matches!(error.cause.code, Some(400..500)));
            let _ = tell.send(result);
            if !refused && kept.await.is_err() {
                retry_write(|| api.delete(POD, &name)).await;
            }
        });
        created.await.map_err(|_| tenant_gone())??;
        Ok(pod)
    }

    pub fn keep(mut self) {
        if let Some(keep) = self.keep.take() {
            let _ = keep.send(());
        }
    }

    /// Resolves when it is clear that the pod does not run, or no longer does.
    pub async fn failed(&self) -> Problem {
        let (start, mut view) = (Instant::now(), self.pods.view());
        if view.wait_for(|view| view.objects.get(&self.name).is_some()).await.is_err() {
            return tenant_gone();
        }
        loop {
            let problem = wait_for_problem(view.clone(), &self.name).await;
            if problem.reason != Reason::Unschedulable || start.elapsed() > SCHEDULING_TIMEOUT {
                return problem;
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    /// Says what a slow start waits for, and resolves when it has taken too long.
    async fn report_progress(&self, progress: &Progress) -> Problem {
        let mut latest = String::from("Waiting for a node to start the pod.");
        let report_progress = async {
            loop {
                sleep(Duration::from_secs(4)).await;
                if let Some(problem) = self.missing_from_watch().await {
                    return problem;
                }
                // Pulls, and volumes that cannot be mounted, show in Events alone.
                let selector = format!("involvedObject.name={}", self.name);
                let events = self.tenant.api.list::<Value>(EVENT, ("fieldSelector", &selector)).await;
                let events = events.unwrap_or_default();
                let newest = events.iter().max_by_key(|event| event["lastTimestamp"].as_str());
                if let Some(message) = newest.and_then(|event| event["message"].as_str()) {
                    latest = format!("Waiting for pod {}: {message}", self.name);
                }
                progress(&latest);
            }
        };
        let result = timeout(START_TIMEOUT, report_progress).await;
        let message = format!("The pod did not start within {} s. {latest}", START_TIMEOUT.as_secs());
        result.unwrap_or(Problem::new(Reason::StartTimeout, message))
    }

    /// Why the watch does not show the pod, if it never will.
    async fn missing_from_watch(&self) -> Option<Problem> {
        let watch_error = {
            let view = self.pods.view();
            let view = view.borrow();
            view.objects.get(&self.name).is_none().then(|| view.error.clone())?
        };
        match tolerate(self.tenant.api.get::<Pod>(POD, &self.name).await, &[404]) {
            Ok(None) => Some(deleted(&self.name)),
            _ => watch_error,
        }
    }
}

impl Drop for NewPod {
    fn drop(&mut self) {
        self.tenant.in_use.lock().remove(&self.name);
    }
}

/// Resolves when a pod that the watch has shown is gone or has a problem.
pub(crate) async fn wait_for_problem(mut view: watch::Receiver<View<Pod>>, name: &str) -> Problem {
    loop {
        let problem = match view.borrow_and_update().objects.get(name) {
            Some(pod) => pod.problem(),
            None => Some(deleted(name)),
        };
        match problem {
            Some(problem) => return problem,
            None if view.changed().await.is_err() => return tenant_gone(),
            None => {}
        }
    }
}
