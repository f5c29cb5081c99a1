//! A store over the local API server, and servers on loopback.

use std::{
    ffi::CStr,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Child, Command},
    time::Duration,
};

use futures::TryStreamExt;
use meitner_archives::{ArchiveError, ArchiveId, Archives, Guard, NamespaceStore, Settings, Stored};
use meitner_backend::{Code, CodeStore, Problem};
use meitner_local_apiserver::LocalApiServer;
use meitner_resources::Archive;
use meitner_tenancy::{Tenancy, Tenant};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

pub async fn until<T>(what: &str, mut find: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            match find().await {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(120), poll).await;
    waited.unwrap_or_else(|_| panic!("waited in vain until {what}"))
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

pub async fn put(store: &NamespaceStore, bytes: impl Into<Vec<u8>>) -> Result<Stored, ArchiveError> {
    store.put(futures::stream::iter([Ok(bytes.into().into())]), None).await
}

pub async fn read(store: &NamespaceStore, id: &ArchiveId) -> Result<Vec<u8>, ArchiveError> {
    Ok(store.read(id).await?.map_ok(Vec::from).try_concat().await?)
}

/// Call it after a store has been opened, which sets up TLS.
pub fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(60)).build().unwrap()
}

pub async fn listen(router: axum::Router) -> (SocketAddr, AbortOnDropHandle<()>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (address, AbortOnDropHandle::new(tokio::spawn(async { axum::serve(listener, router).await.unwrap() })))
}

/// A program that works in a folder of its own, and ends with this.
pub struct Server {
    pub child: Child,
    folder: tempfile::TempDir,
}

impl Server {
    pub fn start(program: &str, prepare: impl FnOnce(&mut Command, &Path)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let log = std::fs::File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", folder.path());
        command.current_dir(&folder).stdout(log.try_clone().unwrap()).stderr(log);
        prepare(&mut command, folder.path());
        let child = command.spawn().unwrap_or_else(|error| panic!("{program} must be on the PATH: {error}"));
        Self { child, folder }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.folder.path().join("log")).unwrap()).into_owned()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A small file system, until this is dropped.
pub struct Mounted(PathBuf);

impl Mounted {
    pub fn tmpfs(point: PathBuf, options: &CStr) -> Option<Self> {
        std::fs::create_dir_all(&point).unwrap();
        mount("tmpfs", &point, "tmpfs", MountFlags::empty(), Some(options))
            .inspect_err(|error| eprintln!("not tested, since no small file system can be mounted: {error}"))
            .ok()?;
        Some(Self(point))
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}

pub struct World {
    pub api: LocalApiServer,
    pub archives: Archives,
    pub folder: tempfile::TempDir,
    tenancy: Tenancy,
}

pub fn settings(folder: &Path, client: kube::Client) -> Settings {
    // The tests' own servers are there.
    let mut default_limits = meitner_limits::Limits::default();
    default_limits.egress = meitner_limits::Egress::parse("127.0.0.1/32").unwrap();
    Settings {
        folder: folder.join("archives"),
        scratch: folder.join("scratch"),
        s3: None,
        default_limits,
        guard: Guard::default(),
        client,
    }
}

impl World {
    /// Its tenant is `default`.
    pub fn new() -> Self {
        Self::over(tempfile::tempdir().unwrap())
    }

    fn over(folder: tempfile::TempDir) -> Self {
        let api = LocalApiServer::temporary().unwrap();
        let archives = Archives::open(settings(folder.path(), api.client())).unwrap();
        let tenancy = Tenancy::builder(api.client(), Default::default()).start();
        Self { api, archives, folder, tenancy }
    }

    pub fn settings(&self) -> Settings {
        settings(self.folder.path(), self.api.client())
    }

    /// The same store under a new resource API, in which every namespace gets a new UID.
    pub fn restored(self) -> Self {
        Self::over(self.folder)
    }

    pub async fn tenant(&self) -> Tenant {
        until("default is a tenant", async || self.tenancy.tenant("default")).await
    }

    pub async fn new_tenant(&self, name: &str) -> Tenant {
        let metadata = json!({"name": name, "labels": {"fission.io/managed": "true"}});
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
        self.create("/api/v1/namespaces", namespace).await;
        until("it is a tenant", async || self.tenancy.tenant(name)).await
    }

    pub async fn fetch(&self, archive: &Archive) -> Result<Code, Problem> {
        self.archives.for_tenant(&self.tenant().await).fetch(archive).await
    }

    pub async fn refusal(&self, archive: &Archive) -> Problem {
        self.fetch(archive).await.err().expect("it is refused")
    }

    pub async fn create(&self, path: &str, object: Value) {
        let request = axum::http::Request::post(path).header("content-type", "application/json");
        let _: Value =
            self.api.client().request(request.body(object.to_string().into()).unwrap()).await.unwrap();
    }

    /// Makes a namespace that is no tenant.
    pub async fn namespace(&self, name: &str, annotations: Value) -> NamespaceStore {
        let metadata = json!({"name": name, "annotations": annotations});
        self.create(
            "/api/v1/namespaces",
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}),
        )
        .await;
        self.archives.namespace_store(name).await.unwrap()
    }

    pub async fn delete_namespace(&self, name: &str) {
        let request = axum::http::Request::delete(format!("/api/v1/namespaces/{name}")).body(Vec::new());
        let _: Value = self.api.client().request(request.unwrap()).await.unwrap();
        until("it is gone", async || self.archives.namespace_store(name).await.err()).await;
    }

    pub async fn package(&self, namespace: &str, name: &str, field: &str, id: &ArchiveId) {
        let spec = json!({"environment": {"name": "env", "namespace": namespace}, field: {"url": id.url()}});
        let object = json!({"apiVersion": "fission.io/v1", "kind": "Package", "metadata": {"name": name}, "spec": spec});
        self.create(&format!("/apis/fission.io/v1/namespaces/{namespace}/packages"), object).await;
    }

    /// Makes every file of the store older.
    pub fn age(&self, by: Duration) {
        let mut paths = vec![self.folder.path().join("archives")];
        while let Some(path) = paths.pop() {
            if let Ok(children) = path.read_dir() {
                paths.extend(children.map(|child| child.unwrap().path()));
            } else {
                let file = std::fs::File::open(path).unwrap();
                file.set_modified(file.metadata().unwrap().modified().unwrap() - by).unwrap();
            }
        }
    }

    pub fn scratch_files(&self) -> usize {
        self.archives.scratch().read_dir().unwrap().count()
    }
}
