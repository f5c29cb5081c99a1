use meitner_testkit::{check, eventually, setup};

use crate::answering;

#[tokio::test]
async fn a_tenant_comes_goes_and_comes_again() {
    let platform = setup!().start_or_join().await;
    let shop = platform.tenant("shop").await;
    shop.environment("python", 1).await;
    // All tenants share the paths of the shared host, so these have the tenant's name in them.
    let executors = ["poolmgr", "newdeploy"].map(|executor| (executor, format!("{executor}-{}", shop.name)));
    for (executor, name) in &executors {
        shop.function(name, "python", &answering(executor), &format!("--executortype {executor}")).await;
    }
    let routes = || {
        let hosts = [shop.host(), "localhost".to_owned()].into_iter();
        hosts.flat_map(|host| {
            executors.iter().map(move |(body, name)| (host.clone(), format!("/{name}"), *body))
        })
    };
    for (host, path, body) in routes() {
        assert_eq!(platform.router.get(&host, &path).await.ok(), body);
    }
    assert!(shop.instances().await.len() >= executors.len());

    platform.cli(&format!("tenant disable {}", shop.name)).await.ok();
    for (host, path, _) in routes() {
        assert_eq!(platform.router.get(&host, &path).await.status, 404, "{host}{path}");
    }
    shop.until_nothing_runs().await;
    if platform.is_cluster() {
        for resource in ["deployments", "services", "horizontalpodautoscalers", "rolebindings"] {
            let path = shop.path(resource);
            eventually(&format!("no {resource}"), async || {
                check(platform.api.list(&path).await, Vec::is_empty)
            })
            .await;
        }
    }

    platform.cli(&format!("tenant enable {}", shop.name)).await.ok();
    for (host, path, body) in routes() {
        assert_eq!(platform.router.get(&host, &path).await.ok(), body);
    }
}
