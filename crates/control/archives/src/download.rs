//! Fetching URLs that tenants wrote, without letting them reach what only the server can.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    time::Duration,
};

use futures::TryStreamExt;
use reqwest::{
    Response,
    header::{AUTHORIZATION, HeaderMap, LOCATION},
};
use url::{Host, Url};

use crate::{
    ArchiveError,
    space::Space,
    spool::{READ_TIMEOUT, Spooled, largest_archive},
};

const MAX_REDIRECTS: usize = 10;
/// Cloud metadata services that are not link-local.
const METADATA: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
];

/// The server's own listeners.
#[derive(Clone, Debug, Default)]
pub struct Guard {
    /// Refused on every address of this machine.
    pub own_ports: Vec<u16>,
    /// Names, such as those of Services, whose addresses are refused on every port.
    pub own_hosts: Vec<String>,
}

/// A URL for messages: without the password and the query, which may hold a signature.
pub fn redacted(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

fn is_special(address: IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast() || address.octets()[0] == 0,
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    is_link_local || address.is_unspecified() || address.is_multicast() || METADATA.contains(&address)
}

impl Guard {
    pub(crate) async fn download(&self, url: &str, space: &Space) -> Result<Spooled, ArchiveError> {
        let url = Url::parse(url)
            .map_err(|error| ArchiveError::Source(format!("the package's URL cannot be read: {error}")))?;
        spool(self.get(url, HeaderMap::new()).await?, space).await
    }

    /// Follows redirects itself, so that every hop is checked.
    pub(crate) async fn get(&self, mut url: Url, mut headers: HeaderMap) -> Result<Response, ArchiveError> {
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
        let mut own = Vec::new();
        for host in &self.own_hosts {
            own.extend(
                tokio::net::lookup_host((host.as_str(), 0)).await.into_iter().flatten().map(|it| it.ip()),
            );
        }
        for address in addresses.iter().map(|address| address.ip().to_canonical()) {
            if is_special(address) {
                return Err(refused("it leads to a link-local or other special address"));
            }
            // Only an address of this machine can be bound.
            if own.contains(&address)
                || self.own_ports.contains(&port) && UdpSocket::bind((address, 0)).is_ok()
            {
                return Err(refused("it leads to one of Meitner's own listeners"));
            }
        }
        Ok(addresses)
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Only the decision is tested: nothing is sent to these addresses.
    #[tokio::test]
    async fn special_addresses_are_refused_in_any_spelling() {
        let guard = Guard::default();
        for url in [
            "http://169.254.7.7/",
            "http://0xa9fe0707/",
            "http://[::ffff:169.254.7.7]/",
            "http://[fe80::7]/",
            "http://0/",
        ] {
            let refusal = guard.check(&url.parse().unwrap()).await.unwrap_err().to_string();
            assert!(refusal.contains("link-local"), "{url}: {refusal}");
        }
        assert!(guard.check(&"http://192.0.2.7/".parse().unwrap()).await.is_ok());
    }
}
