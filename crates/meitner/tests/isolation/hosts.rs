//! Hosts have owners, and nothing that a tenant is told names another.

use meitner_testkit::{check, eventually, setup};
use serde_json::json;

use crate::{Credentials, greeter, route, status, until_problem, until_reason};

#[tokio::test]
async fn no_tenant_can_take_anothers_host_or_learn_its_name() {
    let platform = setup!().start().await;
    // Of two namespaces made in the same second, the first by name counts as older.
    let (owner, rival) = (greeter(&platform, "owner").await, greeter(&platform, "rival").await);
    let answer = async |host: &str, path: &str| platform.router.get(host, path).await;
    let shared = platform.api.list(&rival.path("httptriggers")).await[0]["metadata"]["name"].take();
    until_reason(&rival, &format!("httptriggers/{}", shared.as_str().unwrap()), "RouteConflict").await;
    owner.cli("tenant set --hosts shop.example,*.shop.example").await.ok();
    let granted = json!([owner.host(), "*.shop.example", "shop.example"]);
    eventually("the hosts", async || check(status(&owner).await, |it| it["hosts"] == granted)).await;

    rival.cli("tenant set --hosts shop.example,rival.example").await.ok();
    let shown = until_problem(&rival, "shop.example is not granted").await;
    assert_eq!(shown["hosts"], json!([rival.host(), "rival.example"]));
    for (name, host) in [("exact", "shop.example"), ("below", "api.shop.example")] {
        route(&rival, name, host, "/taken").await;
        until_reason(&rival, &format!("httptriggers/{name}"), "HostNotOwned").await;
        assert_eq!(answer(host, "/taken").await.status, 404);
        assert_eq!(answer(host, "/hello").await.ok(), owner.name);
    }
    assert_eq!(answer("localhost", "/hello").await.ok(), owner.name);
    assert_eq!(answer("rival.example", "/hello").await.ok(), rival.name);

    let own = Credentials::issue(&rival).await;
    let mut told = own.api.get(&rival.path("httptriggers")).await.to_string();
    told += &own.api.get(&rival.path("events")).await.to_string();
    for line in ["tenant list", &format!("tenant status {}", rival.name), "route list"] {
        told += &platform.cli_as(&own.file, &line.split(' ').collect::<Vec<_>>()).await.ok();
    }
    told += &platform.cli_as(&own.file, &["fn", "describe", "--name", "hello"]).await.stdout;
    assert!(told.contains("Cure"), "{told}");
    let explain =
        async |url: &str| own.api.control("GET", &format!("/explain?method=GET&url={url}"), b"").await.ok();
    told += &(explain("/hello").await + &explain("shop.example/hello").await);
    assert!(told.contains(&rival.name) && !told.contains(&owner.name), "{told}");
    let of_a_tenant = explain(&format!("{}/none", owner.host())).await;
    assert_eq!(of_a_tenant.replace(&owner.name, "absent"), explain("absent.localhost/none").await);

    rival.cli(&format!("tenant set --hosts {}", owner.host())).await.ok();
    assert_eq!(until_problem(&rival, &owner.host()).await["hosts"], json!([rival.host()]));
    route(&rival, "address", &owner.host(), "/taken").await;
    until_reason(&rival, "httptriggers/address", "HostNotOwned").await;
    assert_eq!(owner.call("/taken").await.status, 404);
    assert_eq!(owner.call("/hello").await.ok(), owner.name);
}

#[tokio::test]
async fn without_shared_routes_only_owned_hosts_answer() {
    let platform = setup!().args(["--no-shared-routes"]).start().await;
    let shop = greeter(&platform, "shop").await;
    route(&shop, "named", "shop.example", "/named").await;
    until_reason(&shop, "httptriggers/named", "HostNotOwned").await;
    assert_eq!(shop.call("/hello").await.ok(), shop.name);
    for (host, path) in [("localhost", "/hello"), ("shop.example", "/hello"), ("shop.example", "/named")] {
        assert_eq!(platform.router.get(host, path).await.status, 404, "{host}{path}");
    }
    shop.cli("tenant set --hosts shop.example").await.ok();
    until_reason(&shop, "httptriggers/named", "RouteAdmitted").await;
    assert_eq!(platform.router.get("shop.example", "/named").await.ok(), shop.name);
}
