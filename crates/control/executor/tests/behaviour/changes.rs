//! Edits, missing objects and conditions.

use meitner_backend::Reason;
use meitner_dispatch::{Functions, Refusal};
use serde_json::json;

use crate::world::{World, bytes, until};

#[tokio::test]
async fn each_change_replaces_instances_and_fails_no_call() {
    let world = World::new(1).await;
    world.create("Secret", "key", json!({"data": {"token": bytes("old")}})).await;
    world.create("ConfigMap", "conf", json!({"data": {"mode": "old"}})).await;
    let named = |name| json!([{"name": name, "namespace": "shop"}]);
    world.function("f", "one", json!({"secrets": named("key"), "configmaps": named("conf")})).await;
    let replica = world.serve().await;
    let busy = replica.call("f").await;
    let (draining, unused) = (world.pod(&busy), world.pod(&replica.call("f").await));
    let pod = async || world.pod(&replica.call("f").await);
    let claim = async || pod().await.claim.lock().clone().unwrap();

    world.set_code("f", "two").await;
    until("the code is new", async || pod().await.code() == "two").await;
    until("the unused one is gone", async || unused.gone.is_cancelled()).await;
    assert!(!draining.gone.is_cancelled());
    drop(busy);
    until("the busy one is gone", async || draining.gone.is_cancelled()).await;

    world.patch("Secret", "key", json!({"data": {"token": bytes("new")}})).await;
    until("the secret is new", async || claim().await.secrets["key"]["token"] == "new").await;
    world.patch("ConfigMap", "conf", json!({"data": {"mode": "new"}})).await;
    until("the config is new", async || claim().await.config_maps["conf"]["mode"] == "new").await;
    world.patch("Environment", "env", json!({"spec": {"runtime": {"image": "node-env"}}})).await;
    until("the image is new", async || pod().await.image() == "node-env").await;
    until("no old one is left", async || world.machine.alive().iter().all(|it| it.image() == "node-env"))
        .await;
}

#[tokio::test]
async fn the_last_good_build_serves_and_a_first_build_fails_fast() {
    let world = World::new(0).await;
    world.function("built", "one", json!({})).await;
    world.function("new", "one", json!({})).await;
    let source_only =
        json!({"spec": {"deployment": null, "source": {"type": "literal", "literal": bytes("src")}}});
    world.patch("Package", "new", source_only.clone()).await;
    let replica = world.serve().await;
    let pod = world.pod(&replica.call("built").await);
    world.patch("Package", "built", source_only).await;
    world.condition("Function", "built", "PackageReady", "BuildPending").await;
    assert_eq!(world.pod(&replica.call("built").await).name, pod.name);

    world.condition("Function", "new", "Ready", "BuildPending").await;
    assert!(matches!(replica.try_call("new").await, Err(Refusal::Failed { .. })));
    world.set_code("new", "done").await;
    world.condition("Function", "new", "Ready", "Available").await;
    assert_eq!(world.pod(&replica.call("new").await).code(), "done");
}

#[tokio::test]
async fn a_load_failure_reaches_the_owner_and_a_fix_cures_it() {
    let world = World::new(1).await;
    world.function("f", "broken", json!({})).await;
    let replica = world.serve().await;
    assert_eq!(replica.workloads().prepare("f", 1).await.unwrap_err().reason, Reason::LoadFailed);
    assert!(matches!(replica.try_call("f").await, Err(Refusal::Failed { why }) if why.contains("NameError")));
    assert_eq!(
        world.condition("Function", "f", "Ready", "LoadFailed").await["message"],
        "Traceback: NameError"
    );
    world.set_code("f", "fixed").await;
    world.condition("Function", "f", "Ready", "Available").await;
    replica.workloads().prepare("f", 1).await.unwrap();
    assert_eq!(world.pod(&replica.workloads().instances("f").try_lease().unwrap()).code(), "fixed");
}

#[tokio::test]
async fn what_is_missing_is_named_until_it_comes() {
    let world = World::new(0).await;
    world.function("secret", "one", json!({"secrets": [{"name": "key", "namespace": "shop"}]})).await;
    world.function("env", "one", json!({"environment": {"name": "other", "namespace": "shop"}})).await;
    world
        .function("package", "one", json!({"package": {"packageref": {"name": "none", "namespace": "shop"}}}))
        .await;
    let replica = world.serve().await;
    for (name, reason) in
        [("secret", "SecretNotFound"), ("env", "EnvironmentNotFound"), ("package", "PackageNotFound")]
    {
        assert_eq!(world.condition("Function", name, "Ready", reason).await["status"], "False");
        assert!(matches!(replica.try_call(name).await, Err(Refusal::Failed { .. })));
    }
    world
        .create("Environment", "other", json!({"spec": {"version": 3, "runtime": {"image": "unknown"}}}))
        .await;
    world.condition("Function", "env", "Ready", "UnknownRuntime").await;
    world.create("Secret", "key", json!({})).await;
    world.condition("Function", "secret", "Ready", "Available").await;
    replica.call("secret").await;
}

#[tokio::test]
async fn what_has_no_effect_here_says_so() {
    let world = World::new(0).await;
    world.function("tool", "one", json!({"tool": {"description": "adds"}})).await;
    let container = json!({
        "InvokeStrategy": {"StrategyType": "execution", "ExecutionStrategy": {"ExecutorType": "container", "MaxScale": 1}},
        "podspec": {"containers": [{"name": "image", "image": "nginx", "ports": [{"containerPort": 80}]}]},
    });
    world.function("image", "one", container).await;
    let _replica = world.serve().await;
    world.condition("Function", "image", "Ready", "NeedsCluster").await;
    let ignored = world.condition("Function", "tool", "FieldsHonored", "FieldIgnored").await;
    assert!(ignored["message"].as_str().unwrap().contains("spec.tool"));
}

#[tokio::test]
async fn a_handle_follows_its_name_through_deletion() {
    let world = World::new(0).await;
    world.function("f", "one", json!({})).await;
    let replica = world.serve().await;
    let (busy, handle) = (replica.call("f").await, replica.workloads().instances("f"));
    world.delete("Function", "f").await;
    world.delete("Package", "f").await;
    until("it is forgotten", async || replica.workloads().functions().await.is_empty()).await;
    assert_eq!((handle.lease().await.err(), world.machine.loaded()), (Some(Refusal::Gone), 1));
    drop(busy);
    until("its instance is gone", async || world.machine.loaded() == 0).await;
    world.function("f", "two", json!({})).await;
    world.condition("Function", "f", "Ready", "Available").await;
    assert_eq!(world.pod(&handle.lease().await.unwrap()).code(), "two");
}

#[tokio::test]
async fn a_lowered_concurrency_drains_the_instances_beyond_it() {
    let world = World::new(0).await;
    world.function("f", "one", json!({})).await;
    let replica = world.serve().await;
    let busy = futures::future::join_all((0..3).map(|_| replica.call("f"))).await;
    world.patch("Function", "f", json!({"spec": {"requestsPerPod": 1000, "concurrency": 1}})).await;
    world.condition("Function", "f", "Ready", "Available").await;
    let later = futures::future::join_all((0..6).map(|_| replica.call("f"))).await;
    assert!(later.iter().all(|lease| world.pod(lease).name == world.pod(&later[0]).name));
    assert_eq!(world.machine.loaded(), 3);
    drop(busy);
    until("one is left", async || world.machine.loaded() == 1).await;
}
