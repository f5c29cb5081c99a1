//! Fetching URLs that tenants wrote, without letting them reach what only the server can.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures::TryStreamExt;
use meitner_limits::{Limits, Refusal, TenantLimits};
use meitner_tenancy::Tenant;
use reqwest::{
    Response,
    header::{AUTHORIZATION, HeaderMap, LOCATION},
};
use serde_json::Value;
use url::{Host, Url};

use crate::{
    ArchiveError, Archives,
    space::Space,
    spool::{READ_TIMEOUT, Spooled, largest_archive},
};

const MAX_REDIRECTS: usize = 10;
/// On the pods and Services that Meitner makes for tenants.
const WORKLOAD_LABEL: &str = "meitner%2Fworkload";

/// What a cluster adds to the address rule. Its network policies let the server reach every tenant's pods.
#[derive(Clone, Debug, Default)]
pub struct Guard {
    /// The names of the server's own Services. Empty on one machine.
    pub own_hosts: Vec<String>,
}

/// Downloads for one tenant.
pub(crate) struct Downloader<'a> {
    pub archives: &'a Archives,
    pub tenant: &'a str,
    limits: Arc<Limits>,
}

/// A URL for messages: without the password and the query, which may hold a signature.
pub fn redacted(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

impl<'a> Downloader<'a> {
    pub fn new(archives: &'a Archives, tenant: &'a Tenant) -> Self {
        let limits = TenantLimits::of(tenant, &archives.0.default_limits).current();
        Self { archives, tenant: tenant.name(), limits }
    }

    pub async fn download(&self, url: &str, space: &Space) -> Result<Spooled, ArchiveError> {
        let url = Url::parse(url)
            .map_err(|error| ArchiveError::Source(format!("the package's URL cannot be read: {error}")))?;
        spool(self.get(url, HeaderMap::new()).await?, space).await
    }

    /// Follows redirects itself, so that every hop is checked.
    pub async fn get(&self, mut url: Url, mut headers: HeaderMap) -> Result<Response, ArchiveError> {
        for _ in 0..MAX_REDIRECTS {
            let addresses = self.check(&url).await?;
            let failed = |error: reqwest::Error| {
                let error = error.without_url();
                let cause =
                    std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source()).last();
                ArchiveError::Source(format!(
                    "cannot download {}: {}",
                    redacted(&url),
                    cause.unwrap_or(&error)
                ))
            };
            // The client gets the addresses that were checked, so a second look-up cannot swap them.
            let client = reqwest::Client::builder()
                .resolve_to_addrs(url.host_str().unwrap_or_default(), &addresses)
                .redirect(reqwest::redirect::Policy::none())
                .connect_timeout(Duration::from_secs(15))
                .read_timeout(READ_TIMEOUT);
            let client =
                if addresses.iter().all(|it| it.ip().is_loopback()) { client.no_proxy() } else { client };
            // Reading the system's certificates is slow, and fails in an image that has none.
            let client = if url.scheme() == "http" { client.tls_certs_only([]) } else { client };
            let request = client.build().map_err(failed)?.get(url.clone()).headers(headers.clone());
            let response = request.send().await.map_err(failed)?;
            let location =
                response.headers().get(LOCATION).and_then(|value| url.join(value.to_str().ok()?).ok());
            let Some(next) = location.filter(|_| response.status().is_redirection()) else {
                return Ok(response);
            };
            if next.origin() != url.origin() {
                headers.remove(AUTHORIZATION);
            }
            url = next;
        }
        Err(ArchiveError::Source(format!("{} redirects more than {MAX_REDIRECTS} times", redacted(&url))))
    }

    async fn check(&self, url: &Url) -> Result<Vec<SocketAddr>, ArchiveError> {
        let refused = |why: &str| ArchiveError::Source(format!("{} is refused: {why}", redacted(url)));
        let (Some(host), Some(port), "http" | "https") =
            (url.host(), url.port_or_known_default(), url.scheme())
        else {
            return Err(ArchiveError::Source(format!(
                "a package's URL must be http or https, not {}",
                url.scheme()
            )));
        };
        let addresses: Vec<SocketAddr> = match host {
            Host::Ipv4(address) => vec![(address, port).into()],
            Host::Ipv6(address) => vec![(address, port).into()],
            Host::Domain(name) => tokio::net::lookup_host((name, port))
                .await
                .map_err(|error| ArchiveError::Source(format!("cannot find the host {name}: {error}")))?
                .collect(),
        };
        // A name may have addresses of both kinds, as `localhost` has when one is granted.
        let (mut allowed, mut refusal) = (Vec::new(), None);
        for address in addresses {
            match self.refusal(address).await? {
                None => allowed.push(address),
                Some(why) => refusal = refusal.filter(|_| address.is_ipv6()).or(Some(why)),
            }
        }
        refusal.filter(|_| allowed.is_empty()).map_or(Ok(allowed), |why| Err(refused(&why)))
    }

    async fn refusal(&self, target: SocketAddr) -> Result<Option<String>, ArchiveError> {
        let (egress, address) = (&self.limits.egress, target.ip().to_canonical());
        if let Err(refusal) = egress.check(target).await? {
            return Ok(Some(egress.explain(refusal, self.tenant, target)));
        }
        let own_hosts = &self.archives.0.guard.own_hosts;
        for host in own_hosts {
            if meitner_limits::resolves_to(host, target).await {
                return Ok(Some(Refusal::OwnMachine.to_string()));
            }
        }
        let is_foreign = !own_hosts.is_empty() && self.is_another_tenants(address).await?;
        Ok(is_foreign.then(|| "it leads to another tenant's function".to_owned()))
    }

    async fn is_another_tenants(&self, address: IpAddr) -> Result<bool, ArchiveError> {
        let others =
            format!("labelSelector={WORKLOAD_LABEL}&fieldSelector=metadata.namespace!%3D{}", self.tenant);
        let list = async |path: String| {
            let mut found = self.archives.get(&path).await?.unwrap_or_default();
            Ok::<Vec<Value>, ArchiveError>(serde_json::from_value(found["items"].take()).unwrap_or_default())
        };
        // Anyone can label a pod, but not choose its address, unless it shares the node's.
        let pods =
            list(format!("/api/v1/pods?{others},status.podIP%3D{address},spec.hostNetwork%3Dfalse")).await?;
        let has_address = |service: &Value| {
            service["spec"]["clusterIPs"]
                .as_array()
                .is_some_and(|all| all.contains(&address.to_string().into()))
        };
        Ok(!pods.is_empty() || list(format!("/api/v1/services?{others}")).await?.iter().any(has_address))
    }
}

pub async fn spool(response: Response, space: &Space) -> Result<Spooled, ArchiveError> {
    if !response.status().is_success() {
        return Err(ArchiveError::Source(format!(
            "{} answered {}",
            redacted(response.url()),
            response.status()
        )));
    }
    if response.content_length().is_some_and(|length| length > largest_archive()) {
        return Err(ArchiveError::TooLarge(largest_archive()));
    }
    let chunks = response.bytes_stream().map_err(|error| std::io::Error::other(error.without_url()));
    Spooled::write(space, chunks).await
}
