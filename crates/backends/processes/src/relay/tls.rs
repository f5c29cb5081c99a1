//! Trusts the certificates that the package managers are set to trust.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::settings::{Role, Upstream, Variables};

/// Those beside `SSL_CERT_FILE` and `SSL_CERT_DIR`, which stand for the system's certificates.
const CA_VARIABLES: [&str; 5] =
    ["CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT", "REQUESTS_CA_BUNDLE", "npm_config_cafile"];

pub struct Trust {
    anchors: Arc<Anchors>,
    /// pip's `trusted-host`.
    unchecked_hosts: Vec<String>,
    is_npm_strict: bool,
}

#[derive(Debug)]
struct Anchors {
    certificates: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
}

impl Trust {
    pub fn load(variables: &Variables, upstreams: &[Upstream]) -> Self {
        let mut certificates = Vec::new();
        if upstreams.iter().any(|upstream| upstream.url.scheme() == "https") {
            certificates = rustls_native_certs::load_native_certs().certs;
            let paths: BTreeSet<_> = CA_VARIABLES.iter().filter_map(|&name| variables.get(name)).collect();
            for path in paths.into_iter().map(Path::new) {
                let (file, folder) = if path.is_dir() { (None, Some(path)) } else { (Some(path), None) };
                certificates.extend(rustls_native_certs::load_certs_from_paths(file, folder).certs);
            }
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        let hosts = variables.get("PIP_TRUSTED_HOST").into_iter().flat_map(|hosts| hosts.split_whitespace());
        Self {
            anchors: Arc::new(Anchors { certificates, roots }),
            unchecked_hosts: hosts.map(str::to_ascii_lowercase).collect(),
            is_npm_strict: variables.get("npm_config_strict_ssl").is_none_or(|strict| strict != "false"),
        }
    }

    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds without cmake")]
    pub fn config(&self, upstream: &Upstream) -> Result<ClientConfig, Error> {
        let (host, port) = (upstream.url.host_str().unwrap_or_default(), upstream.url.port().unwrap_or(443));
        let names = [host.to_owned(), format!("{host}:{port}")];
        let is_checked = match upstream.role {
            Role::PipIndex => !names.iter().any(|name| self.unchecked_hosts.contains(name)),
            Role::NpmIndex => self.is_npm_strict,
            Role::GoIndex | Role::Proxy => true,
        };
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier =
            Verifier { anchors: is_checked.then(|| self.anchors.clone()), provider: provider.clone() };
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth())
    }
}

/// Unlike rustls's own, it accepts a trusted self-signed certificate as the server's, as OpenSSL and Go do.
#[derive(Debug)]
struct Verifier {
    /// `None` where the operator has turned the check off.
    anchors: Option<Arc<Anchors>>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(anchors) = &self.anchors {
            let (parsed, algorithms) =
                (ParsedCertificate::try_from(own)?, self.provider.signature_verification_algorithms.all);
            if !anchors.certificates.iter().any(|trusted| trusted[..] == own[..]) {
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    &anchors.roots,
                    intermediates,
                    now,
                    algorithms,
                )?;
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
