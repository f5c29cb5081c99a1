//! Restarts, crashes, backups, and folders that cannot be used.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use meitner_local_apiserver::{DATABASE, DataDir, Error, KUBECONFIG, LocalApiServer, backup};
use tempfile::tempdir;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

const MAPS: &str = "/api/v1/namespaces/default/configmaps";

fn open(path: &Path) -> Result<LocalApiServer, Error> {
    LocalApiServer::open(&DataDir::open(path)?)
}

/// Runs itself as the child that writes.
#[tokio::test]
async fn acknowledged_writes_are_in_a_live_backup_and_survive_a_kill() {
    const FOLDER: &str = "MEITNER_TEST_WRITE_TO";
    if let Some(folder) = std::env::var_os(FOLDER) {
        let api = Api(open(folder.as_ref()).unwrap().client());
        for n in 0.. {
            api.post(MAPS, &named(&format!("m{n}"))).await.ok();
            println!("\nsaved m{n}");
        }
    }
    let (folder, restored) = (tempdir().unwrap(), tempdir().unwrap());
    let mut child = tokio::process::Command::new(std::env::current_exe().unwrap())
        .args(["acknowledged_writes_are_in_a_live_backup", "--nocapture"])
        .env(FOLDER, folder.path())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut saved = Vec::new();
    while saved.len() < 20 {
        saved.extend(lines.next_line().await.unwrap().unwrap().strip_prefix("saved ").map(str::to_owned));
    }
    assert!(matches!(open(folder.path()), Err(Error::InUse(_))));
    backup(folder.path(), &restored.path().join(DATABASE)).unwrap();
    let backed_up = saved.clone();
    child.kill().await.unwrap();
    while let Some(line) = lines.next_line().await.unwrap() {
        saved.extend(line.strip_prefix("saved ").map(str::to_owned));
    }
    for (folder, expected) in [(&folder, saved), (&restored, backed_up)] {
        let names = Api(open(folder.path()).unwrap().client()).names(MAPS).await;
        assert!(expected.iter().all(|name| names.contains(name)), "{names:?} lacks some of {expected:?}");
    }
    assert!(
        backup(folder.path(), &restored.path().join(DATABASE)).unwrap_err().to_string().contains("exists")
    );
}

#[tokio::test]
async fn a_restart_keeps_credentials_and_versions_and_stores_no_tenant_token() {
    let (folder, address) = (tempdir().unwrap(), ([127, 0, 0, 1], 8443).into());
    let kubeconfig = || fs::read_to_string(folder.path().join(KUBECONFIG)).unwrap();
    let first = open(folder.path()).unwrap();
    first.publish(address).unwrap();
    let (admin, tenant) = (kubeconfig(), issue(&first, "default").await);
    let stale = Api(first.client());
    let created = stale.post(MAPS, &named("a")).await.ok();
    stale.delete(&format!("{MAPS}/a")).await.ok();
    first.close().await;
    stale.get(MAPS).await.refused(500, "InternalError");

    let second = open(folder.path()).unwrap();
    second.publish(address).unwrap();
    assert_eq!(kubeconfig(), admin);
    assert!(second.authenticate(&bearer(&tenant)).is_some());
    let api = Api(second.client());
    for unreachable in [meta(&created, "resourceVersion"), "999"] {
        let mut events = api.watch(MAPS, &format!("resourceVersion={unreachable}")).await;
        assert_eq!(events.next().await.unwrap()["object"]["code"], 410);
    }
    let version = |object| meta(object, "resourceVersion").parse::<u64>().unwrap();
    let again = api.post(MAPS, &named("a")).await.ok();
    assert_eq!(version(&again), version(&created) + 2);
    let is_private = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o077 == 0;
    assert!(is_private(folder.path()));
    for path in fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()) {
        assert!(is_private(&path), "{path:?}");
        assert!(!String::from_utf8_lossy(&fs::read(&path).unwrap()).contains(token(&tenant)), "{path:?}");
    }
}

#[test]
fn damaged_or_newer_files_are_refused_by_name_and_left_alone() {
    type Harm = fn(&mut Vec<u8>);
    let cases: [(&str, Harm, &str); 7] = [
        (DATABASE, Vec::clear, "damaged"),
        (DATABASE, |bytes| bytes[..100].fill(7), "damaged"),
        (DATABASE, |bytes| bytes[4096..8192].fill(7), "damaged"),
        (DATABASE, |bytes| bytes[63] = 3, "upgrade Meitner"),
        ("format", |bytes| bytes[0] = b'2', "upgrade Meitner"),
        ("format", Vec::clear, "damaged"),
        ("authority.json", |bytes| bytes.truncate(90), "damaged"),
    ];
    for (file, harm, expected) in cases {
        let folder = tempdir().unwrap();
        drop(open(folder.path()).unwrap());
        let path = folder.path().join(file);
        let mut bytes = fs::read(&path).unwrap();
        harm(&mut bytes);
        fs::write(&path, &bytes).unwrap();
        let message = open(folder.path()).err().unwrap().to_string();
        assert!(message.contains(expected) && message.contains(file) && !message.contains('\n'), "{message}");
        assert!(fs::read(&path).unwrap() == bytes, "{file} was changed");
    }
}

#[test]
fn a_file_or_a_shared_folder_is_no_data_folder() {
    let shared = tempdir().unwrap();
    fs::set_permissions(shared.path(), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir(shared.path().join("projects")).unwrap();
    fs::write(shared.path().join("file"), "").unwrap();
    assert!(DataDir::open(shared.path().join("file")).unwrap_err().to_string().contains("not a folder"));
    assert!(DataDir::open(shared.path()).unwrap_err().to_string().contains("shared with other things"));
    assert_eq!(shared.path().metadata().unwrap().permissions().mode() & 0o777, 0o755);
    assert!(DataDir::open(shared.path().join("new/data")).unwrap().subdir("archives").unwrap().is_dir());
}
