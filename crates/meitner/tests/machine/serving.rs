//! The server and the machine that it runs on.

use std::{fs, net::TcpListener, os::unix::fs::symlink};

use meitner_testkit::{Output, Setup, setup};

use crate::{HELLO, HELLO_SCRIPT};

async fn refusal(setup: &Setup) -> String {
    let said = Output::of(setup.serve_command()).await.failed();
    assert_eq!(said.lines().count(), 1, "{said}");
    said
}

#[tokio::test]
async fn a_port_in_use_is_one_line() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for flag in ["--listen", "--api-listen", "--admin-listen"] {
        let said = refusal(&setup!().args([flag, &address])).await;
        assert!(said.contains(flag) && said.contains(&address), "{said}");
    }
}

#[tokio::test]
async fn an_unusable_data_folder_is_one_line() {
    let mut setup = setup!();
    setup.data_dir = setup.write("a-file", "").join("data");
    let said = refusal(&setup).await;
    assert!(said.contains("a-file/data"), "{said}");

    let platform = setup!().start().await;
    let said = refusal(&platform.setup).await;
    assert!(said.contains(platform.setup.data_dir.to_str().unwrap()) && said.contains("another"), "{said}");
}

#[tokio::test]
async fn a_missing_interpreter_is_named_and_found_once_it_is_there() {
    let setup = setup!();
    let bin = setup.work_dir();
    let platform = setup.env("PATH", &bin).start().await;
    let tenant = platform.tenant("bare").await;
    let said =
        tenant.cli("env create --name python --image ghcr.io/fission/python-env --poolsize 1").await.failed();
    assert!(said.contains("python3") && said.contains("PATH"), "{said}");
    tenant.declare_function("hello", "python", HELLO, serde_json::json!({})).await;
    let public = tenant.until_status("/hello", 500).await;
    assert_eq!(public.json()["reason"], "specialization_failed");
    let said = tenant.cli("fn test --name hello").await.failed();
    assert!(said.contains("python3"), "{said}");

    let python = platform.run("python3", &["-c", "import sys; print(sys.executable)"]).await.ok();
    symlink(python.trim(), bin.join("python3")).unwrap();
    tenant.until_answers_after("/hello", &[500], "hello").await;
}

#[tokio::test]
async fn instances_start_after_an_upgrade_has_replaced_the_program() {
    let platform = setup!().start().await;
    let (installed, upgrade) = (&platform.setup.binary, platform.setup.binary.with_extension("new"));
    // Not copied by this process: another test's child could inherit the open file and make it "busy".
    platform.run("cp", &[installed.to_str().unwrap(), upgrade.to_str().unwrap()]).await.ok();
    fs::rename(upgrade, installed).unwrap();

    let tenant = platform.tenant("upgraded").await;
    // The binary environment's server is the program itself.
    for (language, code) in [("python", HELLO), ("binary", HELLO_SCRIPT)] {
        tenant.environment(language, 0).await;
        tenant.function(language, language, code, "").await;
        assert_eq!(tenant.call(&format!("/{language}")).await.ok(), "hello");
    }
}
