//! Reads from a package index for a build.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, Method, Response, StatusCode,
    header::{
        ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, LOCATION, RETRY_AFTER,
        USER_AGENT,
    },
    request::Parts,
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use url::Url;

use super::{
    Body, BoxError, Reporter,
    links::Links,
    paths::Content,
    random,
    settings::{Role, Upstream, Variables, proxy_for},
    text,
    tls::Trust,
    whole,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// An index that mirrors another may first have to fetch a large file.
const READ_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_PAGE_MIB: usize = 64;
const ONLY_PACKAGES: &str = "a build may read only the index's packages, and the files that they link to";

pub struct Index {
    links: Links,
    client: reqwest::Client,
    reporter: Reporter,
    pages: Arc<Semaphore>,
}

/// Counts against the relay's limit until it has been sent.
struct Page {
    text: String,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Page {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

impl Index {
    pub fn new(
        upstream: Upstream,
        variables: &Variables,
        trust: &Trust,
        reporter: Reporter,
        pages: Arc<Semaphore>,
    ) -> Result<Self, BoxError> {
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(trust.config(&upstream)?)
            // The build follows them, so the credentials go to no other host.
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT)
            .pool_max_idle_per_host(16)
            .no_proxy();
        let client = proxy_for(&upstream, variables)?.into_iter().fold(client, reqwest::ClientBuilder::proxy);
        Ok(Self { links: Links::new(upstream, &random()?), client: client.build()?, reporter, pages })
    }

    pub async fn answer(self: &Arc<Self>, request: &Parts, path: &str) -> Response<Body> {
        if !matches!(request.method, Method::GET | Method::HEAD) {
            return text(StatusCode::METHOD_NOT_ALLOWED, "a build may only read from the server's index");
        }
        let Some((url, content)) = self.links.resolve(path) else {
            return text(StatusCode::NOT_FOUND, ONLY_PACKAGES);
        };
        let answer = self.fetch(request, url, content).await;
        answer.unwrap_or_else(|error| self.reporter.failed(&*error))
    }

    async fn fetch(
        self: &Arc<Self>,
        request: &Parts,
        url: Url,
        content: Content,
    ) -> Result<Response<Body>, BoxError> {
        let mut outgoing = self.client.request(request.method.clone(), url.clone());
        if let Some(login) = &self.links.index.login {
            outgoing = outgoing.basic_auth(&login.user, Some(&login.password));
        }
        let outgoing = outgoing.headers(only(&request.headers, [ACCEPT, USER_AGENT]));
        let answer = outgoing.header(ACCEPT_ENCODING, "identity").send().await;
        let (head, body) = Response::from(answer.map_err(reqwest::Error::without_url)?).into_parts();
        if head.status == StatusCode::UNAUTHORIZED {
            return Ok(self.reporter.refused());
        }
        // Not its own body, since error pages may quote the request.
        if !head.status.is_success() {
            let mut response = text(head.status, &format!("the index answered {}", head.status));
            response.headers_mut().extend(only(&head.headers, [RETRY_AFTER]));
            if let Some(next) = head.headers.get(LOCATION).and_then(|next| url.join(next.to_str().ok()?).ok())
            {
                response.headers_mut().insert(LOCATION, self.links.translate(next, content).try_into()?);
            }
            return Ok(response);
        }
        let kind = head.headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        // npm reads a package's document as JSON, whatever its type.
        let is_json = self.links.index.role == Role::NpmIndex || kind.to_ascii_lowercase().contains("json");
        let (body, headers) = if content == Content::Page && request.method == Method::GET {
            let Some(page) = self.rewrite(url, body, is_json).await? else {
                return Ok(text(StatusCode::NOT_FOUND, ONLY_PACKAGES));
            };
            (page, only(&head.headers, [CONTENT_TYPE]))
        } else {
            let body = body.map_err(BoxError::from).boxed_unsync();
            (body, only(&head.headers, [CONTENT_TYPE, CONTENT_LENGTH, CONTENT_ENCODING]))
        };
        let mut response = Response::new(body);
        *response.headers_mut() = headers;
        Ok(response)
    }

    async fn rewrite(
        self: &Arc<Self>,
        url: Url,
        body: reqwest::Body,
        is_json: bool,
    ) -> Result<Option<Body>, BoxError> {
        let permit = self.pages.clone().acquire_owned().await?;
        let page = match Limited::new(body, MAX_PAGE_MIB << 20).collect().await {
            Err(error) if error.is::<LengthLimitError>() => {
                return Err(format!("a page of the index has more than {MAX_PAGE_MIB} MiB").into());
            }
            page => page?.to_bytes(),
        };
        let index = self.clone();
        let rewrite = move || {
            let text = index.links.rewrite(&url, &String::from_utf8_lossy(&page), is_json)?;
            Some(Bytes::from_owner(Page { text, _permit: permit }))
        };
        Ok(crate::blocking(rewrite).await?.map(whole))
    }
}

fn only<const N: usize>(headers: &HeaderMap, names: [HeaderName; N]) -> HeaderMap {
    names.into_iter().filter_map(|name| Some((name.clone(), headers.get(name)?.clone()))).collect()
}
