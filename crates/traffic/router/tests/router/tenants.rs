//! Addresses, conditions, limits and removal.

use std::{sync::Arc, time::Duration};

use http::Method;
use http_body_util::BodyExt;
use meitner_dispatch::Outcome;
use meitner_router::Settings;
use serde_json::json;

use crate::{
    wire::{OK, until},
    world::World,
};

/// Waits for a stored `RouteAdmitted` with this reason, and returns its message.
async fn condition(world: &World, tenant: &str, route: &str, reason: &str) -> String {
    let mut message = None;
    until(async || {
        let trigger = serde_json::to_value(world.triggers(tenant).get(route).await.unwrap()).unwrap();
        let mut conditions = trigger["status"]["conditions"].as_array().into_iter().flatten();
        let found = conditions.find(|it| it["type"] == "RouteAdmitted" && it["reason"] == reason);
        message = found.map(|it| it["message"].as_str().unwrap().to_owned());
        message.is_some()
    })
    .await;
    message.unwrap()
}

async fn two_tenants(world: World) -> World {
    world.add_tenant("wiki").await;
    for (tenant, function) in [("shop", "cart"), ("wiki", "page")] {
        world.echo(tenant, function).await;
    }
    world
}

#[tokio::test]
async fn two_tenants_can_have_one_path_and_learn_nothing_of_each_other() {
    let world = two_tenants(World::new().await).await;
    world.route("shop", "cart", json!({"relativeurl": "/hello"})).await;
    assert!(world.route("wiki", "page", json!({"relativeurl": "/hello"})).await.live);
    for (host, answer) in
        [("", "cart"), ("WIKI.localhost:1", "page"), ("shop.localhost", "cart"), ("x.localhost", "404")]
    {
        assert_eq!(world.who(&format!("GET {host}/hello")).await, answer, "{host}");
    }
    let wiki = world.tenancy.tenant("wiki");
    let explained = world.router.explain(&Method::GET, "localhost", "/hello?a", wiki.as_ref());
    let told = format!("{explained:?} {}", condition(&world, "wiki", "page", "RouteConflict").await);
    assert!(told.contains("wiki.localhost") && !told.contains("shop") && !told.contains("cart"), "{told}");
    assert_eq!(explained.near_misses[0].name, "page");
    assert_eq!(world.router.explain(&Method::GET, "localhost", "/hello", None).route.unwrap(), "cart");

    world.set_managed("shop", false).await;
    condition(&world, "wiki", "page", "RouteAdmitted").await;
    assert_eq!([world.who("GET /hello").await, world.who("GET shop.localhost/hello").await], ["page", "404"]);
    world.set_managed("shop", true).await;
    condition(&world, "wiki", "page", "RouteConflict").await;
    world.until_who("GET shop.localhost/hello", "404", "cart").await;
}

#[tokio::test]
async fn hosts_have_owners() {
    let world = two_tenants(World::new().await).await;
    let to_page =
        |host| json!({"relativeurl": "/a", "host": host, "functionref": {"type": "name", "name": "page"}});
    world.route("shop", "cart", json!({"relativeurl": "/a"})).await;
    world.route("wiki", "shared", to_page("localhost")).await;
    world.annotate("wiki", "meitner/hosts", "shop.localhost").await;
    assert_eq!(world.route("wiki", "theirs", to_page("shop.localhost")).await.reason, "HostNotOwned");
    assert_eq!([world.who("GET /a").await, world.who("GET shop.localhost/a").await], ["cart", "cart"]);

    let mut exposed = to_page("");
    exposed["relativeurl"] = json!("/exposed");
    exposed["routeConfig"] = json!({"provider": "ingress", "hostnames": ["shop.localhost"]});
    assert_eq!(world.route("wiki", "exposed", exposed).await.reason, "HostNotOwned");

    let mut plain = to_page("api.example");
    plain["relativeurl"] = json!("/b");
    assert!(world.route("wiki", "plain", plain).await.admitted);
    assert_eq!([world.who("GET api.example:80/b").await, world.who("GET /b").await], ["page", "404"]);
    world.annotate("shop", "meitner/hosts", "*.example").await;
    condition(&world, "wiki", "plain", "HostNotOwned").await;
    assert_eq!([world.who("GET api.example/a").await, world.who("GET api.example/b").await], ["cart", "404"]);
}

#[tokio::test]
async fn the_shared_table_can_be_turned_off() {
    let world =
        World::with(Settings { shared_table: false, ..Settings::default() }, Duration::ZERO, |_| ()).await;
    world.echo("shop", "f").await;
    world.route("shop", "f", json!({"relativeurl": "/f"})).await;
    assert_eq!([world.who("GET /f").await, world.who("GET shop.localhost/f").await], ["404", "f"]);
    let spec =
        json!({"relativeurl": "/f", "host": "a.example", "functionref": {"type": "name", "name": "f"}});
    assert_eq!(world.route("shop", "g", spec).await.reason, "HostNotOwned");
}

#[tokio::test]
async fn a_refused_route_says_why_and_recovers() {
    let world = World::new().await;
    world.route("shop", "f", json!({"relativeurl": "/u/{a}"})).await;
    assert!(condition(&world, "shop", "f", "FunctionNotFound").await.contains("no function \"f\""));
    world.echo("shop", "f").await;
    world.echo("shop", "g").await;
    assert_eq!(
        world.route("shop", "bad", json!({"relativeurl": "/{a"})).await.reason,
        "InvalidRouteTemplate"
    );
    world.route("shop", "g", json!({"relativeurl": "/u/{b}", "methods": ["GET", "PUT"]})).await;
    assert!(condition(&world, "shop", "g", "RouteConflict").await.contains("\"f\""));
    assert_eq!([world.who("GET /u/1").await, world.who("PUT /u/1").await], ["f", "g"]);
    world.triggers("shop").delete("f", &Default::default()).await.unwrap();
    condition(&world, "shop", "g", "RouteAdmitted").await;
    assert_eq!(world.who("GET /u/1").await, "g");
    assert!(world.of("shop").metrics().series.iter().all(|series| series.trigger == "g"));
}

#[tokio::test]
async fn a_route_past_the_limit_on_regexes_waits_for_room() {
    let world = World::new().await;
    world.echo("shop", "f").await;
    for number in 0..=200 {
        let spec = json!({"relativeurl": format!("/{number}/{{n:a}}"), "functionref": {"type": "name", "name": "f"}});
        // Padded, so that routes made within one second sort by name as they do by age.
        let reason = world.route("shop", &format!("r{number:03}"), spec).await.reason;
        assert_eq!(reason, if number < 200 { "RouteAdmitted" } else { "TooManyRegexRoutes" });
    }
    world.triggers("shop").delete("r000", &Default::default()).await.unwrap();
    world.until_who("GET /200/a", "404", "f").await;
    // Onboarding this many takes several passes.
    world.set_managed("shop", false).await;
    world.set_managed("shop", true).await;
    until(async || world.of("shop").routes().iter().filter(|route| route.live).count() == 200).await;
}

#[tokio::test]
async fn a_tenant_past_its_limit_gets_429_and_its_neighbour_does_not() {
    let world = two_tenants(World::new().await).await;
    world.route("wiki", "page", json!({"relativeurl": "/page"})).await;
    let instance = world.instance("f", json!({}), json!({"relativeurl": "/f"})).await;
    world.annotate("shop", "meitner/max-in-flight", "1").await;
    let mut first = world.start("GET /f", &[], "").await;
    let mut function = instance.accept().await;
    let second = world.ask("GET /f", &[]).await;
    assert_eq!([second.failure(), second.field("retry-after")], ["429 tenant_in_flight_limit", "1"]);
    assert_eq!(world.who("GET /page").await, "page");
    function.send(OK).await;
    first.message().await;
    world.annotate("shop", "meitner/max-requests-per-second", "0").await;
    assert_eq!(world.ask("GET /f", &[]).await.failure(), "429 tenant_rate_limit");
}

#[tokio::test]
async fn removal_takes_the_routes_at_once_and_lets_requests_finish() {
    let world = World::new().await;
    let instance = world.instance("f", json!({}), json!({"relativeurl": "/f"})).await;
    let state = Arc::downgrade(&world.of("shop"));
    let mut caller = world.start("GET /f", &[], "").await;
    let mut function = instance.accept().await;
    world.set_managed("shop", false).await;
    world.until_who("PUT /f", "405", "404").await;
    assert!(world.tenancy.record("shop").is_some());
    function.send(OK).await;
    assert_eq!(caller.message().await.body, "ok");
    until(async || world.tenancy.record("shop").is_none() && state.strong_count() == 0).await;
    // The test's provider and `instance` are all that still hold the pool.
    until(async || Arc::strong_count(&instance.pool) == 2).await;
}

#[tokio::test]
async fn the_drain_deadline_cuts_even_a_body_that_nobody_reads() {
    let world = World::with(Settings::default(), Duration::from_millis(50), |_| ()).await;
    let instance = world.instance("f", json!({"functionTimeout": 600}), json!({"relativeurl": "/f"})).await;
    let mut waiting = world.start("GET /f", &[], "").await;
    let mut silent = instance.accept().await;
    silent.message().await;
    let shop = world.tenancy.tenant("shop").unwrap();
    let (unread, mut function) = world.open_stream(&instance).await;
    world.set_managed("shop", false).await;
    assert_eq!(waiting.message().await.failure(), "503 tenant_unavailable");
    assert_eq!(function.rest().await, "");
    let outcomes = instance.pool.outcomes(2).await;
    assert!(
        outcomes.contains(&Outcome::Abandoned) && outcomes.contains(&Outcome::Interrupted),
        "{outcomes:?}"
    );
    assert!(unread.collect().await.is_err());
    assert_eq!(world.invoke(&shop, "f").await.response.status(), 503);
}

#[tokio::test]
async fn a_costly_regex_is_not_run_on_a_long_path_and_spoils_no_other_route() {
    let world = World::new().await;
    world.echo("default", "f").await;
    let route = |url: &str| json!({"relativeurl": url, "methods": ["GET"], "functionref": {"type": "name", "name": "f"}});
    world.route("default", "costly", route("/{x:[ab]*a[ab]{300}c}")).await;
    world.route("default", "plain", route("/{x:[ab]*d}")).await;
    let status =
        async |length, end| world.ask(&format!("GET /{}{end}", "a".repeat(length)), &[]).await.status();
    assert_eq!([status(400, "c").await, status(9000, "c").await, status(9000, "d").await], [200, 404, 200]);
}
