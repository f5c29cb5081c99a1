//! Fission's own CLI against Meitner. It runs only when asked for:
//!
//! ```sh
//! FISSION_CLI=/path/to/fission cargo test -p meitner --test fission_cli
//! ```
//!
//! With `MEITNER_TEST_KUBECONFIG` it uses that cluster in place of a server on this machine.
#![allow(clippy::unwrap_used)]

use std::{fs, process::Command};

use meitner_testkit::{Output, Platform, Tenant, check, eventually, setup};

const ENVIRONMENT: &str = "env create --name python --image ghcr.io/fission/python-env --builder ghcr.io/fission/python-builder --poolsize 1";

fn command(platform: &Platform, line: &str) -> Command {
    let path = std::env::var_os("FISSION_CLI").expect("FISSION_CLI should name Fission's CLI");
    let mut command = platform.command(path);
    command.args(line.split_whitespace()).env("FISSION_ROUTER_URL", &platform.router.url);
    if platform.is_cluster() {
        command.env("FISSION_NAMESPACE", "meitner");
    } else {
        command.env("FISSION_STORAGESVC_URL", &platform.router.url);
    }
    command
}

async fn fission(tenant: &Tenant<'_>, line: &str) -> String {
    Output::of(command(tenant.platform, &format!("{line} -n {}", tenant.name))).await.ok()
}

fn write_code(platform: &Platform, answer: &str) {
    platform.setup.write("app/hello.py", format!("def main():\n    return {answer:?}\n"));
}

/// Too large for a Package to hold.
fn write_blob(platform: &Platform) -> Vec<u8> {
    let blob: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(400_000).collect();
    platform.setup.write("app/blob", &blob);
    blob
}

#[tokio::test]
async fn environments_functions_routes_and_timers() {
    let platform = setup!().start_or_join().await;
    let shop = platform.tenant("fission").await;
    assert!(fission(&shop, "version").await.contains(env!("CARGO_PKG_VERSION")));
    write_code(&platform, "one");
    fission(&shop, ENVIRONMENT).await;
    fission(&shop, "env update --name python --graceperiod 5").await;
    fission(&shop, "fn create --name hello --env python --code app/hello.py").await;
    // Fission's CLI refuses a path that any namespace has.
    let path = format!("/{}", shop.name);
    fission(&shop, &format!("route create --name hello --function hello --url {path}")).await;
    assert_eq!(shop.first_answer(&path).await.ok(), "one");
    // Each of these changes the function's conditions while the CLI is about to write it.
    platform.setup.write("app/hello.py", "import no_such_module\n");
    fission(&shop, "fn update --name hello --code app/hello.py").await;
    shop.until_status(&path, 500).await;
    fission(&shop, "fn wait --name hello --for condition=Ready=False").await;
    write_code(&platform, "two");
    fission(&shop, "fn update --name hello --code app/hello.py").await;
    shop.until_answers_after(&path, &[500], "two").await;
    assert!(fission(&shop, "fn get --name hello").await.contains("two"));
    // Without --url, it would clear the path.
    fission(&shop, &format!("route update --name hello --url {path} --method POST")).await;
    shop.until_status(&path, 405).await;

    let mut timer = command(&platform, &format!("tt create -n {} --name hello --function hello", shop.name));
    timer.args(["--cron", "@every 1s"]);
    assert!(Output::of(timer).await.ok().contains("Current Server Time"));
    fission(&shop, "tt wait --name hello --for condition=Delivered --timeout 180s").await;
    for (group, name) in [("tt", "hello"), ("route", "hello"), ("fn", "hello"), ("env", "python")] {
        assert!(fission(&shop, &format!("{group} list")).await.contains(name));
        // Without --force, a function of any namespace keeps an environment of that name.
        let force = if group == "env" { "--force" } else { "" };
        fission(&shop, &format!("{group} delete --name {name} {force}")).await;
    }
    shop.until_status_after(&path, &[405], 404).await;
}

#[tokio::test]
async fn a_large_source_is_uploaded_built_and_updated() {
    let platform = setup!().start_or_join().await;
    let shop = platform.tenant("fission").await;
    let (path, blob) = (format!("/{}", shop.name), write_blob(&platform));
    write_code(&platform, "one");
    fission(&shop, ENVIRONMENT).await;
    fission(&shop, "pkg create --name app --env python --src app/*").await;
    fission(&shop, "pkg wait --name app --for condition=Ready --timeout 180s").await;
    assert!(fission(&shop, "pkg info --name app").await.contains("succeeded"));
    assert_eq!(shop.get("packages/app").await["spec"]["source"]["type"], "url");
    fission(&shop, &format!("fn create --name app --pkg app --entrypoint hello.main --url {path}")).await;
    assert_eq!(shop.first_answer(&path).await.ok(), "one");
    write_code(&platform, "two");
    fission(&shop, "pkg update --name app --src app/*").await;
    shop.until_answers(&path, "two").await;
    for getter in ["getsrc", "getdeploy"] {
        fission(&shop, &format!("pkg {getter} --name app -o {getter}.zip")).await;
        let saved = fs::File::open(platform.setup.work_dir().join(format!("{getter}.zip"))).unwrap();
        assert_eq!(zip::ZipArchive::new(saved).unwrap().by_name("blob").unwrap().size(), blob.len() as u64);
    }
}

#[tokio::test]
async fn archives_go_up_and_come_back() {
    let platform = setup!().start_or_join().await;
    let blob = write_blob(&platform);
    let run = async |line: &str| Output::of(command(&platform, line)).await.ok();
    let uploaded = run("archive upload --name app/blob").await;
    let id = uploaded.split_whitespace().last().unwrap();
    let mut list = command(&platform, "archive list");
    list.env("FISSION_NAMESPACE", "meitner");
    assert!(Output::of(list).await.ok().contains(id));
    assert!(run(&format!("archive get-url --id {id}")).await.contains(id));
    run(&format!("archive download --id {id} -o back")).await;
    assert!(fs::read(platform.setup.work_dir().join("back")).unwrap() == blob);
    run(&format!("archive delete --id {id}")).await;
    assert!(!run("archive list").await.contains(id));
}

#[tokio::test]
async fn either_cli_applies_a_folder_that_fissions_wrote() {
    let platform = setup!().start_or_join().await;
    let shop = platform.tenant("fission").await;
    let path = format!("/{}", shop.name);
    write_blob(&platform);
    write_code(&platform, "one");
    for line in [
        "spec init",
        &format!("{ENVIRONMENT} --spec"),
        "fn create --spec --name app --env python --src app/* --entrypoint hello.main",
        &format!("route create --spec --name app --function app --url {path}"),
        "spec apply --wait",
    ] {
        fission(&shop, line).await;
    }
    assert_eq!(shop.first_answer(&path).await.ok(), "one");
    write_code(&platform, "two");
    fission(&shop, "spec apply").await;
    shop.until_answers(&path, "two").await;

    write_code(&platform, "three");
    shop.cli("spec apply --wait").await.ok();
    shop.until_answers(&path, "three").await;
    assert_eq!(shop.cli("spec apply").await.ok(), "Everything up to date.\n");
    fission(&shop, "spec destroy").await;
    eventually("the functions to go", async || {
        check(platform.api.list(&shop.path("functions")).await, Vec::is_empty)
    })
    .await;
}
