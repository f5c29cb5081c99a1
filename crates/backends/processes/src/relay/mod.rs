//! Lets a build use the host's package indexes and proxies without seeing their passwords.
//!
//! The build's variables name a port on loopback instead, which adds the credentials. The machine's other
//! users can connect there, so each relay demands a secret of its own, which is worthless once it ends.

mod index;
mod links;
mod paths;
mod proxy;
mod settings;
mod tls;

use std::{
    convert::Infallible,
    error::Error,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use meitner_backend::Progress;
use meitner_listener::{Limits, RequestBody};
use ring::{
    digest::{SHA256, digest},
    rand::{SystemRandom, generate},
};
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::settings::sources;
use self::{
    index::Index,
    proxy::Proxy,
    settings::{Role, Upstream, Variables},
    tls::Trust,
};

const MAX_CONNECTIONS: usize = 128;
/// Index pages are held in memory while their links are replaced.
const PAGES_AT_ONCE: usize = 4;

type BoxError = Box<dyn Error + Send + Sync>;
type Body = UnsyncBoxBody<Bytes, BoxError>;

/// Dropping it closes the port and every connection.
pub struct Relay {
    _stop: DropGuard,
}

struct Routes {
    address: SocketAddr,
    secret: String,
    /// A build names one by its position.
    targets: Vec<Target>,
}

enum Target {
    Index(Arc<Index>),
    Proxy(Box<Proxy>),
}

impl Relay {
    /// Replaces each URL with credentials in the host's `variables`. `None` if there is none. It blocks.
    /// An error holds no part of a URL.
    pub fn start(variables: &mut Vec<(String, String)>, log: Progress) -> Result<Option<Self>, BoxError> {
        let mut settings: Variables = variables.iter().cloned().collect();
        if !settings::have_credentials(&settings)? {
            return Ok(None);
        }
        let listener = meitner_listener::bind((Ipv4Addr::LOCALHOST, 0).into(), "a build's relay")?;
        let (address, secret, stop) =
            (listener.local_addr(), hex::encode(random()?), CancellationToken::new());
        let upstreams = settings::redirect(&mut settings, address, &secret);
        let trust = Trust::load(&settings, &upstreams);
        let pages = Arc::new(Semaphore::new(PAGES_AT_ONCE));
        let target = |upstream: Upstream| -> Result<Target, BoxError> {
            let reporter = Reporter::new(&upstream, log.clone());
            Ok(match upstream.role {
                Role::Proxy => Target::Proxy(Proxy::new(upstream, &trust, reporter, stop.clone())?.into()),
                _ => Target::Index(Index::new(upstream, &settings, &trust, reporter, pages.clone())?.into()),
            })
        };
        let targets = upstreams.into_iter().map(target).collect::<Result<Vec<_>, _>>()?;
        if targets.iter().any(|target| matches!(target, Target::Index(_))) {
            settings::exempt_loopback(&mut settings);
        }
        *variables = settings.into_iter().collect();

        let routes = Arc::new(Routes { address, secret, targets });
        let service = hyper::service::service_fn(move |request: Request<RequestBody>| {
            let routes = routes.clone();
            async move { Ok::<_, Infallible>(routes.answer(request).await) }
        });
        let limits = Limits { max_connections: MAX_CONNECTIONS, descriptor_share: 16, ..Limits::default() };
        let serve = listener.with_limits(limits).serve(move |_| service.clone(), std::future::pending());
        tokio::spawn(stop.clone().run_until_cancelled_owned(serve));
        Ok(Some(Self { _stop: stop.drop_guard() }))
    }
}

impl Routes {
    async fn answer(&self, request: Request<RequestBody>) -> Response<Body> {
        // pip's `proxy` setting sends even the relay's own address through the proxy.
        if request.uri().authority().is_some_and(|target| target.as_str() != self.address.to_string()) {
            let login = proxy::login_of(request.headers());
            return match login.and_then(|(number, secret)| self.find(&number, &secret)) {
                Some(Target::Proxy(proxy)) => proxy.answer(request).await,
                _ => proxy::ask_for_login(),
            };
        }
        let (head, _) = request.into_parts();
        if let ["", secret, number, rest] = head.uri.path().splitn(4, '/').collect::<Vec<_>>()[..]
            && let Some(Target::Index(index)) = self.find(number, secret)
        {
            return index.answer(&head, rest).await;
        }
        text(StatusCode::NOT_FOUND, "this port serves one build, at the URLs in that build's variables")
    }

    fn find(&self, number: &str, secret: &str) -> Option<&Target> {
        // The time that it takes to compare digests says nothing of the secret.
        let is_known =
            digest(&SHA256, secret.as_bytes()).as_ref() == digest(&SHA256, self.secret.as_bytes()).as_ref();
        self.targets.get(number.parse::<usize>().ok()?).filter(|_| is_known)
    }
}

/// Tells the build's log of an upstream's first failure, since package managers hide such answers.
struct Reporter {
    what: String,
    log: Progress,
    has_told: AtomicBool,
}

impl Reporter {
    fn new(upstream: &Upstream, log: Progress) -> Self {
        let what = format!("{} in the server's {}", upstream.host_and_port(), upstream.variable);
        Self { what, log, has_told: AtomicBool::new(false) }
    }

    fn refused(&self) -> Response<Body> {
        let why = "refused the credentials; the operator must correct them and restart the server";
        self.tell(StatusCode::FORBIDDEN, why)
    }

    fn failed(&self, error: &(dyn Error + 'static)) -> Response<Body> {
        let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
        self.tell(StatusCode::BAD_GATEWAY, &format!("failed: {cause}"))
    }

    fn tell(&self, status: StatusCode, why: &str) -> Response<Body> {
        let message = format!("{} {why}", self.what);
        if !self.has_told.swap(true, Ordering::Relaxed) {
            (self.log)(&format!("meitner: {message}"));
        }
        text(status, &message)
    }
}

fn random() -> Result<[u8; 16], BoxError> {
    Ok(generate::<[u8; 16]>(&SystemRandom::new()).map_err(|_| "the system gives no random bytes")?.expose())
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

fn text(status: StatusCode, message: &str) -> Response<Body> {
    let mut response = Response::new(whole(format!("{message}\n")));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}
