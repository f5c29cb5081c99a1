//! A full disk, and a data folder that must not be used.

use std::{fs, path::Path, process::Command};

use meitner_testkit::{Output, setup};

use crate::{greeter, ledger::Ledger};

/// Names the folder on which the test may mount, once it runs in a mount namespace of its own.
const MOUNT_POINT: &str = "MEITNER_TEST_MOUNT_POINT";

async fn mount(options: &str, folder: &Path) {
    let mut command = Command::new("mount");
    command.args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(folder);
    Output::of(command).await.ok();
}

#[tokio::test]
async fn a_full_disk_gives_errors_and_no_damage() {
    if let Some(folder) = std::env::var_os(MOUNT_POINT) {
        return fill_a_small_disk(folder.as_ref()).await;
    }
    if !rustix::process::geteuid().is_root() {
        return eprintln!("A full disk is NOT tested: only root can mount one.");
    }
    let (folder, mut again) = (tempfile::tempdir().unwrap(), Command::new("unshare"));
    again.arg("--mount").arg(std::env::current_exe().unwrap()).env(MOUNT_POINT, folder.path());
    again.args(["--exact", "store::a_full_disk_gives_errors_and_no_damage"]);
    assert!(Output::of(again).await.ok().contains("1 passed"));
}

async fn fill_a_small_disk(disk: &Path) {
    mount("size=1g", disk).await;
    let mut setup = setup!();
    setup.data_dir = disk.join("data");
    let mut platform = setup.start().await;
    let name = greeter(&platform, "shop").await.name.clone();
    let ledger = Ledger::new(&name, 64 << 10);
    let space = rustix::fs::statvfs(disk).unwrap();
    let used = (space.f_blocks - space.f_bfree) * space.f_frsize;
    mount(&format!("remount,size={}", used + (3 << 20)), disk).await;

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
}

#[tokio::test]
async fn a_damaged_or_newer_store_is_refused_by_name_and_left_as_it_is() {
    let mut platform = setup!().start().await;
    let name = greeter(&platform, "shop").await.name.clone();
    let second = Output::of(platform.setup.serve_command()).await.failed();
    assert!(second.contains("another Meitner server"), "{second}");
    platform.server().terminate();
    assert!(platform.server().ended().await.success());

    type Harm = fn(&mut Vec<u8>);
    let cases: [(&str, Harm, &str); 7] = [
        ("resources.db", |bytes| bytes[4096..].fill(0xab), "damaged"),
        ("resources.db", |bytes| bytes.truncate(bytes.len() / 2), "damaged"),
        ("resources.db", Vec::clear, "damaged"),
        // SQLite's user version.
        ("resources.db", |bytes| bytes[63] = 99, "has format 99"),
        ("authority.json", |bytes| bytes.truncate(40), "damaged"),
        ("format", |bytes| *bytes = b"99\n".into(), "has format 99"),
        ("format", |bytes| *bytes = b"one\n".into(), "damaged"),
    ];
    for (file, harm, expected) in cases {
        let path = platform.setup.data_dir.join(file);
        let sound = fs::read(&path).unwrap();
        let mut harmed = sound.clone();
        harm(&mut harmed);
        fs::write(&path, &harmed).unwrap();
        let refusal = Output::of(platform.setup.serve_command()).await.failed();
        assert!(refusal.contains(&format!("data/{file}")) && refusal.contains(expected), "{file}: {refusal}");
        assert!(fs::read(&path).unwrap() == harmed, "{file} was changed");
        fs::write(&path, sound).unwrap();
    }
    platform.restart().await;
    assert_eq!(platform.existing(&name).call("/hello").await.ok(), "hello");
}
