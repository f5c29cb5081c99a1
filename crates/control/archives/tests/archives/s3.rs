//! The store in a bucket of SeaweedFS.

use std::{net::TcpListener, time::Duration};

use meitner_archives::{ArchiveError, Archives, Settings};
use meitner_resources::Archive;

use crate::world::{Server, World, http, put, read, until};

const SERVICES: [&str; 4] = ["master", "volume", "filer", "s3"];

pub struct Weed {
    server: Server,
    /// For each of [`SERVICES`], its HTTP port and its gRPC port.
    ports: [[u16; 2]; 4],
}

impl Weed {
    fn start() -> Self {
        let free = SERVICES.map(|_| [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()));
        let ports = free.map(|pair| pair.map(|listener| listener.local_addr().unwrap().port()));
        let server = Server::start("weed", |command, folder| {
            command
                .env("AWS_ACCESS_KEY_ID", "tester")
                .env("AWS_SECRET_ACCESS_KEY", "sesame")
                .env("TMPDIR", folder);
            command.args([
                "server",
                "-s3",
                "-dir=.",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-master.telemetry=false",
            ]);
            command.args(["-master.peers=none", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"]);
            command.args(["-volume.max=30", "-volume.minFreeSpace=0"]);
            // A young master pauses for seconds between the volumes that it makes.
            command.env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1");
            command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
            for (service, [http, grpc]) in SERVICES.iter().zip(ports) {
                command.args([format!("-{service}.port={http}"), format!("-{service}.port.grpc={grpc}")]);
            }
        });
        Self { server, ports }
    }

    /// It cannot be given port 0, and ends if another took one of its ports first; then it is started again.
    pub async fn with_bucket(name: &str) -> Self {
        let mut weed = Self::start();
        until("SeaweedFS serves S3", async || {
            if weed.server.child.try_wait().unwrap().is_some() {
                eprintln!("{}", weed.server.log());
                weed = Self::start();
            }
            let [_, _, [filer, _], [s3, _]] = weed.ports;
            // Until it says so, those ports may be another's.
            let log = weed.server.log();
            log.lines().find(|line| line.contains("S3 API Server") && line.contains(&s3.to_string()))?;
            http().get(format!("http://127.0.0.1:{s3}/status")).send().await.ok()?;
            let made = http().post(format!("http://127.0.0.1:{filer}/buckets/{name}/")).send().await.ok()?;
            (made.status().is_success() || made.status() == 409).then_some(())
        })
        .await;
        weed
    }

    pub fn open(&self, world: &World, secret: &str) -> Archives {
        let variables = [
            ("AWS_ENDPOINT", &*format!("http://127.0.0.1:{}", self.ports[3][0])),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_ACCESS_KEY_ID", "tester"),
            ("AWS_SECRET_ACCESS_KEY", secret),
        ]
        .map(|(name, value)| (name.to_owned(), value.to_owned()));
        let settings = Settings { s3: Some("s3://code/meitner".into()), ..world.settings() };
        Archives::open_with_variables(settings, variables).unwrap()
    }
}

/// It puts these sockets in `/tmp` whatever it is told.
impl Drop for Weed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.server.log());
        }
        for (service, [_, grpc]) in SERVICES.iter().zip(self.ports) {
            let _ = std::fs::remove_file(format!("/tmp/seaweedfs-{service}-grpc-{grpc}.sock"));
        }
    }
}

#[tokio::test]
async fn archives_are_stored_fetched_and_pruned_in_a_bucket() {
    let mut world = World::new();
    let weed = Weed::with_bucket("code").await;
    world.archives = weed.open(&world, "sesame");
    let store = world.archives.store(&world.tenant().await);
    let empty =
        until("it takes writes", async || put(&store, "").await.inspect_err(|it| eprintln!("{it}")).ok())
            .await;
    assert_eq!(read(&store, &empty.id).await.unwrap(), b"");
    store.delete(&empty.id).await.unwrap();
    assert!(matches!(read(&store, &empty.id).await, Err(ArchiveError::NotFound(_))));

    let two_parts = b"0123456789".repeat(600_000);
    let large = until("it has a volume", async || {
        put(&store, &*two_parts).await.inspect_err(|it| eprintln!("{it}")).ok()
    })
    .await;
    let code = world.fetch(&Archive::from_url(large.id.url(), &large.sha256)).await.unwrap();
    assert!(std::fs::read(&code.path).unwrap() == two_parts);
    assert!(!world.folder.path().join("archives").exists());

    world.package("default", "app", "deployment", &large.id).await;
    put(&store, "orphan").await.unwrap();
    // Each pass is a new server's first.
    let pass = async || weed.open(&world, "sesame").prune(Duration::from_secs(1)).await.unwrap();
    until("it is pruned", async || (pass().await == 1).then_some(())).await;
    assert_eq!(world.archives.totals().await.unwrap(), (1, large.size));

    let refusal = weed.open(&world, "wrong-secret").totals().await.unwrap_err().to_string();
    assert!(refusal.contains("403") && !refusal.contains("wrong-secret"), "{refusal}");
}
