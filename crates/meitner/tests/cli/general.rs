//! What all commands share.

use std::process::Command;

use meitner_testkit::{Output, Setup, setup};

use crate::{answering, has, python_tenant, refused, warned};

fn command(setup: &Setup, line: &str) -> Command {
    let mut command = setup.command(&setup.binary);
    command.args(line.split_whitespace());
    command
}

#[tokio::test]
async fn some_commands_need_no_server() {
    let setup = setup!();
    let run = |line: &str| Output::of(command(&setup, line));
    let version = run("version --client-only").await.ok();
    has(&version, env!("CARGO_PKG_VERSION"));
    assert!(!version.contains("server"));
    warned(run("version").await, "meitner serve");
    refused(run("fn list").await, "no server found");
    refused(run("check").await, "no server found");
    for shell in ["bash", "zsh", "fish", "powershell"] {
        has(run(&format!("completion {shell}")).await.ok(), "specializationtimeout");
    }
    has(run("tt show --cron @hourly --round 3").await.ok(), "Next 3 invocation");
    has(run("env create --dry --name python --image python-env").await.ok(), "kind: Environment");
    has(run("serve --help").await.ok(), "--data-dir");
    assert_eq!(run("fn create").await.code, Some(2));
    assert_eq!(run("fn list -o xml").await.code, Some(2));
}

#[tokio::test]
async fn what_is_lacking_or_wrong_says_so() {
    let setup = setup!();
    setup.write("a.py", answering("a"));
    let function = "fn create --dry --name a --env e --code a.py";
    let route = "route create --dry --function a";
    for (line, cause) in [
        ("fn tools -o json", "MCP"),
        ("fn run-local --name a --code a.py", "not supported"),
        ("support dump --nozip", "not supported"),
        ("fn log --name a --dbtype loki", "--dbtype is not supported"),
        ("fn log --name a --trace-id 1", "--trace-id is not supported"),
        ("fn update --name a --spec", "spec apply"),
        ("fn create --dry --name A --env e --code a.py", "--name"),
        ("fn create --dry --name a --env e --code b.py", "b.py"),
        ("fn create --spec --name a --env e --code a.py", "spec init"),
        (&format!("{function} --minscale 2"), "newdeploy"),
        (&format!("{function} --fntimeout 0"), "--fntimeout"),
        (&format!("{function} --labels team"), "KEY=VALUE"),
        (route, "--url"),
        (&format!("{route} --url /a --weight 60 --function b --weight 60"), "100"),
        ("tt create --dry --function a --cron never", "--cron"),
        ("env create --dry --name e --image i --mincpu 2 --maxcpu 1", "--maxcpu"),
    ] {
        refused(Output::of(command(&setup, line)).await, cause);
    }
    for (flags, cause) in [
        ("--mincpu 10", "--mincpu"),
        ("--executortype newdeploy --rpp 2", "--requestsperpod"),
        ("--deploychecksum 00", "--deploychecksum"),
    ] {
        warned(Output::of(command(&setup, &format!("{function} {flags}"))).await, cause);
    }
    let quiet = Output::of(command(&setup, &format!("{function} --mincpu 10 -v 0"))).await;
    assert_eq!((quiet.code, quiet.stderr.as_str()), (Some(0), ""));
}

#[tokio::test]
async fn colour_needs_a_terminal_and_no_no_color() {
    const ON_A_TERMINAL: &str = "import pty, sys; pty.spawn(sys.argv[1:])";
    let setup = setup!();
    for (no_color, is_coloured) in [("", true), ("1", false)] {
        let mut python = setup.command("python3");
        python.args(["-c", ON_A_TERMINAL]).arg(&setup.binary).arg("version").env("NO_COLOR", no_color);
        let shown = Output::of(python).await.ok();
        has(&shown, "Warning: ");
        assert_eq!(shown.contains('\x1b'), is_coloured, "{shown:?}");
    }
    let mut piped = command(&setup, "version");
    piped.env_remove("NO_COLOR");
    assert!(Output::of(piped).await.stderr.starts_with("Warning: "));
}

#[tokio::test]
async fn the_target_is_the_flag_then_the_variable_then_the_local_server_then_the_home_file() {
    let (local, other) =
        (setup!().args(["--tenant=local"]).start(), setup!().args(["--tenant=other"]).start());
    let (local, other) = tokio::join!(local, other);
    let home_file = local.setup.home().join(".kube/config");
    std::fs::create_dir_all(home_file.parent().unwrap()).unwrap();
    std::fs::copy(&other.kubeconfig, home_file).unwrap();
    let context = kube::config::Kubeconfig::read_from(&other.kubeconfig).unwrap().current_context.unwrap();
    let list = || command(&local.setup, "tenant list");
    for (platform, namespace) in [(&local, "local"), (&other, "other")] {
        platform.cli(&format!("tenant enable {namespace}")).await.ok();
    }

    has(Output::of(list()).await.ok(), "local");
    let mut by_context = list();
    by_context.args(["--kube-context", &context]);
    has(Output::of(by_context).await.ok(), "other");
    let mut by_variable = list();
    by_variable.env("KUBECONFIG", &other.kubeconfig);
    has(Output::of(by_variable).await.ok(), "other");
    let mut by_flag = list();
    by_flag.env("KUBECONFIG", &other.kubeconfig).arg("--kubeconfig").arg(&local.kubeconfig);
    has(Output::of(by_flag).await.ok(), "local");

    // Not by stopping the server, whose port another test could get.
    std::fs::remove_file(&local.kubeconfig).unwrap();
    has(Output::of(list()).await.ok(), "other");
}

#[tokio::test]
async fn namespaces_formats_and_checks() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    has(platform.cli("version").await.ok(), "server:");
    has(platform.cli("check").await.ok(), "no tenant has failed");
    has(platform.cli("check --pre").await.ok(), "resource API");

    assert_eq!(platform.cli("env list -o json").await.ok().trim(), "[]");
    has(platform.cli("env list -A").await.ok(), &shop.name);
    has(platform.cli(&format!("env list --envns {}", shop.name)).await.ok(), "python");
    let mut by_variable = platform.command(&platform.setup.binary);
    by_variable.args(["env", "list"]).env("FISSION_DEFAULT_NAMESPACE", &shop.name);
    has(Output::of(by_variable).await.ok(), "python");

    has(shop.cli("env list -o yaml").await.ok(), "- apiVersion: fission.io/v1");
    has(shop.cli("env get --name python -o wide").await.ok(), "CREATED");
    has(shop.cli("env wait --name python --for condition=Ready").await.ok(), "condition met");
    refused(shop.cli("env wait --name python --for condition=Ready=False --timeout 1ms").await, "timed out");
    refused(shop.cli("env get --name ruby").await, "not found");
    refused(shop.cli("env delete --name ruby").await, "not found");
    shop.cli("env delete --name ruby --ignorenotfound").await.ok();
    refused(shop.cli("env create --name python --image python-env").await, "update");
    refused(shop.cli("env create --name ruby --image ruby-env").await, "meitner/runtime");
}
