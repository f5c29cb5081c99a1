use meitner_tenancy::Leadership;
use serde_json::{Value, json};

use crate::world::{TENANT, World, by_name};

const WATCH: &str = "KubernetesWatchTrigger";

async fn watch(world: &World, type_: &str) {
    let labels = json!({"app": "cart"});
    let spec =
        json!({"namespace": TENANT, "type": type_, "labelselector": labels, "functionref": by_name("one")});
    world.create(WATCH, &type_.to_lowercase(), spec).await;
}

async fn pod(world: &World, namespace: &str, name: &str, app: &str) {
    let object =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "labels": {"app": app}}});
    world.send("POST", &format!("/api/v1/namespaces/{namespace}/configmaps"), object).await;
}

#[tokio::test]
async fn matching_events_of_the_own_namespace_arrive_once_and_in_order() {
    let world = World::new(&[]).await;
    let _server = world.serve_as_on_a_cluster();
    pod(&world, TENANT, "early", "cart").await;
    watch(&world, "POD").await;
    world.condition(WATCH, "pod", "Ready=False/FunctionNotFound").await;
    pod(&world, "default", "foreign", "cart").await;
    pod(&world, TENANT, "unlabelled", "other").await;
    // More than the queue holds, while there is no function to take them.
    // Padded, so that their order is the same if the watch starts late and lists them by name.
    let names: Vec<_> = (0..40).map(|number| format!("pod-{number:02}")).collect();
    for name in &names {
        pod(&world, TENANT, name, "cart").await;
    }
    world.refuse_next_lease();
    world.function("one").await;
    world.condition(WATCH, "pod", "Ready=True/Subscribed").await;
    let early = format!("/api/v1/namespaces/{TENANT}/configmaps/early");
    world.send("PATCH", &early, json!({"data": {"a": "b"}})).await;
    world.send("DELETE", &early, json!({})).await;

    let mut expected = vec!["ADDED early".to_owned()];
    expected.extend(names.iter().map(|name| format!("ADDED {name}")));
    expected.extend(["MODIFIED early".into(), "DELETED early".into()]);
    let calls = world.calls(expected.len()).await;
    let events = calls.iter().map(|call| {
        let object: Value = serde_json::from_slice(&call.body).unwrap();
        format!("{} {}", call.header("x-kubernetes-event-type"), object["metadata"]["name"].as_str().unwrap())
    });
    assert_eq!(events.collect::<Vec<_>>(), expected);
    let call = &calls[0];
    assert_eq!((&*call.method, call.header("content-type")), ("POST", "application/json"));
    assert_eq!(call.header("x-kubernetes-object-type"), "Pod");
}

#[tokio::test]
async fn missing_rights_are_reported() {
    let world = World::new(&["one"]).await;
    let _server = world.serve_as_on_a_cluster();
    watch(&world, "service").await;
    let message = world.condition(WATCH, "service", "Ready=False/WatchStartFailed").await;
    assert!(message.contains("list and watch services"), "{message}");
}

#[tokio::test]
async fn without_a_cluster_every_kind_says_that_it_never_fires() {
    let world = World::new(&["one"]).await;
    let _server = world.serve(Leadership::always());
    for type_ in meitner_resources::WATCH_TYPES {
        watch(&world, type_).await;
        assert!(world.condition(WATCH, type_, "Ready=False/KindNotServed").await.contains("never fire"));
    }
}

#[tokio::test]
async fn a_watch_whose_calls_fail_is_not_ready_until_one_succeeds() {
    let world = World::new(&["bad"]).await;
    watch(&world, "pod").await;
    world.edit(WATCH, "pod", json!({"functionref": by_name("bad")})).await;
    let _server = world.serve_as_on_a_cluster();
    pod(&world, TENANT, "first", "cart").await;
    assert!(world.condition(WATCH, "pod", "Ready=False/CallFailed").await.contains("500"));
    world.fix();
    pod(&world, TENANT, "second", "cart").await;
    world.condition(WATCH, "pod", "Ready=True/Subscribed").await;
}
