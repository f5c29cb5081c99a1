//! The storage protocol of Fission's CLI.

use std::net::SocketAddr;

use meitner_archives::{ArchiveId, fission_storage};
use meitner_resources::Archive;
use reqwest::Method;
use ring::hmac;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, net::TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::world::{World, http, listen, sha256, until};

#[derive(Clone, Copy)]
pub struct FissionCli {
    server: SocketAddr,
    secret: &'static str,
    /// Ends the key's purpose.
    scope: &'static str,
    namespace: &'static str,
    clock_error: i64,
    signs_body: bool,
}

fn mac(key: &[u8], text: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text).as_ref().to_vec()
}

impl FissionCli {
    /// Signs with the key that has no namespace.
    pub async fn operator(world: &World) -> (Self, AbortOnDropHandle<()>) {
        let (server, task) = listen(fission_storage(world.archives.clone(), "master".into())).await;
        (Self { server, secret: "master", scope: "", namespace: "", clock_error: 0, signs_body: true }, task)
    }

    pub async fn call(self, method: Method, query: &str, body: &str) -> reqwest::Response {
        // HKDF spelt out, so that the server's use of its library is checked too.
        let purpose = format!("fission-internal-v1:storagesvc{}\x01", self.scope);
        let key = mac(&mac(&[0; 32], self.secret.as_bytes()), purpose.as_bytes());
        let time = jiff::Timestamp::now().as_second() + self.clock_error;
        let digest = sha256(if self.signs_body { body.as_bytes() } else { b"other" });
        let text = format!("{method}\n/v1/archive{query}\n{digest}\n{}", time / 60 * 60);
        let request = http()
            .request(method, format!("http://{}/v1/archive{query}", self.server))
            .header("content-type", "multipart/form-data; boundary=edge")
            .header("x-fission-auth-timestamp", time)
            .header("x-fission-auth-namespace", self.namespace)
            .header("x-fission-auth-signature", hex::encode(mac(&key, text.as_bytes())));
        request.body(body.to_owned()).send().await.unwrap()
    }

    async fn upload(self) -> reqwest::Response {
        let head = "Content-Disposition: form-data; name=\"uploadfile\"; filename=\"a.zip\"";
        self.call(Method::POST, "", &format!("--edge\r\n{head}\r\n\r\ncode\r\n--edge--\r\n")).await
    }

    pub async fn uploaded_id(self) -> String {
        let answer = self.upload().await.text().await.unwrap();
        serde_json::from_str::<Value>(&answer).expect(&answer)["id"].as_str().unwrap().to_owned()
    }
}

#[tokio::test]
async fn only_the_right_key_reaches_a_namespace() {
    let world = World::new();
    world.namespace("shop", json!({})).await;
    world.namespace("blog", json!({})).await;
    let (operator, _server) = FissionCli::operator(&world).await;
    let server = operator.server;
    let shop = FissionCli { scope: ":shop", namespace: "shop", ..operator };
    let blog = FissionCli { scope: ":blog", namespace: "blog", ..operator };

    assert_eq!(http().get(format!("http://{server}/v1/archive")).send().await.unwrap().status(), 401);
    for stranger in [
        FissionCli { secret: "wrong", ..shop },
        FissionCli { namespace: "shop", ..blog },
        FissionCli { namespace: "", ..blog },
        FissionCli { clock_error: -600, ..shop },
        FissionCli { signs_body: false, ..shop },
    ] {
        assert_eq!(stranger.upload().await.status(), 401);
        assert_eq!(stranger.call(Method::GET, "", "").await.status(), 401);
    }
    assert_eq!((world.archives.totals().await.unwrap().0, world.scratch_files()), (0, 0));

    assert_eq!(shop.call(Method::POST, "", "no form").await.status(), 400);
    let id = shop.uploaded_id().await;
    let query = format!("?id={id}");
    for method in [Method::GET, Method::HEAD, Method::DELETE] {
        assert_eq!(blog.call(method, &query, "").await.status(), 404);
    }
    for (caller, listed) in [(shop, json!([id])), (operator, json!([id])), (blog, json!([]))] {
        assert_eq!(caller.call(Method::GET, "", "").await.json::<Value>().await.unwrap(), listed);
    }
    assert_eq!(shop.call(Method::HEAD, &query, "").await.headers()["x-fission-storagetype"], "local");
    assert_eq!(operator.call(Method::GET, &query, "").await.text().await.unwrap(), "code");
    assert_eq!(shop.call(Method::DELETE, &query, "").await.status(), 200);
    assert_eq!(shop.call(Method::GET, &query, "").await.status(), 404);

    let unscoped = operator.uploaded_id().await;
    assert_ne!(unscoped, sha256(b"code"), "its content must not give its id away");
    let archive = Archive::from_url(ArchiveId::parse(&unscoped).unwrap().url(), &sha256(b"code"));
    assert_eq!(world.fetch(&archive).await.unwrap().size, 4);
    assert_eq!(shop.call(Method::DELETE, &format!("?id={unscoped}"), "").await.status(), 404);
}

#[tokio::test]
async fn unfinished_uploads_with_a_wrong_signature_keep_nobody_out() {
    let world = World::new();
    world.namespace("shop", json!({})).await;
    let (operator, _server) = FissionCli::operator(&world).await;
    let mut unfinished = Vec::new();
    for _ in 0..40 {
        let request = format!(
            "POST /v1/archive HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\
             X-Fission-Auth-Namespace: shop\r\nX-Fission-Auth-Timestamp: {}\r\n\
             X-Fission-Auth-Signature: {}\r\n\r\nx",
            jiff::Timestamp::now().as_second(),
            sha256(b"wrong")
        );
        let mut connection = TcpStream::connect(operator.server).await.unwrap();
        connection.write_all(request.as_bytes()).await.unwrap();
        unfinished.push(connection);
    }
    until("they are under way", async || (world.scratch_files() >= 4).then_some(())).await;
    assert_eq!(FissionCli { scope: ":shop", namespace: "shop", ..operator }.upload().await.status(), 200);
    drop(unfinished);
    until("they leave nothing", async || (world.scratch_files() == 0).then_some(())).await;
}
