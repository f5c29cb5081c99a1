//! Code from OCI images in a real registry.

use std::{io::Write, path::Path};

use axum::{
    Json, Router,
    extract::Request,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Redirect},
    routing::get,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use meitner_packaging::unpack::unpack;
use meitner_resources::Archive;
use serde_json::{Value, json};

use crate::world::{Server, World, http, listen, sha256, until};

/// The password is `sesame`.
const USERS: &str = "tester:$2b$04$abcdefghijklmnopqrstuuinwY/tkBVrn3xrxQI/TgnMHhkvl85RW\n";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

struct Registry {
    host: String,
    _server: Server,
}

impl Registry {
    async fn start(asks_for_login: bool) -> Self {
        let server = Server::start("docker-registry", |command, folder| {
            let mut config = json!({
                "version": "0.1",
                "storage": {"filesystem": {"rootdirectory": folder}},
                "http": {"addr": "127.0.0.1:0"},
            });
            if asks_for_login {
                std::fs::write(folder.join("users"), USERS).unwrap();
                config["auth"] = json!({"htpasswd": {"realm": "test", "path": "users"}});
            }
            std::fs::write(folder.join("config.yml"), config.to_string()).unwrap();
            command.args(["serve", "config.yml"]);
        });
        let address =
            async || Some(server.log().split_once("listening on ")?.1.split_once('"')?.0.to_owned());
        Self { host: until("the registry listens", address).await, _server: server }
    }

    async fn send(request: reqwest::RequestBuilder) -> reqwest::Response {
        request.basic_auth("tester", Some("sesame")).send().await.unwrap().error_for_status().unwrap()
    }

    async fn blob(&self, media_type: &str, bytes: &[u8]) -> Value {
        let opened = Self::send(http().post(format!("http://{}/v2/code/blobs/uploads/", self.host))).await;
        let (place, digest) =
            (opened.headers()["location"].to_str().unwrap(), format!("sha256:{}", sha256(bytes)));
        Self::send(http().put(format!("{place}&digest={digest}")).body(bytes.to_vec())).await;
        json!({"mediaType": media_type, "digest": digest, "size": bytes.len()})
    }

    async fn manifest(&self, tag: &str, media_type: &str, mut manifest: Value) -> Value {
        (manifest["schemaVersion"], manifest["mediaType"]) = (json!(2), json!(media_type));
        let (url, text) = (format!("http://{}/v2/code/manifests/{tag}", self.host), manifest.to_string());
        Self::send(http().put(url).header("content-type", media_type).body(text.clone())).await;
        json!({"mediaType": media_type, "digest": format!("sha256:{}", sha256(text.as_bytes())), "size": text.len()})
    }

    /// Returns the manifest's descriptor.
    async fn push(&self, tag: &str, layers: &[&[(&str, &str)]]) -> Value {
        let mut described = Vec::new();
        for files in layers {
            described.push(self.blob("application/vnd.oci.image.layer.v1.tar+gzip", &layer(files)).await);
        }
        let config = self.blob("application/vnd.oci.image.config.v1+json", b"{}").await;
        self.manifest(tag, MANIFEST, json!({"config": config, "layers": described})).await
    }
}

/// A content of `-> TARGET` makes a symbolic link, and `=> TARGET` a hard one.
fn layer(files: &[(&str, &str)]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(0);
        if let Some((arrow, target)) = content.split_once("> ") {
            header.set_entry_type(if arrow == "-" { tar::EntryType::Symlink } else { tar::EntryType::Link });
            tar.append_link(&mut header, path, target).unwrap();
        } else {
            header.set_entry_type(tar::EntryType::Regular);
            header.set_size(content.len() as u64);
            tar.append_data(&mut header, path, content.as_bytes()).unwrap();
        }
    }
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&tar.into_inner().unwrap()).unwrap();
    gzip.finish().unwrap()
}

fn image(oci: Value) -> Archive {
    serde_json::from_value(json!({"type": "oci", "oci": oci})).unwrap()
}

/// `PATH=CONTENT` of each file, as an instance would find it.
async fn files(world: &World, oci: Value) -> Vec<String> {
    fn walk(folder: &Path, prefix: &str) -> Vec<String> {
        let describe = |child: std::io::Result<std::fs::DirEntry>| {
            let path = child.unwrap().path();
            let name = format!("{prefix}{}", path.file_name().unwrap().display());
            if path.is_dir() {
                return walk(&path, &format!("{name}/"));
            }
            vec![format!("{name}={}", std::fs::read_to_string(path).unwrap())]
        };
        folder.read_dir().unwrap().flat_map(describe).collect()
    }
    let (code, folder) = (world.fetch(&image(oci)).await.unwrap(), tempfile::tempdir().unwrap());
    let target = folder.path().join("code");
    unpack(std::fs::File::open(&code.path).unwrap(), &target, Default::default()).unwrap();
    let mut files = walk(&target, "");
    files.sort();
    files
}

async fn pull_secret(world: &World, name: &str, host: &str, password: &str) {
    let config = json!({"auths": {host: {"username": "tester", "password": password}}});
    let data = json!({".dockerconfigjson": BASE64_STANDARD.encode(config.to_string())});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data});
    world.create("/api/v1/namespaces/default/secrets", secret).await;
}

#[tokio::test]
async fn layers_are_flattened_and_images_are_found_by_tag_digest_or_index() {
    let (world, registry) = (World::new(), Registry::start(false).await);
    let name = |tag: &str| format!("{}/code:{tag}", registry.host);
    let lower =
        [("app/main", "old"), ("app/gone", "x"), ("app/lib/old", "x"), ("app/dir/x", "x"), ("apple", "a")];
    let upper = [
        ("./app/main", "new"),
        ("app/.wh.gone", ""),
        ("app/.wh.dir", ""),
        ("app/lib/.wh..wh..opq", ""),
        ("app/lib/soft", "-> ../main"),
        ("app/lib/hard", "=> app/main"),
    ];
    let first = registry.push("1", &[&lower, &upper]).await;
    let inside = ["lib/hard=new", "lib/soft=new", "main=new"];
    assert_eq!(files(&world, json!({"image": name("1"), "subPath": "app"})).await, inside);
    assert_eq!(files(&world, json!({"image": name("1")})).await[2..], ["app/main=new", "apple=a"]);

    registry.push("1", &[&[("app/main", "moved")]]).await;
    let pinned = json!({"image": name("1"), "digest": first["digest"], "subPath": "app"});
    assert_eq!(files(&world, pinned).await, inside);
    registry.manifest("index", INDEX, json!({"manifests": [first]})).await;
    assert_eq!(files(&world, json!({"image": name("index"), "subPath": "app"})).await, inside);

    registry.push("long", &[&[(&"a".repeat(2 << 20), "x")]]).await;
    for (oci, cause) in [
        (json!({"image": name("1"), "subPath": "nowhere"}), "check subPath"),
        (json!({"image": name("2")}), "404"),
        (json!({"image": name("1"), "digest": format!("sha256:{}", "0".repeat(64))}), "404"),
        (json!({"image": name("long")}), "name or header is too long"),
    ] {
        let refusal = world.refusal(&image(oci)).await.message;
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[tokio::test]
async fn a_private_image_needs_its_pull_secret() {
    let (world, registry) = (World::new(), Registry::start(true).await);
    registry.push("1", &[&[("main", "private")]]).await;
    pull_secret(&world, "right", &registry.host, "sesame").await;
    pull_secret(&world, "wrong", &registry.host, "hush").await;
    pull_secret(&world, "elsewhere", "registry.invalid", "sesame").await;
    let with = |secret: &str| json!({"image": format!("{}/code:1", registry.host), "imagePullSecrets": [{"name": secret}]});
    for (secret, cause) in [("wrong", "401"), ("elsewhere", "401"), ("absent", "absent is not found")] {
        let refusal = world.refusal(&image(with(secret))).await.message;
        assert!(refusal.contains(cause) && !refusal.contains("hush"), "{refusal}");
    }
    assert_eq!(files(&world, with("right")).await, ["main=private"]);
}

/// As the large registries do it: a token for the login, then a redirect to where the bytes are.
#[tokio::test]
async fn a_login_is_traded_for_a_token() {
    let (world, registry) = (World::new(), Registry::start(false).await);
    registry.push("1", &[&[("main", "code")]]).await;
    let behind = registry.host.clone();
    let grant = async |headers: HeaderMap| {
        let is_known =
            headers["authorization"] == format!("Basic {}", BASE64_STANDARD.encode("tester:sesame"));
        Json(json!({"token": if is_known { "pass" } else { "none" }}))
    };
    let gate = async move |request: Request| {
        if request.headers().get("authorization").is_some_and(|it| it == "Bearer pass") {
            return Redirect::temporary(&format!("http://{behind}{}", request.uri())).into_response();
        }
        let challenge =
            format!("Bearer realm=\"http://{}/token\"", request.headers()["host"].to_str().unwrap());
        (StatusCode::UNAUTHORIZED, [("www-authenticate", challenge)]).into_response()
    };
    let (front, _front) = listen(Router::new().route("/token", get(grant)).fallback(gate)).await;
    pull_secret(&world, "login", &front.to_string(), "sesame").await;
    let oci = json!({"image": format!("{front}/code:1"), "imagePullSecrets": [{"name": "login"}]});
    assert_eq!(files(&world, oci).await, ["main=code"]);
}
