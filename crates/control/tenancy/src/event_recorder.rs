//! Writes changes of phase as Events, in the background.

use std::time::Duration;

use http::Method;
use meitner_api_client::{ApiClient, shorten};
use serde_json::json;
use tokio::sync::mpsc;

use crate::{LifecycleEvent, Phase};

pub(crate) struct QueuedEvent {
    pub uid: String,
    pub event: LifecycleEvent,
}

pub(crate) async fn write_events(client: ApiClient, source: String, mut queue: mpsc::Receiver<QueuedEvent>) {
    let mut warned = false;
    while let Some(QueuedEvent { uid, event }) = queue.recv().await {
        let LifecycleEvent { tenant, phase, at, duration_micros, message } = event;
        let took = Duration::from_micros(duration_micros);
        let message = match phase {
            // A write now would compete with the onboarding, whose end is announced with its length.
            Phase::Registering => continue,
            Phase::Active => format!("The tenant is active after {took:.1?}"),
            Phase::Failed => shorten(format!("Retrying after a failure: {message}")),
            Phase::Deregistering => "The tenant is being offboarded".to_owned(),
            Phase::Removed => "The namespace is no longer a tenant".to_owned(),
        };
        let (name, at) = (format!("{tenant}.{:x}", fastrand::u64(..)), format!("{at:.0}"));
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": tenant, "name": name},
            "involvedObject": {"apiVersion": "v1", "kind": "Namespace", "namespace": tenant, "name": tenant, "uid": uid},
            "type": if phase == Phase::Failed { "Warning" } else { "Normal" },
            "reason": format!("Tenant{phase}"),
            "message": message,
            "source": {"component": source},
            "firstTimestamp": at,
            "lastTimestamp": at,
            "count": 1,
        });
        let written =
            client.send_raw(Method::POST, &format!("/api/v1/namespaces/{tenant}/events"), Some(&event)).await;
        // A namespace that is being deleted takes no Events.
        if let (Err(error), Phase::Active | Phase::Failed) = (written, phase) {
            if !std::mem::replace(&mut warned, true) {
                tracing::warn!(tenant, error = ?error.to_string(), "cannot write Events; this is logged once");
            }
            tokio::time::sleep(error.retry_after).await;
        }
    }
}
