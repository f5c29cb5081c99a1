use serde_json::{Value, json};

use super::*;

fn function(change: impl FnOnce(&mut Value)) -> Arc<Function> {
    let mut object = json!({"metadata": {"name": "f", "namespace": "shop", "uid": "1"}, "spec": {
        "environment": {"name": "env", "namespace": "shop"},
        "package": {"packageref": {"name": "code", "namespace": "shop"}},
        "InvokeStrategy": {"StrategyType": "execution", "ExecutionStrategy": {"ExecutorType": "poolmgr"}},
    }});
    change(&mut object["spec"]);
    serde_json::from_value(object).unwrap()
}

fn environment(spec: Value) -> Template {
    template(&serde_json::from_value(json!({"metadata": {"name": "env"}, "spec": spec})).unwrap())
}

fn resolved(change: impl FnOnce(&mut Value)) -> Result<String, Obstacle> {
    let package = json!({"metadata": {"name": "code", "namespace": "shop"}, "spec": {
        "environment": {"name": "env", "namespace": "shop"}, "deployment": {"literal": "aGk="},
    }});
    let mut catalog = Catalog::default();
    catalog.packages.replace(
        [("code".into(), Ok(serde_json::from_value(package).unwrap())), ("odd".into(), Err("bad".into()))]
            .into(),
    );
    let template = Ok(environment(json!({"version": 3, "runtime": {"image": "python-env"}})));
    resolve(&function(change), &catalog, Some(&template), false, None).map(|revision| revision.key)
}

#[test]
fn the_key_follows_content_and_not_tuning() {
    let plain = resolved(|_| {}).unwrap();
    assert_eq!(resolved(|spec| spec["concurrency"] = json!(7)).unwrap(), plain);
    assert_ne!(resolved(|spec| spec["package"]["functionName"] = json!("other")).unwrap(), plain);
    let key =
        |image, size| environment(json!({"version": 3, "runtime": {"image": image}, "poolsize": size})).key;
    assert_eq!(key("one", 1), key("one", 2));
    assert_ne!(key("one", 1), key("other", 1));
}

#[test]
fn what_must_not_run_names_its_field() {
    let foreign =
        resolved(|spec| spec["secrets"] = json!([{"name": "key", "namespace": "bank"}])).unwrap_err();
    assert_eq!(foreign.problem.reason, Reason::Invalid);
    assert!(foreign.problem.message.contains("secrets"), "{foreign:?}");
    let unsafe_pod =
        resolved(|spec| spec["podspec"] = json!({"containers": [], "hostNetwork": true})).unwrap_err();
    assert!(unsafe_pod.problem.message.contains("hostNetwork"), "{unsafe_pod:?}");
    let unreadable = resolved(|spec| spec["package"]["packageref"]["name"] = json!("odd")).unwrap_err();
    assert_eq!(unreadable.problem.reason, Reason::Undecodable);
}

#[test]
fn a_secret_that_is_not_listed_yet_is_not_missing() {
    let waiting =
        resolved(|spec| spec["secrets"] = json!([{"name": "key", "namespace": "shop"}])).unwrap_err();
    assert_eq!(waiting.kind, ObstacleKind::NotListed);
}
