//! The address rule under default settings, in each language. The only targets are the test's own mock,
//! and the server that it started.

use std::net::SocketAddr;

use meitner_testkit::{Tenant, check, eventually, setup, zip};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    task::JoinSet,
};

use crate::status;

const PYTHON: &str = r#"
import urllib.request
from flask import request
def main():
    try:
        return urllib.request.urlopen(request.headers["Target"]).read()
    except OSError as error:
        return str(error)
"#;
const NODE: &str = r#"
module.exports = async (context) => ({
  status: 200,
  body: await fetch(context.request.headers.target).then((it) => it.text(), () => 'refused'),
});
"#;
const SHELL: &str = "#!/bin/sh\ncurl -s \"$HTTP_TARGET\" || printf refused\n";

/// Answers every request with `body`, until the tasks are dropped.
async fn mock(body: Vec<u8>) -> (SocketAddr, JoinSet<()>) {
    let (listener, mut tasks) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), JoinSet::new());
    let address = listener.local_addr().unwrap();
    tasks.spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let head =
                format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = stream.read(&mut [0; 4096]).await;
            let _ = stream.write_all(&[head.as_bytes(), &body].concat()).await;
        }
    });
    (address, tasks)
}

async fn fetched(tenant: &Tenant<'_>, function: &str, url: &str) -> String {
    meitner_testkit::Answer::of(tenant.request("GET", &format!("/{function}")).header("Target", url))
        .await
        .ok()
}

#[tokio::test]
async fn the_host_is_closed_to_code_until_the_operator_grants_a_port_to_its_tenant() {
    let platform = setup!().start().await;
    let (database, _mock) = mock(b"rows".into()).await;
    let (shop, other) = (platform.tenant("shop").await, crate::greeter(&platform, "other").await);
    shop.cli("tenant set --egress default").await.ok();
    other.function("binary", "binary", SHELL, "").await;
    let (private, admin) = (format!("http://localhost:{}/", database.port()), platform.server().admin);
    let public = format!("http://{}/hello", platform.server().functions);
    let languages = [("python", PYTHON), ("node", NODE), ("binary", SHELL)];
    for (language, source) in languages {
        shop.environment(language, 0).await;
        shop.function(language, language, source, "").await;
        for url in [&private, &format!("http://{admin}/healthz")] {
            let answer = fetched(&shop, language, url).await;
            assert!(answer.contains("refused"), "{language}, {url}: {answer}");
        }
        assert_eq!(fetched(&shop, language, &public).await, other.name, "{language}");
    }

    let cure = format!("tenant set {} --egress {database}", shop.name);
    let shows_cure = |log: &String| log.contains(&format!("`meitner {cure}`"));
    eventually("the cure", async || check(shop.cli("fn logs --name node").await.ok(), shows_cure)).await;
    platform.cli(&cure).await.ok();
    assert_eq!(status(&shop).await["egress"], database.to_string());
    for (language, _) in languages {
        assert_eq!(fetched(&shop, language, &private).await, "rows", "{language}");
    }
    assert_eq!(fetched(&other, "binary", &private).await, "refused");

    assert!(shop.cli("tenant set --egress none,db").await.failed().contains("HOST:PORT"));
    shop.cli("tenant set --egress none").await.ok();
    for url in [&private, &public] {
        assert_eq!(fetched(&shop, "binary", url).await, "refused", "{url}");
    }
}

#[tokio::test]
async fn builds_reach_the_operators_proxy_but_not_one_that_the_tenant_names() {
    let ((proxy, _proxy), (private, _private)) = (mock(b"proxied".into()).await, mock(b"rows".into()).await);
    let platform = setup!().env("http_proxy", format!("http://{proxy}")).start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("binary", 0).await;
    let own_proxy =
        serde_json::json!({"env": [{"name": "HTTPS_PROXY", "value": format!("http://{private}")}]});
    shop.patch("environments/binary", serde_json::json!({"spec": {"builder": {"container": own_proxy}}}))
        .await;
    let script =
        format!("#!/bin/sh\ncurl -s http://index.test/\ncurl -s --noproxy '*' http://{private}/\nexit 1\n");
    platform.setup.write("source.zip", zip(&[("build.sh", script.as_bytes())]));
    let log = shop.cli("pkg create --name built --env binary --src source.zip").await.failed();
    let log = log + &shop.cli("pkg info --name built").await.ok();
    assert!(log.contains("proxied") && !log.contains("rows"), "{log}");
    assert!(log.contains(&format!("a connection to {private} was refused")), "{log}");
}

#[tokio::test]
async fn a_packages_url_is_under_the_same_rule() {
    let platform = setup!().start().await;
    let (files, _mock) = mock(b"#!/bin/sh\nprintf fetched\n".into()).await;
    let shop = platform.tenant("shop").await;
    shop.cli("tenant set --egress default").await.ok();
    shop.environment("binary", 0).await;
    let create = |name| {
        format!("fn create --name {name} --env binary --code http://{files}/code --url /{name} --insecure")
    };
    let refusal = shop.cli(&create("first")).await.failed();
    let cure = format!("tenant set {} --egress {files}", shop.name);
    assert!(refusal.contains(&cure), "{refusal}");
    platform.cli(&cure).await.ok();
    shop.cli(&create("second")).await.ok();
    assert_eq!(shop.call("/second").await.ok(), "fetched");
}
