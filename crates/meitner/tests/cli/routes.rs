use meitner_testkit::{Answer, setup};

use crate::{answering, has, json, names, python_tenant, refused, warned};

#[tokio::test]
async fn routes_answer_at_once_and_explain_themselves() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    shop.function("hello", "python", &answering("hi"), "").await;
    shop.cli("route create --name id --function hello --url /users/{id:[0-9]+}").await.ok();
    shop.cli("ht create --name api --function hello --prefix api --method get --method POST").await.ok();
    assert_eq!(shop.call("/users/7").await.ok(), "hi");
    assert_eq!(Answer::of(shop.request("POST", "/api/deep")).await.ok(), "hi");
    has(shop.cli("route explain /users/7").await.ok(), "Route id ");
    has(shop.cli("route explain /users/7 --method PUT").await.failed(), "405");
    has(shop.cli("route explain /users/ada").await.failed(), "404");

    shop.cli("route update --name id --url /people/{id}").await.ok();
    assert_eq!((shop.call("/users/7").await.status, shop.call("/people/ada").await.status), (404, 200));
    assert_eq!(json(&shop, "route get --name id").await["spec"]["functionref"]["name"], "hello");
    warned(shop.cli("route create --name early --function later --url /later").await, "later");
    assert_eq!(names(&shop, "route list --function later").await, ["early"]);
}

#[tokio::test]
async fn a_route_that_does_less_than_it_asks_says_so() {
    let platform = setup!().start().await;
    let (shop, blog) = (python_tenant(&platform).await, python_tenant(&platform).await);
    shop.function("hello", "python", &answering("shop"), "").await;
    let before = names(&shop, "route list").await;
    refused(shop.cli("route create --function hello --url /hello --method POST,GET").await, "already exists");
    assert_eq!(names(&shop, "route list").await, before);

    let code = blog.code("python", &answering("blog"));
    blog.cli(&format!("fn create --name hello --env python --code {code} --url /hello")).await.ok();
    let mut warnings = String::new();
    for tenant in [&shop, &blog] {
        let name = names(tenant, "route list").await.remove(0);
        warnings += &tenant.cli(&format!("route update --name {name} --keepprefix")).await.stderr;
    }
    has(warnings, "Another tenant answers");
    assert_eq!(blog.call("/hello").await.ok(), "blog");

    let create = "route create --function hello --name";
    warned(
        shop.cli(&format!("{create} a --url /a --createingress --ingressrule a.example=/a")).await,
        "No Ingress",
    );
    warned(
        shop.cli(&format!("{create} b --url /b --route-provider gateway --gateway edge")).await,
        "HTTPRoute",
    );
    assert_eq!(shop.call("/a").await.ok(), "shop");
    assert_eq!(shop.cli("route update --name a --createingress=false").await.stderr, "");
}

#[tokio::test]
async fn a_token_opens_a_router_that_asks_for_a_login() {
    let setup = setup!().env("AUTH_USERNAME", "ada").env("AUTH_PASSWORD", "sesame");
    let platform = setup.env("JWT_SIGNING_KEY", "a-signing-key-of-at-least-32-bytes").start().await;
    let shop = python_tenant(&platform).await;
    shop.function("hello", "python", &answering("hi"), "").await;
    assert_eq!(shop.call("/hello").await.status, 401);
    assert_eq!(shop.cli("fn test --name hello").await.ok(), "hi");
    refused(platform.cli("token create --username ada --password guess").await, "password");
    let token = platform.cli("token create --username ada --password sesame").await.ok();
    assert_eq!(Answer::of(shop.request("GET", "/hello").bearer_auth(token.trim())).await.ok(), "hi");
}
