//! The names of stored archives.

use std::fmt;

/// `NAMESPACE.SHA256`, or 64 hex digits alone for an upload of Fission's CLI that named no namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ArchiveId {
    pub(crate) namespace: Option<String>,
    pub(crate) digest: String,
}

impl ArchiveId {
    pub fn parse(text: &str) -> Option<Self> {
        let (namespace, digest) = match text.split_once('.') {
            Some((namespace, digest)) => (Some(namespace), digest),
            None => (None, text),
        };
        let is_digest =
            digest.len() == 64 && digest.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        (is_digest && namespace.is_none_or(meitner_resources::is_label))
            .then(|| Self { namespace: namespace.map(str::to_owned), digest: digest.to_owned() })
    }

    pub(crate) fn random() -> std::io::Result<Self> {
        let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new());
        let random = random.map_err(|_| std::io::Error::other("the system gives no random numbers"))?;
        Ok(Self { namespace: None, digest: hex::encode(random.expose()) })
    }

    /// The archive that a Package's URL names, whatever the host: Fission's CLI makes its own URLs.
    pub fn in_url(url: &str) -> Option<Self> {
        let url = url::Url::parse(url).ok().filter(|url| url.path().starts_with("/v1/archive"))?;
        Self::parse(&url.query_pairs().find(|(key, _)| key == "id")?.1)
    }

    pub fn url(&self) -> String {
        format!("http://storagesvc.meitner/v1/archive?id={self}")
    }
}

impl fmt::Display for ArchiveId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(formatter, "{namespace}.{}", self.digest),
            None => formatter.write_str(&self.digest),
        }
    }
}
