//! Builds.

use std::{fs, path::PathBuf, sync::Arc};

use meitner_backend::{BuildJob, TenantBuilders};
use meitner_packaging::unpack::{Limits, unpack};
use meitner_processes::SandboxMode;
use parking_lot::Mutex;
use serde_json::json;

use crate::bench::{Bench, environment, until};

type Log = Arc<Mutex<Vec<String>>>;

fn job(bench: &Bench, script: &str) -> (BuildJob, PathBuf, Log) {
    let (log, output) = (Log::default(), bench.folder.path().join(fastrand::u64(..).to_string()));
    let lines = log.clone();
    let job = BuildJob {
        environment: environment(json!({})),
        package: "hello".to_owned(),
        source: bench.zip(&[("make.sh", &format!("#!/bin/sh\n{script}")), ("input", "from the source\n")]),
        command: "./make.sh argument".to_owned(),
        output: output.clone(),
        log: Arc::new(move |line| lines.lock().push(line.to_owned())),
    };
    (job, output, log)
}

/// What the script prints into the result.
async fn printed(bench: &Bench, builders: &dyn TenantBuilders, script: &str) -> String {
    let (job, output, log) = job(bench, &format!(r#"mkdir "$DEPLOY_PKG"; ({script}) > "$DEPLOY_PKG/out""#));
    builders.build(job).await.unwrap_or_else(|problem| panic!("{problem}: {:?}", log.lock()));
    let target = output.with_extension("unpacked");
    unpack(fs::File::open(output).unwrap(), &target, Limits::default()).unwrap();
    fs::read_to_string(target.join("out")).unwrap()
}

/// Counts its runs in the home, and tries to read a file in the data folder.
fn counting_script(bench: &Bench) -> String {
    let private = bench.data.join("kubeconfig");
    fs::write(&private, "private\n").unwrap();
    format!(r#"cat input {private:?}; echo "$1" >> "$HOME/runs"; cat "$HOME/runs""#)
}

pub async fn a_build_runs_without_a_sandbox() {
    let bench = Bench::with(SandboxMode::Off, |settings| settings.build_cache_bytes = 0).await;
    let builders = bench.processes.builders_of("shop", "1");
    for _ in 0..2 {
        let printed = printed(&bench, &*builders, &counting_script(&bench)).await;
        assert_eq!(printed, "from the source\nprivate\nargument\n");
    }
}

pub async fn builds_are_confined_and_share_a_cache_within_a_tenant() {
    let bench = Bench::new(SandboxMode::Required).await;
    let script = counting_script(&bench);
    let (shop, remade) = (bench.processes.builders_of("shop", "1"), bench.processes.builders_of("shop", "2"));
    assert_eq!(printed(&bench, &*shop, &script).await, "from the source\nargument\n");
    assert_eq!(printed(&bench, &*shop, &script).await, "from the source\nargument\nargument\n");
    assert_eq!(printed(&bench, &*remade, &script).await, "from the source\nargument\n");

    let (stock, output, _) = job(&bench, "");
    shop.build(BuildJob { command: "build".to_owned(), ..stock }).await.unwrap();
    assert!(output.exists());

    shop.stop_all().await.unwrap();
    assert_eq!(fs::read_dir(bench.data.join("build-caches")).unwrap().count(), 1);
}

pub async fn failed_and_abandoned_builds_leave_nothing() {
    let bench = Bench::new(SandboxMode::Required).await;
    let builders = bench.processes.builders_of("shop", "1");
    let private = bench.file("private").path;
    for (script, cause) in [
        ("exit 3".to_owned(), "exited with code 3"),
        ("true".to_owned(), "wrote nothing"),
        (format!("ln -s {private:?} $DEPLOY_PKG"), "outside the result"),
        (format!("mkdir $DEPLOY_PKG; ln -s {private:?} $DEPLOY_PKG/link"), "outside the result"),
        ("mkdir $DEPLOY_PKG; mkfifo $DEPLOY_PKG/pipe".to_owned(), "not a file"),
    ] {
        let (job, output, _) = job(&bench, &script);
        let problem = builders.build(job).await.unwrap_err();
        assert!(problem.message.contains(cause) && !output.exists(), "{problem}");
    }

    let (endless, _, log) = job(&bench, "echo started; sleep 600");
    tokio::select! {
        result = builders.build(endless) => panic!("the build ended with {result:?}"),
        () = until(|| *log.lock() == ["started"]) => {}
    }
    bench.until_nothing_is_left().await;
}
