//! The service of the public listener.

mod auth;
mod proxies;

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

pub use auth::Authentication;
use bytes::Bytes;
use futures::future::BoxFuture;
use http::{Method, Request, Response, StatusCode, header, request::Parts};
use meitner_dispatch::boxed_body;
pub use proxies::TrustedProxy;
use serde_json::json;

use crate::{
    Body, BoxError, Reason, RequestBody, Router, cors,
    matching::{Found, Ownership, host_name},
    proxy::{self, Call, CallSource, Encoding},
    response,
    route::Route,
};

/// Answers a path that the router hands over. It must check the request's signature itself.
pub type Handler = Arc<dyn Fn(Request<RequestBody>) -> BoxFuture<'static, Response<Body>> + Send + Sync>;

/// The paths that no route can take.
#[derive(Clone, Copy)]
pub(crate) enum Builtin {
    Health,
    Readiness,
    Version,
    FunctionByName,
}

impl Builtin {
    pub fn at(path: &[u8]) -> Option<Self> {
        match path {
            b"/router-healthz" => Some(Self::Health),
            b"/readyz" => Some(Self::Readiness),
            b"/_version" => Some(Self::Version),
            _ => path.starts_with(b"/fission-function/").then_some(Self::FunctionByName),
        }
    }
}

/// The statuses of requests that belong to no route.
const UNROUTED: [&str; 3] = ["401", "404", "405"];

/// What the public listener answers. Set its fields, then call [`Public::service`] for each connection.
#[derive(Clone)]
pub struct Public {
    router: Router,
    unrouted: Arc<[AtomicU64; UNROUTED.len()]>,
    pub authentication: Option<Arc<Authentication>>,
    /// Decides `/readyz`.
    pub is_ready: Arc<dyn Fn() -> bool + Send + Sync>,
    /// Takes `/v1/archive` on hosts that no tenant owns.
    pub archives: Option<Handler>,
    /// The peers whose `Forwarded` and `X-Forwarded-*` headers count.
    pub trusted_proxies: Arc<[TrustedProxy]>,
}

impl Public {
    pub fn new(router: Router) -> Self {
        let (unrouted, authentication, archives, trusted_proxies) = Default::default();
        Self { router, unrouted, authentication, is_ready: Arc::new(|| true), archives, trusted_proxies }
    }

    pub fn service(&self, peer: SocketAddr) -> PublicService {
        PublicService(Arc::new(PublicConnection {
            public: self.clone(),
            peer: peer.ip().to_canonical().to_string(),
            peer_is_proxy: self.trusted_proxies.iter().any(|proxy| proxy.contains(peer.ip())),
        }))
    }

    /// How many requests belonged to no route, by status.
    pub fn unrouted(&self) -> impl Iterator<Item = (&'static str, u64)> {
        UNROUTED.into_iter().zip(self.unrouted.iter().map(|count| count.load(Relaxed)))
    }

    fn count_unrouted(&self, response: Response<Body>) -> Response<Body> {
        if let Some(index) = UNROUTED.iter().position(|code| response.status().as_str() == *code) {
            self.unrouted[index].fetch_add(1, Relaxed);
        }
        response
    }

    fn archive_handler(&self, host: &str, path: &[u8]) -> Option<&Handler> {
        let is_unowned = || matches!(self.router.0.tables.hosts.ownership(host), Ownership::Unowned);
        self.archives.as_ref().filter(|_| path == b"/v1/archive" && is_unowned())
    }

    /// The answer to a request that must not get as far as the routes.
    fn builtin_response(&self, parts: &Parts, path: &[u8]) -> Option<Response<Body>> {
        let builtin = Builtin::at(path);
        if !matches!(builtin, Some(Builtin::Health | Builtin::Readiness))
            && let Some(refusal) = self.authentication.as_ref().and_then(|auth| auth.refusal(&parts.headers))
        {
            return Some(refusal);
        }
        Some(match builtin? {
            Builtin::FunctionByName => not_found(),
            _ if !matches!(parts.method, Method::GET | Method::HEAD) => method_not_allowed(),
            Builtin::Readiness if !(self.is_ready)() => {
                response::text(StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
            }
            Builtin::Health | Builtin::Readiness => response::text(StatusCode::OK, "ok\n"),
            Builtin::Version => {
                let build = json!({"Version": concat!("v", env!("CARGO_PKG_VERSION")), "GitCommit": "", "BuildDate": ""});
                let time = json!({"Timezone": "UTC", "CurrentTime": jiff::Timestamp::now().to_string()});
                response::json(StatusCode::OK, &json!({"Build": build, "ServerTime": time}))
            }
        })
    }

    /// The answer to a CORS preflight, from the route that the real request would take if that has a policy.
    fn preflight(&self, parts: &Parts, host: &str, path: &[u8]) -> Option<Response<Body>> {
        if parts.method != Method::OPTIONS || !parts.headers.contains_key(header::ORIGIN) {
            return None;
        }
        let asked = Method::from_bytes(parts.headers.get(header::ACCESS_CONTROL_REQUEST_METHOD)?.as_bytes());
        let find = |method: &Method| self.router.0.find(host, method, path);
        let found = [asked.as_ref().map_or(Found::Nothing, find), find(&Method::OPTIONS)];
        if found.iter().any(|found| matches!(found, Found::Undecided)) {
            return Some(undecided(parts));
        }
        let [mut real, options] = found.map(|found| match found {
            Found::Rule(route, claim) => Some((route, claim)),
            _ => None,
        });
        // One tenant's route must neither take another's preflights nor open another's route to browsers.
        if let (Some((route, claim)), Some((other, other_claim))) = (&real, &options)
            && route.tenant.id != other.tenant.id
        {
            if other_claim < claim && other.action.declared_methods.contains(&Method::OPTIONS) {
                real = None;
            } else if route.action.cors.is_none() {
                return Some(method_not_allowed());
            }
        }
        let mut routes = real.into_iter().chain(options);
        routes.find_map(|(route, _)| Some(route.action.cors.as_ref()?.preflight(&parts.headers)))
    }
}

fn undecided(parts: &Parts) -> Response<Body> {
    let error =
        Reason::TenantUnavailable.because("a tenant that may have the earlier claim is still loading");
    proxy::refuse(error.with_retry_after(), &parts.headers).response
}

fn not_found() -> Response<Body> {
    response::text(StatusCode::NOT_FOUND, "404 page not found\n")
}

fn method_not_allowed() -> Response<Body> {
    response::text(StatusCode::METHOD_NOT_ALLOWED, "405 method not allowed\n")
}

/// Serves one connection.
pub struct PublicService(Arc<PublicConnection>);

struct PublicConnection {
    public: Public,
    peer: String,
    peer_is_proxy: bool,
}

impl<B> hyper::service::Service<Request<B>> for PublicService
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn call(&self, request: Request<B>) -> Self::Future {
        let (parts, content) = request.into_parts();
        self.answer(parts, boxed_body(content))
    }
}

impl PublicService {
    fn answer(
        &self,
        mut parts: Parts,
        content: Option<RequestBody>,
    ) -> BoxFuture<'static, Result<Response<Body>, Infallible>> {
        let connection = Arc::clone(&self.0);
        Box::pin(async move {
            let mut response = connection.answer(&mut parts, content).await;
            cors::add_safe_defaults(response.headers_mut());
            Ok(response)
        })
    }
}

impl PublicConnection {
    async fn answer(&self, parts: &mut Parts, content: Option<RequestBody>) -> Response<Body> {
        let (public, core) = (&self.public, &self.public.router.0);
        let (uri, host_field) = (parts.uri.clone(), parts.headers.get(header::HOST).cloned());
        let host_field = host_field.as_ref().and_then(|host| host.to_str().ok()).unwrap_or_default();
        let sent_host = uri.authority().map_or(host_field, |authority| authority.as_str());
        let encoding = Encoding::of(&core.settings);
        let (host, path) = (host_name(sent_host), encoding.for_matching(uri.path()));

        if let Some(handler) = public.archive_handler(&host, &path) {
            return handler(Request::from_parts(parts.clone(), content.unwrap_or_default())).await;
        }
        if let Some(auth) = public.authentication.as_ref().filter(|_| *path == *auth::LOGIN_PATH) {
            return Box::pin(auth.log_in(&parts.method, content)).await;
        }
        if let Some(response) =
            public.builtin_response(parts, &path).or_else(|| public.preflight(parts, &host, &path))
        {
            return public.count_unrouted(response);
        }
        let route: Arc<Route> = match core.find(&host, &parts.method, &path) {
            Found::Rule(route, _) => route,
            Found::Undecided => return undecided(parts),
            _ if *path == *b"/" && parts.method == Method::GET => return Response::default(),
            Found::OtherMethod => return public.count_unrouted(method_not_allowed()),
            Found::Nothing => return public.count_unrouted(not_found()),
        };
        let Some(target) = route.action.choose() else { return not_found() };
        let cors = route.action.cors.as_ref().map(|cors| (cors, cors.allowed_origin(&parts.headers)));
        let source = CallSource::Public {
            peer: &self.peer,
            peer_is_proxy: self.peer_is_proxy,
            host: sent_host,
            template: &route.template,
            matched: &path,
        };
        let forwarded = encoding.forwarded(&route, uri.path(), &path);
        let call = Call { function: &target.function, series: &target.series, path: &forwarded, source };
        let mut response = proxy::forward(call, parts, content).await.response;
        if let Some((cors, origin)) = cors {
            cors.decorate(origin, response.headers_mut());
        }
        response
    }
}
