//! What the same work costs with no platform: a bare environment server, and nginx.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    client::{Address, Call, Client},
    procfs::{self, Process},
    tenant::{Tenant, code_answering, is_ready},
    testbed::parse_url,
    wait,
};

const ANSWER: &str = "/bench-00000000/bare";
const PROXY_PORT: u16 = 8081;

struct PodNetwork {
    /// A process in it.
    pid: u32,
    address: SocketAddr,
    service: SocketAddr,
}

/// What bare servers are made from. On a cluster it is a copy of a pool pod, so that they have the platform's shape.
pub struct ServerTemplate<'a> {
    tenant: &'a Tenant<'a>,
    pod_spec: Option<Value>,
    python: String,
    folder: TempDir,
}

/// An environment server that listens and holds no function yet. A pod goes with its namespace.
pub struct BareServer {
    pub address: Address,
    code: String,
    pod: Option<String>,
    process: Option<Process>,
}

impl<'a> ServerTemplate<'a> {
    /// The tenant must have a full pool.
    pub fn new(tenant: &'a Tenant<'a>) -> Result<Self> {
        let (testbed, folder) = (tenant.testbed, tempfile::tempdir()?);
        if !testbed.is_cluster() {
            fs::write(folder.path().join("code.py"), code_answering(ANSWER))?;
            // `python3` may be a version manager's script, which is slow to start.
            let asked = Command::new("python3").args(["-c", "import sys; print(sys.executable)"]).output();
            let python = String::from_utf8(asked.context("cannot run python3")?.stdout)?.trim().to_owned();
            return Ok(Self { tenant, pod_spec: None, python, folder });
        }
        tenant.add_core("ConfigMap", "bare", "data", json!({"code.py": code_answering(ANSWER)}))?;
        let mut spec = testbed.pods(&tenant.name)?.pop().context("the pool has no pod")?["spec"].take();
        spec["nodeName"] = Value::Null;
        let volumes = spec["volumes"].as_array_mut().context("a pool pod has no volumes")?;
        volumes.push(json!({"name": "bare", "configMap": {"name": "bare"}}));
        let mut containers = spec["containers"].as_array_mut().into_iter().flatten();
        let runtime = containers.find(|container| container["image"] == testbed.image.as_str());
        let mounts = runtime.and_then(|runtime| runtime["volumeMounts"].as_array_mut());
        mounts.context("a pool pod lacks the image")?.push(json!({"name": "bare", "mountPath": "/bare"}));
        Ok(Self { tenant, pod_spec: Some(spec), python: String::new(), folder })
    }

    pub fn start(&self) -> Result<BareServer> {
        let name = format!("bare-{:08x}", fastrand::u32(..));
        let server = match &self.pod_spec {
            Some(spec) => {
                self.tenant.add_core("Pod", &name, "spec", spec.clone())?;
                let (api, pods) = (&self.tenant.testbed.api, self.tenant.core("pods"));
                let pod = api.watch(&pods, &name, || (), |pod| pod["status"]["podIP"].is_string())?;
                let address =
                    parse_url(&format!("{}:8888", pod["status"]["podIP"].as_str().unwrap_or_default()))?;
                let code = "/bare/code.py".to_owned();
                BareServer { address: Address::Tcp(address), code, pod: Some(name), process: None }
            }
            None => {
                let socket = self.folder.path().join(name);
                let script =
                    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../environments/python/server.py");
                let mut python = Command::new(&self.python);
                python.arg("-us").arg(script).env_clear().env("MEITNER_SOCKET", &socket);
                let code = self.folder.path().join("code.py").display().to_string();
                let process = Process::start(python.stdout(Stdio::null()))?;
                BareServer { address: Address::Unix(socket), code, pod: None, process: Some(process) }
            }
        };
        wait::until_timed("a bare server listens", || Ok(Client::to(&server.address).is_ok()))?;
        Ok(server)
    }

    /// A new pod with a Service before it.
    fn place_on_pod_network(&self) -> Result<Option<PodNetwork>> {
        if self.pod_spec.is_none() {
            return Ok(None);
        }
        let BareServer { address: Address::Tcp(address), pod: Some(name), .. } = self.start()? else {
            return Ok(None);
        };
        let pod = self.tenant.testbed.api.watch(&self.tenant.core("pods"), &name, || (), is_ready)?;
        let pid = procfs::of_pod(&pod)?.pop().context("the bare pod has no process")?;
        let selector = json!({"proxy": name});
        let labels = json!({"metadata": {"labels": selector}});
        self.tenant.testbed.api.patch(&self.tenant.core(&format!("pods/{name}")), &labels)?;
        let spec = json!({"selector": selector, "ports": [{"port": 80, "targetPort": PROXY_PORT}]});
        let service = self.tenant.add_core("Service", &name, "spec", spec)?;
        let service = parse_url(service["spec"]["clusterIP"].as_str().unwrap_or_default())?;
        Ok(Some(PodNetwork { pid, address: SocketAddr::new(address.ip(), PROXY_PORT), service }))
    }
}

impl BareServer {
    /// `None` for a pod.
    pub fn process_id(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    pub fn load_and_call(&self, client: &mut Client) -> Result<()> {
        let request = json!({"filepath": self.code, "functionName": ""}).to_string();
        let status = client.status(&Call::new(&self.address, "POST", "/v2/specialize", &request, ""))?;
        ensure!((200..300).contains(&status), "a bare server did not load: {}", client.last_body());
        client.check(&Call::get(&self.address, "/", ANSWER))
    }
}

pub struct Nginx {
    pub call: Call,
    process: Process,
    _folder: TempDir,
}

impl Nginx {
    /// In front of a bare server, adding the headers that the routers add. On a cluster it is
    /// on a pod's network and behind a Service, as they are.
    pub fn proxy(template: &ServerTemplate<'_>) -> Result<(Self, BareServer)> {
        let backend = template.start()?;
        backend.load_and_call(&mut Client::default())?;
        let upstream = match &backend.address {
            Address::Tcp(address) => address.to_string(),
            Address::Unix(path) => format!("unix:{}", path.display()),
        };
        let upstream =
            format!("upstream function {{ server {upstream}; keepalive 32; keepalive_requests 100000000; }}");
        let location = r#"
            proxy_pass http://function/;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_set_header X-Fission-Function-Uid 00000000-0000-4000-8000-000000000000;
            proxy_set_header X-Fission-Function-Name bare;
            proxy_set_header X-Fission-Function-Namespace bench-00000000;
            proxy_set_header X-Fission-Function-Resourceversion 1000;
            proxy_set_header X-Fission-Full-Url $request_uri;
            proxy_set_header X-Fission-Request-Id $request_id;
            proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
            proxy_set_header Forwarded "host=$http_host;";
            proxy_set_header X-Forwarded-Host $http_host;
            add_header X-Fission-Request-Id $request_id;"#;
        Ok((Self::start(&upstream, location, template.place_on_pod_network()?)?, backend))
    }

    /// Answers by itself, which shows what the load generator costs.
    pub fn idle() -> Result<Self> {
        Self::start("", &format!("return 200 {ANSWER:?};"), None)
    }

    fn start(upstream: &str, location: &str, pod: Option<PodNetwork>) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let program = if Path::new("/usr/sbin/nginx").exists() { "/usr/sbin/nginx" } else { "nginx" };
        let (mut command, address) = match pod {
            Some(PodNetwork { pid, address, .. }) => {
                let mut command = Command::new("nsenter");
                command.arg(format!("--net=/proc/{pid}/ns/net")).arg(program);
                (command, address)
            }
            None => (Command::new(program), TcpListener::bind("127.0.0.1:0")?.local_addr()?),
        };
        // As root its workers would become `nobody`, who cannot reach the backend's socket.
        let user = if rustix::process::geteuid().is_root() { "user root;" } else { "" };
        let scratch = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"));
        let configuration = format!(
            "{user} daemon off; pid pid; error_log stderr; worker_processes auto; events {{}}
            http {{
                access_log off; keepalive_requests 100000000; {} {upstream}
                server {{ listen {address}; location = {ANSWER} {{ {location} }} }}
            }}",
            scratch.concat()
        );
        fs::write(folder.path().join("nginx.conf"), configuration)?;
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());
        let mut process = Process::start(&mut command).context("install nginx (Debian: nginx-light)")?;
        let call = Call::get(&Address::Tcp(pod.map_or(address, |pod| pod.service)), ANSWER, ANSWER);
        wait::until("nginx answers", || {
            ensure!(!process.has_ended(), "nginx ended");
            Ok(Client::default().check(&call).is_ok())
        })?;
        Ok(Self { call, process, _folder: folder })
    }

    pub fn processes(&self) -> Result<Vec<u32>> {
        procfs::process_tree(vec![self.process.id()])
    }
}
