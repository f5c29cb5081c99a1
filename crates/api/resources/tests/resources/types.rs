use std::time::{Duration, Instant};

use meitner_resources::schema::Shape;
use meitner_resources::*;
use serde_json::{Value, json};

#[test]
fn zero_values_are_written_as_fission_writes_them() {
    let strategy = json!({"ExecutorType": "", "MinScale": 0, "MaxScale": 0, "TargetCPUPercent": 0, "SpecializationTimeout": 0});
    assert_eq!(
        json!(Function {
            metadata: ObjectMeta { name: Some("f".into()), ..Default::default() },
            ..Default::default()
        }),
        json!({"apiVersion": "fission.io/v1", "kind": "Function", "metadata": {"name": "f"}, "spec": {
            "environment": {"namespace": ""},
            "package": {"packageref": {"namespace": ""}},
            "resources": {},
            "InvokeStrategy": {"StrategyType": "", "ExecutionStrategy": strategy},
        }})
    );
    assert_eq!(
        json!(HttpTriggerSpec::default()),
        json!({
            "functionref": {"type": "", "name": "", "functionweights": null},
            "relativeurl": "", "method": "", "host": "", "createingress": false,
            "ingressconfig": {"annotations": null, "path": "", "host": "", "tls": ""},
        })
    );
    assert_eq!(json!(Archive::default()), json!({"checksum": {}}));
}

/// A value with every field set, and an unknown one in each object.
fn full(shape: Shape) -> Value {
    match shape {
        Shape::Text | Shape::Bytes => json!("aGk="),
        Shape::Integer => json!(7),
        Shape::Boolean => json!(true),
        Shape::Quantity => json!("1Gi"),
        Shape::Timestamp => json!("2026-01-02T03:04:05Z"),
        Shape::Condition => json!(condition("Ready", true, "Available", "fine")),
        Shape::Opaque => json!({"any": [null]}),
        Shape::List(item) => json!([full(*item)]),
        Shape::Map(item) => json!({"key": full(*item)}),
        Shape::Object(object) => {
            let known = object.properties.iter().map(|property| (property.key, full(property.shape)));
            known.chain([("unknown", json!([1]))]).collect()
        }
    }
}

#[test]
fn every_field_and_unknown_ones_survive_a_round_trip() {
    for kind in KINDS {
        let object = json!({
            "apiVersion": API_VERSION, "kind": kind.kind, "metadata": {"name": "a"},
            "spec": full(kind.spec), "status": full(kind.status),
        });
        assert_eq!(kind.review(object.clone()).unwrap().object, object);
    }
}

#[test]
fn null_is_the_same_as_absent() {
    for kind in KINDS {
        let Shape::Object(spec) = kind.spec else { panic!("{} has no fields", kind.kind) };
        let nulls: Value = spec.properties.iter().map(|property| (property.key, Value::Null)).collect();
        let object = json!({"metadata": {"creationTimestamp": null}, "spec": nulls, "status": null});
        assert_eq!(kind.review(object).unwrap().object, kind.review(json!({})).unwrap().object);
    }
}

#[test]
fn a_wrong_type_is_reported_with_its_path() {
    let error = serde_json::from_value::<Function>(json!({"spec": {"secrets": [{"name": 5}]}})).unwrap_err();
    assert_eq!(error.to_string(), "spec.secrets[0].name: is 5, but must be a string; put text in quotes");
}

#[test]
fn conditions_are_read_leniently_and_written_within_bounds() {
    let status =
        Status::from_json(json!({"conditions": [{"type": "Ready", "status": "True"}, null]})).unwrap();
    assert_eq!(status.condition("Ready").unwrap().status, "True");
    assert_eq!(condition("Ready", false, "Failed", "€".repeat(20_000)).message.len(), 32_766);
}

#[test]
fn accessors_give_defaults_and_clamp() {
    let mut function = Function::default();
    assert_eq!(function.executor_type(), ExecutorType::PoolMgr);
    assert_eq!([function.timeout(), function.idle_timeout()], [60, 120].map(Duration::from_secs));
    assert_eq!([function.concurrency(), function.requests_per_pod(), function.max_scale()], [500, 1, 1]);
    function.spec.idle_timeout = Some(0);
    function.spec.function_timeout = i64::MAX;
    assert_eq!(function.idle_timeout(), Duration::ZERO);
    assert!(Instant::now().checked_add(function.timeout()).is_some());

    let pool = |spec: Value| Environment::from_json(json!({"spec": spec})).unwrap().pool_size();
    assert_eq!(pool(json!({"version": 2, "poolsize": 9})), 3);
    assert_eq!(pool(json!({"version": 3})), 0);
    assert_eq!(pool(json!({"version": 3, "allowedFunctionsPerContainer": "infinite"})), 1);

    let route =
        HttpTrigger::from_json(json!({"spec": {"methods": ["PUT", "GET"], "method": "PUT"}})).unwrap();
    assert_eq!(route.methods(), ["GET", "PUT"]);
}

#[test]
fn go_durations() {
    for (text, millis) in [("0", 0), ("-0s", 0), ("1h30m", 5_400_000), ("+.5s", 500), ("1.s2000µs", 1002)] {
        assert_eq!(parse_go_duration(text), Ok(Duration::from_millis(millis)), "{text}");
    }
    for text in
        ["", "5", "1d", "s", ".s", "1.2.3s", "1h 30m", "1m5", "1m0", "--1s", "1m-1s", "99999999999999h"]
    {
        assert_eq!(parse_go_duration(text), Err(DurationError::Malformed(text.into())));
    }
    assert_eq!(parse_go_duration("-1s"), Err(DurationError::Negative("-1s".into())));
    assert_eq!(parse_go_duration("2000000h"), Ok(LONGEST_DURATION));
}

#[test]
fn names() {
    assert!(is_label(&"a".repeat(63)) && is_subdomain("a-1.b"));
    assert!(!["", "A", "-a", "a-", "a.b", &"a".repeat(64)].into_iter().any(is_label));
    assert_eq!(["1 My_App.py!", "123"].map(kubify), ["my-app-py", "default"]);
}
