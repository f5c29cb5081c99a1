//! Commands that must not lose code or objects, nor claim a success that they did not see.

use meitner_testkit::{setup, zip};

use crate::{answering, has, json, names, python_tenant, refused, warned};

fn environment_in(namespace: &str) -> String {
    format!(
        "kind: DeploymentConfig\nname: app\nuid: app-1\n---\napiVersion: fission.io/v1\nkind: Environment\n\
         metadata: {{name: python, namespace: {namespace}}}\n\
         spec: {{version: 3, poolsize: 0, runtime: {{image: ghcr.io/fission/python-env}}}}\n"
    )
}

#[tokio::test]
async fn destroy_spares_other_namespaces_and_wait_needs_a_tenant() {
    let platform = setup!().start().await;
    let (prod, staging) = (platform.tenant("prod").await, platform.namespace("staging").await);
    platform.setup.write("specs/app.yaml", environment_in(&prod.name));
    prod.cli("spec apply").await.ok();
    warned(staging.cli("spec apply --force").await, "tenant");
    refused(staging.cli("spec apply --force --wait").await, "are stored");
    has(staging.cli("spec list --force-namespace").await.ok(), &staging.name);

    refused(staging.cli("spec destroy").await, "--force-namespace");
    let deleted = format!("deleted: python (namespace {})", staging.name);
    has(staging.cli("spec destroy --force-namespace").await.ok(), &deleted);
    assert!(names(&staging, "env list").await.is_empty());
    assert_eq!(names(&prod, "env list").await, ["python"]);
}

#[tokio::test]
async fn new_code_keeps_the_source_unless_a_build_would_replace_it() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    let (code, script) = (answering("built"), b"#!/bin/sh\ncp -r $SRC_PKG $DEPLOY_PKG\n");
    platform.setup.write("src.zip", zip(&[("user.py", code.as_bytes()), ("build.sh", script)]));
    platform.setup.write("own.zip", zip(&[("user.py", answering("own").as_bytes())]));
    shop.cli("pkg create --name app --env python --src src.zip --buildcmd ./build.sh").await.ok();
    shop.cli("fn create --name user --pkg app --entrypoint user.main").await.ok();
    let source = async || json(&shop, "pkg info --name app").await["spec"]["source"].clone();
    let before = source().await;

    shop.cli("pkg update --name app --deploy own.zip").await.ok();
    assert_eq!(shop.cli("fn test --name user").await.ok(), "own");
    assert_eq!(source().await, before);
    warned(shop.cli("pkg update --name app --deploy own.zip --buildcmd other").await, "source");
    assert_ne!(source().await, before);
}
