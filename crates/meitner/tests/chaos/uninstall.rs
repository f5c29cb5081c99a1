//! `helm uninstall` ends all that runs, and a later install serves the same resources.

use meitner_testkit::{Platform, Tenant, check, eventually, path, setup, zip};

use crate::{
    replicas::{CHART, name, settled},
    shop::{self, POD_NAME, until_routed},
};

const PATHS: [&str; 3] = ["/hello", "/deployed", "/stored"];

async fn helm(platform: &Platform, words: &[&str]) -> String {
    platform.run("helm", &[words, &["--namespace", "meitner"]].concat()).await.ok()
}

/// What runs for the tenant, or lets Meitner in.
async fn footprint(shop: &Tenant<'_>) -> Vec<String> {
    let kinds = ["pods", "deployments", "replicasets", "services", "horizontalpodautoscalers"];
    let paths =
        kinds.into_iter().chain(["rolebindings", "secrets", "networkpolicies"]).map(|it| shop.path(it));
    let mut found = Vec::new();
    for path in paths.chain([path("meitner", "ingresses")]) {
        found.extend(shop.platform.api.list(&path).await.iter().map(|it| format!("{path}/{}", name(it))));
    }
    found
}

pub async fn and_install_again(platform: &Platform) -> String {
    let shop = shop::open(platform, &settled(platform).await, "uninstall", 1).await;
    shop.function("deployed", "python", POD_NAME, "--executortype newdeploy --minscale 1").await;
    // Too large for a Package, so that it is in the archive store.
    platform.setup.write("large.zip", zip(&[("app.py", POD_NAME.as_bytes()), ("data", &vec![0; 300 << 10])]));
    shop.cli("fn create --name stored --env python --deploy large.zip --entrypoint app.main").await.ok();
    shop.cli("route create --name stored --function stored --url /stored --createingress").await.ok();
    for path in PATHS {
        shop.first_answer(path).await.ok();
    }
    let has_ingress = |made: &Vec<String>| made.iter().any(|it| it.contains("/ingresses/"));
    let before = eventually("the Ingress", async || check(footprint(&shop).await, has_ingress)).await;

    let values = helm(platform, &["get", "values", "meitner", "--output", "json"]).await;
    let values = platform.setup.write("values.json", values);
    helm(platform, &["uninstall", "meitner"]).await;
    let left = footprint(&shop).await;
    eventually("the release's own pods to go", async || {
        check(platform.instances("meitner").await, Vec::is_empty)
    })
    .await;

    helm(platform, &["install", "meitner", CHART, "--values", values.to_str().unwrap()]).await;
    let replicas = settled(&setup!().join_cluster().await).await;
    assert_eq!(left, [""; 0]);
    for path in PATHS {
        until_routed(&shop, &replicas, path, true).await;
        replicas[0].router.get(&shop.host(), path).await.ok();
    }
    format!("{} objects went with the release, and all functions answer again", before.len())
}
