//! The real sidecar, over real TLS, in front of a small runtime.

use std::{fs, net::SocketAddr, path::Path, sync::Arc, time::Duration};

use axum::{Json, Router, http::StatusCode, routing::post};
use meitner_agent::{
    Mode, Sidecar, tls,
    wire::{self, Command, Phase},
};
use meitner_backend::{BuildJob, Claim, Code, Reason};
use meitner_resources::{Environment, Function};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Authority,
    agent_client::{AgentClient, Dialer, LoadMode},
    authority::agent_name,
    builds,
};

const TIMEOUT: Duration = Duration::from_secs(60);
const V3: LoadMode = LoadMode { version: 3, keep_archive: false };

struct Pod {
    mode: Mode,
    root: TempDir,
    authority: Authority,
    control: SocketAddr,
    callbacks: SocketAddr,
    /// Holds the runtime's port while nothing listens on it.
    port: TcpSocket,
    /// What the runtime has been asked to load.
    loads: Arc<Mutex<Vec<Value>>>,
    agent: Option<AbortOnDropHandle<()>>,
}

/// A free port is picked before sharing is allowed, so that no other test gets the same.
fn socket(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    let share = || socket.set_reuseaddr(true).and(socket.set_reuseport(true)).unwrap();
    if address.port() != 0 {
        share();
    }
    socket.bind(address).unwrap();
    share();
    socket
}

impl Pod {
    async fn new(mode: Mode) -> Self {
        let root = TempDir::new().unwrap();
        for folder in ["userfunc", "secrets", "configs", meitner_agent::PACKAGES, meitner_agent::STATE_FOLDER]
        {
            fs::create_dir_all(root.path().join(folder)).unwrap();
        }
        let any = "127.0.0.1:0".parse().unwrap();
        let (authority, port, loads) = (Authority::generate().unwrap(), socket(any), Arc::default());
        let mut pod = Self { mode, root, authority, control: any, callbacks: any, port, loads, agent: None };
        pod.restart_agent().await;
        pod
    }

    async fn restart_agent(&mut self) {
        let identity = self.authority.issue_server(&agent_name("shop-uid")).unwrap();
        let authority = self.authority.certificate().as_bytes();
        let sidecar = Sidecar {
            mode: self.mode,
            root: self.root.path().into(),
            runtime: self.port.local_addr().unwrap(),
            tls: tls::server(authority, identity.certificate.as_bytes(), identity.key.as_bytes()).unwrap(),
            control: TcpListener::bind("127.0.0.1:0").await.unwrap(),
            callbacks: TcpListener::bind("127.0.0.1:0").await.unwrap(),
        };
        self.control = sidecar.control.local_addr().unwrap();
        self.callbacks = sidecar.callbacks.local_addr().unwrap();
        self.agent = Some(AbortOnDropHandle::new(tokio::spawn(sidecar.serve())));
    }

    /// Like Fission's Node server, it loads one function and refuses a second.
    fn start_runtime(&self) -> AbortOnDropHandle<()> {
        let listener = socket(self.port.local_addr().unwrap()).listen(64).unwrap();
        let (loads, first) = (Arc::clone(&self.loads), self.loads.lock().len());
        let load = move |Json(call): Json<Value>| async move {
            let mut loads = loads.lock();
            loads.push(call.clone());
            match call["functionName"].as_str() {
                Some("broken") => (StatusCode::INTERNAL_SERVER_ERROR, "SyntaxError in line 3"),
                _ if loads.len() > first + 1 => (StatusCode::BAD_REQUEST, "loaded already"),
                _ => (StatusCode::ACCEPTED, ""),
            }
        };
        let app = Router::new().route("/v2/specialize", post(load));
        AbortOnDropHandle::new(tokio::spawn(async { axum::serve(listener, app).await.unwrap() }))
    }

    fn dialer(&self) -> Dialer {
        Dialer { config: self.authority.client_config().unwrap(), agent_name: agent_name("shop-uid") }
    }

    async fn client(&self) -> AgentClient {
        AgentClient::new(
            self.dialer(),
            self.control,
            self.dialer().dial_starting(self.control).await.unwrap(),
        )
    }

    fn code(&self, content: &[u8]) -> Code {
        let path = self.root.path().join(format!("code-{}", fastrand::u64(..)));
        fs::write(&path, content).unwrap();
        Code { sha256: String::new(), size: content.len() as u64, path, pin: Arc::new(()) }
    }

    fn claim(&self, entry_point: &str, code: &[u8]) -> Claim {
        let metadata = json!({"name": "greet", "namespace": "shop", "uid": "f-1"});
        let function = json!({"metadata": metadata, "spec": {"package": {"functionName": entry_point}}});
        let file =
            |name: &str, bytes: &'static [u8]| [(name.into(), [("key".into(), bytes.into())].into())].into();
        Claim {
            function: Arc::new(serde_json::from_value::<Function>(function).unwrap()),
            key: entry_point.into(),
            code: self.code(code),
            secrets: file("db", b"\xff\0secret"),
            config_maps: file("flags", b"on"),
        }
    }

    fn read(&self, path: &str) -> Vec<u8> {
        fs::read(self.root.path().join(path)).unwrap()
    }

    async fn status_of(&self, path: &str) -> String {
        let mut stream = TcpStream::connect(self.callbacks).await.unwrap();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nhost: x\r\n\r\n").as_bytes()).await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        answer[9..12].to_owned()
    }
}

async fn reach(client: &AgentClient, phase: Phase) {
    timeout(TIMEOUT, client.state().wait_for(|state| state.phase == phase)).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_pod_is_warm_once_its_runtime_listens_and_then_takes_code_and_files() {
    let pod = Pod::new(Mode::Pool).await;
    let client = pod.client().await;
    assert_eq!(client.state().borrow().phase, Phase::Starting);
    let _runtime = pod.start_runtime();
    reach(&client, Phase::Warm).await;
    assert_eq!(pod.status_of("/ready").await, "503");

    let large = vec![b'#'; 300_000];
    client.claim(V3, &pod.claim("app.main", &large)).await.unwrap();
    assert!(pod.read("userfunc/deployarchive") == large);
    assert_eq!(pod.read("secrets/shop/db/key"), b"\xff\0secret");
    assert_eq!(pod.read("configs/shop/flags/key"), b"on");
    let call = pod.loads.lock()[0].clone();
    assert_eq!(
        (&call["functionName"], &call["FunctionMetadata"]["uid"]),
        (&json!("app.main"), &json!("f-1"))
    );
    for path in ["/ready", "/wsevent/start", "/wsevent/end"] {
        assert_eq!(pod.status_of(path).await, "200", "{path}");
    }
}

#[tokio::test]
async fn of_two_claims_exactly_one_wins_and_a_later_server_learns_which() {
    let pod = Pod::new(Mode::Pool).await;
    let _runtime = pod.start_runtime();
    let (first, second) = (pod.client().await, pod.client().await);
    let claims = (pod.claim("a", b"a"), pod.claim("b", b"b"));
    let (winner, problem) = match tokio::join!(first.claim(V3, &claims.0), second.claim(V3, &claims.1)) {
        (Ok(()), Err(problem)) => ("a", problem),
        (Err(problem), Ok(())) => ("b", problem),
        other => panic!("{other:?}"),
    };
    assert_eq!(problem.reason, Reason::InstanceLost);
    assert_eq!(pod.read("userfunc/deployarchive"), winner.as_bytes());
    assert_eq!(pod.loads.lock().len(), 1);
    assert_eq!(pod.client().await.state().borrow().holder.as_ref().unwrap().claim_key, winner);
}

#[tokio::test]
async fn a_failed_load_says_what_the_runtime_said() {
    let pod = Pod::new(Mode::Pool).await;
    let _runtime = pod.start_runtime();
    let problem = pod.client().await.claim(V3, &pod.claim("broken", b"x")).await.unwrap_err();
    assert_eq!(problem.reason, Reason::LoadFailed);
    assert!(problem.message.contains("SyntaxError in line 3"), "{problem}");
}

#[tokio::test]
async fn a_claim_that_is_cut_off_leaves_the_pod_warm() {
    let pod = Pod::new(Mode::Deployment).await;
    let _runtime = pod.start_runtime();
    let client = pod.client().await;
    let mut cut = pod.dialer().dial_starting(pod.control).await.unwrap();
    let command: Command = crate::agent_client::claim_command(V3, &pod.claim("a", b"never sent"), 1);
    wire::write(&mut cut.writer, &wire::encode(&command).unwrap()).await.unwrap();
    reach(&client, Phase::Loading).await;
    drop(cut);
    reach(&client, Phase::Warm).await;
    client.claim(V3, &pod.claim("b", b"b")).await.unwrap();
}

#[tokio::test]
async fn only_the_control_plane_gets_in_and_only_at_the_tenant_it_means() {
    let pod = Pod::new(Mode::Pool).await;
    let authority = pod.authority.certificate().as_bytes();
    let mut refused = vec![Dialer { agent_name: agent_name("other-uid"), ..pod.dialer() }];
    for uid in ["shop-uid", "other-uid"] {
        let tenant = pod.authority.issue_server(&agent_name(uid)).unwrap();
        let config = tls::client(authority, tenant.certificate.as_bytes(), tenant.key.as_bytes()).unwrap();
        refused.push(Dialer { config, ..pod.dialer() });
    }
    for dialer in refused {
        let problem = dialer.dial_starting(pod.control).await.err().unwrap();
        assert!(problem.message.to_lowercase().contains("certificate"), "{problem}");
    }
    pod.client().await;
}

#[tokio::test]
async fn a_deployment_survives_restarts_of_either_container() {
    let mut pod = Pod::new(Mode::Deployment).await;
    let runtime = pod.start_runtime();
    let client = pod.client().await;
    client.claim(V3, &pod.claim("a", b"a")).await.unwrap();

    drop(runtime);
    reach(&client, Phase::Loading).await;
    assert_eq!(pod.status_of("/ready").await, "503");
    let _runtime = pod.start_runtime();
    reach(&client, Phase::Loaded).await;
    assert_eq!(pod.loads.lock().len(), 2);

    pod.restart_agent().await;
    assert!(timeout(TIMEOUT, client.state().wait_for(|_| false)).await.unwrap().is_err());
    let client = pod.client().await;
    reach(&client, Phase::Loaded).await;
    assert_eq!(client.state().borrow().holder.as_ref().unwrap().claim_key, "a");
}

#[tokio::test]
async fn a_builder_runs_one_build_after_another_and_streams_their_logs() {
    let pod = Pod::new(Mode::Builder).await;
    let [shell, arguments @ ..] =
        meitner_agent::builder_command(&pod.root.path().join(meitner_agent::PACKAGES));
    let _container = tokio::process::Command::new(shell).args(arguments).kill_on_drop(true).spawn().unwrap();
    let (output, script) = (pod.root.path().join("output"), pod.root.path().join("it's.sh"));
    fs::write(
        &script,
        "echo \"got $1\"; printf unfinished >&2; tr a-z A-Z <\"$SRC_PKG\" >\"$DEPLOY_PKG\"; exit $1",
    )
    .unwrap();
    let mut environment = Environment::default();
    environment.spec.keep_archive = true;
    let build = async |command: String| {
        let lines = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&lines);
        let job = BuildJob {
            environment: Arc::new(environment.clone()),
            package: "p".into(),
            source: pod.code(b"source"),
            command,
            output: output.clone(),
            log: Arc::new(move |line| sink.lock().push(line.to_owned())),
        };
        let connection = pod.dialer().dial_starting(pod.control).await.unwrap();
        let result = timeout(TIMEOUT, builds::run(connection, &job)).await.unwrap().unwrap();
        (result, lines.lock().clone())
    };

    let (result, lines) = build(format!("sh {} 3", script.display())).await;
    assert!(result.unwrap_err().message.contains("status 3"));
    assert_eq!(lines, ["got 3", "unfinished"]);
    assert!(!Path::exists(&output));
    assert!(
        build("no-such-builder".into()).await.0.unwrap_err().message.contains("not in the builder image")
    );
    build(format!("sh {} 0", script.display())).await.0.unwrap();
    assert_eq!(pod.read("output"), b"SOURCE");
    assert!(!pod.root.path().join("packages/1").exists());
}

#[tokio::test]
async fn code_in_an_enclosing_folder_is_built_and_loaded_there() {
    let builder = Pod::new(Mode::Builder).await;
    let [shell, arguments @ ..] =
        meitner_agent::builder_command(&builder.root.path().join(meitner_agent::PACKAGES));
    let _container = tokio::process::Command::new(shell).args(arguments).kill_on_drop(true).spawn().unwrap();
    let [tree, zip, output] = ["tree", "zip", "output"].map(|name| builder.root.path().join(name));
    fs::create_dir(&tree).unwrap();
    fs::write(tree.join("build.sh"), "\u{feff}#!/bin/sh\r\ntouch main.py\r\ncp -r . $DEPLOY_PKG\r\n")
        .unwrap();
    meitner_packaging::pack::pack(&tree, Path::new("app"), &zip, false, Default::default()).unwrap();
    let job = BuildJob {
        environment: Arc::default(),
        package: "p".into(),
        source: builder.code(&builder.read("zip")),
        command: "./build.sh".into(),
        output,
        log: Arc::new(|_| ()),
    };
    let connection = builder.dialer().dial_starting(builder.control).await.unwrap();
    timeout(TIMEOUT, builds::run(connection, &job)).await.unwrap().unwrap().unwrap();

    for (entry_point, folder) in [("main.main", "/deployarchive/app"), ("app.main.main", "/deployarchive")] {
        let pod = Pod::new(Mode::Pool).await;
        let _runtime = pod.start_runtime();
        pod.client().await.claim(V3, &pod.claim(entry_point, &builder.read("output"))).await.unwrap();
        assert_eq!(pod.read("userfunc/deployarchive/app/main.py"), b"");
        let call = pod.loads.lock()[0].clone();
        assert!(call["filepath"].as_str().unwrap().ends_with(folder), "{call}");
    }
}
