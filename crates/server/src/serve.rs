//! Starting and stopping.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use axum::{body::Body, http::Request};
use meitner_api_client::ApiClient;
use meitner_archives::{Archives, Guard, fission_storage};
use meitner_builder::Builder;
use meitner_executor::{Executor, Peers};
use meitner_listener::{Listener, TowerToHyperService};
use meitner_local_apiserver::DataDir;
use meitner_router::{Authentication, Public, Router, SYSTEM_NAMESPACE, TenantRouter};
use meitner_tenancy::Tenancy;
use meitner_triggers::Triggers;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::{
    Locations, Options, admin, control,
    disk::Disk,
    logging,
    metrics::ServerMetrics,
    options::Role,
    peers::Leader,
    seams::{Mode, Seams},
    traces::Traces,
};

/// For the requests that the server itself makes to the resource API.
pub const API_TIMEOUT: Duration = Duration::from_secs(20);
/// Followed logs never end by themselves, so the API and admin listeners do not wait long.
const SHORT_DRAIN: Duration = Duration::from_secs(2);
/// These listeners may hold one in so many file descriptors.
const API_SHARE: u64 = 12;
const ADMIN_SHARE: u64 = 32;
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
pub(crate) const SCRATCH: &str = "scratch";

/// Where a server that has become ready is reached.
pub struct Listening {
    pub functions: SocketAddr,
    pub api: SocketAddr,
    pub admin: SocketAddr,
    /// On one machine, the admin's credentials.
    pub kubeconfig: Option<PathBuf>,
}

/// The running parts, as the control API and the admin listener see them.
pub(crate) struct Platform {
    pub client: ApiClient,
    pub tenancy: Tenancy,
    pub router: Router,
    pub public: Public,
    pub executor: Executor,
    pub archives: Archives,
    pub disk: Arc<Disk>,
    pub mode: Mode,
    pub leader: Option<Arc<Leader>>,
    pub default_limits: meitner_limits::Limits,
    pub version: meitner_control_api::Version,
    pub stopping: CancellationToken,
    pub metrics: Arc<ServerMetrics>,
    pub traces: Option<Arc<Traces>>,
}

/// Runs until SIGTERM or SIGINT, then drains. A second signal cuts the drain short.
///
/// `on_ready` may block.
pub async fn serve(
    options: Options,
    locations: Locations,
    on_ready: impl FnOnce(&Listening) + Send + 'static,
) -> Result<()> {
    logging::start(options.log_format, options.log_level);
    raise_descriptor_limit();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop_signal = async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };

    let traces = Traces::from_environment();
    // Locked before any port is bound, so that a second server is told of the folder.
    let folder = (!options.kubernetes).then(|| DataDir::open(&locations.data_dir)).transpose()?;
    let functions = meitner_listener::bind(options.listen, "functions (--listen)")?;
    let api = meitner_listener::bind(options.api_listen, "the API (--api-listen)")?;
    let admin = meitner_listener::bind(options.admin_listen, "health and metrics (--admin-listen)")?;
    let seams = match folder {
        Some(folder) => {
            crate::seams::machine::open(&options, folder, functions.local_addr(), api.local_addr()).await?
        }
        None => crate::seams::cluster::open(&options, &locations, api.local_addr()).await?,
    };
    let listening = Listening {
        functions: functions.local_addr(),
        api: api.local_addr(),
        admin: admin.local_addr(),
        kubeconfig: seams.kubeconfig.clone(),
    };
    let platform = Arc::new(assemble(&options, &seams, &listening, traces)?);

    let (mut callers, mut helpers) = (JoinSet::new(), JoinSet::new());
    let drained = CancellationToken::new();
    if options.roles.contains(&Role::Router) {
        callers.spawn(serve_functions(functions, platform.clone(), options.drain_timeout));
    }
    let api_routes = control::routes(platform.clone()).merge(seams.api_routes);
    helpers.spawn(serve_routes(api.with_tls(seams.tls), api_routes, API_SHARE, drained.clone()));
    helpers.spawn(serve_routes(admin, admin::routes(platform.clone()), ADMIN_SHARE, drained.clone()));
    helpers.spawn(report_calls(platform.clone(), drained.clone()));
    let pruning = platform.archives.clone().keep_pruned(seams.leadership);
    let run = async {
        platform.tenancy.ready().await;
        platform.router.mark_started();
        let announcing = tokio::task::spawn_blocking(move || on_ready(&listening));
        if !options.kubernetes
            && let Err(error) = meitner_router::prune_claims(&platform.client, SYSTEM_NAMESPACE).await
        {
            tracing::warn!(%error, "cannot delete the claims of deleted namespaces; the next start tries again");
        }
        let _ = tokio::join!(announcing, pruning, platform.metrics.keep_archives_counted(&platform.archives));
    };
    tokio::select! { () = run => (), () = platform.disk.keep_checked() => (), () = stop_signal() => () }

    tracing::info!("stopping");
    let stop = async {
        platform.stopping.cancel();
        callers.join_all().await;
        let routers: Vec<_> = platform.tenancy.tenants().iter().map(TenantRouter::of).collect();
        futures::future::join_all(routers.iter().map(|router| router.flush_claims())).await;
        // Only now: calls that are draining may need a cold start, and there may be no other replica.
        platform.mode.resign().await;
        drained.cancel();
        helpers.join_all().await;
        platform.tenancy.shutdown().await;
        platform.mode.close().await;
        if let Some(traces) = &platform.traces {
            traces.flush().await;
        }
    };
    tokio::select! { () = stop => (), () = stop_signal() => () }
    Ok(())
}

fn assemble(
    options: &Options,
    seams: &Seams,
    listening: &Listening,
    traces: Option<Arc<Traces>>,
) -> Result<Platform> {
    let default_limits = options.limits();
    // Replicas may share the data folder, and each empties its scratch folder at start.
    let scratch = if seams.leader.is_some() {
        std::env::temp_dir().join("meitner")
    } else {
        seams.data_dir.join(SCRATCH)
    };
    let mut written = Vec::new();
    if seams.reserve.is_none() {
        written.push(scratch.clone());
        written.extend(options.archive_store.is_none().then(|| seams.data_dir.clone()));
    }
    let archives = Archives::open(meitner_archives::Settings {
        folder: seams.data_dir.join(crate::backup::ARCHIVES),
        scratch,
        s3: options.archive_store.clone(),
        default_limits: default_limits.clone(),
        guard: Guard { own_hosts: seams.own_hosts.clone() },
        client: seams.client.clone(),
    })?;
    let executor = Executor::new(
        seams.runtime.clone(),
        Arc::new(archives.clone()),
        seams.leader.clone().map(|leader| leader as Arc<dyn Peers>),
        meitner_executor::Settings {
            default_limits: default_limits.clone(),
            max_instances: options.max_instances,
            concurrent_starts: seams.concurrent_starts,
            ..Default::default()
        },
    );
    let routing = meitner_router::Settings {
        domain: options.domain.clone(),
        shared_table: !options.no_shared_routes,
        claims_namespace: seams.own_namespace.as_deref().unwrap_or(SYSTEM_NAMESPACE).to_owned(),
        use_encoded_path: options.use_encoded_path,
        default_limits: default_limits.clone(),
        spans: traces.clone().map(|traces| traces as _),
    };
    let router = Router::new(routing, Arc::new(executor.clone()));
    let building = meitner_builder::Settings {
        default_limits: default_limits.clone(),
        deadline: options.build_timeout,
        ..Default::default()
    };
    let mut public = Public::new(router.clone());
    public.authentication = authentication()?;
    public.trusted_proxies = options.trusted_proxies.as_slice().into();
    public.archives = Some(handler(fission_storage(archives.clone(), seams.storage_secret.clone())));

    let settings = meitner_tenancy::Settings {
        tenants: options.tenants.iter().filter(|name| !name.is_empty()).cloned().collect(),
        own_namespace: seams.own_namespace.clone(),
        watch_scope: options.watch_scope,
        removal_strategy: options.removal_strategy,
        drain_deadline: options.drain_timeout,
        sweep_interval: seams.leader.is_some().then_some(SWEEP_INTERVAL),
        ..Default::default()
    };
    let metrics = Arc::new(ServerMetrics::default());
    let recorder = metrics.clone();
    let tenancy = Tenancy::builder(seams.client.clone(), settings)
        .on_phase(move |record| recorder.record_phase(&record.events))
        .leadership(seams.leadership.clone())
        .subscriber(router.clone())
        .subscriber(executor.clone())
        .subscriber(Builder::new(seams.builds.clone(), archives.clone(), building))
        .subscriber(Triggers {
            invoker: Arc::new(router.clone()),
            peers: seams.leader.clone().map(|leader| leader as _),
        });
    let tenancy = seams.mode.add_subscribers(tenancy).start();
    let readiness = tenancy.clone();
    public.is_ready = Arc::new(move || readiness.is_ready());
    Ok(Platform {
        client: ApiClient::new(seams.client.clone(), API_TIMEOUT),
        tenancy,
        router,
        public,
        executor,
        archives,
        disk: Disk::new(written, seams.reserve.clone()),
        mode: seams.mode.clone(),
        leader: seams.leader.clone(),
        default_limits,
        version: meitner_control_api::Version {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            domain: options.domain.clone(),
            router_url: (!listening.functions.ip().is_unspecified())
                .then(|| format!("http://{}", listening.functions)),
        },
        stopping: CancellationToken::new(),
        metrics,
        traces,
    })
}

/// From Fission's variables, so that the secrets are on no command line.
fn authentication() -> Result<Option<Arc<Authentication>>> {
    const VARIABLES: [&str; 3] = ["AUTH_USERNAME", "AUTH_PASSWORD", "JWT_SIGNING_KEY"];
    let [username, password, key] = VARIABLES.map(|name| std::env::var(name).unwrap_or_default());
    if password.is_empty() && key.is_empty() {
        return Ok(None);
    }
    let authentication =
        Authentication::new(&username, &password, key.as_bytes()).map_err(anyhow::Error::msg);
    Ok(Some(Arc::new(
        authentication.with_context(|| format!("the router's login needs {}", VARIABLES.join(", ")))?,
    )))
}

fn handler(routes: axum::Router) -> meitner_router::Handler {
    Arc::new(move |request: Request<_>| {
        let answer = routes.clone().oneshot(request.map(Body::new));
        Box::pin(async {
            let Ok(response) = answer.await;
            response.map(meitner_dispatch::Body::stream)
        })
    })
}

async fn serve_functions(listener: Listener, platform: Arc<Platform>, drain_timeout: Duration) {
    // Until the routes are in, connections wait in the backlog; they would only get a 404.
    platform.stopping.run_until_cancelled(platform.tenancy.ready()).await;
    let limits = meitner_listener::Limits { drain_timeout, ..Default::default() };
    let service_for = |peer| {
        platform.router.set_max_connections(limits.capacity());
        platform.public.service(peer)
    };
    listener.with_limits(limits).serve(service_for, platform.stopping.cancelled()).await;
}

async fn report_calls(platform: Arc<Platform>, stop: CancellationToken) {
    if let Some(leader) = &platform.leader {
        let sending = leader.call_reports.keep_sending(leader, &platform.tenancy, &platform.default_limits);
        stop.run_until_cancelled(sending).await;
    }
}

async fn serve_routes(
    listener: Listener,
    routes: axum::Router,
    descriptor_share: u64,
    stop: CancellationToken,
) {
    let limits = meitner_listener::Limits {
        descriptor_share,
        drain_timeout: SHORT_DRAIN,
        drain_linger: Duration::ZERO,
        ..Default::default()
    };
    listener.with_limits(limits).serve(|_| TowerToHyperService::new(routes.clone()), stop.cancelled()).await;
}

/// The usual soft limit of 1,024 is less than one busy listener needs.
fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    const ENOUGH: u64 = 1 << 18;
    let limit = getrlimit(Resource::Nofile);
    let wanted = Some(limit.maximum.map_or(ENOUGH, |most| most.min(ENOUGH)));
    if limit.current.is_some() && limit.current < wanted {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: wanted, maximum: limit.maximum });
    }
}
