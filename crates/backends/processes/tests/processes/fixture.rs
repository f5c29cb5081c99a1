//! A backend in a temporary folder, and the things that tests give it.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use meitner_backend::{Claim, Code, Files, Instance, Problem, Progress, Template, TenantBackend};
use meitner_dispatch::Address;
use meitner_env_servers::Servers;
use meitner_packaging::{pack::pack, unpack::Limits};
use meitner_processes::{Processes, SandboxMode, Settings};
use meitner_resources::Environment;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Fixture {
    pub processes: Processes,
    pub data: PathBuf,
    pub folder: TempDir,
}

impl Fixture {
    pub async fn new(sandbox: SandboxMode) -> Self {
        Self::with(sandbox, |_| ()).await
    }

    pub async fn with(sandbox: SandboxMode, adjust: impl FnOnce(&mut Settings)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        // Too long for a socket's path.
        let data = folder.path().canonicalize().unwrap().join("data-".repeat(25));
        let mut settings = Settings { sandbox, ..Settings::new(&data) };
        adjust(&mut settings);
        Self { processes: start(settings).await.unwrap(), data, folder }
    }

    pub fn file(&self, content: impl AsRef<[u8]>) -> Code {
        file_in(self.folder.path(), content.as_ref())
    }

    /// Files that start with `#!` are executable.
    pub fn zip(&self, files: &[(&str, &str)]) -> Code {
        let staging = tempfile::tempdir().unwrap();
        let (tree, zip) = (staging.path().join("tree"), staging.path().join("zip"));
        for (name, content) in files {
            let path = tree.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, content).unwrap();
            if content.starts_with("#!") {
                fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
            }
        }
        pack(&tree, "".as_ref(), &zip, false, Limits::default()).unwrap();
        self.file(fs::read(zip).unwrap())
    }

    pub async fn until_nothing_is_left(&self) {
        until(|| self.processes.running() == 0 && fs::read_dir(self.data.join("run")).unwrap().count() == 0)
            .await;
    }
}

pub async fn start(settings: Settings) -> std::io::Result<Processes> {
    let servers = Servers::install(settings.data_dir.join("servers")).unwrap();
    Processes::start(settings, servers).await
}

pub fn file_in(folder: &Path, content: &[u8]) -> Code {
    let sha256 = hex::encode(ring::digest::digest(&ring::digest::SHA256, content));
    let path = folder.join(&sha256);
    fs::write(&path, content).unwrap();
    Code { sha256, size: content.len() as u64, path, pin: Arc::new(()) }
}

/// A Python Environment, with the fields of `changes` in place of its own.
pub fn environment(changes: Value) -> Arc<Environment> {
    let mut spec =
        json!({"version": 3, "runtime": {"image": "python-env"}, "builder": {"image": "binary-builder"}});
    spec.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let metadata = json!({"name": "env", "namespace": "shop"});
    let object =
        json!({"apiVersion": "fission.io/v1", "kind": "Environment", "metadata": metadata, "spec": spec});
    Arc::new(serde_json::from_value(object).unwrap())
}

pub fn claim(code: Code) -> Claim {
    let metadata = json!({"name": "hello", "namespace": "shop"});
    let function =
        json!({"apiVersion": "fission.io/v1", "kind": "Function", "metadata": metadata, "spec": {}});
    let files = |name: &str, key: &str, value: &'static str| -> Files {
        [(name.to_owned(), [(key.to_owned(), value.into())].into())].into()
    };
    Claim {
        function: Arc::new(serde_json::from_value(function).unwrap()),
        key: "0".to_owned(),
        code,
        secrets: files("db", "password", "swordfish"),
        config_maps: files("site", "colour", "green"),
    }
}

pub fn quiet() -> Progress {
    Arc::new(|_| ())
}

pub async fn warm(tenant: &dyn TenantBackend, changes: Value) -> Result<Arc<dyn Instance>, Problem> {
    tenant.start(Template { environment: environment(changes), key: "0".to_owned() }, quiet()).await
}

pub async fn loaded(tenant: &dyn TenantBackend, changes: Value, code: Code) -> Arc<dyn Instance> {
    let instance = warm(tenant, changes).await.unwrap();
    instance.load(&claim(code), quiet()).await.unwrap();
    instance
}

/// The body of the answer, which is empty if the instance broke off.
pub async fn call(instance: &dyn Instance) -> String {
    let Address::Unix(path) = instance.address() else { panic!("not a Unix socket") };
    let mut stream = tokio::net::UnixStream::connect(path).await.unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\nHost: test\r\nConnection: close\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    let _ = stream.read_to_string(&mut answer).await;
    answer.split_once("\r\n\r\n").unwrap_or_default().1.to_owned()
}

pub async fn call_json(instance: &dyn Instance) -> Value {
    let body = call(instance).await;
    if let Ok(value) = serde_json::from_str(&body) {
        return value;
    }
    instance.stop().await;
    panic!("{body:?} is not JSON, and {}", instance.ended().await)
}

pub async fn until(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIMEOUT, "the condition never held");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// The files of that name in a tree that may be changing.
pub fn find(folder: &Path, name: &str) -> Vec<PathBuf> {
    let in_entry = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => find(&entry.path(), name),
        _ => Vec::from_iter((entry.file_name() == name).then(|| entry.path())),
    };
    fs::read_dir(folder).into_iter().flatten().flatten().flat_map(in_entry).collect()
}
