//! With no flag, a tenant keeps its paths on the shared address, and a caller cannot pose as a proxy.

use meitner_testkit::{Answer, Platform, setup};
use serde_json::json;

use crate::{Credentials, greeter, until_reason};

async fn assert_answers(platform: &Platform, owner: &str, rival: &str) {
    for path in ["/pay", "/api/login"] {
        assert_eq!(platform.router.get("localhost", path).await.ok(), owner, "{path}");
        assert_eq!(platform.existing(rival).call(path).await.ok(), rival, "{path}");
    }
}

#[tokio::test]
async fn neither_an_edit_nor_a_more_exact_path_takes_anothers() {
    let mut platform = setup!().start().await;
    let (rival, owner) = (greeter(&platform, "early").await, greeter(&platform, "owner").await);
    let create = "route create --function hello --name";
    rival.cli(&format!("{create} old --url /old")).await.ok();
    owner.cli(&format!("{create} pay --url /pay")).await.ok();
    owner.cli(&format!("{create} api --prefix /api")).await.ok();
    let mut warnings = Vec::new();
    for line in ["route update --name old --url /pay", &format!("{create} login --url /api/login")] {
        warnings.push(rival.cli(line).await.stderr);
    }
    assert_answers(&platform, &owner.name, &rival.name).await;
    for warning in warnings {
        assert!(warning.contains("Another tenant answers") && warning.contains(&rival.host()), "{warning}");
    }

    let own = Credentials::issue(&rival).await;
    let record = format!("/api/v1/namespaces/kube-system/configmaps/route-claims-{}", rival.name);
    assert_eq!(own.api.send("PATCH", &record, &json!({"data": {"claims": ""}})).await.status, 403);
    own.api.patch(&rival.path("httptriggers/old/status"), json!({"status": {"conditions": null}})).await;
    until_reason(&rival, "httptriggers/old", "RouteConflict").await;

    let [owner, rival] = [owner, rival].map(|tenant| tenant.name.clone());
    platform.cli(&format!("tenant disable {owner}")).await.ok();
    platform.restart().await;
    platform.cli(&format!("tenant enable {owner}")).await.ok();
    assert_answers(&platform, &owner, &rival).await;
    platform.restart().await;
    assert_answers(&platform, &owner, &rival).await;
}

#[tokio::test]
async fn a_route_that_takes_every_path_answers_at_its_own_host_alone() {
    let platform = setup!().start().await;
    let shop = greeter(&platform, "shop").await;
    for (name, flag) in [("url", "--url /{p:.*}"), ("prefix", "--prefix /{name}")] {
        shop.cli(&format!("route create --function hello --name {name} {flag}")).await.ok();
        assert_eq!(platform.router.get("localhost", "/any/path").await.status, 404, "{flag}");
        assert_eq!(shop.call("/any/path").await.ok(), shop.name);
    }
}

#[tokio::test]
async fn a_host_that_nobody_owns_is_not_exposed() {
    let platform = setup!().start().await;
    let shop = greeter(&platform, "shop").await;
    let line =
        "route create --function hello --name a --url /a --createingress --ingressrule other.example=/a";
    let warning = shop.cli(line).await.stderr;
    assert!(warning.contains("does not own the host other.example"), "{warning}");
}

#[tokio::test]
async fn forwarded_headers_count_only_from_trusted_proxies() {
    const CODE: &str = "from flask import request\ndef main():\n  return request.scheme + ' ' + request.headers['X-Forwarded-For']\n";
    for (flags, seen) in [
        (&[][..], "http 127.0.0.1"),
        (&["--trusted-proxies", "fd00::/8,::ffff:127.0.0.0/104"][..], "https 192.0.2.1, 127.0.0.1"),
    ] {
        let platform = setup!().args(flags.iter().copied()).start().await;
        let shop = platform.tenant("shop").await;
        shop.environment("python", 0).await;
        shop.function("seen", "python", CODE, "").await;
        let request = shop.request("GET", "/seen").header("X-Forwarded-For", "192.0.2.1");
        assert_eq!(Answer::of(request.header("X-Forwarded-Proto", "https")).await.ok(), seen);
    }
}
