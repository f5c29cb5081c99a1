//! What one tenant's objects and code cannot do to another, or to the server.

use futures::{StreamExt, stream};
use meitner_testkit::setup;
use serde_json::{Value, json};

use crate::{greeter, route, until_reason};

#[tokio::test]
async fn references_cannot_leave_their_namespace() {
    let platform = setup!().start().await;
    let (shop, other) = (greeter(&platform, "shop").await, greeter(&platform, "other").await);
    other.create("Secret", "db", json!({"stringData": {"password": "sesame"}})).await;
    other.create("ConfigMap", "db", json!({"data": {"host": "db"}})).await;
    let (own, theirs) =
        (shop.get("functions/hello").await["spec"].take(), other.get("functions/hello").await);
    let foreign = json!([{"name": "db", "namespace": other.name}]);
    let references = [
        ("secrets", foreign.clone()),
        ("configmaps", foreign),
        ("package", theirs["spec"]["package"].clone()),
        ("environment", theirs["spec"]["environment"].clone()),
    ];
    for (field, reference) in references {
        let mut spec = own.clone();
        spec[field] = reference;
        shop.create("Function", field, json!({"spec": spec})).await;
        let message = until_reason(&shop, &format!("functions/{field}"), "Invalid").await;
        assert!(message.contains("cannot leave their namespace"), "{message}");
        shop.cli(&format!("fn test --name {field}")).await.failed();
    }

    let watch =
        json!({"namespace": other.name, "type": "Pod", "functionref": {"type": "name", "name": "hello"}});
    shop.create("KubernetesWatchTrigger", "watch", json!({"spec": watch})).await;
    let message = until_reason(&shop, "kuberneteswatchtriggers/watch", "InvalidSpec").await;
    assert!(message.contains("cannot leave their namespace"), "{message}");

    let archives = format!("/tenants/{}/archives", other.name);
    let stored = platform.api.control("POST", &archives, b"#!/bin/sh\nprintf private\n").await.json();
    for tenant in [&other, &shop] {
        let package = tenant.get("functions/hello").await["spec"]["package"]["packageref"]["name"].take();
        let code = json!({"type": "url", "url": stored["url"], "literal": null, "checksum": null});
        tenant
            .patch(&format!("packages/{}", package.as_str().unwrap()), json!({"spec": {"deployment": code}}))
            .await;
    }
    other.until_answers("/hello", "private").await;
    shop.until_status("/hello", 500).await;
    until_reason(&shop, "functions/hello", "ArchiveNotFound").await;
}

#[tokio::test]
async fn a_thousand_broken_objects_do_not_stop_a_neighbour() {
    let platform = setup!().start().await;
    let (broken, shop) = (platform.tenant("broken").await, greeter(&platform, "shop").await);
    let load = shop.load("/hello").await;
    let missing = json!({"name": "missing", "namespace": broken.name});
    let source = json!({"type": "literal", "literal": "bm8gemlw"});
    let strategy = json!({"StrategyType": "execution", "ExecutionStrategy": {"ExecutorType": "poolmgr"}});
    let kinds = [
        (
            "Function",
            json!({"environment": missing, "package": {"packageref": missing}, "InvokeStrategy": strategy}),
        ),
        ("Package", json!({"environment": missing, "source": source})),
        ("Environment", json!({"version": 3, "poolsize": 3, "runtime": {"image": "unknown"}})),
        (
            "HTTPTrigger",
            json!({"relativeurl": "/hello", "methods": ["GET"], "functionref": {"type": "name", "name": "missing"}}),
        ),
    ];
    let flood = stream::iter(0..1000).for_each_concurrent(8, async |index| {
        let (kind, spec) = &kinds[index % kinds.len()];
        broken.create(kind, &format!("broken-{index}"), json!({"spec": spec})).await;
    });
    flood.await;

    // Of two routes made in the same second, that of the first namespace by name keeps the shared host.
    let newcomer = greeter(&platform, "young").await;
    assert_eq!(newcomer.call("/hello").await.ok(), newcomer.name);
    route(&shop, "later", "", "/later").await;
    until_reason(&shop, "httptriggers/later", "RouteAdmitted").await;
    assert_eq!(platform.router.get("localhost", "/hello").await.ok(), shop.name);
    until_reason(&broken, "httptriggers/broken-3", "FunctionNotFound").await;
    load.stop_without_failure().await;
}

/// Which of the server's files a function can read.
async fn readable_files(flag: &str) -> Value {
    let platform = setup!().args([flag]).start().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 0).await;
    let data = &platform.setup.data_dir;
    let diary = platform.setup.home().join("diary");
    std::fs::write(&diary, "private").unwrap();
    let through_proc = format!("/proc/{}/root{}", platform.server().pid, platform.kubeconfig.display());
    let files = json!([
        platform.kubeconfig,
        data.join("resources.db"),
        data.join("authority.json"),
        diary,
        through_proc
    ]);
    let source = format!(
        "def reads(path):\n  try: return bool(open(path, 'rb').read(1))\n  except OSError: return False\n\
         def main(): return [reads(path) for path in {files}]"
    );
    shop.function("probe", "python", &source, "").await;
    shop.call("/probe").await.json()
}

#[tokio::test]
async fn a_function_reads_the_servers_files_only_without_the_sandbox() {
    // Only Linux has a sandbox, and it may be denied to an ordinary user.
    let namespaces =
        std::process::Command::new("unshare").args(["--map-root-user", "--mount", "true"]).output();
    if rustix::process::geteuid().is_root() || namespaces.is_ok_and(|trial| trial.status.success()) {
        assert_eq!(readable_files("--require-sandbox").await, json!([false; 5].to_vec()));
    } else {
        eprintln!("The sandbox is NOT tested: this user cannot make namespaces.");
    }
    assert_eq!(readable_files("--no-sandbox").await, json!([true; 5].to_vec()));
}
