//! Between tenants, the earlier claim on a path wins.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use http::Method;
use kube::api::Patch;
use meitner_api_client::{ApiClient, tolerate};
use meitner_dispatch::ExposureVerdicts;
use meitner_router::{RouteStatus, SYSTEM_NAMESPACE, Settings, prune_claims};
use meitner_tenancy::Leadership;
use serde_json::{Value, json};

use crate::{wire::until, world::World};

const TENANTS: [&str; 3] = ["default", "shop", "wiki"];
const LONG: usize = 40_000;

/// Each tenant has a function of its own name.
async fn three_tenants(world: World) -> World {
    world.add_tenant("wiki").await;
    for tenant in TENANTS {
        world.echo(tenant, tenant).await;
    }
    world
}

async fn route(world: &World, tenant: &str, name: &str, mut spec: Value) -> RouteStatus {
    spec["functionref"] = json!({"type": "name", "name": tenant});
    world.route(tenant, name, spec).await
}

async fn edit(world: &World, tenant: &str, name: &str, spec: Value) -> RouteStatus {
    let patch = Patch::Merge(json!({"spec": spec}));
    let edited = world.triggers(tenant).patch(name, &Default::default(), &patch).await.unwrap();
    world.route_status(tenant, name, edited.metadata.generation.unwrap()).await
}

async fn delete(world: &World, tenant: &str, name: &str) {
    world.triggers(tenant).delete(name, &Default::default()).await.unwrap();
    until(async || world.of(tenant).routes().iter().all(|route| route.name != name)).await;
}

async fn until_reason(world: &World, tenant: &str, name: &str, reason: &str) {
    until(async || world.route_status(tenant, name, 1).await.reason == reason).await;
}

async fn remove_and_add(world: &World, tenant: &str) {
    world.set_managed(tenant, false).await;
    world.set_managed(tenant, true).await;
    until(async || world.of(tenant).has_function(tenant)).await;
    world.until_loaded(tenant).await;
}

async fn record(api: &ApiClient, tenant: &str) -> Option<Value> {
    let path = format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/configmaps/route-claims-{tenant}");
    tolerate(api.get(&path).await, &[404]).unwrap()
}

async fn delete_namespace(world: &World, name: &str) {
    world.api().send(Method::DELETE, &format!("/api/v1/namespaces/{name}"), None).await.unwrap();
    until(async || world.tenancy.record(name).is_none()).await;
}

/// The tenant that answers each of a set of requests at hosts that nobody owns.
fn answers(world: &World) -> BTreeMap<String, String> {
    let mut answers = BTreeMap::new();
    for path in ["/a", "/b", "/1", "/a/", "/a/a", "/a/b", "/a/1", "/b/a", "/b/b", "/b/1", "/a/b/a", "/1/a/b"]
    {
        for host in ["localhost", "open.example"] {
            for method in [Method::GET, Method::POST] {
                let tenant = winner(world, &method, host, path);
                answers.extend(tenant.map(|it| (format!("{method} {host}{path}"), it)));
            }
        }
    }
    // Long enough that what a regex costs would matter.
    let long = winner(world, &Method::GET, "localhost", &format!("/a/{}", "1".repeat(LONG)));
    answers.extend(long.map(|it| ("a long path".to_owned(), it)));
    answers
}

fn winner(world: &World, method: &Method, host: &str, path: &str) -> Option<String> {
    let summary = world.router.explain(method, host, path, None).summary;
    TENANTS.into_iter().find(|it| summary.contains(&format!("of tenant {it} wins"))).map(Into::into)
}

fn random_spec(random: &mut Rng, tenant: &str) -> Value {
    let parts = ["a", "a", "b", "b", "{v#}", "{v#:.*}", "{v#:[0-9]+}", "{v#:[a-z]+}"];
    let path: String = (0..random.usize(1..=2))
        .map(|at| format!("/{}", parts[random.usize(..parts.len())].replace('#', &at.to_string())))
        .collect();
    let (url, prefix) = if random.bool() { (path.as_str(), None) } else { ("", Some(&path)) };
    let host = ["", "", "open.example", "localhost"][random.usize(..4)];
    let methods = [&["GET"][..], &["POST"], &["GET", "POST"]][random.usize(..3)];
    let function = if random.u8(..3) == 0 { "spare" } else { tenant };
    json!({
        "relativeurl": url,
        "prefix": prefix,
        "host": host,
        "methods": methods,
        "functionref": {"type": "name", "name": function},
    })
}

/// Creates, edits or deletes a route, or the function that some routes wait for.
async fn random_write(world: &World, random: &mut Rng, tenant: &str) {
    let name = format!("r{}", random.u8(..4));
    let exists = world.of(tenant).routes().iter().any(|route| route.name == name);
    match random.u8(..6) {
        0 if world.of(tenant).has_function("spare") => {
            let path = format!("/apis/fission.io/v1/namespaces/{tenant}/functions/spare");
            world.api().send(Method::DELETE, &path, None).await.unwrap();
            until(async || !world.of(tenant).has_function("spare")).await;
        }
        0 => drop(world.function(tenant, "spare", json!({})).await),
        1 if exists => delete(world, tenant, &name).await,
        _ if exists => drop(edit(world, tenant, &name, random_spec(random, tenant)).await),
        _ => {
            let mut spec = random_spec(random, tenant);
            spec.as_object_mut().unwrap().retain(|_, value| !value.is_null());
            world.route(tenant, &name, spec).await;
        }
    }
}

/// `ROUTE_SEEDS` sets the number of histories.
#[tokio::test]
async fn nothing_that_one_tenant_writes_changes_a_request_that_another_answered() {
    let (mut kept, mut lost) = (0, 0);
    for seed in 0..std::env::var("ROUTE_SEEDS").map_or(6, |seeds| seeds.parse().unwrap()) {
        let (mut random, mut world) = (Rng::with_seed(seed), three_tenants(World::new().await).await);
        for step in 0..60 {
            let (before, writer) = (answers(&world), TENANTS[random.usize(..3)]);
            random_write(&world, &mut random, writer).await;
            world.until_loaded(writer).await;
            let after = answers(&world);
            for (request, tenant) in before.iter().filter(|(_, tenant)| *tenant != writer) {
                assert_eq!(
                    after.get(request),
                    Some(tenant),
                    "seed {seed}, step {step}: {writer} took {request}"
                );
                kept += 1;
            }
            lost += world.of(writer).routes().iter().filter(|route| route.live && !route.admitted).count();
            match random.u8(..20) {
                0 => world = world.restart().await,
                1 => remove_and_add(&world, "shop").await,
                2 => {
                    world.until_claims_are_stored().await;
                    let follower = world.replica(Leadership::manual(false).0).await;
                    assert_eq!(answers(&follower), after, "seed {seed}, step {step}: a new replica");
                }
                _ => continue,
            }
            assert_eq!(answers(&world), after, "seed {seed}, step {step}: after a restart or a removal");
        }
    }
    assert!(kept > 1000 && lost > 20, "the histories are too tame: {kept} kept, {lost} lost");
}

#[tokio::test]
async fn the_loser_is_told_answers_at_its_own_host_and_is_next_in_line() {
    let world = three_tenants(World::new().await).await;
    route(&world, "default", "old", json!({"relativeurl": "/old"})).await;
    route(&world, "wiki", "api", json!({"prefix": "/api"})).await;
    let mut losers = vec![edit(&world, "default", "old", json!({"relativeurl": "/api/login"})).await];
    for (name, spec) in [
        ("host", json!({"relativeurl": "/api/a", "host": "localhost"})),
        ("prefix", json!({"prefix": "/api/v2"})),
        ("regex", json!({"relativeurl": "/api/{id:[a-f]{12}}"})),
        ("variable", json!({"relativeurl": "/api/u/{id}"})),
    ] {
        losers.push(route(&world, "default", name, spec).await);
    }
    for loser in &losers {
        assert_eq!((&*loser.reason, loser.live), ("RouteConflict", loser.host.is_empty()), "{loser:?}");
        assert!(loser.message.contains("default.localhost") && !loser.message.contains("wiki"), "{loser:?}");
    }
    for path in ["/api/login", "/api/v2/a", "/api/abcdefabcdef", "/api/u/7"] {
        assert_eq!(world.who(&format!("GET {path}")).await, "wiki");
        assert_eq!(world.who(&format!("GET default.localhost{path}")).await, "default");
    }

    // Under its own prefix, a tenant's later and more exact route still wins.
    world.echo("wiki", "login").await;
    assert!(world.route("wiki", "login", json!({"relativeurl": "/api/login"})).await.admitted);
    assert_eq!(world.who("GET /api/login").await, "login");

    for (managed, reason) in [(false, "RouteAdmitted"), (true, "RouteConflict")] {
        world.set_managed("wiki", managed).await;
        for loser in &losers {
            until_reason(&world, "default", &loser.name, reason).await;
        }
    }
    delete(&world, "wiki", "api").await;
    until_reason(&world, "wiki", "login", "RouteConflict").await;
    route(&world, "wiki", "api", json!({"prefix": "/api"})).await;
    assert_eq!([world.who("GET /api/login").await, world.who("GET /api/else").await], ["default", "wiki"]);
}

#[tokio::test]
async fn deleting_one_regex_gives_another_no_more_paths() {
    let world = three_tenants(World::new().await).await;
    route(&world, "shop", "letters", json!({"relativeurl": "/a/{v:[a-z]+}"})).await;
    route(&world, "shop", "numbers", json!({"relativeurl": "/a/{v:[0-9]+}"})).await;
    route(&world, "wiki", "a", json!({"prefix": "/a"})).await;
    let winners = || {
        [9, 10_000, LONG, 70_000]
            .map(|length| winner(&world, &Method::GET, "localhost", &format!("/a/{}", "1".repeat(length))))
    };
    let before = winners();
    delete(&world, "shop", "letters").await;
    assert_eq!(winners(), before);
    assert_eq!([&before[0], &before[3]].map(|it| it.as_deref().unwrap()), ["shop", "wiki"]);
}

#[tokio::test]
async fn very_complex_regexes_work_but_a_tenant_may_have_few() {
    let world = three_tenants(World::new().await).await;
    for number in 0..5 {
        let spec = json!({"relativeurl": format!("/{number}/{{v:[ab]*a[ab]{{20}}}}")});
        let status = route(&world, "shop", &format!("r{number}"), spec).await;
        assert_eq!(status.reason, if number < 4 { "RouteAdmitted" } else { "TooManyRegexRoutes" });
    }
    delete(&world, "shop", "r0").await;
    until_reason(&world, "shop", "r4", "RouteAdmitted").await;
    assert_eq!(world.who(&format!("GET /4/ba{}", "b".repeat(20))).await, "shop");
}

#[tokio::test]
async fn a_very_complex_regex_has_an_eighth_of_the_work() {
    let world = three_tenants(World::new().await).await;
    route(&world, "shop", "a", json!({"relativeurl": "/0/{v:[ab]*a[ab]{20}}"})).await;
    let is_matched =
        |length| winner(&world, &Method::GET, "localhost", &format!("/0/{}", "a".repeat(length))).is_some();
    assert_eq!([2_000, 9_000].map(is_matched), [true, false]);
}

#[tokio::test]
async fn no_regex_is_compiled_once_the_weight_is_used_up() {
    let world = three_tenants(World::new().await).await;
    for number in 0..4 {
        let spec = json!({"relativeurl": format!("/{number}/{{v:[ab]*a[ab]{{20}}}}")});
        route(&world, "shop", &format!("r{number}"), spec).await;
    }
    // Only compiling it shows that it is too big.
    let big = route(&world, "shop", "big", json!({"relativeurl": "/{a:(.{999}){999}}"})).await;
    assert_eq!(big.reason, "TooManyRegexRoutes");
    assert!(route(&world, "shop", "plain", json!({"relativeurl": "/u/{id}"})).await.admitted);
    delete(&world, "shop", "r0").await;
    until_reason(&world, "shop", "big", "InvalidRouteTemplate").await;
}

#[tokio::test]
async fn a_catch_all_in_two_halves_is_not_shared() {
    let mut world = three_tenants(World::new().await).await;
    // Oldest first, and by name within one second.
    for (name, path) in
        [("a", "/{a:[a-m].*}"), ("b", "/{a:[n-z].*}"), ("c", "/{id:[0-9]+}"), ("d", "/{tenant}/orders")]
    {
        assert!(route(&world, "shop", name, json!({"relativeurl": path})).await.admitted, "{path}");
    }
    assert_eq!(world.who("GET /new/path").await, "404");
    assert!(route(&world, "wiki", "a", json!({"prefix": "/wiki"})).await.admitted);
    for _ in 0..2 {
        for (url, answer) in [
            ("/any/path", "shop"),
            ("/new/path", "404"),
            ("shop.localhost/new/path", "shop"),
            ("/7", "shop"),
            ("/new/orders", "shop"),
        ] {
            assert_eq!(world.who(&format!("GET {url}")).await, answer, "{url}");
        }
        world = world.restart().await;
    }
    // The second half now fits, and its claim comes last.
    delete(&world, "shop", "a").await;
    world.until_who("GET /new/path", "404", "shop").await;
    assert_eq!(world.who("GET /wiki/page").await, "wiki");
}

#[tokio::test]
async fn the_claims_of_a_tenant_that_loads_late_stand() {
    let world = three_tenants(World::new().await).await;
    world.annotate("wiki", "meitner/hosts", "*.wiki.example").await;
    route(&world, "shop", "first", json!({"relativeurl": "/api/first"})).await;
    route(&world, "wiki", "api", json!({"prefix": "/api"})).await;
    route(&world, "shop", "login", json!({"relativeurl": "/api/login"})).await;
    route(&world, "shop", "other", json!({"relativeurl": "/other"})).await;
    world.fail_onboarding_of(Some("wiki"));
    let world = world.restart().await;
    for (url, answer) in [
        ("/api/login", "503"),
        ("www.wiki.example/other", "503"),
        ("/api/first", "shop"),
        ("/other", "shop"),
        ("shop.localhost/api/login", "shop"),
    ] {
        assert_eq!(world.who(&format!("GET {url}")).await, answer, "{url}");
    }
    world.fail_onboarding_of(None);
    world.until_who("GET /api/login", "503", "wiki").await;

    world.fail_onboarding_of(Some("wiki"));
    let world = world.restart().await;
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(60)).await;
    tokio::time::resume();
    assert_eq!(world.who("GET /api/login").await, "shop", "a tenant that is stuck");

    let world = world.restart().await;
    assert_eq!(world.who("GET /api/login").await, "503");
    world.set_managed("wiki", false).await;
    assert_eq!(world.who("GET /api/login").await, "shop");
}

#[tokio::test]
async fn a_catch_all_that_leaves_some_paths_out_is_still_not_shared() {
    let world = three_tenants(World::new().await).await;
    for (number, (field, path)) in [
        ("relativeurl", "/{p:.{0,80}}"),
        ("relativeurl", "/{p:[^/]*(/[^/]*){0,20}}"),
        ("relativeurl", "/{p:([^/]|[^/]{3,})(/.*)?}"),
        ("relativeurl", "/{p:.*[ab]*a[ab]{20}|.{0,60}}"),
        ("prefix", "/{a}/{b}/{c}"),
    ]
    .into_iter()
    .enumerate()
    {
        assert!(route(&world, "shop", &format!("r{number}"), json!({field: path})).await.admitted, "{path}");
        assert_eq!(world.who("GET /any/free/path").await, "404", "{path}");
        assert_eq!(world.who("GET shop.localhost/any/free/path").await, "shop", "{path}");
        delete(&world, "shop", &format!("r{number}")).await;
    }
}

#[tokio::test]
async fn a_regex_that_loses_to_a_wider_one_is_told() {
    let world = three_tenants(World::new().await).await;
    route(&world, "wiki", "a", json!({"relativeurl": r"/u/{id:[\w-]+}"})).await;
    let loser = route(&world, "shop", "a", json!({"relativeurl": "/u/{id:[0-9a-f]{32}}"})).await;
    assert_eq!(loser.reason, "RouteConflict");
}

#[tokio::test]
async fn a_preflight_goes_by_the_claim_that_chose_the_tenant() {
    let world = three_tenants(World::new().await).await;
    route(&world, "shop", "wide", json!({"prefix": "/a", "methods": ["PUT"]})).await;
    route(&world, "wiki", "a", json!({"relativeurl": "/a/b", "methods": ["OPTIONS"]})).await;
    route(&world, "shop", "exact", json!({"relativeurl": "/a/b", "methods": ["PUT"]})).await;
    let preflight = ["Origin: https://a.example", "Access-Control-Request-Method: PUT"];
    let before = world.ask("OPTIONS /a/b", &preflight).await.status();
    delete(&world, "shop", "exact").await;
    assert_eq!(world.ask("OPTIONS /a/b", &preflight).await.status(), before);
}

#[tokio::test]
async fn a_route_that_loses_to_one_which_names_the_shared_address_is_told() {
    let world = three_tenants(World::new().await).await;
    route(&world, "wiki", "a", json!({"relativeurl": "/a", "host": "localhost"})).await;
    assert_eq!(route(&world, "shop", "a", json!({"relativeurl": "/a"})).await.reason, "RouteConflict");
    assert_eq!([world.who("GET /a").await, world.who("GET other.example/a").await], ["wiki", "shop"]);
    delete(&world, "wiki", "a").await;
    until_reason(&world, "shop", "a", "RouteAdmitted").await;
}

#[tokio::test]
async fn a_follower_takes_the_leaders_order_and_keeps_it_when_it_leads() {
    let leader = three_tenants(World::new().await).await;
    leader.tenancy.shutdown().await;
    let ((first, first_switch), (second, second_switch)) =
        (Leadership::manual(false), Leadership::manual(false));
    let first = leader.replica(first).await;
    route(&first, "default", "a", json!({"relativeurl": "/old"})).await;
    route(&first, "wiki", "a", json!({"relativeurl": "/a"})).await;
    edit(&first, "default", "a", json!({"relativeurl": "/a"})).await;
    // Nothing is stored yet, so this one can only go by age.
    let second = leader.replica(second).await;
    assert_eq!([first.who("GET /a").await, second.who("GET /a").await], ["wiki", "default"]);

    first_switch.set(true);
    first.until_claims_are_stored().await;
    until_reason(&second, "default", "a", "RouteConflict").await;
    first.tenancy.shutdown().await;
    second_switch.set(true);
    route(&second, "shop", "a", json!({"relativeurl": "/a"})).await;
    assert_eq!(second.restart().await.who("GET /a").await, "wiki");
}

#[tokio::test]
async fn routes_without_claims_go_by_age_and_no_shared_table_stores_none() {
    let settings = Settings { shared_table: false, ..Settings::default() };
    let world = three_tenants(World::with(settings, Duration::from_secs(600), |_| ()).await).await;
    // Oldest first, and by tenant within one second.
    for tenant in TENANTS {
        route(&world, tenant, "own", json!({"prefix": format!("/{tenant}")})).await;
        route(&world, tenant, "same", json!({"relativeurl": "/same"})).await;
    }
    world.until_claims_are_stored().await;
    assert_eq!(record(&world.api(), "shop").await, None);

    let world = world.restart().await;
    for tenant in TENANTS {
        assert_eq!(world.who(&format!("GET /{tenant}/a")).await, tenant);
        assert!(world.route_status(tenant, "own", 1).await.admitted);
    }
    assert_eq!(world.who("GET /same").await, "default");
}

#[tokio::test]
async fn an_edit_while_no_server_runs_takes_nothing() {
    let world = three_tenants(World::new().await).await;
    route(&world, "default", "a", json!({"relativeurl": "/old"})).await;
    route(&world, "wiki", "a", json!({"relativeurl": "/a"})).await;
    world.until_claims_are_stored().await;
    world.tenancy.shutdown().await;
    let patch = Patch::Merge(json!({"spec": {"relativeurl": "/a"}}));
    world.triggers("default").patch("a", &Default::default(), &patch).await.unwrap();
    assert_eq!(world.replica(Leadership::always()).await.who("GET /a").await, "wiki");
}

#[tokio::test]
async fn claims_end_with_their_namespace() {
    let world = three_tenants(World::new().await).await;
    let (api, spec) = (world.api(), json!({"relativeurl": "/a"}));
    for tenant in ["shop", "wiki", "default"] {
        route(&world, tenant, "a", spec.clone()).await;
    }
    world.until_claims_are_stored().await;
    delete_namespace(&world, "shop").await;
    assert_eq!(record(&api, "shop").await, None);

    // One that is deleted while it is no tenant leaves its record behind.
    let delete_unseen = async || {
        world.set_managed("wiki", false).await;
        until(async || world.tenancy.record("wiki").is_none()).await;
        delete_namespace(&world, "wiki").await;
        assert!(record(&api, "wiki").await.is_some());
    };
    delete_unseen().await;
    world.add_tenant("wiki").await;
    world.echo("wiki", "wiki").await;
    assert_eq!(route(&world, "wiki", "a", spec).await.reason, "RouteConflict");
    assert_eq!(world.who("GET /a").await, "default");

    delete_unseen().await;
    prune_claims(&api, SYSTEM_NAMESPACE).await.unwrap();
    assert!(record(&api, "wiki").await.is_none() && record(&api, "default").await.is_some());
}

#[tokio::test]
async fn a_later_route_changes_no_preflight_of_another_tenant() {
    let world = three_tenants(World::new().await).await;
    let cors = json!({"allowOrigins": ["*"]});
    route(&world, "wiki", "own", json!({"prefix": "/own", "methods": ["OPTIONS"]})).await;
    route(&world, "wiki", "closed", json!({"relativeurl": "/closed", "methods": ["PUT"]})).await;
    route(&world, "shop", "a", json!({"relativeurl": "/own/a", "methods": ["PUT"], "corsConfig": cors}))
        .await;
    route(&world, "shop", "b", json!({"relativeurl": "/closed", "corsConfig": cors})).await;
    let preflight = ["Origin: https://a.example", "Access-Control-Request-Method: PUT"];
    assert_eq!(world.echoed("OPTIONS /own/a", &preflight).await.field("x-fission-function-name"), "wiki");
    assert_eq!(world.ask("OPTIONS /closed", &preflight).await.status(), 405);
}

#[tokio::test]
async fn only_owned_hosts_are_exposed() {
    let world = three_tenants(World::new().await).await;
    let verdicts = ExposureVerdicts::of(&world.tenancy.tenant("wiki").unwrap());
    let host_of = |name: &str| verdicts.0.borrow()[name].default_host.clone();
    let parents = json!({"parentRefs": [{"name": "edge"}]});
    let gateway = |hosts: &[&str]| json!({"provider": "gateway", "hostnames": hosts, "gateway": parents});
    for (name, mut spec) in [
        ("ingress", json!({"createingress": true, "ingressconfig": {"host": "a.example", "path": "/"}})),
        ("host", json!({"createingress": true, "host": "a.example"})),
        ("second", json!({"routeConfig": gateway(&["wiki.localhost", "a.example"])})),
        ("wildcard", json!({"routeConfig": gateway(&["*.example"])})),
        ("domain", json!({"routeConfig": gateway(&["*.localhost"])})),
    ] {
        spec["relativeurl"] = format!("/{name}").into();
        let status = route(&world, "wiki", name, spec).await;
        assert_eq!((&*status.reason, status.live, host_of(name)), ("HostNotOwned", true, None), "{name}");
    }
    world.annotate("wiki", "meitner/hosts", "*.example").await;
    until_reason(&world, "wiki", "wildcard", "RouteAdmitted").await;
    assert_eq!([host_of("ingress"), host_of("host")].map(Option::unwrap), ["wiki.localhost", "a.example"]);
    assert_eq!(host_of("domain"), None);
    delete(&world, "wiki", "host").await;
    world.annotate("shop", "meitner/hosts", "a.example").await;
    until(async || host_of("ingress").is_none() && host_of("second").is_none()).await;

    // Losing a path in the shared table does not cost a route its Ingress.
    route(&world, "shop", "a", json!({"relativeurl": "/a"})).await;
    let loser = route(&world, "wiki", "a", json!({"relativeurl": "/a", "createingress": true})).await;
    assert_eq!([loser.reason, host_of("a").unwrap()], ["RouteConflict", "wiki.localhost"]);
}
