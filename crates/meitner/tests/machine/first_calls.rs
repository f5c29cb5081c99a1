//! The first call to a new instance, however it came about. No call here is tried twice.

use meitner_testkit::{Answer, Tenant, check, eventually, setup};

#[tokio::test]
async fn python() {
    every_way_to_a_new_instance("python").await;
}

#[tokio::test]
async fn python_fastapi() {
    every_way_to_a_new_instance("python-fastapi").await;
}

#[tokio::test]
async fn node() {
    every_way_to_a_new_instance("node").await;
}

#[tokio::test]
async fn go() {
    every_way_to_a_new_instance("go").await;
}

#[tokio::test]
async fn binary() {
    every_way_to_a_new_instance("binary").await;
}

async fn every_way_to_a_new_instance(language: &str) {
    let platform = setup!().start().await;
    let tenant = platform.tenant("first").await;
    tenant.environment(language, 1).await;
    let code = tenant.answering(language, "one");
    tenant.cli(&format!("pkg create --name code --env {language} {code}")).await.ok();
    let create = async |name: &str, flags: &str| {
        tenant
            .cli(&format!("fn create --name {name} --pkg code --url /{name} --method POST {flags}"))
            .await
            .ok();
    };

    for (name, flags) in [
        ("pool", ""),
        ("newdeploy", "--executortype newdeploy --minscale 1"),
        ("from-zero", "--executortype newdeploy --minscale 0"),
        ("once", "--onceonly"),
        ("idle", "--idletimeout 1"),
    ] {
        create(name, flags).await;
        answers(&tenant, name, "one").await;
    }
    answers(&tenant, "once", "one").await;
    eventually("the idle instance to go", async || {
        check(tenant.cli("fn pods --name idle").await.ok(), |pods| !pods.contains(&format!("{language}-")))
    })
    .await;
    answers(&tenant, "idle", "one").await;

    tenant.cli(&format!("fn update --name pool --force {}", tenant.answering(language, "two"))).await.ok();
    answers(&tenant, "pool", "two").await;

    platform.cli(&format!("tenant disable {}", tenant.name)).await.ok();
    tenant.until_nothing_runs().await;
    platform.cli(&format!("tenant enable {}", tenant.name)).await.ok();
    for name in ["pool", "newdeploy", "from-zero", "once"] {
        answers(&tenant, name, "two").await;
    }

    tenant.cli(&format!("env update --name {language} --poolsize 0")).await.ok();
    let has_no_pool = |pods: &String| !pods.to_lowercase().contains("warm");
    eventually("the pool to go", async || {
        check(tenant.cli(&format!("env pods --name {language}")).await.ok(), has_no_pool)
    })
    .await;
    create("no-pool", "").await;
    answers(&tenant, "no-pool", "two").await;
}

/// A POST, because the router may send a GET again.
async fn answers(tenant: &Tenant<'_>, function: &str, text: &str) {
    let answer = Answer::of(tenant.request("POST", &format!("/{function}")).body("x")).await;
    assert_eq!((answer.status, &*answer.body), (200, text), "the first call to {function}");
}
