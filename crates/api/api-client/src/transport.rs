//! Connections to the API server, through a proxy where kubectl would use one.

use std::{io, net::IpAddr, time::Duration};

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper::{
    body::Incoming,
    rt::{Read, Write},
};
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{
                Connection, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::{Intercept, Matcher},
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
};
use tower::{Service, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

use crate::{BoxError, describe};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Sends requests with the configuration's credentials. Unlike those of a `kube::Client`, their bodies can stream.
pub type Transport =
    BoxCloneSyncService<Request<UnsyncBoxBody<Bytes, io::Error>>, Response<Incoming>, BoxError>;

/// Builds a client on [`transport()`].
pub fn client(config: Config) -> Result<Client, kube::Error> {
    let service = transport(&config)?.map_request(|request: Request<Body>| {
        request.map(|body| body.map_err(std::io::Error::other).boxed_unsync())
    });
    Ok(Client::new(service, config.default_namespace))
}

/// Has `TCP_NODELAY` and TCP keepalive, and none of kube's hidden retries.
pub fn transport(config: &Config) -> Result<Transport, kube::Error> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    tcp.set_keepalive(Some(Duration::from_secs(15)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(5)));
    tcp.set_keepalive_retries(Some(3));
    let Some(proxy) = proxy(config)? else { return over(config, tcp, None) };
    let address = proxy.uri().clone();
    if matches!(address.scheme_str(), Some("socks5" | "socks5h")) {
        let mut socks = SocksV5::new(address.clone(), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.to_owned(), password.to_owned());
        }
        return over(config, socks, Some(address));
    }
    // The server's name is not the proxy's.
    let mut for_proxy = config.clone();
    for_proxy.tls_server_name = None;
    let mut tunnel = Tunnel::new(address.clone(), for_proxy.rustls_https_connector_with_connector(tcp)?);
    if let Some(login) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(login.clone());
    }
    over(config, tunnel, Some(address))
}

fn over<C>(config: &Config, connector: C, proxy: Option<Uri>) -> Result<Transport, kube::Error>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: Into<BoxError>,
{
    let tls = config.rustls_https_connector_with_connector(connector)?;
    let deadline = config.connect_timeout.unwrap_or(CONNECT_TIMEOUT);
    let connect = tower::service_fn(move |server: Uri| {
        let (connecting, proxy) =
            (tokio::time::timeout(deadline, tls.clone().oneshot(server)), proxy.clone());
        Box::pin(async move {
            let connected =
                connecting.await.unwrap_or_else(|_| Err(format!("no connection in {deadline:?}").into()));
            connected.map_err(|error| match proxy {
                Some(proxy) => BoxError::from(format!("through the proxy {proxy}: {}", describe(&*error))),
                None => error,
            })
        })
    });
    let http = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(32)
        .build(connect);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(BoxCloneSyncService::new(service))
}

/// Whether a URL's host is this machine, which no proxy could reach.
pub fn is_loopback(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']).to_ascii_lowercase();
    host.rsplit('.').next() == Some("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn variable(name: &str) -> Option<String> {
    [name, &name.to_lowercase()]
        .into_iter()
        .filter_map(|name| std::env::var(name).ok())
        .find(|it| !it.is_empty())
}

/// The kubeconfig's `proxy-url` always holds; a variable's does not for loopback or what `NO_PROXY` lists.
fn proxy(config: &Config) -> Result<Option<Intercept>, kube::Error> {
    let server = &config.cluster_url;
    let is_plain = server.scheme_str() == Some("http");
    // kube fills in HTTPS_PROXY where a kubeconfig names no proxy, and nothing for a pod's service account.
    let filled_in = variable("HTTPS_PROXY").and_then(|url| url.parse::<Uri>().ok());
    let (url, exempt) = match &config.proxy_url {
        Some(own) if Some(own) != filled_in.as_ref() => (Some(own.to_string()), None),
        _ if server.host().is_some_and(is_loopback) => (None, None),
        _ if is_plain => (variable("HTTP_PROXY"), variable("NO_PROXY")),
        url => (url.as_ref().map(Uri::to_string), variable("NO_PROXY")),
    };
    let Some(url) = url else { return Ok(None) };
    let find = |exempt: String| Matcher::builder().all(url.clone()).no(exempt).build().intercept(server);
    // The matcher knows no ports, and takes `*` for names only.
    let port = format!(":{}", server.port_u16().unwrap_or(if is_plain { 80 } else { 443 }));
    let exempt = exempt.iter().flat_map(|list| list.split(',')).map(|entry| match entry.trim() {
        "*" => "*,0.0.0.0/0,::/0",
        entry => entry.strip_suffix(&port).unwrap_or(entry).trim_start_matches("*.").trim_matches(['[', ']']),
    });
    let exempt = exempt.collect::<Vec<_>>().join(",");
    if find(String::new()).is_none_or(|proxy| matches!(proxy.uri().scheme_str(), Some("socks4" | "socks4a")))
    {
        // Without the URL, which may hold a password.
        let message = "the proxy's URL must start with http://, https:// or socks5://; \
            check HTTPS_PROXY, HTTP_PROXY and the kubeconfig's proxy-url";
        return Err(kube::Error::Service(message.into()));
    }
    Ok(find(exempt))
}
