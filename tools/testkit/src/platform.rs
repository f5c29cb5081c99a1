//! The Meitner under test.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};

use crate::{
    Answer, Api, Metrics, Output, Router, Server, Setup, Tenant, api::CONTROL, check, eventually, libraries,
};

const LOG_LINES_SHOWN: usize = 150;

pub struct Platform {
    /// With an administrator's rights.
    pub api: Api,
    pub router: Router,
    pub kubeconfig: PathBuf,
    /// Before `setup`, so that it ends before its folder goes.
    server: Option<Server>,
    /// Changes to it take effect at [`Platform::restart`].
    pub setup: Setup,
}

impl Platform {
    pub(crate) async fn start(setup: Setup) -> Self {
        let server = Server::start(&setup).await;
        libraries::copy(&libraries::cache(&setup.scratch), &setup.data_dir.join("servers"));
        let (api, router) = clients(&server).await;
        Self { api, router, kubeconfig: server.kubeconfig.clone(), server: Some(server), setup }
    }

    pub(crate) async fn join(setup: Setup, kubeconfig: PathBuf) -> Self {
        let kubeconfig = std::path::absolute(kubeconfig).unwrap();
        let api = Api::connect(&kubeconfig).await;
        let url = match std::env::var("MEITNER_TEST_ROUTER_URL") {
            Ok(url) => url,
            Err(_) => {
                let service = api.get(&crate::path("meitner", "services/router")).await;
                format!("http://{}", service["spec"]["clusterIP"].as_str().unwrap())
            }
        };
        let platform = Self { api, router: Router::new(&url), kubeconfig, server: None, setup };
        platform.until_it_answers().await;
        platform
    }

    /// Waits for the router and the control API. A Service lags behind its pods, so call it after an upgrade.
    pub async fn until_it_answers(&self) {
        let version = format!("{CONTROL}/version");
        eventually("the router and the control API to answer", async || {
            for _ in 0..3 {
                let probe = Router::new(&self.router.url).request("GET", "localhost", "/router-healthz");
                check(Answer::of(probe.timeout(std::time::Duration::from_secs(5))).await, Answer::is_ok)?;
                // Without a token, a refusal is an answer too.
                let answer = self.api.send("GET", &version, &Value::Null).await;
                check(answer, |answer| answer.is_ok() || answer.status == 401)?;
            }
            Ok(())
        })
        .await;
    }

    pub fn is_cluster(&self) -> bool {
        self.server.is_none()
    }

    pub fn server(&self) -> &Server {
        self.server.as_ref().expect("a cluster has no server process")
    }

    /// Kills the server if it still runs, and starts it on the same data folder, with new ports.
    pub async fn restart(&mut self) {
        self.server().kill();
        let server = Server::start(&self.setup).await;
        (self.api, self.router) = clients(&server).await;
        self.kubeconfig = server.kubeconfig.clone();
        self.server = Some(server);
    }

    /// Replaces the clients, which closes their connections, on one machine.
    pub async fn reconnect(&mut self) {
        (self.api, self.router) = clients(self.server()).await;
    }

    /// All that the server has printed, over restarts too.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.setup.log_file()).unwrap_or_default()).into_owned()
    }

    /// Any program, such as kubectl, with the administrator's kubeconfig.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.setup.command(program);
        command.env("KUBECONFIG", &self.kubeconfig);
        command
    }

    pub async fn run(&self, program: &str, args: &[&str]) -> Output {
        let mut command = self.command(program);
        command.args(args);
        Output::of(command).await
    }

    /// Runs the CLI with the words of a line. Nothing is quoted; for that use [`Platform::cli_as`].
    pub async fn cli(&self, line: &str) -> Output {
        self.cli_as(&self.kubeconfig, &line.split_whitespace().collect::<Vec<_>>()).await
    }

    pub async fn cli_as(&self, kubeconfig: &Path, args: &[&str]) -> Output {
        let mut command = self.setup.command(&self.setup.binary);
        command.env("KUBECONFIG", kubeconfig).args(args);
        Output::of(command).await
    }

    /// The administrator's bearer token, on one machine.
    pub fn token(&self) -> String {
        let file = kube::config::Kubeconfig::read_from(&self.kubeconfig).unwrap();
        serde_json::to_value(file).unwrap()["users"][0]["user"]["token"].as_str().unwrap().to_owned()
    }

    /// As the administrator sees them, on one machine. Leaves no connection open.
    pub async fn metrics(&self) -> Metrics {
        let admin = Router::new(&format!("http://{}", self.server().admin));
        let request = admin.request("GET", "localhost", "/metrics").header("connection", "close");
        Metrics::parse(&Answer::of(request.bearer_auth(self.token())).await.ok())
    }

    /// A new namespace that is not a tenant yet. Its name is `prefix` and a random part.
    pub async fn namespace(&self, prefix: &str) -> Tenant<'_> {
        let name = format!("{prefix}-{:06x}", fastrand::u32(..1 << 24));
        let mut namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        if !self.is_cluster() {
            namespace["metadata"]["annotations"] =
                json!({"meitner/egress": format!("{}/32", crate::Latch::ADDRESS)});
        }
        self.api.create("/api/v1/namespaces", namespace).await;
        self.existing(&name)
    }

    /// A handle for a namespace, as after a restart.
    pub fn existing(&self, name: &str) -> Tenant<'_> {
        Tenant { name: name.to_owned(), platform: self }
    }

    /// A new, active tenant.
    pub async fn tenant(&self, prefix: &str) -> Tenant<'_> {
        let tenant = self.namespace(prefix).await;
        self.cli(&format!("tenant enable {}", tenant.name)).await.ok();
        tenant
    }

    /// The names of the pods, or of the instances and builders, that exist in a namespace.
    pub async fn instances(&self, namespace: &str) -> Vec<String> {
        match &self.server {
            Some(server) => server.instances(namespace),
            None => {
                let pods = self.api.list(&crate::path(namespace, "pods")).await;
                pods.iter().map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()).collect()
            }
        }
    }
}

async fn clients(server: &Server) -> (Api, Router) {
    (Api::connect(&server.kubeconfig).await, Router::new(&format!("http://{}", server.functions)))
}

impl Drop for Platform {
    fn drop(&mut self) {
        let Some(server) = &self.server else { return };
        server.kill();
        libraries::copy(&self.setup.data_dir.join("servers"), &libraries::cache(&self.setup.scratch));
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "The server's log:\n{}",
                lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n")
            );
        }
    }
}
