//! How replicas reach each other: over TLS to their API listeners. The leader's address is in the Lease.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use axum::{
    body::Body,
    http::{HeaderMap, Uri},
    response::Response,
};
use meitner_control_api::TOKEN_HEADER;
use meitner_dispatch::Totals;
use meitner_executor::{PeerRequest, PeerResponse, Peers};
use meitner_pods::Authority;
use meitner_tenancy::{BoxError, Leadership};
use parking_lot::Mutex;
use ring::hmac;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use crate::call_reports::CallReports;

/// In every replica's certificate.
const SERVER_NAME: &str = "replica.meitner.internal";
const PEER_HEADER: &str = "x-meitner-peer";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const CLIENT_IDLE_TIMEOUT: Duration = Duration::from_secs(90);

/// Different after a restart in the same pod, which must not inherit the lead.
pub fn identity(api: SocketAddr) -> String {
    let pod = std::env::var("POD_NAME").unwrap_or_default();
    format!("{pod}.{:x}@{api}", jiff::Timestamp::now().as_millisecond())
}

pub fn server_tls(authority: &Authority) -> Result<Arc<rustls::ServerConfig>> {
    let identity = authority.issue_server(SERVER_NAME)?;
    let certificate = CertificateDer::from_pem_slice(identity.certificate.as_bytes())?;
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes())?;
    let provider = rustls::crypto::CryptoProvider::get_default().context("no TLS provider is installed")?;
    let config = rustls::ServerConfig::builder_with_provider(provider.clone());
    let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
    Ok(Arc::new(config.with_single_cert(vec![certificate], key)?))
}

pub struct Leader {
    leadership: Leadership,
    authority: reqwest::Certificate,
    token: String,
    /// One for each replica, with the time of its last use.
    clients: Mutex<HashMap<SocketAddr, (reqwest::Client, Instant)>>,
    pub call_reports: CallReports,
}

impl Leader {
    pub fn new(leadership: Leadership, authority: &Authority, own_address: SocketAddr) -> Result<Self> {
        let certificate = reqwest::Certificate::from_pem(authority.certificate().as_bytes())?;
        Ok(Self {
            leadership,
            authority: certificate,
            token: authority.peer_token(),
            clients: Mutex::default(),
            call_reports: CallReports::new(own_address),
        })
    }

    pub fn is_from_peer(&self, headers: &HeaderMap) -> bool {
        // Comparing signatures takes the same time wherever the tokens differ.
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.token.as_bytes());
        let expected = hmac::sign(&key, self.token.as_bytes());
        headers
            .get(PEER_HEADER)
            .is_some_and(|given| hmac::verify(&key, given.as_bytes(), expected.as_ref()).is_ok())
    }

    pub fn address(&self) -> Result<SocketAddr> {
        let holder = self.leadership.holder().context("no replica holds the Lease")?;
        holder.rsplit('@').next().unwrap_or_default().parse().context("the Lease names no address")
    }

    fn request(&self, method: reqwest::Method, path: &str) -> Result<reqwest::RequestBuilder> {
        self.request_to(self.address()?, method, path)
    }

    /// A request to any replica.
    pub fn request_to(
        &self,
        address: SocketAddr,
        method: reqwest::Method,
        path: &str,
    ) -> Result<reqwest::RequestBuilder> {
        let mut clients = self.clients.lock();
        let client = match clients.remove(&address) {
            Some((client, _)) => client,
            None => {
                clients.retain(|_, (_, used)| used.elapsed() < CLIENT_IDLE_TIMEOUT);
                let builder = reqwest::Client::builder().no_proxy().connect_timeout(Duration::from_secs(2));
                builder.tls_certs_only([self.authority.clone()]).resolve(SERVER_NAME, address).build()?
            }
        };
        let request = client.request(method, format!("https://{SERVER_NAME}:{}{path}", address.port()));
        clients.insert(address, (client, Instant::now()));
        Ok(request.header(PEER_HEADER, &self.token))
    }

    /// The leader's answer to a `GET` of `uri` under `/v1`, since only it knows pools, builds and when a removal is done.
    /// `None` if this replica must answer.
    pub async fn forward(&self, uri: &Uri, headers: &HeaderMap) -> Option<Response> {
        if self.leadership.is_leader() || self.is_from_peer(headers) {
            return None;
        }
        let request = self.request(reqwest::Method::GET, &format!("/v1{}", uri.path_and_query()?)).ok()?;
        let request = request.header(TOKEN_HEADER, headers.get(TOKEN_HEADER)?);
        let answer = tokio::time::timeout(REQUEST_TIMEOUT, request.send()).await.ok()?.ok()?;
        Some(axum::http::Response::from(answer).map(Body::new))
    }

    async fn ask(&self, tenant: &str, request: &PeerRequest) -> Result<PeerResponse> {
        let holder = self.leadership.holder();
        let request = self.request(reqwest::Method::POST, &format!("/peer/v1/{tenant}"))?.json(request);
        let answer =
            async { request.timeout(REQUEST_TIMEOUT).send().await?.error_for_status()?.json().await };
        tokio::select! {
            answer = answer => Ok(answer?),
            () = self.leadership.holder_changed(holder.as_deref()) => Ok(PeerResponse::AskAgain),
        }
    }
}

#[async_trait]
impl Peers for Leader {
    async fn ask_leader(&self, tenant: &str, request: PeerRequest) -> Result<PeerResponse, String> {
        self.ask(tenant, &request).await.map_err(|error| format!("{error:#}"))
    }
}

#[async_trait]
impl meitner_triggers::RolloutPeers for Leader {
    async fn send_calls(&self, tenant: &str, rollout: &str, calls: Totals) -> Result<(), BoxError> {
        let request =
            self.request(reqwest::Method::POST, &format!("/peer/v1/{tenant}/rollouts/{rollout}"))?;
        request.json(&calls).timeout(REQUEST_TIMEOUT).send().await?.error_for_status()?;
        Ok(())
    }
}
