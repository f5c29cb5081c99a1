//! One machine: the local API server, and processes.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, ensure};
use axum::{
    Json, Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use meitner_env_servers::Servers;
use meitner_local_apiserver::{DataDir, Identity, LocalApiServer};
use meitner_processes::{Isolation, Processes, SandboxMode};
use meitner_tenancy::Leadership;
use rustix::io::Errno;
use serde_json::json;

use super::{Mode, STORAGE_SECRET, Seams, new_secret};
use crate::{Options, control::ControlError};

const STORAGE_SECRET_FILE: &str = "storage-secret";

pub async fn open(
    options: &Options,
    folder: DataDir,
    public: SocketAddr,
    api_address: SocketAddr,
) -> Result<Seams> {
    folder.reserve().top_up();
    let api = retry_with_reserve(&folder, async || Ok(LocalApiServer::open(&folder)?)).await?;
    let processes =
        retry_with_reserve(&folder, async || start_processes(options, &folder, public).await).await?;
    match processes.isolation() {
        isolation @ Isolation::Sandboxed { lacking, .. } if lacking.is_empty() => {
            tracing::info!("{isolation}")
        }
        isolation @ Isolation::Sandboxed { .. } if !options.trust_tenants => {
            tracing::warn!("{isolation}. So only one tenant's code runs, unless you pass --trust-tenants");
        }
        isolation => tracing::warn!("{isolation}"),
    }
    let write_files = async || {
        folder.subdir(crate::serve::SCRATCH)?;
        Ok((storage_secret(&folder)?, api.publish(api_address)?))
    };
    let (storage_secret, tls) = retry_with_reserve(&folder, write_files).await?;
    let for_fission =
        from_fn_with_state((api.clone(), Arc::<str>::from(storage_secret.as_str())), answer_fission_cli);
    Ok(Seams {
        client: api.client(),
        runtime: Arc::new(processes.clone()),
        builds: Arc::new(processes),
        // A starting interpreter fills a core, so a lone tenant's half of these uses them all.
        concurrent_starts: 2 * std::thread::available_parallelism().map_or(1, usize::from),
        leadership: Leadership::always(),
        leader: None,
        tls,
        api_routes: Router::new().fallback_service(api.router().layer(for_fission)),
        kubeconfig: Some(folder.path().join(meitner_local_apiserver::KUBECONFIG)),
        own_namespace: None,
        own_hosts: Vec::new(),
        data_dir: folder.path().to_owned(),
        reserve: Some(folder.reserve().clone()),
        storage_secret: storage_secret.into_bytes(),
        mode: Mode::Machine(api),
    })
}

/// Repeats a step that fails on a full disk, with space from the reserve. Each step has a loan of its own,
/// and several tries, since whatever filled the disk may still be writing.
async fn retry_with_reserve<T>(folder: &DataDir, step: impl AsyncFn() -> Result<T>) -> Result<T> {
    const LOANS: usize = 4;
    let mut outcome = step().await;
    for _ in 0..LOANS {
        let Some(_loan) = outcome.is_err().then(|| folder.reserve().lend()).flatten() else { break };
        outcome = step().await;
    }
    outcome
}

async fn start_processes(options: &Options, folder: &DataDir, public: SocketAddr) -> Result<Processes> {
    let mut settings = meitner_processes::Settings::new(folder.path());
    settings.default_limits = options.limits();
    settings.sandbox = match options {
        Options { require_sandbox: true, .. } => SandboxMode::Required,
        Options { trust_tenants: true, .. } => SandboxMode::TrustTenants,
        Options { no_sandbox: true, .. } => SandboxMode::Off,
        _ => SandboxMode::On,
    };
    settings.public_listener = Some(public);
    // Under root, functions run as another user, who must be able to read the servers' files.
    rustix::process::umask(rustix::fs::Mode::WGRP | rustix::fs::Mode::WOTH);
    let servers =
        Servers::install(folder.path().join("servers")).context("cannot write the environment servers")?;
    let processes = Processes::start(settings, servers).await;
    // Else functions would stay less confined after space is back. The error alone does not tell: the
    // kernel's limit on namespaces gives it too.
    let found = processes.as_ref().map_or_else(ToString::to_string, |it| it.isolation().to_string());
    let lacked_space = found.contains(&Errno::NOSPC.to_string());
    ensure!(
        !(lacked_space && folder.reserve().is_disk_full()),
        "cannot try the sandbox: the disk of {} is full; free some space",
        folder.path().display()
    );
    Ok(processes?)
}

fn storage_secret(folder: &DataDir) -> Result<String> {
    let path = folder.path().join(STORAGE_SECRET_FILE);
    if !path.exists() {
        folder.write(STORAGE_SECRET_FILE, new_secret()?.as_bytes())?;
    }
    std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
}

/// Before an upload, Fission's CLI looks up a Secret and a Service that only a chart would have made.
async fn answer_fission_cli(
    State((api, secret)): State<(LocalApiServer, Arc<str>)>,
    request: Request,
    next: Next,
) -> Response {
    let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
    // The path has a namespace if FISSION_NAMESPACE is set.
    let is_secret = path.rsplit_once("/secrets/").is_some_and(|(_, name)| name == STORAGE_SECRET);
    let document = if is_secret {
        let data = json!({"secret": BASE64_STANDARD.encode(&*secret)});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": STORAGE_SECRET}, "data": data})
    } else if path == "/api/v1/services" && query.contains("fission-storage") {
        let service =
            json!({"metadata": {"name": "storagesvc", "namespace": meitner_control_api::DEFAULT_NAMESPACE}});
        json!({"apiVersion": "v1", "kind": "ServiceList", "metadata": {}, "items": [service]})
    } else {
        return next.run(request).await;
    };
    let is_admin = matches!(api.authenticate(request.headers()), Some(Identity::Admin));
    let may_look = is_admin && request.method() == "GET";
    let stored = next.run(request).await;
    if may_look && !(is_secret && stored.status().is_success()) {
        Json(document).into_response()
    } else {
        stored
    }
}

impl From<meitner_local_apiserver::StatusError> for ControlError {
    fn from(error: meitner_local_apiserver::StatusError) -> Self {
        Self::new(error.code, error.message)
    }
}
