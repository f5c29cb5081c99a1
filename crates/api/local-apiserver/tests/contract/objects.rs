//! Reading and writing. On a cluster, controllers may add a status or `kube-root-ca.crt` at any time.

use http::Request;
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn create_fills_in_identity_and_refuses_what_cannot_be_created() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, maps, environments, .. } = &sandbox;
    let created = api.post(maps, &named("a")).await.ok();
    assert_eq!((meta(&created, "uid").len(), meta(&created, "namespace")), (36, sandbox.name.as_str()));
    assert_eq!(api.get(&format!("{maps}/a")).await.ok(), created);
    api.post(maps, &named("a")).await.refused(409, "AlreadyExists");
    api.post(maps, &named("Not_A_Name")).await.refused(422, "Invalid");
    api.post(maps, &json!({})).await.refused(422, "Invalid");
    api.post(maps, &json!({"metadata": {"name": "b", "labels": {"a": "b c"}}})).await.refused(422, "Invalid");
    api.post(maps, &json!({"metadata": {"name": "b"}, "data": {"../x": ""}})).await.refused(422, "Invalid");
    api.post(maps, &json!({"metadata": {"name": "b"}, "data": {"x": 1}})).await.refused(400, "BadRequest");
    api.post(maps, &json!({"metadata": {"name": "b", "namespace": "default"}}))
        .await
        .refused(400, "BadRequest");
    api.post(&format!("{}-absent/configmaps", sandbox.path), &named("a")).await.refused(404, "NotFound");
    let mut wrong = environment("b");
    wrong["spec"]["version"] = 9.into();
    assert!(api.post(environments, &wrong).await.refused(422, "Invalid").contains("spec.version"));
    let message = api.get(&format!("{environments}/b")).await.refused(404, "NotFound");
    assert_eq!(message, r#"environments.fission.io "b" not found"#);
    let generated = api.post(maps, &json!({"metadata": {"generateName": "gen-"}})).await.ok();
    assert_eq!(meta(&generated, "name").strip_prefix("gen-").unwrap().len(), 5);
    sandbox.finish().await;
}

#[tokio::test]
async fn a_dry_run_changes_nothing() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, maps, .. } = &sandbox;
    let path = format!("{maps}/a");
    api.post(&format!("{maps}?dryRun=All"), &named("a")).await.ok();
    api.get(&path).await.refused(404, "NotFound");
    let created = api.post(maps, &named("a")).await.ok();
    let rehearsed = api.merge(&format!("{path}?dryRun=All"), json!({"data": {"k": "v"}})).await.ok();
    assert_eq!(
        (&rehearsed["data"]["k"], meta(&rehearsed, "resourceVersion")),
        (&json!("v"), meta(&created, "resourceVersion"))
    );
    api.call("DELETE", &path, JSON, &json!({"dryRun": ["All"]})).await.ok();
    assert_eq!(api.get(&path).await.ok(), created);
    sandbox.finish().await;
}

#[tokio::test]
async fn stale_writes_conflict_and_idle_ones_keep_the_version() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, maps, .. } = &sandbox;
    let path = format!("{maps}/a");
    let mut first = api.post(maps, &named("a")).await.ok();
    assert_eq!(api.put(&path, &first).await.ok(), first);
    assert_eq!(api.merge(&path, json!({"data": {}})).await.ok(), first);
    first["data"] = json!({"k": "v"});
    let second = api.put(&path, &first).await.ok();
    api.put(&path, &first).await.refused(409, "Conflict");
    let stale = json!({"resourceVersion": meta(&first, "resourceVersion")});
    api.merge(&path, json!({"metadata": stale})).await.refused(409, "Conflict");
    for preconditions in [stale, json!({"uid": "another"})] {
        api.call("DELETE", &path, JSON, &json!({"preconditions": preconditions}))
            .await
            .refused(409, "Conflict");
    }
    api.put(&path, &named("b")).await.refused(400, "BadRequest");
    api.call("DELETE", &path, JSON, &json!({"preconditions": {"uid": meta(&second, "uid")}})).await.ok();
    api.delete(&path).await.refused(404, "NotFound");
    sandbox.finish().await;
}

#[tokio::test]
async fn of_simultaneous_writes_from_one_version_one_wins() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, maps, .. } = &sandbox;
    let (path, created) = (format!("{maps}/a"), api.post(maps, &named("a")).await.ok());
    let edit = |n: u32| json!({"metadata": {"resourceVersion": meta(&created, "resourceVersion")}, "data": {"n": n.to_string()}});
    let mut replies = futures::future::join_all((0..16).map(|n| api.merge(&path, edit(n)))).await;
    replies.retain(|reply| reply.code != 409);
    assert_eq!(replies.len(), 1);
    assert_eq!(api.get(&path).await.ok(), replies.remove(0).ok());
    sandbox.finish().await;
}

#[tokio::test]
async fn status_is_apart_and_only_the_spec_moves_the_generation() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, environments, .. } = &sandbox;
    let (path, mut new) = (format!("{environments}/a"), environment("a"));
    new["status"] = json!({"note": "forged"});
    new["spec"]["future"] = "kept".into();
    let summary = |o: Value| json!([o["metadata"]["generation"], o["spec"]["future"], o["status"]["note"]]);
    assert_eq!(summary(api.post(environments, &new).await.ok()), json!([1, "kept", null]));
    let both = |text| json!({"spec": {"future": text}, "status": {"note": text}});
    assert_eq!(summary(api.merge(&format!("{path}/status"), both("s")).await.ok()), json!([1, "kept", "s"]));
    assert_eq!(
        summary(api.merge(&path, json!({"metadata": {"labels": {"a": "b"}}})).await.ok()),
        json!([1, "kept", "s"])
    );
    assert_eq!(summary(api.merge(&path, both("m")).await.ok()), json!([2, "m", "s"]));
    api.put(&path, &new).await.refused(422, "Invalid");
    api.call("PATCH", &path, STRATEGIC, &json!({})).await.refused(415, "UnsupportedMediaType");
    sandbox.finish().await;
}

#[tokio::test]
async fn json_and_strategic_patches() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, maps, .. } = &sandbox;
    let path = format!("{maps}/a");
    api.post(
        maps,
        &json!({"metadata": {"name": "a", "finalizers": ["x.io/a", "x.io/b"]}, "data": {"a": "1"}}),
    )
    .await
    .ok();
    let guarded = |seen| json!([{"op": "add", "path": "/data/b", "value": "2"}, {"op": "test", "path": "/data/a", "value": seen}]);
    api.call("PATCH", &path, JSON_PATCH, &guarded("0")).await.refused(422, "Invalid");
    assert_eq!(
        api.call("PATCH", &path, JSON_PATCH, &guarded("1")).await.ok()["data"],
        json!({"a": "1", "b": "2"})
    );
    let patch = json!({"data": {"a": null}, "metadata": {
        "finalizers": ["x.io/c"],
        "$deleteFromPrimitiveList/finalizers": ["x.io/a"],
        "$setElementOrder/finalizers": ["x.io/c", "x.io/b"],
    }});
    let patched = api.call("PATCH", &path, STRATEGIC, &patch).await.ok();
    assert_eq!(
        json!([patched["data"], patched["metadata"]["finalizers"]]),
        json!([{"b": "2"}, ["x.io/c", "x.io/b"]])
    );
    let patch = json!({"data": {"$patch": "replace", "z": "9"}, "metadata": {"finalizers": null}});
    assert_eq!(api.call("PATCH", &path, STRATEGIC, &patch).await.ok()["data"], json!({"z": "9"}));
    sandbox.finish().await;
}

#[tokio::test]
async fn secrets_take_string_data_and_can_be_immutable() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, secrets, .. } = &sandbox;
    let secret = json!({"metadata": {"name": "a"}, "immutable": true, "data": {"k": "eA=="}, "stringData": {"k": "hi"}});
    let created = api.post(secrets, &secret).await.ok();
    assert_eq!(
        json!([created["type"], created["data"], created["stringData"]]),
        json!(["Opaque", {"k": "aGk="}, null])
    );
    api.merge(&format!("{secrets}/a"), json!({"stringData": {"k": "ho"}})).await.refused(422, "Invalid");
    api.post(secrets, &json!({"metadata": {"name": "b"}, "data": {"k": "!"}}))
        .await
        .refused(400, "BadRequest");
    sandbox.finish().await;
}

#[tokio::test]
async fn unknown_fields_are_refused_or_warned_of() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, maps, .. } = &sandbox;
    let slip = json!({"metadata": {"name": "a"}, "dta": {"k": "v"}});
    let message = api.post(&format!("{maps}?fieldValidation=Strict"), &slip).await.refused(400, "BadRequest");
    assert!(message.contains(r#"unknown field "dta""#), "{message}");
    let reply = api.post(maps, &slip).await;
    assert_eq!(reply.headers["warning"], r#"299 - "unknown field \"dta\"""#);
    assert!(reply.ok().get("dta").is_none());
    sandbox.finish().await;
}

#[tokio::test]
async fn selectors_choose_what_is_listed_and_deleted() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, secrets, .. } = &sandbox;
    for (name, labels) in [("c", json!({})), ("b", json!({"t": "y", "n": "5"})), ("a", json!({"t": "x"}))] {
        api.post(secrets, &json!({"metadata": {"name": name, "labels": labels}})).await.ok();
    }
    let query = |name, text| {
        format!(
            "{secrets}?{}",
            form_urlencoded::Serializer::new(String::new()).append_pair(name, text).finish()
        )
    };
    let cases = [
        ("", "abc"),
        ("t=x", "a"),
        ("t==x", "a"),
        ("t!=x", "bc"),
        ("t", "ab"),
        ("!t", "c"),
        ("n>4", "b"),
        ("t in (x, y),!n", "a"),
        ("t notin (x)", "bc"),
    ];
    for (selector, expected) in cases {
        assert_eq!(api.names(&query("labelSelector", selector)).await.concat(), expected, "{selector}");
    }
    for (selector, expected) in [("metadata.name=b", "b"), ("metadata.name!=b,type=Opaque", "ac")] {
        assert_eq!(api.names(&query("fieldSelector", selector)).await.concat(), expected, "{selector}");
    }
    for (name, selector) in
        [("labelSelector", "t in x"), ("labelSelector", "a b"), ("fieldSelector", "data=x")]
    {
        api.get(&query(name, selector)).await.refused(400, "BadRequest");
    }
    api.delete(&query("labelSelector", "t")).await.ok();
    assert_eq!(
        api.names(&format!("/api/v1/secrets?fieldSelector=metadata.namespace%3D{}", sandbox.name)).await,
        ["c"]
    );
    sandbox.finish().await;
}

#[tokio::test]
async fn lists_come_as_tables_and_as_metadata() {
    let sandbox = Sandbox::new().await;
    let Sandbox { api, environments, .. } = &sandbox;
    api.post(environments, &environment("a")).await.ok();
    let request =
        |form| Request::get(environments).header("accept", format!("{JSON};as={form};g=meta.k8s.io;v=v1"));
    let table = api.send(request("Table"), Vec::new()).await.ok();
    assert_eq!(
        json!([table["columnDefinitions"][1]["name"], table["rows"][0]["cells"][1]]),
        json!(["Image", "python-env"])
    );
    let list = api.send(request("PartialObjectMetadataList"), Vec::new()).await.ok();
    assert_eq!((meta(&list["items"][0], "name"), list["items"][0].get("spec")), ("a", None));
    sandbox.finish().await;
}

#[tokio::test]
async fn a_namespace_takes_its_content_along_once_finalizers_allow() {
    let Sandbox { api, name, path, maps, secrets, .. } = Sandbox::new().await;
    let held = format!("{maps}/held");
    api.post(&secrets, &named("plain")).await.ok();
    api.post(&maps, &json!({"metadata": {"name": "held", "finalizers": ["x.io/hold"]}})).await.ok();
    let deleted = api.delete(&path).await.ok();
    assert_eq!(deleted["status"]["phase"], "Terminating");
    eventually("the Secret is gone", async || api.names(&secrets).await.is_empty()).await;
    eventually("the ConfigMap is marked", async || {
        !meta(&api.get(&held).await.ok(), "deletionTimestamp").is_empty()
    })
    .await;
    api.post(&secrets, &named("late")).await.refused(403, "Forbidden");
    api.merge(&held, json!({"metadata": {"finalizers": ["x.io/hold", "x.io/more"]}}))
        .await
        .refused(422, "Invalid");
    api.merge(&held, json!({"metadata": {"finalizers": []}})).await.ok();
    eventually("the namespace is gone", async || api.get(&path).await.code == 404).await;
    assert_ne!(meta(&api.post(NAMESPACES, &named(&name)).await.ok(), "uid"), meta(&deleted, "uid"));
    api.get(&held).await.refused(404, "NotFound");
    api.delete(&path).await.ok();
    api.delete(&format!("{NAMESPACES}/default?dryRun=All")).await.refused(403, "Forbidden");
}
