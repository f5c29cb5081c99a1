//! The local API server's bounds, and input that no ordinary client sends.

use http::Request;
use serde_json::{Value, json};

use crate::support::*;

const MAPS: &str = "/api/v1/namespaces/default/configmaps";

fn filled(name: &str, bytes: usize) -> Value {
    json!({"metadata": {"name": name}, "data": {"k": "x".repeat(bytes)}})
}

#[tokio::test]
async fn what_is_too_large_or_too_deep_is_refused() {
    let api = Api::temporary();
    for bytes in [1600 << 10, 4 << 20] {
        api.post(MAPS, &filled("a", bytes)).await.refused(413, "RequestEntityTooLarge");
    }
    let environments = "/apis/fission.io/v1/namespaces/default/environments";
    let mut deep = environment("a");
    deep["spec"]["x"] = (0..100).fold(json!(1), |inner, _| json!([inner]));
    api.post(environments, &deep).await.refused(400, "BadRequest");
    api.post(environments, &environment("a")).await.ok();
    let doubling =
        (0..60).map(|n| json!({"op": "copy", "from": "/spec", "path": format!("/spec/{n}")})).collect();
    api.call("PATCH", &format!("{environments}/a"), JSON_PATCH, &doubling)
        .await
        .refused(413, "RequestEntityTooLarge");
}

#[tokio::test]
async fn malformed_bodies_are_the_callers_error_and_change_nothing() {
    let api = Api::temporary();
    let environments = "/apis/fission.io/v1/namespaces/default/environments";
    for (collection, object) in [(MAPS, named("a")), (environments, environment("a"))] {
        let (path, before) = (format!("{collection}/a"), api.post(collection, &object).await.ok());
        for odd in [json!(1), json!("x"), json!([1]), json!({"labels": []}), json!({"finalizers": [null]})] {
            for body in [json!([odd]), json!({"metadata": odd})] {
                for (method, media) in
                    [("PUT", JSON), ("PATCH", MERGE), ("PATCH", STRATEGIC), ("PATCH", JSON_PATCH)]
                {
                    let reply = api.call(method, &path, media, &body).await;
                    assert!((400..500).contains(&reply.code), "{method} {media} {body}: {reply:?}");
                }
            }
        }
        assert_eq!(api.get(&path).await.ok(), before);
    }
    let whole = b"k8s\0\x12\x0d\x0a\x03\x0a\x01b\x12\x06\x0a\x01k\x12\x01v";
    let request = || Request::post(MAPS).header("content-type", "application/vnd.kubernetes.protobuf");
    for cut in 0..whole.len() {
        let reply = api.send(request(), whole[..cut].to_vec()).await;
        assert!(matches!(reply.code, 400 | 422), "{reply:?}");
    }
    assert_eq!(api.send(request(), whole.to_vec()).await.ok()["data"], json!({"k": "v"}));
}

#[tokio::test]
async fn only_the_newest_events_are_kept() {
    let (api, events) = (Api::temporary(), "/api/v1/namespaces/default/events");
    for n in 0..203 {
        api.post(events, &named(&format!("e{n:03}"))).await.ok();
    }
    let names = api.names(events).await;
    assert_eq!((names.len(), names[0].as_str()), (200, "e003"));
}

#[tokio::test]
async fn a_watch_that_falls_behind_gets_410_in_its_stream() {
    let api = Api::temporary();
    let mut events = api.watch(MAPS, "").await;
    for n in 0..13 {
        api.post(MAPS, &filled(&format!("m{n}"), 1400 << 10)).await.ok();
    }
    let event = events.next().await.unwrap();
    assert_eq!(json!([event["type"], event["object"]["code"]]), json!(["ERROR", 410]));
    assert_eq!(events.next().await, None);
}

#[tokio::test]
async fn a_quiet_watch_ends_with_a_bookmark_to_resume_from() {
    let api = Api::temporary();
    let created = api.post(NAMESPACES, &named("other")).await.ok();
    let mut events = api.watch(MAPS, "resourceVersion=1&allowWatchBookmarks=true&timeoutSeconds=1").await;
    assert_eq!(
        meta(&events.expect("BOOKMARK", "").await, "resourceVersion"),
        meta(&created, "resourceVersion")
    );
    assert_eq!(events.next().await, None);
}

/// Not part of the contract: whether a cluster can do this depends on its version and its etcd.
#[tokio::test]
async fn a_streamed_list_ends_with_a_marked_bookmark() {
    let (api, secrets) = (Api::temporary(), "/api/v1/namespaces/default/secrets");
    api.post(secrets, &named("a")).await.ok();
    let query = "sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true";
    let mut events = api.watch(secrets, query).await;
    events.expect("ADDED", "a").await;
    let bookmark = events.expect("BOOKMARK", "").await;
    assert_eq!(bookmark["kind"], "Secret");
    assert_eq!(bookmark["metadata"]["annotations"]["k8s.io/initial-events-end"], "true");
}
