//! What version 0.1 stored opens whole.
//!
//! Its binary made the files in `release-0.1`: a stopped server's data folder without `servers`, that server's
//! backup, and a list of what it held. Their keys and tokens belong to no other server.

use std::{fs, path::Path};

use meitner_testkit::{Api, Output, Setup, check, eventually, setup};
use ring::digest::{SHA256, digest};
use serde_json::Value;

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults/release-0.1");

async fn assert_whole(setup: Setup) {
    let contents: Value = serde_json::from_str(include_str!("release-0.1/contents.json")).unwrap();
    let mut platform = setup.start().await;
    // The first start migrates, and the second reads what that wrote.
    for _ in 0..2 {
        for (path, fields) in contents["objects"].as_object().unwrap() {
            let object = platform.api.get(path).await;
            for (field, value) in fields.as_object().unwrap() {
                assert_eq!(object.pointer(field), Some(value), "{path} {field}");
            }
        }
        let functions = ["literal", "uploaded", "built", "unscoped"].map(|name| ("shop", name));
        for (tenant, name) in functions.into_iter().chain([("blog", "unscoped")]) {
            assert_eq!(platform.existing(tenant).first_answer(&format!("/{name}")).await.ok(), name);
        }

        assert_eq!(platform.token(), contents["adminToken"]);
        let kubeconfig = fs::read_to_string(&platform.kubeconfig).unwrap();
        let kubeconfig = kubeconfig.replace(&platform.token(), contents["tenantToken"].as_str().unwrap());
        let own = Api::connect(&platform.setup.write("shop", kubeconfig)).await;
        own.get("/api/v1/namespaces/shop/secrets/db").await;
        assert_eq!(own.send("GET", "/api/v1/namespaces/blog/secrets", &Value::Null).await.status, 403);
        assert!(platform.cli("tenant kubeconfig shop --list").await.ok().contains("token-"));

        let data = &platform.setup.data_dir;
        let is_closed = async || check(data.join("archives/marks/claimed").exists(), |exists| *exists);
        eventually("the pruner's pass", is_closed).await;
        for (path, sum) in contents["archives"].as_object().unwrap() {
            assert_eq!(*sum, hex::encode(digest(&SHA256, &fs::read(data.join(path)).expect(path))));
        }
        platform.restart().await;
    }
}

#[tokio::test]
async fn a_data_folder_of_version_0_1_opens_whole() {
    let setup = setup!();
    fs::create_dir(&setup.data_dir).unwrap();
    let mut tar = setup.command("tar");
    tar.arg("-xf").arg(Path::new(FILES).join("data-folder.tar")).arg("-C").arg(&setup.data_dir);
    Output::of(tar).await.ok();
    assert_whole(setup).await;
}

#[tokio::test]
async fn a_backup_of_version_0_1_restores_whole() {
    let setup = setup!();
    let mut restore = setup.command(&setup.binary);
    restore.arg("restore").arg(Path::new(FILES).join("backup.tar")).arg("--data-dir").arg(&setup.data_dir);
    Output::of(restore).await.ok();
    assert_whole(setup).await;
}
