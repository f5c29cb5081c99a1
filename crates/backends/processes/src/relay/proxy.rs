//! An HTTP proxy for a build, which passes everything on to the host's proxy and connects to nothing else.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{
        CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HOST, PROXY_AUTHENTICATE,
        PROXY_AUTHORIZATION,
    },
};
use http_body_util::BodyExt;
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::{
    client::legacy::connect::{HttpConnector, proxy::SocksV5},
    rt::TokioIo,
};
use meitner_listener::RequestBody;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{Body, BoxError, Reporter, settings::Upstream, text, tls::Trust, whole};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Not TRACE, whose answer is the request, with the credentials.
const METHODS: [Method; 6] =
    [Method::GET, Method::HEAD, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub struct Proxy {
    upstream: Upstream,
    tls: TlsConnector,
    reporter: Reporter,
    /// Ends the tasks, of which each of the build's connections has at most two.
    stop: CancellationToken,
}

/// The user name and the password that a build gave.
pub fn login_of(headers: &HeaderMap) -> Option<(String, String)> {
    let (_, encoded) = headers.get(PROXY_AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let login = String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()?;
    login.split_once(':').map(|(user, password)| (user.to_owned(), password.to_owned()))
}

pub fn ask_for_login() -> Response<Body> {
    let mut response =
        text(StatusCode::PROXY_AUTHENTICATION_REQUIRED, "use the URL in the build's variables");
    response.headers_mut().insert(PROXY_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"meitner\""));
    response
}

impl Proxy {
    pub fn new(
        upstream: Upstream,
        trust: &Trust,
        reporter: Reporter,
        stop: CancellationToken,
    ) -> Result<Self, BoxError> {
        Ok(Self { tls: Arc::new(trust.config(&upstream)?).into(), upstream, reporter, stop })
    }

    pub async fn answer(&self, request: Request<RequestBody>) -> Response<Body> {
        let answer = if request.method() == Method::CONNECT {
            self.tunnel(request).await
        } else if METHODS.contains(request.method()) && request.uri().scheme_str() == Some("http") {
            self.forward(request).await
        } else {
            Ok(text(
                StatusCode::METHOD_NOT_ALLOWED,
                "a build's proxy takes CONNECT, and ordinary http requests",
            ))
        };
        answer.unwrap_or_else(|error| self.reporter.failed(&*error))
    }

    async fn tunnel(&self, request: Request<RequestBody>) -> Result<Response<Body>, BoxError> {
        let (target, from_build) = (request.uri().clone(), hyper::upgrade::on(request));
        let mut far = self.connect(&target).await?;
        if !self.is_socks() {
            let connect = Request::connect(&target).header(HOST, target.to_string()).body(whole(""))?;
            let answer = self.send(far, connect).await?;
            if !answer.status().is_success() {
                return Ok(self.pass_on(answer));
            }
            far = Box::new(TokioIo::new(hyper::upgrade::on(answer).await?));
        }
        self.spawn(async move {
            if let Ok(near) = from_build.await {
                // Not until both have ended: a half-closed tunnel would outlast its place in the listener's limit.
                let (mut near_in, mut near_out) = tokio::io::split(TokioIo::new(near));
                let (mut far_in, mut far_out) = tokio::io::split(far);
                tokio::select! {
                    _ = tokio::io::copy(&mut near_in, &mut far_out) => {}
                    _ = tokio::io::copy(&mut far_in, &mut near_out) => {}
                }
            }
        });
        Ok(Response::new(whole("")))
    }

    async fn forward(&self, request: Request<RequestBody>) -> Result<Response<Body>, BoxError> {
        let far = self.connect(request.uri()).await?;
        let mut request = request.map(|body| body.map_err(BoxError::from).boxed_unsync());
        remove_hop_by_hop(request.headers_mut());
        request.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        if self.is_socks() {
            *request.uri_mut() = request.uri().path_and_query().map_or("/", |path| path.as_str()).parse()?;
        }
        Ok(self.pass_on(self.send(far, request).await?))
    }

    fn pass_on(&self, answer: Response<Incoming>) -> Response<Body> {
        let (mut head, body) = answer.into_parts();
        remove_hop_by_hop(&mut head.headers);
        let mut response = match head.status.as_u16() {
            407 => return self.reporter.refused(),
            200..300 => Response::new(body.map_err(BoxError::from).boxed_unsync()),
            // A proxy's error page may quote the request, with the credentials.
            _ => {
                for name in [CONTENT_LENGTH, CONTENT_TYPE, CONTENT_ENCODING] {
                    head.headers.remove(name);
                }
                text(head.status, head.status.as_str())
            }
        };
        *response.status_mut() = head.status;
        response.headers_mut().extend(head.headers);
        response
    }

    fn is_socks(&self) -> bool {
        self.upstream.url.scheme().starts_with("socks")
    }

    /// A connection to the proxy, or with SOCKS, through it to `target`.
    async fn connect(&self, target: &Uri) -> Result<Box<dyn Stream>, BoxError> {
        let Upstream { url, login, .. } = &self.upstream;
        let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(1080));
        let connect = async {
            if self.is_socks() {
                let socks = SocksV5::new(format!("http://{host}:{port}").parse()?, HttpConnector::new());
                let socks = match login {
                    Some(login) => socks.with_auth(login.user.clone(), login.password.clone()),
                    None => socks,
                };
                let target =
                    format!("{}:{}", target.host().unwrap_or_default(), target.port_u16().unwrap_or(80));
                return Ok(Box::new(socks.oneshot(target.parse()?).await?.into_inner()) as Box<dyn Stream>);
            }
            let host = host.trim_matches(['[', ']']);
            let tcp = TcpStream::connect((host, port)).await?;
            tcp.set_nodelay(true)?;
            if url.scheme() == "http" {
                return Ok(Box::new(tcp));
            }
            Ok::<_, BoxError>(Box::new(self.tls.connect(ServerName::try_from(host.to_owned())?, tcp).await?))
        };
        timeout(CONNECT_TIMEOUT, connect)
            .await
            .map_err(|_| format!("no connection in {CONNECT_TIMEOUT:?}"))?
    }

    /// The build's own timeouts bound the wait: its hang-up drops this.
    async fn send(
        &self,
        stream: Box<dyn Stream>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, BoxError> {
        if let Some(login) = self.upstream.login.as_ref().filter(|_| !self.is_socks()) {
            request
                .headers_mut()
                .insert(PROXY_AUTHORIZATION, format!("Basic {}", login.base64()).try_into()?);
        }
        let (mut sender, connection) =
            http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
        self.spawn(async { drop(connection.with_upgrades().await) });
        Ok(sender.send_request(request).await?)
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(task));
    }
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    // The proxy's answer to the operator's login is not for the build either.
    let is_removed =
        |name: &str| meitner_dispatch::is_hop_by_hop(name) || name == "proxy-authentication-info";
    let names: Vec<_> = headers.keys().filter(|name| is_removed(name.as_str())).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}
