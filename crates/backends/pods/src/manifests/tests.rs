use std::sync::Arc;

use meitner_backend::{Claim, Code, Problem, Template, Workload};
use meitner_resources::{Environment, Function, ObjectMeta};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    Context,
    deployment::{self, Objects},
    merge::{items, overlay},
    pod, route,
};
use crate::Settings;

const UID: &str = "0a1b2c3d-1111-2222-3333-444455556666";

fn resource<T: DeserializeOwned>(name: &str, mut spec: Value, more: Value) -> T {
    overlay(&mut spec, &more);
    let labels = json!({"team": "red", "managed": "forged", "meitner/workload": "forged"});
    let metadata =
        json!({"name": name, "namespace": "shop", "uid": UID, "resourceVersion": "7", "labels": labels});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn template(more: Value) -> Template {
    let spec = json!({"version": 3, "runtime": {"image": "py:1"}, "builder": {"image": "py-builder:1"}});
    Template { environment: Arc::new(resource::<Environment>("py", spec, more)), key: "k1".into() }
}

fn at_level<T>(level: &str, make: impl FnOnce(&Context) -> T) -> T {
    let settings =
        Settings { agent_image: "agent:1".into(), image_pull_policy: "Never".into(), ..Settings::default() };
    let labels = Some([("pod-security.kubernetes.io/enforce".into(), level.into())].into());
    make(&Context { settings: &settings, namespace: &ObjectMeta { labels, ..ObjectMeta::default() } })
}

fn pool_pod(more: Value) -> Result<Value, Problem> {
    at_level("baseline", |context| pod::pool(context, &template(more), "abc"))
}

fn new_deploy(environment: Value, function: Value, key: &str) -> Workload {
    let code = Code { sha256: String::new(), size: 0, path: "".into(), pin: Arc::new(()) };
    let function = Arc::new(resource::<Function>("greet", json!({}), function));
    let claim = Claim { function, key: key.into(), code, secrets: [].into(), config_maps: [].into() };
    Workload::NewDeploy { template: template(environment), claim }
}

fn container(more: Value) -> Workload {
    let web = json!({"name": "web", "image": "nginx", "ports": [{"containerPort": 8080}]});
    let spec = json!({"podspec": {"containers": [web], "terminationGracePeriodSeconds": 0}});
    Workload::Container { function: Arc::new(resource("web", spec, more)), key: "k".into() }
}

fn objects(workload: &Workload, max_replicas: u32) -> Objects {
    at_level("baseline", |context| deployment::objects(context, workload, max_replicas)).unwrap()
}

#[test]
fn a_pool_pod_has_fissions_labels_its_owner_and_no_token() {
    let pod =
        pool_pod(json!({"imagepullsecret": "registry", "resources": {"limits": {"cpu": "0"}}})).unwrap();
    let labels = json!({
        "environmentName": "py", "environmentNamespace": "shop", "environmentUid": UID, "executorType": "poolmgr",
        "managed": "true", "meitner/workload": "pool", "team": "red",
    });
    assert_eq!(pod["metadata"]["labels"], labels);
    assert_eq!(pod["metadata"]["ownerReferences"][0]["uid"], UID);
    let (spec, runtime) = (&pod["spec"], &pod["spec"]["containers"][0]);
    assert_eq!(spec["automountServiceAccountToken"], false);
    assert_eq!(spec["imagePullSecrets"], json!([{"name": "registry"}]));
    assert_eq!(runtime["resources"], json!({}));
    assert!(runtime["securityContext"]["runAsNonRoot"].is_null(), "stock images run as root");
    assert!(items(&runtime["volumeMounts"]).all(|mount| mount["name"] != "meitner-tls"));
}

#[test]
fn no_container_is_left_without_a_memory_limit() {
    let settings = Settings { memory_limit: Some(1 << 30), ..Settings::default() };
    let context = Context { settings: &settings, namespace: &ObjectMeta::default() };
    let memory =
        |container: &Value| ["requests", "limits"].map(|it| container["resources"][it]["memory"].clone());
    for (resources, expected) in [
        (json!({}), [json!("32Mi"), json!("1Gi")]),
        (json!({"requests": {"memory": "256Mi"}}), [json!("256Mi"), json!("1Gi")]),
        (json!({"requests": {"memory": "1.5Gi"}}), [json!("1.5Gi"), json!("1.5Gi")]),
        (json!({"requests": {"memory": "2e9"}}), [json!("2e9"), json!("2e9")]),
        (json!({"limits": {"memory": "4Gi"}}), [Value::Null, json!("4Gi")]),
    ] {
        let pod = pod::pool(&context, &template(json!({"resources": resources})), "abc").unwrap();
        assert_eq!(memory(&pod["spec"]["containers"][0]), expected);
    }
    let podspec =
        json!({"containers": [{"name": "proxy", "resources": 1}], "initContainers": [{"name": "setup"}]});
    let extended = template(json!({"builder": {"podspec": podspec}}));
    let builder = &pod::builder(&context, &extended.environment, "abc").unwrap()["spec"];
    let deployment = deployment::objects(&context, &container(json!({})), 1).unwrap().deployment;
    let web = &deployment["spec"]["template"]["spec"]["containers"][0];
    let all = [&builder["containers"][0], &builder["containers"][1], &builder["initContainers"][0], web];
    assert_eq!(all.map(|it| memory(it)[1].clone()), ["1Gi", "128Mi", "1Gi", "1Gi"]);
}

#[test]
fn the_users_container_and_pod_spec_are_merged_in_order() {
    let pod = pool_pod(json!({"runtime": {
        "container": {"name": "", "image": "", "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "1"}]},
        "podspec": {
            "containers": [
                {"name": "proxy", "image": "envoy"},
                {"name": "py", "env": [{"name": "B", "value": "2"}], "imagePullPolicy": "Always"},
                {"name": "fetcher", "resources": {"limits": {"memory": "1Gi"}}},
            ],
            "initContainers": null,
            "volumes": [{"name": "cache", "emptyDir": {}}],
            "securityContext": {"runAsUser": 1000},
            "terminationGracePeriodSeconds": 3,
        },
    }}));
    let spec = &pod.unwrap()["spec"];
    let [runtime, agent, proxy] = spec["containers"].as_array().unwrap().as_slice() else { panic!("{spec}") };
    assert_eq!(runtime["env"], json!([{"name": "A", "value": "1"}, {"name": "B", "value": "2"}]));
    assert_eq!((&runtime["image"], &runtime["imagePullPolicy"]), (&json!("py:1"), &json!("Always")));
    assert_eq!(runtime["lifecycle"]["preStop"]["sleep"]["seconds"], 2);
    assert_eq!(agent["resources"]["limits"], json!({"memory": "1Gi"}));
    assert_eq!(agent["securityContext"]["runAsUser"], 1000);
    assert_eq!(proxy["securityContext"]["allowPrivilegeEscalation"], false);
    assert_eq!(
        spec["securityContext"],
        json!({"runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}})
    );
    assert_eq!(items(&spec["volumes"]).last().unwrap()["name"], "cache");
}

#[test]
fn an_unsafe_or_malformed_pod_spec_is_refused_by_field() {
    let token = json!({"name": "t", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}});
    for (podspec, field) in [
        (json!({"hostNetwork": true}), "podspec.hostNetwork"),
        (json!({"serviceAccountName": "admin"}), "podspec.serviceAccountName"),
        (json!({"volumes": [{"name": "h", "hostPath": {"path": "/"}}]}), "volumes[0].hostPath"),
        (json!({"initContainers": [{"name": "i", "securityContext": {"privileged": true}}]}), "privileged"),
        (json!({"automountServiceAccountToken": true}), "automountServiceAccountToken"),
        (json!({"volumes": [token]}), "volumes[0]"),
        (json!({"volumes": [{"name": "meitner-tls", "emptyDir": {}}]}), "meitner-tls"),
        (json!({"containers": [{"name": "py", "env": "A=1"}]}), "env"),
        (json!({"containers": [3]}), "containers"),
    ] {
        let more = json!({"runtime": {"podspec": podspec}, "builder": {"podspec": podspec}});
        let builder =
            at_level("", |context| pod::builder(context, &template(more.clone()).environment, "abc"));
        for problem in [pool_pod(more).unwrap_err(), builder.unwrap_err()] {
            assert!(problem.message.contains(field), "{problem}");
        }
    }
    let host_pid = container(json!({"podspec": {"hostPID": true}}));
    let problem = at_level("", |context| deployment::objects(context, &host_pid, 1)).err().unwrap();
    assert!(problem.message.contains("spec.podspec.hostPID"), "{problem}");
}

#[test]
fn a_value_of_the_wrong_type_anywhere_in_a_pod_spec_causes_no_panic() {
    let keys = [
        "securityContext",
        "resources",
        "lifecycle",
        "ports",
        "volumeMounts",
        "env",
        "volumes",
        "containers",
    ];
    for (key, value) in
        keys.iter().flat_map(|key| [json!(1), json!("x"), json!([[]]), json!({})].map(|it| (*key, it)))
    {
        let containers = json!([{"name": "py", key: value}, {"name": "fetcher", key: value}]);
        for podspec in [json!({key: value}), json!({"containers": containers})] {
            // What is not refused here is left for the API server to refuse.
            let result = pool_pod(json!({"runtime": {"podspec": podspec}}));
            assert!(result.is_err() || result.unwrap()["spec"]["containers"][0]["name"] == "py");
        }
    }
}

#[test]
fn every_pod_meets_the_restricted_level_where_that_is_enforced() {
    let deployed = |context: &Context, workload| {
        deployment::objects(context, &workload, 1).unwrap().deployment["spec"]["template"].clone()
    };
    let pods = at_level("restricted", |context| {
        let template = template(json!({}));
        [
            pod::pool(context, &template, "abc").unwrap(),
            pod::builder(context, &template.environment, "abc").unwrap(),
            deployed(context, new_deploy(json!({}), json!({}), "k")),
            deployed(context, container(json!({}))),
        ]
    });
    for pod in pods {
        assert_eq!(pod["spec"]["securityContext"]["seccompProfile"]["type"], "RuntimeDefault");
        for context in items(&pod["spec"]["containers"]).map(|container| &container["securityContext"]) {
            assert_eq!(context["capabilities"], json!({"drop": ["ALL"]}));
            assert!(context["runAsNonRoot"] == true && context["allowPrivilegeEscalation"] == false);
        }
    }
}

#[test]
fn newdeploy_takes_the_functions_resources_and_scale_within_the_tenants_limit() {
    let environment = json!({"resources": {"limits": {"cpu": "1", "memory": "64Mi"}}});
    let strategy = json!({"ExecutionStrategy": {"MinScale": 4, "MaxScale": 9, "TargetCPUPercent": 50}});
    let function = json!({"resources": {"limits": {"memory": "1Gi"}}, "InvokeStrategy": strategy});
    let made = objects(&new_deploy(environment, function, "k"), 3);
    assert_eq!(made.name, "newdeploy-greet-shop-3333-444455556666");
    let runtime = &made.deployment["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(runtime["resources"]["limits"], json!({"cpu": "1", "memory": "1Gi"}));
    let scaling = &made.autoscaler["spec"];
    assert_eq!((&scaling["minReplicas"], &scaling["maxReplicas"]), (&json!(3), &json!(3)));
    assert_eq!(scaling["metrics"][0]["containerResource"]["container"], "py");
    assert_eq!(scaling["metrics"][0]["containerResource"]["target"]["averageUtilization"], 50);
}

#[test]
fn pods_roll_for_new_content_but_not_for_a_new_scale() {
    let scaled = json!({"InvokeStrategy": {"ExecutionStrategy": {"MaxScale": 5}}});
    let [first, same, rescaled, changed] =
        [(json!({}), "a"), (json!({}), "a"), (scaled, "a"), (json!({}), "b")]
            .map(|(function, key)| objects(&new_deploy(json!({}), function, key), 10));
    assert_eq!(first.digest, same.digest);
    assert!(first.digest != rescaled.digest && first.revision == rescaled.revision);
    assert_ne!(first.revision, changed.revision);
}

#[test]
fn a_container_function_gets_its_secrets_a_probe_and_time_to_drain() {
    let made = objects(&container(json!({"secrets": [{"name": "db", "namespace": "shop"}]})), 1);
    let main = &made.deployment["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(main["envFrom"], json!([{"secretRef": {"name": "db"}}]));
    assert_eq!(main["readinessProbe"]["tcpSocket"]["port"], 8080);
    assert_eq!(main["lifecycle"]["preStop"]["sleep"]["seconds"], 5);
    assert_eq!(made.service["spec"]["ports"][0]["targetPort"], 8080);
}

#[test]
fn long_names_are_cut_before_what_makes_them_unique() {
    let name = super::object_name(&["poolmgr", &"a.".repeat(60)], "0123456789");
    assert!(name.len() <= 63 && name.ends_with("a-0123456789") && !name.contains('.'), "{name}");
}

fn exposed(more: Value) -> Option<Result<Value, String>> {
    let settings = Settings { gateway_parent: Some("edge/main".into()), ..Settings::default() };
    let trigger = resource("r", json!({"relativeurl": "/items/{id}", "functionref": {"name": "f"}}), more);
    route::object(&settings, &trigger, "shop.localhost")
        .map(|result| result.map(|(_, object)| object["spec"].clone()))
}

#[test]
fn a_trigger_gets_the_object_that_it_asks_for() {
    assert_eq!(exposed(json!({"ingressconfig": {"host": "*", "path": "/x"}})), None);
    let config = json!({"host": "a.example", "path": "/items/{id}", "tls": "cert"});
    let ingress = exposed(json!({"createingress": true, "ingressconfig": config})).unwrap().unwrap();
    assert_eq!(ingress["rules"][0]["http"]["paths"][0]["path"], "/items/");
    assert_eq!(ingress["tls"], json!([{"secretName": "cert", "hosts": ["a.example"]}]));
    let route =
        exposed(json!({"createingress": true, "routeConfig": {"provider": "gateway"}})).unwrap().unwrap();
    assert_eq!(route["parentRefs"], json!([{"namespace": "edge", "name": "main"}]));
}

#[test]
fn no_object_is_for_every_host() {
    for hostnames in [json!([]), json!(["*"])] {
        let config = |provider| json!({"routeConfig": {"provider": provider, "hostnames": hostnames}});
        assert_eq!(exposed(config("ingress")).unwrap().unwrap()["rules"][0]["host"], "shop.localhost");
        assert_eq!(exposed(config("gateway")).unwrap().unwrap()["hostnames"], json!(["shop.localhost"]));
    }
    for config in [json!({}), json!({"host": "*", "path": "/a"})] {
        let ingress = exposed(json!({"createingress": true, "ingressconfig": config})).unwrap().unwrap();
        assert_eq!(ingress["rules"][0]["host"], "shop.localhost");
    }
}

#[test]
fn nothing_that_could_inject_configuration_is_exposed() {
    for (config, words) in [
        (json!({"annotations": {"nginx.ingress.kubernetes.io/server-snippet": "x"}}), "not allowed"),
        (json!({"annotations": {"nginx.ingress.kubernetes.io/proxy-body-size": "1m; x"}}), "may hold only"),
        (json!({"host": "*", "path": "/a { x }"}), "may not contain"),
    ] {
        let refusal = exposed(json!({"createingress": true, "ingressconfig": config})).unwrap().unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}
