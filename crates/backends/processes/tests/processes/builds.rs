//! Builds.

use std::{fs, path::PathBuf, sync::Arc};

use meitner_backend::{BuildJob, TenantBuilders};
use meitner_packaging::unpack::{Limits, unpack};
use meitner_processes::SandboxMode;
use parking_lot::Mutex;
use serde_json::json;

use crate::fixture::{Fixture, environment, until};

type Log = Arc<Mutex<Vec<String>>>;

fn job(fixture: &Fixture, script: &str) -> (BuildJob, PathBuf, Log) {
    let (log, output) = (Log::default(), fixture.folder.path().join(fastrand::u64(..).to_string()));
    let lines = log.clone();
    let job = BuildJob {
        environment: environment(json!({})),
        package: "hello".to_owned(),
        source: fixture.zip(&[("make.sh", &format!("#!/bin/sh\n{script}")), ("input", "from the source\n")]),
        command: "./make.sh argument".to_owned(),
        output: output.clone(),
        log: Arc::new(move |line| lines.lock().push(line.to_owned())),
    };
    (job, output, log)
}

/// What the script prints into the result.
async fn printed(fixture: &Fixture, builders: &dyn TenantBuilders, script: &str) -> String {
    let (job, output, log) = job(fixture, &format!(r#"mkdir "$DEPLOY_PKG"; ({script}) > "$DEPLOY_PKG/out""#));
    builders.build(job).await.unwrap_or_else(|problem| panic!("{problem}: {:?}", log.lock()));
    let target = output.with_extension("unpacked");
    unpack(fs::File::open(output).unwrap(), &target, Limits::default()).unwrap();
    fs::read_to_string(target.join("out")).unwrap()
}

/// Counts its runs in the home, and tries to read a file in the data folder.
fn counting_script(fixture: &Fixture) -> String {
    let private = fixture.data.join("kubeconfig");
    fs::write(&private, "private\n").unwrap();
    format!(r#"cat input {private:?}; echo "$1" >> "$HOME/runs"; cat "$HOME/runs""#)
}

pub async fn a_build_runs_without_a_sandbox() {
    let fixture = Fixture::with(SandboxMode::Off, |settings| settings.build_cache_bytes = 0).await;
    let builders = fixture.processes.builders_of("shop", "1");
    for _ in 0..2 {
        let printed = printed(&fixture, &*builders, &counting_script(&fixture)).await;
        assert_eq!(printed, "from the source\nprivate\nargument\n");
    }
}

pub async fn builds_are_confined_and_share_a_cache_within_a_tenant() {
    let fixture = Fixture::new(SandboxMode::TrustTenants).await;
    let script = counting_script(&fixture);
    let (shop, remade) =
        (fixture.processes.builders_of("shop", "1"), fixture.processes.builders_of("shop", "2"));
    assert_eq!(printed(&fixture, &*shop, &script).await, "from the source\nargument\n");
    assert_eq!(printed(&fixture, &*shop, &script).await, "from the source\nargument\nargument\n");
    assert_eq!(printed(&fixture, &*remade, &script).await, "from the source\nargument\n");

    let (stock, output, _) = job(&fixture, "");
    shop.build(BuildJob { command: "build".to_owned(), ..stock }).await.unwrap();
    assert!(output.exists());

    shop.stop_all().await.unwrap();
    assert_eq!(fs::read_dir(fixture.data.join("build-caches")).unwrap().count(), 1);
}

pub async fn failed_and_abandoned_builds_leave_nothing() {
    let fixture = Fixture::new(SandboxMode::TrustTenants).await;
    let builders = fixture.processes.builders_of("shop", "1");
    let private = fixture.file("private").path;
    for (script, cause) in [
        ("exit 3".to_owned(), "exited with code 3"),
        ("true".to_owned(), "wrote nothing"),
        (format!("ln -s {private:?} $DEPLOY_PKG"), "outside the result"),
        (format!("mkdir $DEPLOY_PKG; ln -s {private:?} $DEPLOY_PKG/link"), "outside the result"),
        ("mkdir $DEPLOY_PKG; mkfifo $DEPLOY_PKG/pipe".to_owned(), "not a file"),
    ] {
        let (job, output, _) = job(&fixture, &script);
        let problem = builders.build(job).await.unwrap_err();
        assert!(problem.message.contains(cause) && !output.exists(), "{problem}");
    }

    let (endless, _, log) = job(&fixture, "echo started; sleep 600");
    tokio::select! {
        result = builders.build(endless) => panic!("the build ended with {result:?}"),
        () = until(|| *log.lock() == ["started"]) => {}
    }
    fixture.until_nothing_is_left().await;
}
