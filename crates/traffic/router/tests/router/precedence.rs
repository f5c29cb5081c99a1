//! Which of several routes answers.

use serde_json::json;

use crate::{wire::until, world::World};

#[tokio::test]
async fn the_route_that_spells_out_more_of_the_path_wins() {
    let world = World::new().await;
    // Oldest first, and by name within one second.
    for (name, field, path) in [
        ("a-all", "prefix", "/{p:.*}"),
        ("b-files", "relativeurl", "/files/{path:.+}"),
        ("c-any", "prefix", "/{organization}/v1"),
        ("d-api", "prefix", "/api"),
        ("e-version", "prefix", "/api/{version}"),
        ("f-users", "prefix", "/api/v1/u"),
    ] {
        world.echo("shop", name).await;
        assert!(world.route("shop", name, json!({field: path})).await.admitted, "{name}");
    }
    for (path, winner) in [
        ("/api", "d-api"),
        ("/other", "a-all"),
        ("/other/v1", "c-any"),
        ("/api/v1", "e-version"),
        ("/api/v1/u/7", "f-users"),
        ("/files/a/b", "b-files"),
    ] {
        assert_eq!(world.who(&format!("GET shop.localhost{path}")).await, winner, "{path}");
    }
    let renamed = json!({"prefix": "/api/{a_longer_name}", "functionref": {"type": "name", "name": "a-all"}});
    assert_eq!(world.route("shop", "i-renamed", renamed).await.reason, "RouteConflict");
}

#[tokio::test]
async fn the_root_prefix_answers_on_its_tenants_hosts_alone() {
    let world = World::new().await;
    for (tenant, name, prefix) in [("shop", "site", "/"), ("shop", "api", "/api"), ("default", "other", "/")]
    {
        world.echo(tenant, name).await;
        assert!(world.route(tenant, name, json!({"prefix": prefix})).await.admitted, "{name}");
    }
    let to_site = json!({"type": "name", "name": "site"});
    let named = json!({"prefix": "/", "host": "shop.example", "functionref": to_site});
    assert_eq!(world.route("shop", "named", named).await.reason, "HostNotOwned");
    let ingress = json!({"provider": "ingress", "hostnames": ["shop.example"]});
    let exposed = json!({"prefix": "/", "methods": ["PUT"], "routeConfig": ingress, "functionref": to_site});
    assert_eq!(world.route("shop", "exposed", exposed).await.reason, "HostNotOwned");
    for (url, answer) in [
        ("shop.localhost/", "site"),
        ("shop.localhost/api/a", "api"),
        ("default.localhost/a", "other"),
        ("/a", "404"),
        ("shop.example/a", "404"),
    ] {
        assert_eq!(world.who(&format!("GET {url}")).await, answer, "{url}");
    }
    let seen = world.echoed("GET shop.localhost//a/b", &[]).await;
    assert_eq!((seen.line(), &*seen.field("x-forwarded-prefix")), ("GET //a/b HTTP/1.1", ""));

    world.annotate("shop", "meitner/hosts", "shop.example").await;
    until(async || world.route_status("shop", "named", 1).await.admitted).await;
    assert_eq!(world.who("GET shop.example/a").await, "site");
}

#[tokio::test]
async fn an_older_url_keeps_its_paths_unless_it_takes_every_path() {
    let world = World::new().await;
    // Oldest first, and by name within one second.
    for (name, field, path) in [
        ("a-all", "relativeurl", "/{p:.*}"),
        ("b-files", "relativeurl", "/files/{p:.*}"),
        ("c-three", "relativeurl", "/{a}/{b}/{c}"),
        ("d-two", "relativeurl", "/{a}/{b}"),
        ("e-docs", "relativeurl", "/docs/{p:.*}"),
        ("f-any", "prefix", "/{a}/long-name"),
        ("g-api", "prefix", "/api"),
    ] {
        world.echo("shop", name).await;
        assert!(world.route("shop", name, json!({field: path})).await.admitted, "{name}");
    }
    for (path, winner) in [
        ("/files/x", "b-files"),
        ("/files/long-name/x/y", "b-files"),
        ("/docs/x/y", "c-three"),
        ("/docs/x/y/z", "e-docs"),
        ("/api/x", "d-two"),
        ("/api", "g-api"),
        ("/other", "a-all"),
    ] {
        assert_eq!(world.who(&format!("GET shop.localhost{path}")).await, winner, "{path}");
    }
}
