//! `meitner backup` and `meitner restore`.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use meitner_testkit::{Output, Platform, setup, zip};

use crate::{greeter, ledger::Ledger};

async fn run(platform: &Platform, verb: &str, file: &str, data_dir: &Path) -> Output {
    platform.cli_as(&platform.kubeconfig, &[verb, file, "--data-dir", data_dir.to_str().unwrap()]).await
}

#[tokio::test]
async fn a_backup_of_a_busy_server_restores_objects_archives_and_credentials() {
    let mut platform = setup!().start().await;
    let shop = greeter(&platform, "shop").await;
    // Too large to lie in the Package itself.
    platform
        .setup
        .write("big.zip", zip(&[("run", b"#!/bin/sh\nprintf uploaded\n"), ("ballast", &[7; 1 << 20])]));
    shop.cli("fn create --name big --env binary --deploy big.zip --entrypoint run --url /big").await.ok();
    assert!(shop.cli("archive list").await.ok().contains(&shop.name));
    let (name, token) = (shop.name.clone(), platform.token());
    drop(shop);
    let other = platform.namespace("other").await.name.clone();
    let (before, during) = (Ledger::new(&other, 2048), Ledger::new("default", 2048));
    before.write(&platform.api).await.ok();
    before.upload(&platform.api).await.ok();
    tokio::select! {
        output = run(&platform, "backup", "saved", &platform.setup.data_dir) => drop(output.ok()),
        refusals = during.until_refused(&platform.api) => panic!("{refusals:?}"),
    }
    let saved = platform.setup.work_dir().join("saved");
    assert_eq!(saved.metadata().unwrap().permissions().mode() & 0o077, 0);

    platform.server().kill();
    fs::remove_dir_all(&platform.setup.data_dir).unwrap();
    platform.setup.data_dir = platform.setup.work_dir().join("restored");
    run(&platform, "restore", "saved", &platform.setup.data_dir).await.ok();
    platform.restart().await;
    assert_eq!(platform.existing(&name).call("/big").await.ok(), "uploaded");
    assert_eq!(platform.existing(&name).call("/hello").await.ok(), "hello");
    assert_eq!(platform.token(), token);
    before.assert_kept(&platform.api).await;
    Ledger::new("default", 2048).assert_kept(&platform.api).await;
}

#[tokio::test]
async fn nothing_is_restored_from_a_bad_backup_and_nothing_is_written_over() {
    let platform = setup!().start().await;
    let (data, work) = (&platform.setup.data_dir, platform.setup.work_dir());
    platform.api.control("POST", "/tenants/default/archives", b"some code").await.ok();
    for _ in 0..2 {
        run(&platform, "backup", "saved", data).await.ok();
    }
    let whole = fs::read(work.join("saved")).unwrap();
    let position = |text: &[u8]| whole.windows(text.len()).position(|window| window == text).unwrap();
    let changed = |at: usize| [&whole[..at], b"9", &whole[at + 1..]].concat();
    let cases = [
        (whole[..whole.len() / 2].to_vec(), "cut off"),
        (whole[..position(b"meitner-backup-end")].to_vec(), "cut off"),
        (changed(position(b"some code")), "damaged"),
        (changed(512), "format \"9\""),
        (b"a letter".to_vec(), "not a file that `meitner backup` wrote"),
    ];
    for (content, expected) in cases {
        platform.setup.write("bad", content);
        let refusal = run(&platform, "restore", "bad", &work.join("restored")).await.failed();
        assert!(refusal.contains(expected), "{expected}: {refusal}");
        assert_eq!(work.read_dir().unwrap().count(), 2, "something was left beside the two backups");
    }
    assert!(run(&platform, "restore", "saved", data).await.failed().contains("not empty"));
    assert!(run(&platform, "backup", "bad", data).await.failed().contains("is no backup"));
    assert_eq!(fs::read(work.join("bad")).unwrap(), b"a letter");
}

#[tokio::test]
async fn a_backup_is_of_the_server_that_the_cli_talks_to() {
    let mut platform = setup!().start().await;
    let (home, work) = (platform.setup.home(), platform.setup.work_dir());
    // An earlier server left its data in the default folder.
    platform.server().kill();
    let (stale, data) = (home.join(".local/share/meitner"), platform.setup.data_dir.clone());
    platform.setup.data_dir = stale;
    platform.restart().await;
    platform.setup.data_dir = data.clone();
    platform.restart().await;
    let saves_the_data = |output: Output| {
        let said = output.ok();
        assert!(said.contains(&format!("Saved {} ", data.display())), "{said}");
    };
    let without_kubeconfig = async || {
        let mut command = platform.setup.command(&platform.setup.binary);
        command.args(["backup", "saved"]);
        Output::of(command).await
    };
    let text = fs::read_to_string(&platform.kubeconfig).unwrap();
    saves_the_data(without_kubeconfig().await);
    saves_the_data(platform.cli("backup saved").await);
    saves_the_data(platform.cli_as(&platform.setup.write("copy", &text), &["backup", "saved"]).await);

    // Nothing connects to this address.
    platform.setup.write("remote", text.replace("127.0.0.1", "127.0.0.2"));
    let refusal = platform.cli("backup other --kubeconfig remote").await.failed();
    assert!(refusal.contains("127.0.0.2") && refusal.contains("--data-dir"), "{refusal}");
    assert!(!work.join("other").exists());

    platform.server().kill();
    saves_the_data(platform.cli("backup saved").await);
    let refusal = without_kubeconfig().await.failed();
    assert!(refusal.contains(data.to_str().unwrap()) && refusal.contains("--data-dir"), "{refusal}");
}
