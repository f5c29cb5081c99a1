//! What the chart's pre-delete hook does: it stops the server, and then removes all that the server has made run.

use std::time::Duration;

use futures::{StreamExt, stream};
use meitner_api_client::tolerate;
use meitner_backend::Problem;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    api::{Api, DEPLOYMENT, HTTP_ROUTE, INGRESS, POD},
    exposure::MANAGED_BY,
    rights,
};

const SERVER: &str = "meitner";
/// Longer than the grace period of the server's pods. One that is still listed then is on a lost node.
const STOP_TIMEOUT: Duration = Duration::from_secs(75);
const CONCURRENT_TENANTS: usize = 32;

/// Returns the number of tenants. Their resources, archives and claims on paths stay. It can be run again.
pub async fn uninstall(client: kube::Client, own_namespace: &str) -> Result<usize, Problem> {
    let own = Api::new(client.clone(), own_namespace);
    stop_server(&own).await?;
    for kind in [INGRESS, HTTP_ROUTE] {
        tolerate(own.delete_labelled(kind, MANAGED_BY).await, &[403])?;
    }
    let tenants = rights::granted(&Api::new(client.clone(), ""), own_namespace).await?;
    let revoke = async |tenant: &String| rights::revoke(&Api::new(client.clone(), tenant)).await;
    // One tenant's failure must not leave the others running.
    let results: Vec<_> =
        stream::iter(&tenants).map(revoke).buffer_unordered(CONCURRENT_TENANTS).collect().await;
    results.into_iter().collect::<Result<(), _>>().map(|()| tenants.len())
}

/// A replica that still ran would drain its calls into pods that are gone, and start new ones.
async fn stop_server(own: &Api) -> Result<(), Problem> {
    let none = json!({"spec": {"replicas": 0}});
    tolerate(own.merge(DEPLOYMENT, &format!("{SERVER}/scale"), &none).await, &[404])?;
    let (start, selector) = (Instant::now(), format!("app.kubernetes.io/name={SERVER}"));
    let has_ended = |pod: &Value| matches!(pod["status"]["phase"].as_str(), Some("Failed" | "Succeeded"));
    while start.elapsed() < STOP_TIMEOUT
        && !own.list(POD, ("labelSelector", &selector)).await?.iter().all(has_ended)
    {
        sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}
