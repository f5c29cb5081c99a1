//! A tenant comes, goes and comes back.

use futures::join;
use meitner_testkit::{Platform, Tenant, check, eventually};

use crate::{
    chart::Release,
    support::{POD_NAME, PYTHON, footprint, restricted_tenant, until_offboarded},
};

const EXECUTORS: [(&str, &str); 3] =
    [("/pool", "poolmgr-"), ("/deploy", "newdeploy-"), ("/image", "Directory listing")];
const RIGHTS: [&str; 4] = [
    "rolebindings/meitner-tenant",
    "secrets/meitner-agent",
    "serviceaccounts/meitner-cli",
    "networkpolicies/meitner",
];

#[tokio::test]
async fn all_executors_go_and_come_back() {
    offboard_and_onboard_all_executors(&*Release::shared().await).await;
}

pub async fn offboard_and_onboard_all_executors(platform: &Platform) {
    let shop = restricted_tenant(platform, "lifecycle").await;
    shop.environment("python", 1).await;
    join!(
        shop.function("pool", "python", POD_NAME, ""),
        shop.function("deploy", "python", POD_NAME, "--executortype newdeploy --minscale 1"),
        create_container_function(&shop),
    );
    until_served(&shop).await;

    shop.label(false).await;
    until_offboarded(&shop).await;
    until_may_create_pods(&shop, "no").await;
    for (path, _) in EXECUTORS {
        assert_eq!(shop.call(path).await.status, 404, "{path}");
    }

    shop.label(true).await;
    until_served(&shop).await;

    shop.cli("route delete --name image").await.ok();
    let has_no_ingress = |made: &Vec<String>| !made.iter().any(|it| it.starts_with("ingresses/"));
    eventually("the Ingress to go", async || check(footprint(&shop).await, has_no_ingress)).await;
}

/// Whether the agent or the kubelet is first is a matter of chance, so it takes as many pods as it needs.
#[tokio::test]
async fn new_pods_serve_before_the_kubelet_reports_them() {
    let platform = &Release::exclusive("cluster").await;
    const CODE: &str =
        "import os\ndef main():\n  print('log of', os.uname().nodename)\n  return os.uname().nodename\n";
    let shop = platform.tenant("early").await;
    shop.environment("python", 0).await;
    shop.function("once", "python", CODE, "--onceonly").await;
    let pod = eventually("a pod to answer before it has an address", async || {
        let name = shop.call("/once").await.ok();
        let pod = platform.api.find(&shop.path(&format!("pods/{name}"))).await;
        check(pod, |pod| pod.as_ref().is_some_and(|pod| pod["status"]["podIP"].is_null())).map(|_| name)
    })
    .await;
    eventually("its log to be kept", async || {
        check(shop.cli("fn logs --name once").await.ok(), |log| log.contains(&format!("log of {pod}")))
    })
    .await;
}

async fn create_container_function(tenant: &Tenant<'_>) {
    let line = format!(
        "fn run-container -n {} --name image --image {PYTHON} --port 8000 --command python3 --args",
        tenant.name
    );
    let words: Vec<_> = line.split(' ').chain(["-m http.server 8000 -d /app"]).collect();
    tenant.platform.cli_as(&tenant.platform.kubeconfig, &words).await.ok();
    tenant.cli("route create --name image --function image --url /image --createingress").await.ok();
}

async fn until_served(tenant: &Tenant<'_>) {
    for (path, words) in EXECUTORS {
        let answer = tenant.until_status(path, 200).await;
        assert!(answer.body.contains(words), "{path}: {answer:?}");
    }
    until_may_create_pods(tenant, "yes").await;
    eventually("the tenant's rights and objects", async || {
        check(footprint(tenant).await, |made| {
            let count = |start| made.iter().filter(|it| it.starts_with(start)).count();
            RIGHTS.iter().all(|right| made.iter().any(|it| it == right))
                && ["deployments/", "services/", "horizontalpodautoscalers/", "ingresses/"].map(count)
                    == [2, 2, 2, 1]
        })
    })
    .await;
}

async fn until_may_create_pods(tenant: &Tenant<'_>, verdict: &str) {
    let question =
        ["auth", "can-i", "create", "pods", "--as=system:serviceaccount:meitner:meitner", "-n", &tenant.name];
    eventually("Meitner's rights to follow", async || {
        check(tenant.platform.run("kubectl", &question).await, |output| output.stdout.trim() == verdict)
    })
    .await;
}
