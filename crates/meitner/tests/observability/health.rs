//! What does not work does not look healthy, and every cure runs with a tenant's own kubeconfig.

use meitner_control_api::{Health, Link};
use meitner_testkit::{Latch, Output, Tenant, check, eventually, setup};
use serde_json::{Value, json};

use crate::HELLO;

/// Waits for an object's condition to have this reason, and gives its message.
async fn condition(tenant: &Tenant<'_>, object: &str, type_: &str, reason: &str) -> String {
    eventually(&format!("{object} to have {type_} for {reason}"), async || {
        let conditions = tenant.get(object).await["status"]["conditions"].take();
        let is_it = |it: &&Value| it["type"] == type_ && it["reason"] == reason;
        let found = conditions.as_array().into_iter().flatten().find(is_it);
        found.map(|it| it["message"].as_str().unwrap().to_owned()).ok_or_else(|| conditions.to_string())
    })
    .await
}

async fn ready(tenant: &Tenant<'_>, function: &str, reason: &str) -> String {
    condition(tenant, &format!("functions/{function}"), "Ready", reason).await
}

/// The link of this kind in what `fn describe` and the console show.
async fn link(tenant: &Tenant<'_>, function: &str, kind: &str) -> Link {
    let output = tenant.cli(&format!("fn describe --name {function} -o json")).await;
    let links: Vec<Link> = serde_json::from_str(&output.stdout).unwrap();
    links.into_iter().find(|link| link.kind == kind).unwrap()
}

#[track_caller]
fn says(output: &Output, words: &str) {
    assert!(output.stdout.contains(words) || output.stderr.contains(words), "no {words:?} in {output:?}");
}

async fn shows_everywhere(tenant: &Tenant<'_>, function: &str, words: &str) {
    says(&tenant.cli("fn list").await, words);
    says(&tenant.cli(&format!("fn describe --name {function}")).await, words);
    // A traceback may arrive after the note, and fill the default number of lines.
    says(&tenant.cli(&format!("fn logs --name {function} --recordcount 200")).await, words);
}

/// Runs a printed command as the tenant's user.
async fn follow(tenant: &Tenant<'_>, cure: &str) {
    assert!(cure.contains(&format!("-n {}", tenant.name)), "{cure}");
    let kubeconfig = tenant.cli("tenant kubeconfig").await.ok();
    let kubeconfig = tenant.platform.setup.write("user.kubeconfig", kubeconfig);
    let words: Vec<_> = cure.strip_prefix("meitner ").unwrap().split(' ').collect();
    tenant.platform.cli_as(&kubeconfig, &words).await.ok();
}

#[tokio::test]
async fn an_exit_shows_with_its_status_or_signal() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    for (name, end, words) in [
        ("exits", "os._exit(3)", "exited with code 3"),
        ("faults", "ctypes.string_at(0)", "signal 11 (SIGSEGV)"),
    ] {
        shop.function(name, "python", &format!("import ctypes, os\ndef main(): {end}"), "").await;
        says(&shop.cli(&format!("fn test --name {name}")).await, words);
        ready(&shop, name, "Crashed").await;
        shows_everywhere(&shop, name, words).await;
        let cure = link(&shop, name, "instance").await.cure.unwrap();
        follow(&shop, &cure.replace("FILE", &shop.code("python", HELLO))).await;
        ready(&shop, name, "Available").await;
    }
}

#[tokio::test]
async fn a_kill_for_memory_names_the_limit_and_the_flag_that_raises_it() {
    let platform = setup!().start().await;
    if platform.log().contains("cgroups") || platform.log().contains("without a sandbox") {
        return eprintln!("skipped: nothing is killed for memory here");
    }
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    shop.cli("env update --name python --maxmemory 100").await.ok();
    shop.function("greedy", "python", "def main(): return str(len(b'x' * (120 << 20)))", "").await;
    says(&shop.cli("fn test --name greedy").await, "limit of 100 MiB");
    ready(&shop, "greedy", "OutOfMemory").await;
    shows_everywhere(&shop, "greedy", "limit of 100 MiB").await;
    shows_everywhere(&shop, "greedy", "--maxmemory 200").await;
    follow(&shop, &link(&shop, "greedy", "instance").await.cure.unwrap()).await;
    ready(&shop, "greedy", "Available").await;
    shop.call("/greedy").await.ok();
}

#[tokio::test]
async fn a_slow_import_shows_as_loading() {
    let platform = setup!().start().await;
    let (shop, latch) = (platform.tenant("shop").await, Latch::new().await);
    shop.environment("python", 0).await;
    let code = format!("import subprocess\nsubprocess.run({:?}, shell=True)\n{HELLO}", latch.script());
    let create = format!("fn create --name slow --env python --code {}", shop.code("python", &code));
    let (created, ()) = tokio::join!(shop.cli(&create), async {
        let _held = latch.reached().await;
        let first = ready(&shop, "slow", "Loading").await;
        shows_everywhere(&shop, "slow", "has been loading for").await;
        assert_eq!(link(&shop, "slow", "instance").await.health, Health::Notice);
        eventually("the time to advance", async || {
            check(ready(&shop, "slow", "Loading").await, |it| *it != first)
        })
        .await;
    });
    says(&created, "has been loading for");
    assert!(created.is_ok(), "{created:?}");
    ready(&shop, "slow", "Available").await;
}

#[tokio::test]
async fn a_queued_build_says_why() {
    let platform = setup!().start().await;
    let (shop, latch) = (platform.tenant("shop").await, Latch::new().await);
    let limit = json!({"metadata": {"annotations": {"meitner/max-builds": "1"}}});
    platform.api.patch(&format!("/api/v1/namespaces/{}", shop.name), limit).await;
    shop.environment("binary", 0).await;
    latch.package(&shop, "first").await;
    let _held = latch.reached().await;

    platform.setup.write("src.zip", meitner_testkit::zip(&[("build.sh", b"#!/bin/sh\n")]));
    let printed = platform.setup.work_dir().join("printed");
    let mut create = platform.command(&platform.setup.binary);
    create
        .args(["fn", "create", "--name", "second", "--env", "binary", "--src", "src.zip", "-n", &shop.name]);
    let mut create = tokio::process::Command::from(create);
    create.stdout(std::process::Stdio::null());
    let _create = create.stderr(std::fs::File::create(&printed).unwrap()).kill_on_drop(true).spawn().unwrap();
    eventually("fn create to say why it waits", async || {
        check(std::fs::read_to_string(&printed).unwrap(), |it| it.contains("meitner/max-builds"))
    })
    .await;
    eventually("the function to say so too", async || {
        check(ready(&shop, "second", "BuildPending").await, |it| it.contains("queued"))
    })
    .await;
    shows_everywhere(&shop, "second", "meitner/max-builds").await;
    says(&shop.cli("fn test --name second").await, "meitner/max-builds");
}

#[tokio::test]
async fn ready_follows_recent_calls() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    let code = "from flask import request\ndef main(): return request.args['word'] + str(1 // int(request.args['by']))";
    shop.function("divide", "python", code, "").await;
    let fail = async |count| {
        for _ in 0..count {
            assert_eq!(shop.call("/divide?word=a&by=0").await.status, 500);
        }
    };
    fail(1).await;
    ready(&shop, "divide", "CallsFailing").await;
    shows_everywhere(&shop, "divide", "status 500").await;
    let instance = link(&shop, "divide", "instance").await;
    assert_eq!(instance.health, Health::Broken);
    follow(&shop, &instance.cure.unwrap()).await;

    let version = async || shop.get("functions/divide").await["metadata"]["resourceVersion"].take();
    let before = version().await;
    fail(20).await;
    assert_eq!(version().await, before, "calls write nothing");

    shop.cli("fn update --name divide --idletimeout 300").await.ok();
    assert_eq!(shop.call("/divide?word=a&by=1").await.ok(), "a1");
    ready(&shop, "divide", "Available").await;
    fail(3).await;
    ready(&shop, "divide", "CallsFailing").await;
    shop.cli(&format!("fn update --name divide --code {}", shop.code("python", HELLO))).await.ok();
    ready(&shop, "divide", "Available").await;
}

#[tokio::test]
async fn a_failure_outlasts_a_restart_and_the_tenants_removal() {
    let mut platform = setup!().start().await;
    let name = platform.tenant("shop").await.name.clone();
    let cases = [("typo", "def main(:\n", "LoadFailed"), ("raises", "def main(): 1 / 0", "CallsFailing")];
    platform.existing(&name).environment("python", 0).await;
    for (function, code, reason) in cases {
        let shop = platform.existing(&name);
        shop.declare_function(function, "python", code, json!({})).await;
        shop.until_status(&format!("/{function}"), 500).await;
        ready(&shop, function, reason).await;
    }
    let still_broken = async |shop: Tenant<'_>| {
        shop.cli("tenant enable").await.ok();
        for (function, _, reason) in cases {
            let instance = link(&shop, function, "instance").await;
            assert_eq!(instance.health, Health::Broken, "{instance:?}");
            ready(&shop, function, reason).await;
        }
    };
    platform.restart().await;
    still_broken(platform.existing(&name)).await;
    let shop = platform.existing(&name);
    shop.cli("tenant disable").await.ok();
    still_broken(platform.existing(&name)).await;

    shop.cli("tenant disable").await.ok();
    shop.cli(&format!("pkg update --name typo --code {}", shop.code("python", HELLO))).await;
    shop.cli("tenant enable").await.ok();
    ready(&shop, "typo", "Available").await;
}

#[tokio::test]
async fn fields_that_one_machine_ignores_are_named() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    shop.function("reads", "python", "def main(): return open('/data/x').read()", "").await;
    condition(&shop, "environments/python", "FieldsHonored", "AllFieldsHonored").await;

    let main = json!({"name": "python", "env": [{"name": "A", "value": "1"}], "resources": {},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let podspec = json!({"volumes": [{"name": "data", "emptyDir": {}}], "ofTomorrow": 1,
        "containers": [main, {"name": "proxy", "image": "example.test/proxy"}]});
    let spec = json!({"runtime": {"podspec": podspec}, "resources": {"requests": {"cpu": "1"}},
        "builder": {"container": {"workingDir": "/w"}}});
    shop.patch("environments/python", json!({"spec": spec})).await;
    let message = condition(&shop, "environments/python", "FieldsHonored", "FieldIgnored").await;
    for field in [
        "podspec.volumes",
        "containers[0].volumeMounts",
        "containers[1]",
        "ofTomorrow",
        "resources.requests",
        "workingDir",
    ] {
        assert!(message.contains(field), "no {field} in {message}");
    }
    assert!(!message.contains("[0].env") && !message.contains("[0].resources"), "{message}");
    condition(&shop, "functions/reads", "FieldsHonored", "FieldIgnored").await;
    shows_everywhere(&shop, "reads", "podspec.volumes").await;
    says(&shop.cli("fn test --name reads").await, "podspec.volumes");

    shop.environment("binary", 0).await;
    shop.function("sized", "binary", "#!/bin/sh\n", "--executortype newdeploy --minmemory 64").await;
    let message = condition(&shop, "functions/sized", "FieldsHonored", "FieldIgnored").await;
    assert!(message.contains("spec.resources.requests") && !message.contains("Invoke"), "{message}");
}

#[tokio::test]
async fn a_tenants_user_is_sent_to_the_operator_for_what_only_they_may_do() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    let closed = json!({"metadata": {"annotations": {"meitner/max-instances": "0"}}});
    platform.api.patch(&format!("/api/v1/namespaces/{}", shop.name), closed).await;
    let kubeconfig = platform.setup.write("user.kubeconfig", shop.cli("tenant kubeconfig").await.ok());
    let described = eventually("the limit to show", async || {
        let output = platform.cli_as(&kubeconfig, &["fn", "describe", "--name", "any"]).await;
        check(output, |it| it.stdout.contains("max-instances"))
    });
    says(&described.await, "ask the operator");
    says(&platform.namespace("stranger").await.cli("fn describe --name any").await, "operator");
}
