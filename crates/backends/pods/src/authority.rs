//! The certificate authority that all replicas share, kept in a Secret in Meitner's namespace.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use meitner_agent::tls;
use meitner_api_client::tolerate;
use meitner_backend::{Problem, Reason};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use ring::{digest, hmac};
use rustls::ClientConfig;
use serde_json::{Value, json};

use crate::api::{Api, SECRET};

const SECRET_NAME: &str = "meitner-ca";
/// The Secret's type carries its format. Without `tls.key`, no Ingress can serve with it.
const SECRET_TYPE: &str = "meitner/authority-v1";

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

/// In PEM.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    /// Reads the authority, which the first replica to get here makes.
    pub async fn load_or_create(client: kube::Client, namespace: &str) -> Result<Self, Problem> {
        let api = Api::new(client, namespace);
        if let Some(secret) = tolerate(api.get(SECRET, SECRET_NAME).await, &[404])? {
            return Self::from_secret(&secret);
        }
        match tolerate(api.create(SECRET, &Self::generate()?.to_secret()).await, &[409])? {
            Some(secret) => Self::from_secret(&secret),
            None => Self::from_secret(&api.get(SECRET, SECRET_NAME).await?),
        }
    }

    pub(crate) fn generate() -> Result<Self, Problem> {
        let key = KeyPair::generate().map_err(unusable)?;
        let certificate = own_parameters().self_signed(&key).map_err(unusable)?.pem();
        Ok(Self { certificate, issuer: Issuer::new(own_parameters(), key) })
    }

    fn to_secret(&self) -> Value {
        let mut secret = SECRET.named(SECRET_NAME);
        secret["type"] = SECRET_TYPE.into();
        secret["data"] =
            secret_data(&[("ca.crt", &self.certificate), ("ca.key", &self.issuer.key().serialize_pem())]);
        secret
    }

    fn from_secret(secret: &Value) -> Result<Self, Problem> {
        if secret["type"] != SECRET_TYPE {
            return Err(unusable(format!("its type is {}, not {SECRET_TYPE}", secret["type"])));
        }
        let part = |key| secret_text(secret, key).ok_or_else(|| unusable(format!("it has no {key}")));
        let key = KeyPair::from_pem(&part("ca.key")?).map_err(unusable)?;
        Ok(Self { certificate: part("ca.crt")?, issuer: Issuer::new(own_parameters(), key) })
    }

    /// In PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// A secret that all replicas know, and nobody else.
    pub fn peer_token(&self) -> String {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.issuer.key().serialized_der());
        hex::encode(hmac::sign(&key, b"meitner peer token v1"))
    }

    /// A certificate that is good for a server of this DNS name, and for no client.
    pub fn issue_server(&self, name: &str) -> Result<Identity, Problem> {
        self.issue(name, ExtendedKeyUsagePurpose::ServerAuth)
    }

    /// The control plane's side of the connections to agents. Its key never leaves this process.
    pub(crate) fn client_config(&self) -> Result<Arc<ClientConfig>, Problem> {
        let identity = self.issue("control-plane.meitner", ExtendedKeyUsagePurpose::ClientAuth)?;
        tls::client(self.certificate.as_bytes(), identity.certificate.as_bytes(), identity.key.as_bytes())
            .map_err(unusable)
    }

    fn issue(&self, name: &str, purpose: ExtendedKeyUsagePurpose) -> Result<Identity, Problem> {
        let key = KeyPair::generate().map_err(unusable)?;
        let mut parameters = CertificateParams::new([name.to_owned()]).map_err(unusable)?;
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters.extended_key_usages = vec![purpose];
        let certificate = parameters.signed_by(&key, &self.issuer).map_err(unusable)?;
        Ok(Identity { certificate: certificate.pem(), key: key.serialize_pem() })
    }
}

/// The name in a tenant's certificate. A namespace made again has another.
pub(crate) fn agent_name(namespace_uid: &str) -> String {
    format!("{}.agent.meitner", short_digest(namespace_uid))
}

/// 32 hex digits.
pub(crate) fn short_digest(text: &str) -> String {
    hex::encode(&digest::digest(&digest::SHA256, text.as_bytes()).as_ref()[..16])
}

pub(crate) fn secret_data(entries: &[(&str, &str)]) -> Value {
    json!(entries.iter().map(|(key, text)| (key, STANDARD.encode(text))).collect::<BTreeMap<_, _>>())
}

pub(crate) fn secret_text(secret: &Value, key: &str) -> Option<String> {
    String::from_utf8(STANDARD.decode(secret["data"][key].as_str()?).ok()?).ok()
}

fn own_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "Meitner");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters
}

fn unusable(why: impl std::fmt::Display) -> Problem {
    let message = format!(
        "The certificate authority in Secret {SECRET_NAME} is unusable: {why}. \
         Restore it, or delete it and restart Meitner to make a new one."
    );
    Problem::new(Reason::AuthorityUnusable, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_that_read_one_secret_share_a_token() {
        let first = Authority::generate().unwrap();
        assert_eq!(Authority::from_secret(&first.to_secret()).unwrap().peer_token(), first.peer_token());
        assert_ne!(Authority::generate().unwrap().peer_token(), first.peer_token());
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        let mut secret = Authority::generate().unwrap().to_secret();
        secret["type"] = "meitner/authority-v2".into();
        assert!(Authority::from_secret(&secret).err().unwrap().message.contains("authority-v2"));
    }
}
