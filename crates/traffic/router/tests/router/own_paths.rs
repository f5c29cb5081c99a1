//! What the router answers itself.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use meitner_router::{Authentication, Handler, Settings};
use serde_json::json;

use crate::world::World;

#[tokio::test]
async fn no_route_takes_the_built_in_paths() {
    let handler: Handler =
        Arc::new(|_| Box::pin(async { http::Response::new(Bytes::from("handled").into()) }));
    let world = World::with(Settings::default(), Duration::ZERO, |public| {
        public.archives = Some(handler);
        public.is_ready = Arc::new(|| false);
    })
    .await;
    assert_eq!(world.ask("GET /", &[]).await.status(), 200);
    world.echo("shop", "f").await;
    world.route("shop", "f", json!({"relativeurl": "/{all:.*}"})).await;
    assert_eq!(world.ask("GET shop.localhost/router-healthz", &[]).await.body, "ok\n");
    assert!(world.ask("GET shop.localhost/_version", &[]).await.json()["Build"]["Version"].is_string());
    assert_eq!(
        [
            world.who("GET shop.localhost/readyz").await,
            world.who("GET shop.localhost/fission-function/shop/f").await
        ],
        ["503", "404"]
    );
    assert_eq!(
        world
            .ask("GET shop.localhost/fission-function/shop/f", &["X-Fission-Auth-Signature: 00"])
            .await
            .status(),
        404
    );
    let archive = json!({"relativeurl": "/v1/archive", "functionref": {"type": "name", "name": "f"}});
    world.route("shop", "archive", archive).await;
    assert_eq!(world.ask("GET /v1/archive?id=1", &[]).await.body, "handled");
    assert_eq!(
        [world.who("GET shop.localhost/").await, world.who("GET shop.localhost/v1/archive").await],
        ["f", "f"]
    );
}

#[tokio::test]
async fn with_authentication_only_login_and_health_are_open() {
    let authentication = Arc::new(Authentication::new("admin", "secret", b"key").unwrap());
    let world =
        World::with(Settings::default(), Duration::ZERO, |it| it.authentication = Some(authentication)).await;
    world.echo("shop", "f").await;
    world.route("shop", "f", json!({"relativeurl": "/f"})).await;
    for (path, status) in
        [("/f", 401), ("/none", 401), ("/_version", 401), ("/readyz", 200), ("/router-healthz", 200)]
    {
        assert_eq!(world.ask(&format!("GET {path}"), &[]).await.status(), status, "{path}");
    }
    let log_in = async |content: &str| {
        world
            .start("POST /auth/login", &[&format!("Content-Length: {}", content.len())], content)
            .await
            .message()
            .await
    };
    assert_eq!(log_in("{").await.status(), 400);
    assert_eq!(log_in(r#"{"username":"admin","password":"wrong"}"#).await.status(), 401);
    let granted = log_in(r#"{"username":"admin","password":"secret"}"#).await;
    assert_eq!(granted.status(), 201);
    let bearer = format!("Authorization: Bearer {}", granted.json()["accesstoken"].as_str().unwrap());
    assert_eq!(world.ask("GET /f", &[&bearer]).await.status(), 200);
}

#[tokio::test]
async fn cors_follows_the_route_that_the_real_request_would_take() {
    let world = World::new().await;
    for (name, method, origin) in [("read", "GET", "*"), ("write", "POST", "https://a.example")] {
        world.echo("shop", name).await;
        let cors = json!({"allowOrigins": [origin], "exposeHeaders": ["X-Total"], "maxAge": "10m"});
        let spec = json!({"relativeurl": "/f", "methods": [method], "corsConfig": cors});
        assert!(world.route("shop", name, spec).await.admitted);
    }
    let (listed, other, post) =
        ("Origin: https://a.example", "Origin: https://b.example", "Access-Control-Request-Method: POST");
    let preflight = world.ask("OPTIONS /f", &[listed, post]).await;
    let fields = ["allow-origin", "allow-methods", "max-age"]
        .map(|name| preflight.field(&format!("access-control-{name}")));
    assert_eq!((preflight.status(), fields.join(" ")), (204, "https://a.example POST 600".into()));
    assert_eq!(world.ask("OPTIONS /f", &[other, post]).await.status(), 403);
    let unlisted = world.ask("POST /f", &[other]).await;
    assert_eq!((unlisted.status(), unlisted.field("access-control-allow-origin")), (200, String::new()));
    let open = world.ask("GET /f", &[other]).await;
    let fields =
        ["access-control-allow-origin", "access-control-expose-headers", "vary"].map(|name| open.field(name));
    assert_eq!(fields, ["*", "X-Total", ""]);
}
