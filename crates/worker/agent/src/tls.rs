//! Both ends of the mutual TLS between the control plane and an agent.
//!
//! One authority signs all certificates. A tenant's is for servers only, so no agent takes it from a client.

use std::{io, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    version::TLS13,
};

/// All three arguments are PEM.
pub fn server(authority: &[u8], certificate: &[u8], key: &[u8]) -> io::Result<Arc<ServerConfig>> {
    let provider = provider();
    let clients = WebPkiClientVerifier::builder_with_provider(roots(authority)?, Arc::clone(&provider));
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])
        .map_err(invalid)?
        .with_client_cert_verifier(clients.build().map_err(invalid)?)
        .with_single_cert(chain(certificate)?, PrivateKeyDer::from_pem_slice(key).map_err(invalid)?)
        .map_err(invalid)?;
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

/// All three arguments are PEM.
pub fn client(authority: &[u8], certificate: &[u8], key: &[u8]) -> io::Result<Arc<ClientConfig>> {
    ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .map_err(invalid)?
        .with_root_certificates(roots(authority)?)
        .with_client_auth_cert(chain(certificate)?, PrivateKeyDer::from_pem_slice(key).map_err(invalid)?)
        .map(Arc::new)
        .map_err(invalid)
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the agent small")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn roots(authority: &[u8]) -> io::Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority).map_err(invalid)?).map_err(invalid)?;
    Ok(Arc::new(roots))
}

fn chain(certificate: &[u8]) -> io::Result<Vec<CertificateDer<'static>>> {
    Ok(vec![CertificateDer::from_pem_slice(certificate).map_err(invalid)?])
}

fn invalid(error: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("unusable certificate or key: {error}"))
}
