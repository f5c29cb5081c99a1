//! A system that gives only part of the sandbox, as Ubuntu 24.04 does to ordinary users.

use std::{fs, os::unix::fs::PermissionsExt};

use meitner_testkit::{Output, Setup, setup};

use crate::greeter;

/// The server runs as an ordinary user who may make no user namespace. Only its own namespace is changed.
fn without_namespaces() -> Setup {
    let mut setup = setup!();
    let inner = "echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --ambient-caps=-all --inh-caps=-all \"$0\" \"$@\"";
    let script = format!(
        "#!/bin/sh\n[ \"$1\" = serve ] || exec {0} \"$@\"\n\
         exec unshare --map-user=1000 --map-group=1000 --keep-caps sh -c '{inner}' {0} \"$@\"\n",
        setup.binary.display()
    );
    // Were this process to write it, a child forked meanwhile would make it "busy".
    let (text, program) = (setup.write("wrapper.txt", script), setup.work_dir().join("wrapper"));
    assert!(setup.command("cp").arg(text).arg(&program).status().unwrap().success());
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    setup.binary = program;
    setup
}

const CURE: &str = "`sudo sysctl user.max_user_namespaces=";

#[tokio::test]
async fn one_tenants_code_runs_confined_and_the_others_are_told_why() {
    let mut platform = without_namespaces().start().await;
    assert!(
        platform.log().contains(CURE) && platform.log().contains("only one tenant"),
        "{}",
        platform.log()
    );
    let first = greeter(&platform, "a").await;
    let kubeconfig = platform.kubeconfig.display();
    first.function("peek", "binary", &format!("#!/bin/sh\ncat {kubeconfig} 2>&1\ntrue\n"), "").await;
    assert!(first.call("/peek").await.ok().contains("Permission denied"));
    for language in ["python", "node", "go"] {
        first.environment(language, 0).await;
        let code = format!("--src {}/../../examples/{language}-dependency", env!("CARGO_MANIFEST_DIR"));
        first
            .cli(&format!("fn create --name {language} --env {language} {code} --url /{language}"))
            .await
            .ok();
        first.call(&format!("/{language}")).await.ok();
    }

    let second = platform.tenant("b").await;
    second.environment("binary", 0).await;
    let code = second.code("binary", "#!/bin/sh\nprintf second\n");
    let refusal =
        second.cli(&format!("fn create --name hello --env binary --code {code} --url /hello")).await.failed();
    assert!(refusal.contains("only one tenant's code") && refusal.contains(CURE), "{refusal}");
    assert!(!refusal.contains(&first.name), "{refusal}");

    let names = [first, second].map(|tenant| tenant.name.clone());
    platform.restart().await;
    let [first, second] = names.map(|name| platform.existing(&name));
    assert_eq!(second.first_answer("/hello").await.status, 500);
    assert_eq!(first.first_answer("/hello").await.ok(), first.name);
    first.cli("tenant disable").await.ok();
    second.until_answers_after("/hello", &[500], "second").await;
}

#[tokio::test]
async fn the_operator_can_trust_all_tenants_or_require_the_whole_sandbox() {
    let refusal = Output::of(without_namespaces().args(["--require-sandbox"]).serve_command()).await.failed();
    assert!(refusal.contains("required") && refusal.contains(CURE), "{refusal}");

    let platform = without_namespaces().args(["--trust-tenants"]).start().await;
    for tenant in [greeter(&platform, "a").await, greeter(&platform, "b").await] {
        assert_eq!(tenant.call("/hello").await.ok(), tenant.name);
    }
}
