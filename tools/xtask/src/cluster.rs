//! The one-node test cluster, and Meitner's chart on it.

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use serde_json::Value;

use crate::{
    images,
    shell::{Run, command, root},
};

const SCRIPT: &str = "tools/xtask/testcluster";

pub fn script(verb: &str) -> Command {
    let mut script = command(root().join(SCRIPT));
    script.arg(verb);
    script
}

/// Takes a program and its arguments, and runs it on the node's network.
pub fn exec() -> Command {
    script("exec")
}

pub fn install_programs() -> Result<()> {
    script("install").run()
}

pub fn up() -> Result<()> {
    if script("running").succeeds() {
        return Ok(());
    }
    install_programs()?;
    down()?;
    script("up").run()
}

pub fn down() -> Result<()> {
    script("down").run()
}

/// Starts it unless it runs, and builds and loads the images.
pub fn up_with(images: &images::Options) -> Result<()> {
    install_programs()?;
    let archive = images::build(images)?;
    up()?;
    script("import").arg(archive).run()
}

/// Runs `tests` on a new cluster, and deletes it. With `keep`, one that runs is used and left running.
pub fn run_tests(images: &images::Options, keep: bool, tests: impl FnOnce() -> Result<()>) -> Result<()> {
    if !keep {
        down()?;
    }
    let result = up_with(images).and_then(|()| tests());
    if result.is_err() {
        let _ = exec().args(["kubectl", "get", "pods", "--all-namespaces"]).run();
        let _ = exec().args(["kubectl", "-n", "meitner", "logs", "deployment/meitner", "--tail=60"]).run();
    }
    if keep { result } else { result.and(down()) }
}

/// A test suite's program, told how to reach the cluster.
pub fn suite(program: &Path) -> Result<Command> {
    let mut suite = exec();
    suite.arg(program).env("MEITNER_TEST_CLUSTER_SCRIPT", root().join(SCRIPT));
    suite.env("MEITNER_TEST_KUBECONFIG", exec().args(["printenv", "KUBECONFIG"]).read()?);
    Ok(suite)
}

/// Installs or upgrades, and returns once only new pods run and the router's Service answers.
pub fn install_chart(values: &[String]) -> Result<()> {
    let mut helm = exec();
    helm.args(["helm", "upgrade", "--install", "meitner", "deploy/helm/meitner"]);
    helm.args(["--namespace", "meitner", "--create-namespace", "--wait", "--timeout", "5m"]);
    // The node has no volume provisioner. The time restarts the pods, so that newly loaded images run.
    helm.args(["--set", "persistence.enabled=false"]);
    let now = std::time::UNIX_EPOCH.elapsed()?.as_secs();
    helm.args(["--set-string", &format!("podAnnotations.installedAt={now}")]);
    for value in values {
        helm.args(["--set", value]);
    }
    helm.run()?;
    exec()
        .args(["kubectl", "-n", "meitner", "rollout", "status", "deployment/meitner", "--timeout=5m"])
        .run()?;
    wait_until("the old pods are gone", || {
        Ok(!kubectl_json(&["pods"])?.to_string().contains("deletionTimestamp"))
    })?;
    let service = kubectl_json(&["service", "router"])?;
    let url = format!("http://{}/readyz", service["spec"]["clusterIP"].as_str().unwrap_or_default());
    // Helm is content before kube-proxy has pointed the Service at the new pods.
    wait_until("the router's Service answers", || {
        let probe = ["curl", "--fail", "--silent", "--noproxy", "*", "--max-time", "2", &url];
        Ok((0..10).all(|_| exec().args(probe).succeeds()))
    })
}

fn kubectl_json(what: &[&str]) -> Result<Value> {
    let json = exec().args(["kubectl", "-n", "meitner", "get", "-o", "json"]).args(what).read()?;
    Ok(serde_json::from_str(&json)?)
}

fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !holds()? {
        if Instant::now() > deadline {
            bail!("gave up waiting until {what}");
        }
        std::thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}
