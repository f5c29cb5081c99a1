//! A user who is no administrator.

use std::path::PathBuf;

use meitner_testkit::{Output, Tenant, check, eventually};
use serde_json::{Value, json};

use crate::{
    chart::Release,
    support::{POD_NAME, PYTHON},
};

#[tokio::test]
async fn rights_in_one_namespace_suffice_there_alone() {
    let platform = &Release::shared().await;
    let (own, other) = (platform.tenant("own").await, platform.tenant("other").await);
    other.environment("python", 0).await;
    other.declare_function("hello", "python", POD_NAME, json!({})).await;
    let kubeconfig = editor_of(&own).await;
    let ada = async |tenant: &Tenant<'_>, line: &str| {
        let words: Vec<_> = line.split(' ').chain(["-n", &tenant.name]).collect();
        platform.cli_as(&kubeconfig, &words).await
    };
    eventually("the binding to hold", async || check(ada(&own, "fn list").await, Output::is_ok)).await;

    let create = format!("fn create --name mine --env python --code {}", own.code("python", POD_NAME));
    ada(&own, &format!("env create --name python --image {PYTHON} --poolsize 0 --graceperiod 10")).await.ok();
    ada(&own, &create).await.ok();
    assert!(ada(&own, "fn test --name mine").await.ok().starts_with("poolmgr-python-"));
    eventually("the function's log", async || {
        check(ada(&own, "fn log --name mine").await, |output| output.stdout.contains("was called"))
    })
    .await;

    for line in ["fn list", &create, "fn test --name hello", "fn log --name hello", "tenant disable"] {
        let refusal = ada(&other, line).await.failed();
        assert!(refusal.contains("forbidden"), "{line}: {refusal}");
    }
    assert_eq!(other.instances().await, [""; 0]);
}

/// The kubeconfig of someone with the role `edit` in this namespace, and no other.
async fn editor_of(tenant: &Tenant<'_>) -> PathBuf {
    let kubectl = async |line: &str| {
        let words: Vec<_> = line.split(' ').chain(["-n", &tenant.name]).collect();
        tenant.platform.run("kubectl", &words).await.ok()
    };
    kubectl("create serviceaccount ada").await;
    kubectl(&format!("create rolebinding ada --clusterrole edit --serviceaccount {}:ada", tenant.name)).await;
    let mut config: Value =
        serde_json::from_str(&kubectl("config view --minify --flatten -o json").await).unwrap();
    config["users"][0]["user"] = json!({"token": kubectl("create token ada").await.trim()});
    tenant.platform.setup.write("ada.kubeconfig", config.to_string())
}
