//! The web console, in headless Chromium and over plain HTTP.
#![allow(clippy::unwrap_used)]

mod console;

use console::Console;
use meitner_testkit::{Answer, check, eventually, setup};
use serde_json::json;

const GREET: &str = "
from flask import request
def main():
    text = request.get_data(as_text=True)
    print('heard', text, flush=True)
    return request.headers['X-Greeting'] + ' ' + text
";

#[tokio::test]
async fn an_operator_enables_a_tenant_calls_its_function_and_disables_it() {
    let platform = setup!().start().await;
    let shop = platform.namespace("shop").await;
    let runtime = json!({"image": "ghcr.io/fission/python-env"});
    shop.create("Environment", "python", json!({"spec": {"version": 3, "runtime": runtime}})).await;
    shop.declare_function("greet", "python", GREET, json!({})).await;

    Console::start(&platform, &platform.kubeconfig).await.browse("operator", &shop.name).await;

    assert_eq!(shop.call("/greet").await.status, 404);
    shop.until_nothing_runs().await;
    assert_eq!(shop.get("functions/greet").await["metadata"]["name"], "greet");
}

#[tokio::test]
async fn a_function_whose_calls_fail_shows_the_cause_and_the_cure() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    shop.function("pay", "python", "def main(): return 'no funds', 503", "").await;
    assert_eq!(shop.call("/pay").await.status, 503);

    Console::start(&platform, &platform.kubeconfig).await.browse("failing", &shop.name).await;
}

#[tokio::test]
async fn a_tenants_kubeconfig_shows_that_tenant_alone() {
    let platform = setup!().start().await;
    let (shop, bank) = (platform.tenant("shop").await, platform.tenant("bank").await);
    let kubeconfig = platform.cli(&format!("tenant kubeconfig {}", shop.name)).await.ok();
    let console = Console::start(&platform, &platform.setup.write("shop.yaml", kubeconfig)).await;

    console.browse("tenant", &shop.name).await;

    for (method, rest) in [
        ("GET", ""),
        ("PUT", ""),
        ("DELETE", ""),
        ("GET", "/activity"),
        ("GET", "/objects/functions"),
        ("GET", "/functions/pay/logs"),
    ] {
        let answer = console.ask(method, &format!("/api/tenants/{}{rest}", bank.name)).await;
        assert_eq!(answer.status, 403, "{method} {rest}: {}", answer.body);
    }
    platform.cli(&format!("tenant kubeconfig {} --revoke", shop.name)).await.ok();
    let answer = console.ask("GET", "/api/tenants").await;
    assert_eq!(answer.status, 502, "{}", answer.body);
    assert!(answer.body.contains("revoked") && !answer.body.contains("role"), "{}", answer.body);
}

#[tokio::test]
async fn many_tenants_are_paged_and_filtered() {
    let platform = setup!().start().await;
    for number in 0..30 {
        let metadata = json!({"name": format!("t{number:02}"), "labels": {"fission.io/managed": "true"}});
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
        platform.api.create("/api/v1/namespaces", namespace).await;
    }
    Console::start(&platform, &platform.kubeconfig).await.browse("many", "").await;
}

#[tokio::test]
async fn only_the_token_at_a_local_host_gets_anything_and_never_a_secret() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    shop.create("Secret", "key", json!({"data": {"key": "c2VjcmV0"}})).await;
    let console = Console::start(&platform, &platform.kubeconfig).await;
    let tenant = format!("/api/tenants/{}", shop.name);

    for (method, path) in [("GET", "/api/session"), ("GET", "/api/tenants"), ("DELETE", &tenant)] {
        let request = |host| console.request(method, host, path);
        assert_eq!(Answer::of(request("localhost")).await.status, 401);
        assert_eq!(Answer::of(request("localhost").bearer_auth("wrong")).await.status, 401);
        assert_eq!(Answer::of(request("localhost.example").bearer_auth(console.token())).await.status, 403);
    }
    assert_eq!(console.ask("GET", &tenant).await.json()["phase"], "Active");

    for (method, rest, status) in [
        ("GET", "/objects/secrets", 404),
        ("GET", "/objects/secrets/key", 404),
        ("GET", "/objects/functions/..%2Fsecrets", 400),
        ("POST", "/credentials", 404),
    ] {
        assert_eq!(console.ask(method, &format!("{tenant}{rest}")).await.status, status, "{rest}");
    }
    assert_eq!(console.ask("GET", &shop.path("secrets/key")).await.status, 404);

    let page = Answer::of(console.request("GET", "127.0.0.1:1", "/")).await;
    assert!(page.header("content-security-policy").starts_with("default-src 'none'"));
    assert!(!page.ok().contains(console.token()));
}

#[tokio::test]
async fn the_browsers_command_line_holds_only_a_code_that_works_once() {
    let platform = setup!().start().await;
    let (console, line) = Console::open(&platform).await;
    assert!(!line.contains(console.token()), "{line}");
    let code = line.split_once("/#code=").unwrap().1;
    let send = async |method: &str, host: &str, path: &str, secret: &str| {
        Answer::of(console.request(method, host, path).bearer_auth(secret)).await.status
    };
    // None of these uses the code up.
    assert_eq!(send("GET", "localhost", "/api/tenants", code).await, 401);
    assert_eq!(send("POST", "localhost", "/api/sign-in", "wrong").await, 401);
    assert_eq!(send("POST", "localhost.example", "/api/sign-in", code).await, 403);
    assert_eq!(send("POST", "localhost", "/api/sign-in", code).await, 200);
    assert_eq!(send("POST", "localhost", "/api/sign-in", code).await, 401);
}

#[tokio::test]
async fn the_code_signs_in_reloads_and_further_tabs_but_no_second_browser() {
    let platform = setup!().start().await;
    console::install_playwright();
    let (console, line) = Console::open(&platform).await;
    console.browse_at(&line, "code", "default").await;
}

#[tokio::test]
async fn a_server_that_is_gone_is_named_with_the_cure() {
    let platform = setup!().start().await;
    let console = Console::start(&platform, &platform.kubeconfig).await;
    platform.server().kill();

    let answer = async || check(console.ask("GET", "/api/tenants").await, |answer| answer.status == 502);
    assert!(eventually("the console to miss the server", answer).await.body.contains("meitner serve"));
    assert!(platform.cli("console --no-open").await.failed().contains("meitner serve"));
}
