//! The server's own certificate authority and the admin's token, made once per data folder.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde::{Deserialize, Serialize};

use super::{hash, new_token};
use crate::{DataDir, Error};

const FILE: &str = "authority.json";
const FORMAT: u32 = 1;

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Authority {
    format: u32,
    certificate: String,
    key: String,
    admin_token: String,
}

impl Authority {
    pub fn open(folder: &DataDir) -> Result<Self, Error> {
        let path = folder.path().join(FILE);
        let content = match std::fs::read(&path) {
            Ok(content) => content,
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let content = Self::generate().map_err(|error| Error::Certificate(error.to_string()))?;
                folder.write(FILE, &content)?;
                content
            }
            Err(error) => return Err(Error::unusable(&path, error)),
        };
        // The parser's own message could quote the key.
        let damaged =
            || Error::unusable(&path, "it is damaged; restore it, or delete it and reissue every kubeconfig");
        let saved: serde_json::Value = serde_json::from_slice(&content).map_err(|_| damaged())?;
        let format =
            saved["format"].as_u64().and_then(|format| format.try_into().ok()).ok_or_else(damaged)?;
        Error::check_format(&path, format, FORMAT)?;
        let sound = |saved: &Self| saved.admin_token.len() >= 32 && KeyPair::from_pem(&saved.key).is_ok();
        serde_json::from_value(saved).ok().filter(sound).ok_or_else(damaged)
    }

    fn generate() -> Fallible<Vec<u8>> {
        let key = KeyPair::generate()?;
        let certificate = authority_params().self_signed(&key)?.pem();
        let authority =
            Self { format: FORMAT, certificate, key: key.serialize_pem(), admin_token: new_token()? };
        Ok(serde_json::to_vec_pretty(&authority)?)
    }

    pub fn is_admin(&self, token: &str) -> bool {
        hash(token) == hash(&self.admin_token)
    }

    /// The server's certificate is made anew at each start, for the address of that start.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds without cmake")]
    pub fn server_config(&self, address: SocketAddr) -> Result<Arc<rustls::ServerConfig>, Error> {
        let build = || -> Fallible<_> {
            let names =
                ["localhost".into(), "127.0.0.1".into(), "::1".into(), reachable(address).ip().to_string()];
            let mut params = CertificateParams::new(names)?;
            params.distinguished_name.push(DnType::CommonName, "Meitner API");
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.use_authority_key_identifier_extension = true;
            let key = KeyPair::generate()?;
            let issuer = Issuer::new(authority_params(), KeyPair::from_pem(&self.key)?);
            let chain = vec![params.signed_by(&key, &issuer)?.der().clone()];
            Ok(rustls::ServerConfig::builder_with_provider(
                Arc::new(rustls::crypto::ring::default_provider()),
            )
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?)
        };
        build().map(Arc::new).map_err(|error| Error::Certificate(error.to_string()))
    }

    pub fn admin_kubeconfig(&self, address: SocketAddr) -> String {
        self.kubeconfig(address, "meitner", "default", &self.admin_token)
    }

    /// `tls-server-name` lets the reader put another address of this machine in `server`.
    pub fn kubeconfig(&self, address: SocketAddr, name: &str, namespace: &str, token: &str) -> String {
        let (address, authority) = (reachable(address), BASE64_STANDARD.encode(&self.certificate));
        format!(
            "apiVersion: v1
kind: Config
current-context: {name}
clusters:
- name: meitner
  cluster:
    server: https://{address}
    tls-server-name: localhost
    certificate-authority-data: {authority}
contexts:
- name: {name}
  context:
    cluster: meitner
    user: {name}
    namespace: {namespace:?}
users:
- name: {name}
  user:
    token: {token:?}
"
        )
    }
}

fn authority_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Meitner API authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn reachable(address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, address.port()).into() } else { address }
}
