use std::{fs, process::Stdio};

use meitner_testkit::{Tenant, check, eventually, setup};
use serde_json::Value;

use crate::{answering, has, json, names, refused, warned};

const APP: &str = "\
kind: DeploymentConfig
name: app
uid: app-1
---
kind: ArchiveUploadSpec
name: code
include: [app/*]
exclude: ['*.log']
---
apiVersion: fission.io/v1
kind: Environment
metadata: {name: python}
spec: {version: 3, poolsize: 0, runtime: {image: ghcr.io/fission/python-env}}
---
apiVersion: fission.io/v1
kind: Package
metadata: {name: app}
spec:
  environment: {name: python}
  deployment: {type: url, url: 'archive://code'}
---
apiVersion: fission.io/v1
kind: Function
metadata: {name: app}
spec:
  environment: {name: python}
  package: {functionName: app.main, packageref: {name: app}}
  InvokeStrategy: {StrategyType: execution, ExecutionStrategy: {ExecutorType: poolmgr}}
---
apiVersion: fission.io/v1
kind: HTTPTrigger
metadata: {name: app}
spec: {relativeurl: /app, methods: [GET], functionref: {type: name, name: app}}
";

fn write_app(tenant: &Tenant<'_>) {
    let setup = &tenant.platform.setup;
    setup.write("specs/app.yaml", APP);
    setup.write("app/app.py", answering("one"));
    setup.write("app/notes.txt", "");
}

/// Each owned object's name and generation.
async fn generations(tenant: &Tenant<'_>) -> Vec<(Value, Value)> {
    let owned = json(tenant, "spec list").await;
    let of = |object: &Value| (object["metadata"]["name"].clone(), object["metadata"]["generation"].clone());
    owned.as_array().unwrap().iter().map(of).collect()
}

#[tokio::test]
async fn a_folder_is_written_applied_changed_and_destroyed() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    platform.setup.write("form/form.py", answering("one"));
    platform.setup.write("form/other.py", "");
    for line in [
        "spec init --deployid calc",
        "env create --spec --name python --image python-env --builder python-builder --poolsize 0",
        "function create --spec --name form --env python --src form/* --entrypoint form.main",
        "route create --spec --name form --method GET --url /form --function form",
        "tt create --spec --name yearly --function form --cron @yearly",
        "watch create --spec --name pods --function form",
        "spec validate",
    ] {
        platform.cli(line).await.ok();
    }
    refused(platform.cli("spec init").await, "exists");
    has(shop.cli("spec apply --dry-run").await.ok(), "1 function would be created: form");
    assert!(generations(&shop).await.is_empty());
    has(shop.cli("spec apply --wait").await.ok(), "1 function created: form");
    assert_eq!(shop.call("/form").await.ok(), "one");
    assert_eq!(json(&shop, "watch get --name pods").await["spec"]["namespace"], *shop.name);

    let before = generations(&shop).await;
    assert_eq!(before.len(), 6);
    has(shop.cli("spec apply").await.ok(), "Everything up to date.");
    assert_eq!(generations(&shop).await, before);

    platform.setup.write("form/form.py", answering("two"));
    has(shop.cli("spec apply --wait").await.ok(), "1 package updated");
    assert_eq!(shop.call("/form").await.ok(), "two");

    shop.cli("tt create --name foreign --function form --cron @yearly").await.ok();
    fs::remove_file(platform.setup.work_dir().join("specs/timetrigger-yearly.yaml")).unwrap();
    has(shop.cli("spec apply").await.ok(), "Everything up to date.");
    has(shop.cli("spec apply --delete").await.ok(), "1 timetrigger deleted: yearly");
    has(shop.cli("spec list").await.ok(), "HTTPTrigger");
    has(shop.cli("spec destroy").await.ok(), "1 function deleted: form");
    assert!(generations(&shop).await.is_empty());
    assert_eq!(names(&shop, "tt list").await, ["foreign"]);
    has(shop.cli("spec destroy").await.ok(), "Nothing to delete.");
}

#[tokio::test]
async fn files_as_people_save_them_change_nothing_and_mistakes_lose_nothing() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    write_app(&shop);
    shop.cli("spec apply --wait").await.ok();
    platform.setup.write("app/debug.log", "excluded");
    platform.setup.write("specs/empty.yaml", "# nothing yet\n");
    let windows = format!("\u{feff}{}", APP.replace('\n', "\r\n"));
    for variant in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        APP.replace("relativeurl", "relativeURL").replace("InvokeStrategy", "invokeStrategy").into_bytes(),
        format!(
            "---\n{}---\n",
            APP.replace("{name: app}\nspec", "{name: app, creationTimestamp: null}\nspec")
        )
        .into_bytes(),
    ] {
        platform.setup.write("specs/app.yaml", variant);
        let output = shop.cli("spec apply --delete").await;
        assert_eq!((&*output.stdout, &*output.stderr), ("Everything up to date.\n", ""));
    }

    platform.setup.write("specs/app.yaml", APP.replace("methods", "keepPrefx: true, methods"));
    warned(shop.cli("spec validate").await, "keepPrefix");
    platform.setup.write("specs/app.yaml", APP.replace("packageref: {name: app}", "packageref: {name: ap}"));
    refused(shop.cli("spec apply").await, "specs/app.yaml:27");
    platform.setup.write("specs/app.yaml", APP.replace("HTTPTrigger", "HTTPTriger"));
    refused(shop.cli("spec apply --delete").await, "unknown kind");
    assert_eq!(shop.call("/app").await.ok(), "one");

    write_app(&shop);
    platform.setup.write("app/app.py", "import no_such_module\n");
    refused(shop.cli("spec apply --wait").await, "no_such_module");
}

#[tokio::test]
async fn a_tenants_own_kubeconfig_applies_there_and_nowhere_else() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    let kubeconfig = platform.setup.write("shop.kubeconfig", shop.cli("tenant kubeconfig").await.ok());
    let run = async |line: &str| platform.cli_as(&kubeconfig, &line.split(' ').collect::<Vec<_>>()).await;
    write_app(&shop);
    let mut random = fastrand::Rng::with_seed(1);
    platform
        .setup
        .write("app/blob", std::iter::repeat_with(|| random.u8(..)).take(400_000).collect::<Vec<_>>());
    run("spec apply --wait --delete").await.ok();
    assert_eq!(shop.call("/app").await.ok(), "one");
    assert_eq!(run("fn test --name app").await.ok(), "one");
    has(run("spec apply").await.ok(), "Everything up to date.");
    has(run("spec list -A").await.ok(), &shop.name);
    refused(run("spec apply -n default").await, "default");
    assert!(names(&platform.existing("default"), "fn list").await.is_empty());
    has(run("spec destroy").await.ok(), "1 function deleted: app");
    shop.cli("tenant kubeconfig --revoke").await.ok();
    run("fn list").await.failed();
}

#[tokio::test]
async fn watching_applies_each_change_and_outlasts_a_mistake() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    write_app(&shop);
    let log = platform.setup.write("watch.out", "");
    let output = fs::File::options().append(true).open(&log).unwrap();
    let mut watch = tokio::process::Command::from(platform.command(&platform.setup.binary));
    watch.args(["spec", "apply", "--watch", "-n", &shop.name]).stdin(Stdio::null()).kill_on_drop(true);
    let _watch = watch.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap();
    assert_eq!(shop.first_answer("/app").await.ok(), "one");
    platform.setup.write("specs/broken.yaml", "kind: [");
    eventually("the error", async || {
        check(fs::read_to_string(&log).unwrap(), |log| log.contains("broken.yaml"))
    })
    .await;
    platform.setup.write("specs/broken.yaml", "");
    platform.setup.write("app/app.py", answering("two"));
    shop.until_answers("/app", "two").await;
}

#[tokio::test]
async fn yaml_that_is_too_complex_gets_a_whole_message() {
    let setup = setup!();
    let doubling: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    let nested = |depth| format!("a: {}{}", "[".repeat(depth), "]".repeat(depth));
    for text in [format!("a0: &a0 [x]\n{doubling}"), nested(200), nested(500)] {
        setup.write("specs/app.yaml", text);
        let mut command = setup.command(&setup.binary);
        command.args(["spec", "validate"]);
        let cure =
            "is too large or too complex; split the document, nest it less deeply, or use fewer aliases";
        refused(meitner_testkit::Output::of(command).await, cure);
    }
}
