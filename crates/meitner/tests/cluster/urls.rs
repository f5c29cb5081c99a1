//! The server may connect to every tenant's pods, but not on behalf of another tenant's Package.

use serde_json::json;

use crate::{chart::Release, support::POD_NAME};

#[tokio::test]
async fn a_packages_url_reaches_its_own_tenants_function_and_no_others() {
    let platform = &Release::shared().await;
    let (own, other) = (platform.tenant("own").await, platform.tenant("other").await);
    for tenant in [&own, &other] {
        tenant.environment("python", 0).await;
    }
    let serves_code = format!("def main(): return {POD_NAME:?}");
    own.function("code", "python", &serves_code, "--executortype newdeploy --minscale 1").await;
    let pod = platform.api.list(&own.path("pods")).await.remove(0)["status"]["podIP"].take();
    let service = platform.api.list(&own.path("services")).await.remove(0)["spec"]["clusterIP"].take();
    let pod = format!("http://{}:8888/", pod.as_str().unwrap());
    let service = format!("http://{}/", service.as_str().unwrap());

    for (tenant, name, url) in [(&other, "pod", &pod), (&other, "service", &service), (&own, "pod", &pod)] {
        let environment = json!({"name": "python", "namespace": tenant.name});
        let spec = json!({"environment": environment, "deployment": {"type": "url", "url": url}});
        tenant.create("Package", name, json!({"spec": spec})).await;
        let created = tenant.cli(&format!("fn create --name {name} --pkg {name}")).await;
        if tenant.name == own.name {
            created.ok();
        } else {
            let refusal = created.failed();
            assert!(refusal.contains("another tenant's function"), "{url}: {refusal}");
        }
    }
}
