use meitner_resources::*;
use serde_json::{Value, json};

fn object(spec: &Value) -> Value {
    json!({"metadata": {"name": "a", "namespace": "default"}, "spec": spec})
}

fn fields(violations: Vec<Violation>) -> Vec<String> {
    violations.into_iter().map(|violation| violation.field).collect()
}

#[test]
fn each_case_is_refused_by_whom_it_says_and_blames_its_field() {
    let table: Value = serde_saphyr::from_str(include_str!("cases.yaml")).unwrap();
    for kind in KINDS {
        let valid = object(&table[kind.kind]["spec"]);
        assert_eq!(admit(kind.kind, &mut valid.clone(), None), Ok(()));
        assert_eq!(kind.review(valid.clone()).unwrap().violations, []);
        for case in table[kind.kind]["cases"].as_array().unwrap() {
            let mut changed = valid.clone();
            let path = case[0].as_str().unwrap();
            *path.split('.').fold(&mut changed["spec"], |value, key| &mut value[key]) = case[1].clone();
            let blamed = vec![format!("spec.{}", case[3].as_str().unwrap_or(path))];
            let by_schema = fields(admit(kind.kind, &mut changed.clone(), None).err().unwrap_or_default());
            assert_eq!(by_schema, if case[2] == "schema" { blamed.clone() } else { vec![] }, "{case}");
            // An absent key and an empty value are the same to a typed object.
            if case[2] != "schema" || !case[1].is_null() {
                let by_rules =
                    fields(kind.review(changed).map_or_else(|error| vec![error], |found| found.violations));
                assert_eq!(by_rules, if case[2] == "nobody" { vec![] } else { blamed }, "{case}");
            }
        }
    }
}

#[test]
fn admission_fills_defaults_and_drops_nulls() {
    let mut timer =
        object(&json!({"cron": "@daily", "method": null, "functionref": {"type": "name", "name": "f"}}));
    admit("TimeTrigger", &mut timer, None).unwrap();
    assert_eq!((&timer["spec"]["method"], &timer["spec"]["subpath"]), (&json!("POST"), &json!("/")));

    let mut package = object(&json!({"environment": {"namespace": ""}}));
    admit("packages", &mut package, None).unwrap();
    assert_eq!(package.get("status"), None);
    package["status"] = json!({"lastUpdateTimestamp": null});
    admit("Package", &mut package, None).unwrap();
    assert_eq!(package["status"], json!({"buildstatus": "pending"}));
}

#[test]
fn an_environment_keeps_its_version() {
    let at = |version: i64| object(&json!({"version": version, "runtime": {"image": "a"}}));
    assert_eq!(admit("Environment", &mut at(2), Some(&at(2))), Ok(()));
    assert_eq!(fields(admit("Environment", &mut at(3), Some(&at(2))).unwrap_err()), ["spec.version"]);
}

#[test]
fn a_negative_count_that_is_already_stored_keeps_working_and_can_be_corrected() {
    let with = |concurrency: i64| {
        let mut function = object(&json!({
            "environment": {"namespace": "", "name": "e"},
            "package": {"packageref": {"name": "p"}},
            "InvokeStrategy": {},
            "concurrency": concurrency,
        }));
        function["metadata"]["uid"] = "1".into();
        function
    };
    let stored = Function::from_json(with(-1)).unwrap();
    assert_eq!((stored.validate(), stored.concurrency()), (vec![], 500));
    // Writes of the status or of finalizers carry the spec as it is.
    assert_eq!(admit("Function", &mut with(-1), Some(&with(-1))), Ok(()));
    assert_eq!(admit("Function", &mut with(5), Some(&with(-1))), Ok(()));
    assert_eq!(fields(admit("Function", &mut with(-2), Some(&with(-1))).unwrap_err()), ["spec.concurrency"]);
}

#[test]
fn a_literal_may_have_256_kib() {
    let with = |size: usize| {
        let mut package = Package::default();
        package.metadata.name = Some("a".into());
        package.spec.environment.name = "python".into();
        package.spec.deployment = Archive::from_literal(vec![0; size]);
        fields(package.validate())
    };
    assert!(with(LITERAL_LIMIT).is_empty());
    assert_eq!(with(LITERAL_LIMIT + 1), ["spec.deployment.literal"]);
}

#[test]
fn what_has_no_effect_draws_a_warning() {
    let spec = json!({"tool": {}, "env": [], "concurency": 5, "secrets": [{"name": "a", "mountPath": "b"}]});
    let warnings = Function::from_json(object(&spec)).unwrap().warnings();
    assert!(warnings[1].message.ends_with("did you mean concurrency?"));
    assert!(warnings[2].message.ends_with("after 1.27"));
    assert_eq!(fields(warnings), ["spec.tool", "spec.concurency", "spec.env", "spec.secrets[0].mountPath"]);
    assert_eq!(Function::default().warnings(), []);
    assert_eq!(fields(MessageQueueTrigger::default().warnings()), ["spec"]);
}

#[test]
fn the_chart_has_the_current_crds() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../deploy/helm/meitner/crds/fission.io.yaml");
    let kept: Vec<Value> = serde_saphyr::from_multiple(&std::fs::read_to_string(file).unwrap()).unwrap();
    assert!(kept == crds(), "run: cargo run -p meitner-resources --example crds > {file}");
}
