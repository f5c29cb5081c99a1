//! What keeps tenants that do not trust each other apart. The test cluster enforces no NetworkPolicy, so
//! policies are only read back: nothing is sent to the addresses in them.

use futures::join;
use meitner_testkit::{Answer, Tenant, check, eventually, path};
use serde_json::{Value, json};

use crate::{
    chart::{self, Release},
    support::{PYTHON, declare_hello, footprint},
};

async fn until_egress_rules(tenant: &Tenant<'_>, wanted: impl Fn(&str) -> bool) {
    eventually("the NetworkPolicy to follow", async || {
        let rules = tenant.get("networkpolicies/meitner").await["spec"]["egress"].to_string();
        check(rules, |rules| wanted(rules))
    })
    .await;
}

async fn until_reason(tenant: &Tenant<'_>, resource: &str, reason: &str) {
    eventually(&format!("{resource} to be {reason}"), async || {
        let conditions = tenant.get(resource).await["status"]["conditions"].take();
        check(conditions, |all| all.as_array().into_iter().flatten().any(|it| it["reason"] == reason))
    })
    .await;
}

#[tokio::test]
async fn the_network_policy_follows_the_grants() {
    let platform = &Release::shared().await;
    let shop = platform.tenant("egress").await;
    let default = shop.get("networkpolicies/meitner").await["spec"]["egress"].to_string();
    assert!(default.contains("169.254.0.0/16") && default.contains("fd00:ec2::/32"), "{default}");

    let grants = "10.0.0.5:5432,[2001:db8::1]:443,10.1.2.3/16,::ffff:10.2.0.0/112,db.example:5432";
    shop.cli(&format!("tenant set --egress none,{grants}")).await.ok();
    let opened = ["10.0.0.5/32", "2001:db8::1/128", "10.1.0.0/16"];
    until_egress_rules(&shop, |rules| !rules.contains("/0") && opened.iter().all(|it| rules.contains(it)))
        .await;
    assert!(shop.cli("tenant status").await.ok().contains("db.example:5432 is not opened"));

    shop.cli("tenant set --egress default").await.ok();
    until_egress_rules(&shop, |rules| rules == default).await;
}

#[tokio::test]
async fn a_leak_ends_at_the_default_limit_and_a_tenants_limit_is_a_quota() {
    let platform = &Release::shared().await;
    let shop = platform.tenant("memory").await;
    shop.environment("python", 0).await;
    shop.function("leak", "python", "def main(): return str(len(b'x' * (1100 << 20)))", "--onceonly").await;
    assert!(shop.first_answer("/leak").await.status >= 500);

    let refusal = shop.cli("tenant set --max-memory 512Mi").await.failed();
    let cure: Vec<_> = refusal.split('`').nth(1).unwrap().split(' ').collect();
    platform.run(cure[0], &cure[1..]).await.ok();
    eventually("the quota to hold", async || {
        check(shop.get("resourcequotas/max-memory").await, |quota| !quota["status"]["used"].is_null())
    })
    .await;
    let refusal = shop.cli("env update --name python --poolsize 1").await.failed();
    assert!(refusal.contains("exceeded quota: max-memory"), "{refusal}");

    let annotated = json!({"metadata": {"annotations": {"meitner/max-cpu": "1.5"}}});
    platform.api.patch(&format!("/api/v1/namespaces/{}", shop.name), annotated).await;
    eventually("the status to name the cure", async || {
        check(shop.cli("tenant status").await.ok(), |status| status.contains("--hard=limits.cpu=1500m"))
    })
    .await;
    shop.cli("tenant set --max-cpu unlimited").await.ok();
}

#[tokio::test]
async fn an_ingress_gets_only_a_host_that_its_tenant_owns() {
    let platform = &Release::shared().await;
    let shop = platform.tenant("ingress").await;
    shop.environment("python", 0).await;
    shop.declare_function("hello", "python", "", json!({})).await;
    let host = format!("{}.example", shop.name);
    let exposed = json!({"createingress": true, "ingressconfig": {"host": host, "path": "/hello"}});
    shop.patch("httptriggers/hello", json!({"spec": exposed})).await;
    until_reason(&shop, "httptriggers/hello", "RouteNotAdmitted").await;
    let has_ingress = |made: &Vec<String>| made.iter().any(|it| it.starts_with("ingresses/"));
    assert!(!has_ingress(&footprint(&shop).await));

    shop.cli(&format!("tenant set --hosts {host}")).await.ok();
    eventually("the Ingress", async || check(footprint(&shop).await, has_ingress)).await;
    shop.cli("tenant set --hosts default").await.ok();
    eventually("the Ingress to go", async || check(footprint(&shop).await, |made| !has_ingress(made))).await;
}

#[tokio::test]
async fn a_namespace_with_a_new_uid_gets_its_archives_by_the_operators_command() {
    let platform = &Release::shared().await;
    let shop = platform.tenant("restored").await;
    let code = "def main(): return 'back'\n#".to_owned() + &"x".repeat(300 << 10);
    shop.environment("python", 0).await;
    shop.function("hello", "python", &code, "").await;
    let kinds = "environments,packages,functions,httptriggers";
    let mut backup: Value = serde_json::from_str(
        &platform.run("kubectl", &["get", kinds, "-n", &shop.name, "-o", "json"]).await.ok(),
    )
    .unwrap();
    for object in backup["items"].as_array_mut().unwrap() {
        object["metadata"] = json!({"name": object["metadata"]["name"], "namespace": shop.name});
    }
    let backup = platform.setup.write("backup.json", backup.to_string());
    platform.run("kubectl", &["delete", "namespace", &shop.name]).await.ok();

    platform.cli(&format!("tenant enable {}", shop.name)).await.ok();
    platform.run("kubectl", &["create", "-f", backup.to_str().unwrap()]).await.ok();
    assert_eq!(shop.first_answer("/hello").await.status, 500);
    assert!(platform.cli("archive orphans").await.ok().contains(&shop.name));
    shop.cli("archive attach").await.ok();
    shop.until_answers_after("/hello", &[500], "back").await;
}

#[tokio::test]
async fn an_upgrade_keeps_claims_and_applies_the_values_that_trust_more() {
    const CALLER: &str = "from flask import request\ndef main(): return request.headers['X-Forwarded-For']";
    let platform = &Release::exclusive("cluster").await;
    let (older, owner) = join!(platform.tenant("older"), platform.tenant("owner"));
    declare_hello(&older, json!({"image": PYTHON})).await;
    older.until_routed("/hello", true).await;
    let shared = format!("/{}", owner.name);
    owner.environment("python", 0).await;
    owner.function(&owner.name, "python", CALLER, "").await;
    let claims = path("meitner", &format!("configmaps/route-claims-{}", owner.name));
    eventually("the claim to be stored", async || check(platform.api.find(&claims).await, Option::is_some))
        .await;
    older.patch("httptriggers/hello", json!({"spec": {"relativeurl": shared}})).await;
    until_reason(&older, "httptriggers/hello", "RouteConflict").await;
    let caller = async || {
        let request = platform.router.request("GET", "localhost", &shared).header("connection", "close");
        Answer::of(request.header("x-forwarded-for", "203.0.113.7")).await.ok()
    };
    let seen = caller().await;
    assert!(!seen.contains("203.0.113.7") && !seen.contains("poolmgr"), "{seen}");

    chart::set(&platform.setup, "trustedProxies={0.0.0.0/0,::/0},allowMetadata=true").await;
    chart::until_settled(platform).await;
    let (seen, policy) = (caller().await, owner.get("networkpolicies/meitner").await);
    chart::set(&platform.setup, "trustedProxies=null,allowMetadata=false").await;
    chart::until_settled(platform).await;
    assert!(seen.starts_with("203.0.113.7, "), "{seen}");
    assert!(!policy["spec"].to_string().contains("169.254"), "{policy}");
}
