use std::fs;

use meitner_testkit::{setup, zip};

use crate::{answering, has, json, names, python_tenant, refused};

#[tokio::test]
async fn source_is_built_and_a_failed_build_keeps_the_last_good_one() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    let write = |text: &str, script: &str| {
        let script = format!("#!/bin/sh\n{script}\ncp -r $SRC_PKG $DEPLOY_PKG\n");
        let files = [("user.py", answering(text)), ("build.sh", script)];
        platform.setup.write("src.zip", zip(&files.each_ref().map(|(name, text)| (*name, text.as_bytes()))))
    };
    let source = write("one", "echo building one");
    let created =
        shop.cli("package create --sourcearchive src.zip --env python --buildcmd ./build.sh").await.ok();
    let package = created.split('\'').nth(1).unwrap();
    assert!(package.starts_with("src-zip-"), "{created}");
    has(shop.cli(&format!("pkg info --name {package}")).await.ok(), "Status:      succeeded");
    has(shop.cli(&format!("pkg log --name {package} -f")).await.ok(), "building one");
    shop.cli(&format!("fn create --name user --pkg {package} --entrypoint user.main")).await.ok();
    assert_eq!(shop.cli("fn test --name user").await.ok(), "one");
    shop.cli(&format!("pkg getsrc --name {package} -o copy.zip")).await.ok();
    assert_eq!(fs::read(source.with_file_name("copy.zip")).unwrap(), fs::read(&source).unwrap());

    let update = format!("pkg update --name {package} --src src.zip");
    write("two", "echo out of glue; exit 3");
    has(shop.cli(&update).await.failed(), "out of glue");
    assert_eq!(shop.cli("fn test --name user").await.ok(), "one");
    assert_eq!(names(&shop, "pkg list --status failed").await, [package]);
    has(shop.cli(&update).await.failed(), "built again");
    has(shop.cli(&format!("pkg rebuild --name {package}")).await.failed(), "out of glue");

    write("three", "");
    shop.cli(&update).await.ok();
    assert_eq!(shop.cli("fn test --name user").await.ok(), "three");
    refused(shop.cli(&format!("pkg delete --name {package}")).await, "user");
}

#[tokio::test]
async fn a_large_deployment_is_uploaded_and_a_shared_package_needs_force() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    let mut random = fastrand::Rng::with_seed(1);
    let blob: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(400_000).collect();
    let folder = platform.setup.write("app/blob", &blob).parent().unwrap().to_owned();
    platform.setup.write("app/hello.py", answering("one"));
    shop.cli("pkg create --name app --env python --deploy app/*").await.ok();
    assert_eq!(json(&shop, "pkg info --name app").await["spec"]["deployment"]["type"], "url");
    for name in ["a", "b"] {
        shop.cli(&format!("fn create --name {name} --pkg app --entrypoint hello.main")).await.ok();
    }
    platform.setup.write("app/hello.py", answering("two"));
    refused(shop.cli("fn update --name a --deploy app/*").await, "--force");
    shop.cli("pkg update --name app --deploy app/* -f").await.ok();
    assert_eq!(shop.cli("fn test --name b").await.ok(), "two");

    std::os::unix::fs::symlink("linked.zip", folder.join("link")).unwrap();
    shop.cli("pkg getdeploy --name app -o app/link").await.ok();
    assert!(fs::read(folder.join("linked.zip")).unwrap().starts_with(b"PK"));

    let uploaded = shop.cli("archive upload --name app/blob").await.ok();
    let id = uploaded.split_whitespace().last().unwrap();
    has(shop.cli("archive list").await.ok(), id);
    has(shop.cli(&format!("archive get-url --id {id}")).await.ok(), &format!("/v1/archive?id={id}"));
    shop.cli(&format!("archive download --id {id} -o app/back")).await.ok();
    assert!(fs::read(folder.join("back")).unwrap() == blob);
    shop.cli(&format!("archive delete --id {id}")).await.ok();
    refused(shop.cli(&format!("archive download --id {id}")).await, id);
}
