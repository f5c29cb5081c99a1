//! The pulling half of the OCI distribution protocol.

use base64::{Engine, prelude::BASE64_STANDARD};
use meitner_resources::{LocalRef, is_subdomain};
use reqwest::{
    Response, StatusCode,
    header::{ACCEPT, AUTHORIZATION, HeaderMap, HeaderValue, WWW_AUTHENTICATE},
};
use serde_json::Value;
use url::Url;

use crate::{
    ArchiveError,
    download::{self, Downloader},
    space::Space,
    spool::Spooled,
};

const LARGEST_DOCUMENT: usize = 4 << 20;
const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json";

#[derive(Debug, PartialEq)]
pub struct Reference {
    host: String,
    repository: String,
    /// A tag or a digest.
    pub version: String,
}

impl Reference {
    pub fn parse(image: &str, digest: &str) -> Result<Self, ArchiveError> {
        let (name, digest) = image.split_once('@').unwrap_or((image, digest));
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let (host, repository) = match name.split_once('/') {
            Some((host, repository)) if host.contains(['.', ':']) || host == "localhost" => {
                (host, repository)
            }
            _ => ("docker.io", name),
        };
        let is_plain =
            |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-/:@[]".contains(&byte));
        if !is_plain(image) || !is_plain(digest) || repository.is_empty() || image.contains("..") {
            return Err(ArchiveError::Source(format!(
                "{image:?} is not an image reference such as ghcr.io/team/code:1"
            )));
        }
        let library = if host == "docker.io" && !repository.contains('/') { "library/" } else { "" };
        let version = if digest.is_empty() { tag } else { digest }.to_owned();
        Ok(Self { host: host.to_owned(), repository: format!("{library}{repository}"), version })
    }

    fn base(&self) -> String {
        let host = if self.host == "docker.io" { "registry-1.docker.io" } else { &self.host };
        let is_local = ["localhost", "127.0.0.1", "[::1]"]
            .iter()
            .any(|local| host == *local || host.starts_with(&format!("{local}:")));
        format!("{}://{host}/v2/{}", if is_local { "http" } else { "https" }, self.repository)
    }
}

pub struct Registry<'a> {
    downloader: &'a Downloader<'a>,
    reference: &'a Reference,
    /// The pull secret's credentials, as an Authorization header.
    login: Option<HeaderValue>,
    headers: HeaderMap,
}

impl<'a> Registry<'a> {
    pub async fn open(
        downloader: &'a Downloader<'a>,
        reference: &'a Reference,
        pull_secrets: &[LocalRef],
    ) -> Result<Self, ArchiveError> {
        let (Downloader { archives, tenant: namespace, .. }, mut login) = (downloader, None);
        for secret in pull_secrets.iter().filter(|secret| is_subdomain(&secret.name)) {
            let found =
                archives.get(&format!("/api/v1/namespaces/{namespace}/secrets/{}", secret.name)).await?;
            let missing =
                || ArchiveError::Source(format!("the pull secret {} is not found; create it", secret.name));
            login = login.or(credentials(&found.ok_or_else(missing)?, &reference.host));
        }
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
        Ok(Self { downloader, reference, login, headers })
    }

    pub async fn manifest(&mut self, version: &str) -> Result<Value, ArchiveError> {
        let bytes = document(self.get(&format!("manifests/{version}")).await?).await?;
        let actual = hex::encode(ring::digest::digest(&ring::digest::SHA256, &bytes));
        if let Some(expected) = version.strip_prefix("sha256:").filter(|expected| *expected != actual) {
            return Err(ArchiveError::Checksum { expected: expected.to_owned(), actual });
        }
        serde_json::from_slice(&bytes)
            .map_err(|error| ArchiveError::Source(format!("the image's manifest cannot be read: {error}")))
    }

    pub async fn blob(&mut self, digest: &str, space: &Space) -> Result<Spooled, ArchiveError> {
        let sum = digest.strip_prefix("sha256:").filter(|sum| sum.len() == 64 && hex::decode(sum).is_ok());
        let sum =
            sum.ok_or_else(|| ArchiveError::Source("a layer of the image has no SHA-256 digest".to_owned()))?;
        let blob = download::spool(self.get(&format!("blobs/{digest}")).await?, space).await?;
        blob.verify(sum).map(|()| blob)
    }

    async fn get(&mut self, path: &str) -> Result<Response, ArchiveError> {
        let url = Url::parse(&format!("{}/{path}", self.reference.base()));
        let url =
            url.map_err(|error| ArchiveError::Source(format!("the image's name cannot be read: {error}")))?;
        let mut response = self.downloader.get(url.clone(), self.headers.clone()).await?;
        if response.status() == StatusCode::UNAUTHORIZED {
            let challenge = response.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
            if let Some(answer) = self.answer(challenge.unwrap_or_default()).await? {
                self.headers.insert(AUTHORIZATION, answer);
                response = self.downloader.get(url, self.headers.clone()).await?;
            }
        }
        Ok(response)
    }

    async fn answer(&self, challenge: &str) -> Result<Option<HeaderValue>, ArchiveError> {
        let parameter = |name: &str| Some(challenge.split_once(&format!("{name}=\""))?.1.split_once('"')?.0);
        let realm = parameter("realm").and_then(|realm| Url::parse(realm).ok());
        let Some(mut realm) = realm.filter(|_| challenge.to_ascii_lowercase().starts_with("bearer")) else {
            return Ok(self.login.clone());
        };
        realm
            .query_pairs_mut()
            .append_pair("scope", &format!("repository:{}:pull", self.reference.repository));
        realm.query_pairs_mut().extend_pairs(parameter("service").map(|service| ("service", service)));
        let headers = self.login.iter().map(|login| (AUTHORIZATION, login.clone())).collect();
        let grant = document(self.downloader.get(realm, headers).await?).await?;
        let grant: Value = serde_json::from_slice(&grant).unwrap_or_default();
        Ok(grant["token"]
            .as_str()
            .or(grant["access_token"].as_str())
            .and_then(|token| format!("Bearer {token}").parse().ok()))
    }
}

async fn document(mut response: Response) -> Result<Vec<u8>, ArchiveError> {
    if !response.status().is_success() {
        let (url, status) = (download::redacted(response.url()), response.status());
        return Err(ArchiveError::Source(format!(
            "{url} answered {status}; check the image's name and imagePullSecrets"
        )));
    }
    let mut bytes = Vec::new();
    while let Some(chunk) =
        response.chunk().await.map_err(|error| ArchiveError::Transfer(error.without_url().to_string()))?
    {
        bytes.extend(chunk);
        if bytes.len() > LARGEST_DOCUMENT {
            return Err(ArchiveError::TooLarge(LARGEST_DOCUMENT as u64));
        }
    }
    Ok(bytes)
}

fn credentials(secret: &Value, host: &str) -> Option<HeaderValue> {
    let config = BASE64_STANDARD.decode(secret["data"][".dockerconfigjson"].as_str()?).ok()?;
    let config: Value = serde_json::from_slice(&config).ok()?;
    let names_host = |key: &str| {
        let named = key.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or_default();
        named == host || host == "docker.io" && named == "index.docker.io"
    };
    let (_, entry) = config["auths"].as_object()?.iter().find(|(key, _)| names_host(key))?;
    let encoded = match entry["auth"].as_str() {
        Some(encoded) => encoded.to_owned(),
        None => {
            BASE64_STANDARD.encode(format!("{}:{}", entry["username"].as_str()?, entry["password"].as_str()?))
        }
    };
    format!("Basic {encoded}").parse().ok()
}
