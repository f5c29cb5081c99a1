use http::HeaderMap;
use meitner_local_apiserver::Identity;
use serde_json::{Value, json};

use crate::support::*;

const REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

/// Every verb on every kind that discovery names, aimed at `namespace` and at the whole server.
async fn routes(admin: &Api, namespace: &str) -> Vec<(&'static str, String)> {
    let mut routes = Vec::new();
    for prefix in ["/api/v1", "/apis/fission.io/v1"] {
        for resource in admin.get(prefix).await.ok()["resources"].as_array().unwrap() {
            let name = resource["name"].as_str().unwrap();
            let (plural, suffix) =
                name.strip_suffix("/status").map_or((name, ""), |plural| (plural, "/status"));
            let scope = if resource["namespaced"] == true {
                format!("/namespaces/{namespace}")
            } else {
                String::new()
            };
            let collection = format!("{prefix}{scope}/{plural}");
            let object = format!("{collection}/{namespace}{suffix}");
            routes.push(("GET", format!("{prefix}/{plural}")));
            routes.push((
                "GET",
                format!("{prefix}/{plural}?watch=true&fieldSelector=metadata.name%3D{namespace}"),
            ));
            for verb in resource["verbs"].as_array().unwrap() {
                routes.push(match verb.as_str().unwrap() {
                    "get" => ("GET", object.clone()),
                    "list" => ("GET", collection.clone()),
                    "watch" => ("GET", format!("{collection}?watch=true")),
                    "create" => ("POST", collection.clone()),
                    "update" => ("PUT", object.clone()),
                    "patch" => ("PATCH", object.clone()),
                    "delete" => ("DELETE", object.clone()),
                    "deletecollection" => ("DELETE", collection.clone()),
                    other => panic!("add a route for the verb {other}"),
                });
            }
        }
    }
    routes
}

#[tokio::test]
async fn every_route_refuses_another_tenant_and_a_caller_without_a_token() {
    let server = Server::start();
    server.tenant("shop").await;
    let kubeconfig = server.tenant("rival").await;
    let rival = Api::connect(&kubeconfig).await;
    let guesser = Api::connect(&kubeconfig.replace(token(&kubeconfig), "guess")).await;
    let nobody = Api(kube::Client::new(server.apiserver.router(), "default"));
    let routes = routes(&server.admin, "shop").await;
    assert!(routes.len() > 150);
    for (method, path) in &routes {
        for (api, code) in [(&rival, 403), (&guesser, 401), (&nobody, 401)] {
            assert_eq!(api.call(method, path, JSON, &Value::Null).await.code, code, "{method} {path}");
        }
    }
    for path in [
        "/version",
        "/healthz",
        "/api",
        "/apis",
        "/api/v1",
        "/apis/fission.io/v1",
        "/openapi/v2",
        "/openapi/v3",
    ] {
        nobody.get(path).await.refused(401, "Unauthorized");
        rival.get(path).await.ok();
    }
    nobody.post(REVIEWS, &json!({})).await.refused(401, "Unauthorized");
}

#[tokio::test]
async fn a_tenant_uses_its_namespace_and_only_reads_the_namespace_itself() {
    let server = Server::start();
    let kubeconfig = server.tenant("shop").await;
    let (shop, own) = (Api::connect(&kubeconfig).await, "/api/v1/namespaces/shop");
    shop.post("/apis/fission.io/v1/namespaces/shop/environments", &environment("a")).await.ok();
    let smuggled = json!({"metadata": {"name": "a", "namespace": "default"}});
    shop.post(&format!("{own}/secrets"), &smuggled).await.refused(400, "BadRequest");
    let namespace = shop.get(own).await.ok();
    assert_eq!(shop.names(&format!("{NAMESPACES}?fieldSelector=metadata.name%3Dshop")).await, ["shop"]);
    shop.get(&format!("{NAMESPACES}?fieldSelector=metadata.name!%3Dshop")).await.refused(403, "Forbidden");
    shop.put(own, &namespace).await.refused(403, "Forbidden");
    shop.merge(own, json!({})).await.refused(403, "Forbidden");
    shop.delete(own).await.refused(403, "Forbidden");
    for (namespace, allowed) in [("shop", true), ("default", false), ("", false)] {
        let attributes = json!({"namespace": namespace, "verb": "get", "resource": "secrets"});
        let review = shop.post(REVIEWS, &json!({"spec": {"resourceAttributes": attributes}})).await.ok();
        assert_eq!(review["status"]["allowed"], allowed);
    }
    let admin = std::fs::read_to_string(&server.kubeconfig).unwrap();
    let identities =
        [bearer(&admin), bearer(&kubeconfig), HeaderMap::new()].map(|h| server.apiserver.authenticate(&h));
    assert_eq!(identities, [Some(Identity::Admin), Some(Identity::Tenant("shop".into())), None]);
}

#[tokio::test]
async fn revoking_ends_one_tenants_tokens_and_watches() {
    let server = Server::start();
    let (kubeconfig, neighbour) = (server.tenant("shop").await, server.tenant("blog").await);
    let (shop, secrets) = (Api::connect(&kubeconfig).await, "/api/v1/namespaces/shop/secrets");
    let mut events = shop.watch(secrets, "").await;
    let revoked = server.apiserver.revoked(&bearer(&kubeconfig));
    assert_eq!(server.apiserver.revoke("shop", None).await.unwrap(), 1);
    server.admin.post(secrets, &named("later")).await.ok();
    assert_eq!(events.next().await.unwrap()["object"]["code"], 401);
    assert_eq!(events.next().await, None);
    tokio::time::timeout(TIMEOUT, revoked).await.unwrap();
    Api::connect(&issue(&server.apiserver, "shop").await).await.get(secrets).await.ok();
    shop.get(secrets).await.refused(401, "Unauthorized");
    assert!(server.apiserver.authenticate(&bearer(&neighbour)).is_some());
}

#[tokio::test]
async fn a_token_does_not_pass_to_a_new_namespace_of_the_same_name() {
    let server = Server::start();
    let old = Api::connect(&server.tenant("shop").await).await;
    server.admin.delete("/api/v1/namespaces/shop").await.ok();
    assert_eq!(server.apiserver.issue("shop", &Default::default()).await.err().unwrap().code, 404);
    server.tenant("shop").await;
    old.get("/api/v1/namespaces/shop/secrets").await.refused(401, "Unauthorized");
}

#[tokio::test]
async fn a_tenants_watches_are_bounded_and_end_at_shutdown() {
    let server = Server::start();
    let shop = Api::connect(&server.tenant("shop").await).await;
    let secrets = "/api/v1/namespaces/shop/secrets";
    let mut watches = Vec::new();
    for _ in 0..128 {
        watches.push(shop.watch(secrets, "").await);
    }
    shop.get(&format!("{secrets}?watch=true")).await.refused(429, "TooManyRequests");
    shop.get(secrets).await.ok();
    server.apiserver.end_network_watches();
    for mut watch in watches {
        assert_eq!(watch.next().await, None);
    }
}
