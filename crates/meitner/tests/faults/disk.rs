//! A full disk: a real, small tmpfs.

use std::{fs, io::Write, path::Path, process::Command};

use meitner_testkit::{Output, Platform, Router, check, eventually, path, setup};
use serde_json::json;

use crate::{greeter, ledger::Ledger};

/// Names the folder on which a test may mount, once it runs in a mount namespace of its own.
const MOUNT_POINT: &str = "MEITNER_TEST_MOUNT_POINT";

/// Runs the test `name` again in a mount namespace, and there gives it a disk.
pub async fn on_a_small_disk(name: &str, test: impl AsyncFnOnce(Platform, &Path)) {
    if let Some(disk) = std::env::var_os(MOUNT_POINT) {
        let disk = Path::new(&disk);
        mount("size=1g,nr_inodes=20000", disk).await;
        let mut setup = setup!().env("XDG_STATE_HOME", disk.join("state"));
        setup.data_dir = disk.join("data");
        return test(setup.start().await, disk).await;
    }
    let unshare = || {
        let mut command = Command::new("unshare");
        command.arg("--mount").args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        command
    };
    if !unshare().arg("true").status().is_ok_and(|status| status.success()) {
        return eprintln!("A full disk is NOT tested: this user cannot make a mount namespace.");
    }
    let (folder, mut again) = (tempfile::tempdir().unwrap(), unshare());
    again.arg(std::env::current_exe().unwrap()).env(MOUNT_POINT, folder.path());
    again.arg(format!("::{name}"));
    assert!(Output::of(again).await.ok().contains("1 passed"));
}

async fn mount(options: &str, folder: &Path) {
    let mut command = Command::new("mount");
    command.args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(folder);
    Output::of(command).await.ok();
}

pub async fn leave_free(disk: &Path, bytes: u64) {
    let space = rustix::fs::statvfs(disk).unwrap();
    let used = (space.f_blocks - space.f_bfree) * space.f_frsize;
    mount(&format!("remount,size={}", used + bytes), disk).await;
}

/// Takes every byte and every inode that is free, as another program would.
fn fill(disk: &Path) {
    let folder = disk.join("filler");
    fs::create_dir_all(&folder).unwrap();
    let mut file = fs::File::options().create(true).append(true).open(folder.join("bytes")).unwrap();
    while file.write_all(&[1; 4096]).is_ok() {}
    while fs::File::create(folder.join(fastrand::u64(..).to_string())).is_ok() {}
}

/// `/readyz` stays 200 all along, since calls are served.
async fn until_full(platform: &Platform, is_full: bool) {
    let admin = Router::new(&format!("http://{}", platform.server().admin));
    eventually(&format!("the disk to be full: {is_full}"), async || {
        check(admin.get("localhost", "/readyz").await.ok(), |text| text.contains("disk is full") == is_full)
    })
    .await;
    assert_eq!(platform.metrics().await.value("meitner_disk_full"), f64::from(is_full));
    let checked = platform.cli("check").await;
    let said = if is_full { checked.failed() } else { checked.ok() };
    assert_eq!(said.contains("disk is full") && said.contains("Free some space"), is_full, "{said}");
}

#[tokio::test]
async fn the_operator_can_delete_and_restart() {
    on_a_small_disk("the_operator_can_delete_and_restart", async |mut platform, disk| {
        let shop = greeter(&platform, "shop").await.name.clone();
        let other = greeter(&platform, "other").await.name.clone();
        for name in ["first", "second"] {
            platform.existing(&shop).declare_function(name, "binary", "#!/bin/sh\n", json!({})).await;
        }
        leave_free(disk, 1 << 20).await;
        for (name, tenant) in [("first", other.as_str()), ("second", shop.as_str())] {
            for line in [format!("fn delete --name {name}"), format!("pkg delete --name {name}")] {
                fill(disk);
                platform.existing(&shop).cli(&line).await.ok();
            }
            until_full(&platform, true).await;
            let refusal = platform.cli("env create --name new --image binary-env").await.failed();
            assert!(refusal.contains("disk is full"), "{refusal}");
            if name == "first" {
                assert_eq!(platform.existing(&shop).call("/hello").await.ok(), "hello");
            }
            fill(disk);
            platform.cli(&format!("tenant disable {tenant}")).await.ok();

            // Once after a stop, which gives up SQLite's log, and once after a kill.
            if name == "first" {
                platform.server().terminate();
                assert!(platform.server().ended().await.success());
            }
            platform.server().kill();
            fill(disk);
            platform.restart().await;
        }
        let log = platform.log();
        assert!(!log.contains("only if KUBECONFIG"), "{log}");
        assert!(matches!(log.matches("the sandbox is on").count(), 0 | 3), "it should stay as it was: {log}");

        fs::remove_dir_all(disk.join("filler")).unwrap();
        leave_free(disk, 100 << 20).await;
        until_full(&platform, false).await;
        platform.cli(&format!("tenant enable {shop}")).await.ok();
        assert_eq!(platform.existing(&shop).call("/hello").await.ok(), "hello");
        greeter(&platform, "new").await.call("/hello").await.ok();
    })
    .await;
}

#[tokio::test]
async fn deleting_the_objects_that_filled_it_makes_room() {
    on_a_small_disk("deleting_the_objects_that_filled_it_makes_room", async |platform, disk| {
        leave_free(disk, 16 << 20).await;
        let ledger = Ledger::new("default", 512 << 10);
        while ledger.write(&platform.api).await.ok_or_status(&[507]).is_ok() {}
        until_full(&platform, true).await;
        platform.api.delete(&path("default", "configmaps")).await;
        ledger.write(&platform.api).await.ok();
        until_full(&platform, false).await;
    })
    .await;
}

#[tokio::test]
async fn writes_get_errors_and_nothing_is_damaged() {
    on_a_small_disk("writes_get_errors_and_nothing_is_damaged", async |mut platform, disk| {
        let name = greeter(&platform, "shop").await.name.clone();
        let ledger = Ledger::new(&name, 64 << 10);
        leave_free(disk, 7 << 20).await;
        for refusal in ledger.until_refused(&platform.api).await {
            assert_eq!(refusal.status, 507, "{refusal:?}");
        }
        assert!(ledger.acknowledged() > 0);
        ledger.assert_kept(&platform.api).await;
        assert_eq!(platform.existing(&name).call("/hello").await.ok(), "hello");

        mount("remount,size=1g", disk).await;
        ledger.write(&platform.api).await.ok();
        ledger.upload(&platform.api).await.ok();
        platform.restart().await;
        ledger.assert_kept(&platform.api).await;
    })
    .await;
}
