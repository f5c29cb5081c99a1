//! What `update` leaves alone, and what `delete` leaves behind.

use meitner_testkit::{Output, Tenant, setup};
use serde_json::json;

use crate::{answering, has, json, names, python_tenant, refused};

#[tokio::test]
async fn an_update_sets_or_removes_only_the_keys_that_it_names() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    let first = "--runtime-env Z=0 --runtime-env A=1 --builder-env A=1 --labels a=1,z=0 --annotation a=1";
    shop.cli(&format!("env create --name e --image python-env --poolsize 0 {first}")).await.ok();
    let update = async |flags: &str| {
        shop.cli(&format!("env update --name e {flags}")).await.ok();
        let it = json(&shop, "env get --name e").await;
        let variables = |part: &str| it["spec"][part]["container"]["env"].clone();
        json!([
            variables("runtime"),
            variables("builder"),
            it["metadata"]["labels"],
            it["metadata"]["annotations"]
        ])
    };
    let set = |name: &str, value: &str| json!({"name": name, "value": value});
    assert_eq!(
        update("--runtime-env B=2- --runtime-env Z=9 --builder-env B=2 --labels b=2 --annotation b=2").await,
        json!([
            [set("Z", "9"), set("A", "1"), set("B", "2-")],
            [set("A", "1"), set("B", "2")],
            {"a": "1", "b": "2", "z": "0"},
            {"a": "1", "b": "2"},
        ])
    );
    assert_eq!(
        update("--runtime-env A- --builder-env A- --labels a-,z-,absent- --annotation a-").await,
        json!([[set("Z", "9"), set("B", "2-")], [set("B", "2")], {"b": "2"}, {"b": "2"}])
    );
    refused(shop.cli("env update --name e --runtime-env A").await, "KEY-");

    shop.cli("mqt create --name q --function f --topic t --metadata a=1 --no-wait").await.ok();
    shop.cli("mqt update --name q --metadata b=2 --metadata a- --no-wait").await.ok();
    assert_eq!(json(&shop, "mqt get --name q").await["spec"]["metadata"], json!({"b": "2"}));
}

/// Runs each command in the output as it is printed, and returns how many there were.
async fn follow_cures(tenant: &Tenant<'_>, output: &Output) -> usize {
    let cures: Vec<_> = output.stderr.split('`').filter_map(|part| part.strip_prefix("meitner ")).collect();
    for cure in &cures {
        tenant.platform.cli(cure).await.ok();
    }
    cures.len()
}

#[tokio::test]
async fn a_delete_names_what_it_leaves_with_commands_that_work() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    platform.setup.write("a.py", answering("a"));
    for line in [
        "pkg create --name code --env python --code a.py",
        "fn create --name gone --pkg code --url /gone",
        "fn create --name kept --pkg code",
        "route create --name split --url /split --function gone --weight 50 --function kept --weight 50",
        "canary create --name roll --httptrigger split --newfn gone --oldfn kept --interval 1h",
        "timer create --name nightly --function gone --cron @yearly",
        "watch create --name pods --function gone",
        "mqt create --name jobs --function gone --topic jobs",
    ] {
        shop.cli(&format!("{line} --no-wait")).await.ok();
    }
    let deleted = shop.cli("fn delete --name gone").await;
    assert_eq!(follow_cures(&shop, &deleted).await, 6, "{deleted:#?}");
    for kind in ["canary", "timer", "watch", "mqt"] {
        assert_eq!(names(&shop, &format!("{kind} list")).await, [""; 0]);
    }
    assert_eq!(names(&shop, "route list").await, ["split"]);
    assert_eq!(json(&shop, "route get --name split").await["spec"]["functionref"]["name"], "kept");

    let deleted = shop.cli("pkg delete --name code --force").await;
    has(&deleted.stderr, &format!("`meitner fn delete --name kept -n {}`", shop.name));
    shop.cli("pkg create --name code --env python --code a.py").await.ok();
    let deleted = shop.cli("env delete --name python --force").await;
    assert_eq!(follow_cures(&shop, &deleted).await, 2, "{deleted:#?}");
    assert_eq!(names(&shop, "pkg list").await, [""; 0]);
}

#[tokio::test]
async fn a_cure_names_the_object_and_its_namespace() {
    let platform = setup!().start().await;
    let shop = platform.tenant("shop").await;
    platform.setup.write("a.py", answering("a"));
    shop.cli("env create --name plain --image python-env --poolsize 0").await.ok();
    shop.cli("fn create --name a --env plain --code a.py --no-wait").await.ok();
    shop.cli("route create --name r --function a --url /a --no-wait").await.ok();
    for (line, cure) in [
        ("pkg create --name p --env plain --src a.py", "env update --name plain --builder IMAGE"),
        ("pkg create --name q --env absent --code a.py", "env create --name absent --image IMAGE"),
        ("fn create --name a --env plain --code a.py", "fn update --name a"),
        ("route create --function a --url /a", "route update --name r"),
        ("env delete --name plain", "fn delete --name a"),
    ] {
        refused(shop.cli(line).await, &format!("`meitner {cure} -n {}`", shop.name));
    }
    refused(platform.cli("env create --name e --image python-env -n absent").await, "an operator");
    refused(platform.cli("spec validate --specdir other").await, "`meitner spec init --specdir other`");
}

#[tokio::test]
async fn a_negative_count_is_refused_on_every_way_in() {
    let platform = setup!().start().await;
    let shop = python_tenant(&platform).await;
    shop.declare_function("a", "python", &answering("a"), json!({})).await;
    for (field, flag) in [("concurrency", "con"), ("functionTimeout", "ft"), ("requestsPerPod", "rpp")] {
        assert_eq!(shop.cli(&format!("fn update --name a --{flag} -1")).await.code, Some(2));
        let answer =
            platform.api.send("PATCH", &shop.path("functions/a"), &json!({"spec": {field: -1}})).await;
        assert_eq!(answer.status, 422, "{field}");

        let mut function = shop.get("functions/a").await;
        function["metadata"]["name"] = "b".into();
        function["spec"][field] = (-1).into();
        platform
            .setup
            .write("specs/b.yaml", format!("kind: DeploymentConfig\nname: b\nuid: b\n---\n{function}"));
        refused(shop.cli("spec apply").await, &format!("spec.{field}: is -1"));
    }
}
