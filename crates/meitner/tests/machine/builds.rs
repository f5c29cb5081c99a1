//! A large archive, and builds that are cut short.

use std::{
    fs,
    path::{Path, PathBuf},
};

use meitner_testkit::{Platform, Tenant, check, eventually, is_ready, setup, zip};

#[tokio::test]
async fn a_large_archive_is_streamed_and_fetched_once() {
    const SIZE: usize = 200 << 20;
    let platform = setup!().start().await;
    let tenant = platform.tenant("large").await;
    tenant.environment("python", 0).await;
    let code = "import os, uuid
instance = uuid.uuid4().hex
def main(): return [instance, os.path.getsize(os.path.dirname(__file__) + '/data')]";
    let create = async |name: &str, size: usize| {
        platform.setup.write("code.zip", zip(&[("main.py", code.as_bytes()), ("data", &vec![0; size])]));
        let flags = format!("--name {name} --url /{name} --env python --deploy code.zip --onceonly");
        tenant.cli(&format!("fn create {flags}")).await.ok();
        tenant.call(&format!("/{name}")).await.json()
    };
    // Pages of the program count as memory, so a small archive goes the same way first.
    assert_eq!(create("small", 1 << 20).await[1], 1 << 20);
    let before = platform.server().memory("VmRSS");

    let first = create("large", SIZE).await;
    assert_eq!(first[1], SIZE);
    let rise = platform.server().memory("VmHWM").saturating_sub(before);
    assert!(rise < 50_000_000, "the server's memory rose by {rise} bytes");

    fs::remove_dir_all(platform.setup.data_dir.join("archives")).unwrap();
    let second = tenant.call("/large").await.json();
    assert!(second[0] != first[0] && second[1] == SIZE, "{first} and then {second}");
}

/// A build that goes on only once a file `go-on` appears beside its file `waiting`.
const GATED_BUILD: &str = "touch waiting; until [ -e go-on ]; do sleep 0.05; done; echo 'printf built' >run";

fn waiting_builds(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let own = folder.join("waiting").exists().then(|| folder.to_owned());
    folders.flat_map(|entry| waiting_builds(&entry.path())).chain(own).collect()
}

async fn start_gated_build(platform: &Platform) -> Tenant<'_> {
    let tenant = platform.tenant("gated").await;
    tenant.environment("binary", 0).await;
    platform.setup.write("source.zip", zip(&[("build.sh", GATED_BUILD.as_bytes())]));
    tenant
        .cli("fn create --name gated --env binary --src source.zip --entrypoint run --url /gated --no-wait")
        .await
        .ok();
    let run = platform.setup.data_dir.join("run");
    eventually("the build to run", async || check(waiting_builds(&run), |builds| !builds.is_empty())).await;
    tenant
}

async fn finish_gated_build(tenant: &Tenant<'_>) {
    eventually("the build to run again and its function to be ready", async || {
        for build in waiting_builds(&tenant.platform.setup.data_dir.join("run")) {
            // The first build's folder may be just going.
            let _ = fs::write(build.join("go-on"), "");
        }
        check(tenant.get("functions/gated").await, is_ready)
    })
    .await;
    assert_eq!(tenant.first_answer("/gated").await.ok(), "built");
}

#[tokio::test]
async fn removal_stops_a_build_and_the_tenants_return_finishes_it() {
    let platform = setup!().start().await;
    let tenant = start_gated_build(&platform).await;
    tenant.label(false).await;
    eventually("the build to stop", async || check(platform.server().descendants(), Vec::is_empty)).await;
    tenant.label(true).await;
    finish_gated_build(&tenant).await;
}

#[tokio::test]
async fn a_build_ends_with_a_killed_server_and_runs_again_after_the_restart() {
    let mut platform = setup!().start().await;
    let name = start_gated_build(&platform).await.name.clone();
    let mut processes = platform.server().descendants();
    platform.restart().await;
    eventually("the old build's processes to end", async || {
        // An orphan that nobody reaps has ended too, and has no command line.
        processes.retain(|pid| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty()));
        check(processes.clone(), Vec::is_empty)
    })
    .await;
    finish_gated_build(&platform.existing(&name)).await;
}
