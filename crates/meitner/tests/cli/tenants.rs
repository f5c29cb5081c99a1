use meitner_testkit::{check, eventually, setup};

use crate::{answering, has, json, names, python_tenant, refused, warned};

#[tokio::test]
async fn a_tenant_is_limited_disabled_and_enabled_again() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    shop.function("hello", "python", &answering("hi"), "").await;
    has(platform.cli("tenant list").await.ok(), &shop.name);

    shop.cli("tenant set --max-instances 7 --hosts shop.example").await.ok();
    eventually("the host to be granted", async || {
        check(shop.cli("tenant status").await.ok(), |status| status.contains("shop.example"))
    })
    .await;
    let most_instances = async || {
        let limits = json(&shop, "tenant status").await["limits"].take();
        limits.as_array().unwrap().iter().find(|limit| limit["name"] == "max-instances").unwrap()["max"]
            .as_u64()
    };
    assert_eq!(most_instances().await, Some(7));
    refused(shop.cli("tenant set --max-instances many").await, "many");
    shop.cli("tenant set --max-instances unlimited").await.ok();
    assert_eq!(most_instances().await, None);

    platform.cli(&format!("tenant disable {}", shop.name)).await.ok();
    assert_eq!(shop.call("/hello").await.status, 404);
    assert_eq!(names(&shop, "fn list").await, ["hello"]);
    refused(shop.cli("fn test --name hello").await, "tenant enable");
    refused(shop.cli("tenant status").await, "not a tenant");
    warned(shop.cli("route create --function hello --url /new").await, "tenant enable");
    shop.cli("tenant enable").await.ok();
    assert_eq!(shop.call("/new").await.ok(), "hi");

    refused(platform.cli("tenant disable default").await, "--tenant");
    refused(platform.cli("tenant enable kube-system").await, "reserved");
    refused(platform.cli("tenant enable a --function-namespace b").await, "not supported");
    refused(platform.cli("env create -n nowhere --name python --image python-env").await, "tenant enable");
}
