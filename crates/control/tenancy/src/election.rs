//! Leader election on a Lease. Expiry is timed on the local clock, so clocks need not agree.

use std::time::Duration;

use http::Method;
use kube::Client;
use meitner_api_client::{ApiClient, tolerate};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    ApiError, Leadership,
    leadership::{LeaderState, Term},
};

const LEASE_SECONDS: u64 = 15;
/// The holder steps down this long after its last renewal began, well before others may take over.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const ROUND_TIMEOUT: Duration = Duration::from_secs(4);
/// After an outage the holder has this long to renew before anyone takes over.
const OUTAGE_GRACE: Duration = Duration::from_secs(5);

/// Which Lease to compete for, and as whom.
#[derive(Clone, Debug)]
pub struct LeaseSettings {
    /// The Lease's namespace.
    pub namespace: String,
    /// The Lease's name.
    pub name: String,
    /// Different for each replica. Others read it through [`Leadership::holder`].
    pub identity: String,
}

/// Competes for a Lease. Dropping it steps down and leaves the Lease to expire.
pub struct Election {
    candidate: Candidate,
    task: AbortOnDropHandle<()>,
}

impl Election {
    /// One that `competes` needs `get`, `create` and `update` on the Lease. Any other only follows who
    /// holds the Lease, and never takes it.
    pub fn start(client: Client, settings: LeaseSettings, competes: bool) -> Self {
        let leadership = Leadership::manual(false).0;
        let client = ApiClient::new(client, ROUND_TIMEOUT);
        let candidate = Candidate { client, settings, leadership, competes, other_holder: None };
        Self { task: AbortOnDropHandle::new(tokio::spawn(candidate.clone().run())), candidate }
    }

    /// The outcome, as it changes.
    pub fn leadership(&self) -> Leadership {
        self.candidate.leadership.clone()
    }

    /// Steps down and frees the Lease, so that another replica takes over at once.
    pub async fn release(mut self) {
        self.task.abort();
        drop((&mut self.task).await);
        self.candidate.leadership.set(LeaderState::default());
        if let Err(error) = with_timeout(self.candidate.free()).await {
            tracing::warn!(error = ?error.to_string(), "cannot release the Lease; it will expire");
        }
    }
}

impl Drop for Election {
    fn drop(&mut self) {
        self.candidate.leadership.set(LeaderState::default());
    }
}

#[derive(Clone)]
struct Candidate {
    client: ApiClient,
    settings: LeaseSettings,
    leadership: Leadership,
    competes: bool,
    /// Another holder's last renewal, and when it runs out.
    other_holder: Option<(Value, Instant)>,
}

impl Candidate {
    async fn run(mut self) {
        let (mut led, mut last_error) = (false, None);
        loop {
            let error = with_timeout(self.round()).await.err().filter(|error| !error.is(409));
            if let Some(error) = &error {
                if Some(error) != last_error.as_ref() {
                    tracing::warn!(error = ?error.to_string(), "cannot read or renew the Lease; retrying");
                }
                if let Some((_, expiry)) = &mut self.other_holder {
                    *expiry = (*expiry).max(Instant::now() + OUTAGE_GRACE);
                }
            }
            last_error = error;
            let leading = self.leadership.is_leader();
            if std::mem::replace(&mut led, leading) != leading {
                tracing::info!(leading, identity = self.settings.identity, "leadership changed");
            }
            sleep(Duration::from_millis(fastrand::u64(if leading { 1500..2000 } else { 750..1250 }))).await;
        }
    }

    async fn round(&mut self) -> Result<(), ApiError> {
        let began = Instant::now();
        let stored = self.read().await?;
        let holder = stored.as_ref().and_then(holder_of);
        let ours = holder == Some(&*self.settings.identity);
        if let Some(lease) = &stored {
            self.note_other_holder(lease, holder.filter(|_| !ours));
            if !ours {
                self.leadership.set(LeaderState { term: Term::Following, holder: holder.map(str::to_owned) });
            }
        }
        // This holds even if the Lease was deleted: its holder does not know yet.
        if !self.competes || self.other_holder.as_ref().is_some_and(|(_, expiry)| Instant::now() < *expiry) {
            return Ok(());
        }
        let (method, path) =
            if stored.is_some() { (Method::PUT, self.path()) } else { (Method::POST, self.collection()) };
        self.client.send_raw(method, &path, Some(&self.claim(stored, ours))).await?;
        self.other_holder = None;
        let holder = Some(self.settings.identity.clone());
        self.leadership.set(LeaderState { term: Term::Until(began + RENEW_DEADLINE), holder });
        Ok(())
    }

    fn note_other_holder(&mut self, lease: &Value, other_holder: Option<&str>) {
        let spec = &lease["spec"];
        if other_holder.is_none() {
            self.other_holder = None;
        } else if self.other_holder.as_ref().is_none_or(|(seen, _)| seen != spec) {
            let seconds = spec["leaseDurationSeconds"].as_u64().unwrap_or(LEASE_SECONDS).min(3600);
            self.other_holder = Some((spec.clone(), Instant::now() + Duration::from_secs(seconds)));
        }
    }

    /// Keeps the stored resource version, so that of two claims one gets a conflict.
    fn claim(&self, stored: Option<Value>, ours: bool) -> Value {
        let now = json!(format!("{:.6}", jiff::Timestamp::now()));
        let LeaseSettings { namespace, name, identity } = &self.settings;
        let taken_over = u64::from(stored.is_some() && !ours);
        let old = stored.unwrap_or_else(|| json!({"metadata": {"namespace": namespace, "name": name}}));
        let spec = &old["spec"];
        json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": old["metadata"],
            "spec": {
                "holderIdentity": identity,
                "leaseDurationSeconds": LEASE_SECONDS,
                "acquireTime": if ours { &spec["acquireTime"] } else { &now },
                "renewTime": now,
                "leaseTransitions": spec["leaseTransitions"].as_u64().unwrap_or(0).saturating_add(taken_over),
            },
        })
    }

    async fn free(&self) -> Result<(), ApiError> {
        // A renewal that was already sent may land in between and cause a conflict.
        loop {
            let stored = self.read().await?;
            let Some(mut lease) = stored.filter(|lease| holder_of(lease) == Some(&self.settings.identity))
            else {
                return Ok(());
            };
            lease["spec"]["holderIdentity"] = json!("");
            match self.client.send_raw(Method::PUT, &self.path(), Some(&lease)).await {
                Err(error) if error.is(409) => sleep(Duration::from_millis(50)).await,
                done => return done.map(drop),
            }
        }
    }

    async fn read(&self) -> Result<Option<Value>, ApiError> {
        tolerate(self.client.get(&self.path()).await, &[404])
    }

    fn collection(&self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.settings.namespace)
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection(), self.settings.name)
    }
}

fn holder_of(lease: &Value) -> Option<&str> {
    lease["spec"]["holderIdentity"].as_str().filter(|holder| !holder.is_empty())
}

async fn with_timeout(work: impl Future<Output = Result<(), ApiError>>) -> Result<(), ApiError> {
    timeout(ROUND_TIMEOUT, work).await.map_err(|_| ApiError::timeout(ROUND_TIMEOUT))?
}
